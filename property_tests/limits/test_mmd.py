"""The MMD's closed form, against its definition."""

import numpy as np
import pytest
from scipy import stats

from widelimit.limits.statistics import mmd


@pytest.mark.parametrize("length", [0.5, 3.0])
def test_it_is_the_mean_of_the_rbf_kernel_over_noisy_outputs(length):
    """On one input, with every K_n the same: E k(f, f') - 2 E k(f, g) + E k(g, g')."""
    finite, limit, noise_var = 4.0, 1.0, 0.7

    def mean_rbf(first, second):
        difference = stats.norm(scale=np.sqrt(first + second + 2 * noise_var))
        return difference.expect(lambda d: np.exp(-(d**2) / (2 * length**2)))

    expected = mean_rbf(finite, finite) - 2 * mean_rbf(finite, limit) + mean_rbf(limit, limit)
    kernels = np.full((mmd.GROUP, 1, 1), finite)
    assert mmd.squared(kernels, np.array([[limit]]), length, noise_var) == pytest.approx([expected])

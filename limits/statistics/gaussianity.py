"""How far the outputs of finite networks are from Gaussian."""

import itertools
import math

import numpy as np
from scipy.special import ndtr

from widelimit.kernels.support.arrays import Array
from widelimit.limits.statistics.rates import Estimate, mean

# To leading order the characteristic gap is this times Var(s) / E(s)^2, a third of the kurtosis.
GAP_PER_RELATIVE_VARIANCE = math.exp(-0.5) / 8
_POINTS = np.array([-2.0, -1.0, 1.0, 2.0])


def directions(kernel: Array) -> Array:
    """Rows a that pick each output, and each difference of two, scaled so that a K a = 1.

    A joint law is fixed by its projections (Cramer-Wold); differences bring in the dependence.

    Args:
        kernel: K, (N, N).

    Returns:
        An array (directions, N).
    """
    single = np.diag(1 / np.sqrt(np.diag(kernel)))
    rows = np.array([*single, *(a - b for a, b in itertools.combinations(single, 2))])
    variances = np.einsum("ai,ij,aj->a", rows, kernel, rows)
    resolved = variances > 1e-6  # the rest would magnify rounding
    return np.asarray(rows[resolved] / np.sqrt(variances[resolved, None]))


def projected(kernels: Array, directions: Array) -> Array:
    """a K a, as (draws, directions), for kernels (draws, N, N) and directions (directions, N)."""
    outer = directions[:, :, None] * directions[:, None, :]
    return np.asarray(kernels.reshape(len(kernels), -1) @ outer.reshape(len(outer), -1).T)


def characteristic_gap(kernels: Array, directions: Array) -> Estimate:
    """E cos(f / sd f) - exp(-1/2), which is 0 for a Gaussian f, averaged over projections f.

    Given K_n, f is exactly N(0, s) with s = a K_n a (Eq. 8), so the first term is the mean of
    exp(-s / (2 E s)). That removes the noise of drawing f, which would swamp a gap of order 1/n.

    Args:
        kernels: K_n, (draws, N, N).
        directions: The rows a, (directions, N).
    """
    variances = projected(kernels, directions)
    relative = variances / variances.mean(axis=0)
    values = np.exp(-relative / 2)
    # The second term averages to 0. It carries the noise of having estimated E s.
    influence = values + (relative - 1) * (relative * values).mean(axis=0) / 2
    return mean(influence.mean(axis=1) - math.exp(-0.5))


def distribution_gap(outputs: Array, directions: Array) -> Estimate:
    """P(f <= t) - Phi(t) at t = -2, -1, 1 and 2, from sampled outputs, for each projection f.

    Args:
        outputs: (draws, N, outputs).
        directions: (directions, N), each scaled so that f has variance 1 in the limit.
    """
    projections = directions @ outputs
    below = np.stack([(projections <= point).mean(axis=2) for point in _POINTS], axis=2)
    return mean(below - ndtr(_POINTS))

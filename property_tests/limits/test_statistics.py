import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.limits.statistics import gaussianity, rates

from helpers import cnn, normal, z_limit

WIDTHS = [8, 16, 32, 64]


def exact(values):
    return [rates.Estimate(np.array([value]), np.zeros(1)) for value in values]


def test_fits_recover_exact_laws():
    assert rates.extrapolate(WIDTHS, exact(3 + 5 / n for n in WIDTHS)).value == pytest.approx(3)
    assert rates.exponent(WIDTHS, exact(5 * n**-0.7 for n in WIDTHS)).value == pytest.approx(-0.7)


@pytest.mark.parametrize("fit", [rates.extrapolate, rates.exponent])
def test_standard_errors_match_the_scatter_of_fits(fit):
    generator, repeats = np.random.default_rng(0), 4000
    result = fit(WIDTHS, [rates.mean(generator.gamma(2, 1 / n, (500, repeats))) for n in WIDTHS])
    ratio = result.value.var() / np.mean(result.stderr**2)
    assert abs(ratio - 1) < z_limit(2) * np.sqrt(2 / repeats)


def test_control_variates_cut_noise_and_add_no_bias():
    net, x = cnn(depth=1, bias_var=0.1), normal(3, 4, 4, 1)  # at depth 1, E K_n = K at every n
    draws = Ensemble(FiniteNetwork(net, x.shape[1:], 4), x, 0).first(20_000)
    denoised = control_variates.denoised(draws.kernels, draws.surprises)
    assert (denoised.var(axis=0) < draws.kernels.var(axis=0) / 4).all()
    error = np.abs(denoised.mean(axis=0) - wl.nngp(net, x))
    assert (error < z_limit(6) * stats.sem(denoised) + 1e-12).all()


def test_the_characteristic_gap_of_a_chi_squared_variance():
    n = 8
    kernels = np.random.default_rng(0).chisquare(n, (100_000, 1, 1)) / n
    gap = gaussianity.characteristic_gap(kernels, np.ones((1, 1)))
    expected = (1 + 1 / n) ** (-n / 2) - np.exp(-0.5)
    assert abs(gap.value - expected) < z_limit(1) * np.sqrt(gap.variance) < expected / 10

"""E phi(u) and E[u phi(u)] / q, against SciPy's integrals of functions written out in Python."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate

from widelimit import AccuracyWarning
from widelimit.kernels.expectations import means
from widelimit.kernels.model.functions.expressions import parse

# Each expression, its values, and where it has kinks or jumps.
FUNCTIONS = {
    "Max(x, 0) + Min(x, 0)/5": (lambda u: max(u, u / 5), []),
    "tanh(x + 1/2)": (lambda u: math.tanh(u + 0.5), []),
    "Heaviside(x - 1/3)": (lambda u: float(u > 1 / 3), [1 / 3]),
    "Max(-1, Min(x, 2))": (lambda u: max(-1, min(u, 2)), [-1, 2]),
    "x if x > 0 else exp(x) - 1": (lambda u: u if u > 0 else math.expm1(u), []),
    "sqrt(Max(x, 0))": (lambda u: math.sqrt(max(u, 0)), []),
}


def normal_mean(function, sd, edges):
    ends = np.unique(np.clip([-14, 0, 14, *np.divide([*edges, -20, 20], sd)], -14, 14))
    parts = (
        integrate.quad(lambda z: function(sd * z) * math.exp(-z * z / 2), *span, (), 1, 0, 2e-14)[0]
        for span in itertools.pairwise(ends)
    )
    return sum(parts) / math.sqrt(2 * math.pi)


@pytest.mark.parametrize("text", FUNCTIONS)
def test_the_mean_and_the_gain_are_their_integrals(text):
    phi, edges = FUNCTIONS[text]
    variances = np.array([[0, 0.011, 0.7], [1, 13, 4e4]])
    mean, gain = means.mean(parse(text), variances), means.gain(parse(text), variances)
    assert mean.shape == gain.shape == variances.shape
    assert mean[0, 0] == pytest.approx(phi(0), abs=1e-15)
    assert np.isfinite(gain[0, 0])
    for at in list(np.ndindex(variances.shape))[1:]:
        sd = math.sqrt(variances[at])
        allowed = 1e-12 * math.sqrt(normal_mean(lambda u: phi(u) ** 2, sd, edges))
        assert abs(mean[at] - normal_mean(phi, sd, edges)) < allowed
        assert abs(gain[at] * sd - normal_mean(lambda u: u * phi(u), sd, edges) / sd) < allowed


@pytest.mark.parametrize("variances", [np.zeros(3), np.zeros((0, 2)), np.array(3, np.float32)])
def test_any_array_of_variances_is_taken(variances):
    found = means.mean(parse("cos(x)"), variances)
    assert (found.shape, found.dtype) == (variances.shape, np.float64)
    np.testing.assert_allclose(found, np.exp(-variances.astype(float) / 2), rtol=1e-13)


def test_a_mean_that_cannot_be_resolved_warns():
    with pytest.warns(AccuracyWarning, match="may be off by"):
        means.mean(parse("cos(x)"), np.array([1e12]))


@pytest.mark.parametrize("text", ["relu", "elu"])
@pytest.mark.parametrize("expectation", [means.mean, means.gain])
def test_variances_on_a_gpu_give_the_same_values_there(cupy, expectation, text):
    variances = np.array([[0, 0.7], [1, 13]])
    found = expectation(parse(text), cupy.asarray(variances)).get()
    np.testing.assert_allclose(found, expectation(parse(text), variances), rtol=1e-13)

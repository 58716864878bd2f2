"""E[phi(u) psi(v)] for two functions, against integrals that share no code with the kernels."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate
from scipy.special import ndtr

from widelimit import AccuracyWarning
from widelimit.kernels.expectations import cross
from widelimit.kernels.model.functions.expressions import parse

pytestmark = pytest.mark.filterwarnings("error::widelimit.AccuracyWarning")

# Each expression, its values, and where it has kinks or jumps.
FIRSTS = {
    "tanh(x + 1/2)": (lambda u: math.tanh(u + 0.5), []),
    "x if x > 0 else exp(x) - 1": (lambda u: u if u > 0 else math.expm1(u), []),
    "Max(-1, Min(x, 2))": (lambda u: max(-1, min(u, 2)), [-1, 2]),
    "sign(x - 1/3)": (lambda u: math.copysign(1, u - 1 / 3), [1 / 3]),
    "sqrt(Max(x, 0))": (lambda u: math.sqrt(max(u, 0)), []),  # left to quadrature near +-1
}


def relu_mean(mean, sd):
    if sd == 0:
        return max(mean, 0)
    return mean * ndtr(mean / sd) + sd * math.exp(-((mean / sd) ** 2) / 2) / math.sqrt(2 * math.pi)


# Each expression, its mean under N(mean, sd^2), and its edge.
SECONDS = {
    "Max(x, 0)": (relu_mean, 0),
    "1 if x > -1/2 else 0": (lambda mean, sd: ndtr((mean + 0.5) / (sd or 1e-300)), -0.5),
}


def normal_mean(function, cuts):
    ends = np.unique(np.clip([-14, 0, 14, *cuts], -14, 14))
    parts = (
        integrate.quad(lambda z: function(z) * math.exp(-z * z / 2), *span, (), 1, 1e-14, 1e-13)[0]
        for span in itertools.pairwise(ends)
    )
    return sum(parts) / math.sqrt(2 * math.pi)


def integral(first, second, k11, c, k22):
    """The expectation, and sqrt(E phi^2 E psi^2)."""
    (phi, edges), (smoothed, edge) = FIRSTS[first], SECONDS[second]
    a, b, sine = math.sqrt(k11), math.sqrt(k22), math.sqrt((1 - c) * (1 + c))
    own = [each / (a or 1) for each in edges]
    bends = [(edge / (b or 1) + n * sine) / (c or 1) for n in (-8, 0, 8)]
    value = normal_mean(lambda z: phi(a * z) * smoothed(b * c * z, b * sine), own + bends)
    first_square = normal_mean(lambda z: phi(a * z) ** 2, own)
    second_square = normal_mean(lambda z: smoothed(b * z, 0) ** 2, [edge / (b or 1)])
    return value, math.sqrt(first_square * second_square)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FIRSTS, SECONDS)))
def test_the_expectation_is_its_integral_at_every_correlation(first, second):
    k11, k22 = np.array([0, 0.03, 2.7])[:, None], np.array([0, 0.6, 30])
    c = np.array([-1, -0.9999, -0.4, 0, 0.8, 0.995, 1 - 1e-7, 1])[:, None, None]
    k12 = c * np.sqrt(k11 * k22)
    found = cross.expectation(parse(first), parse(second), k11, k12, k22)
    mirrored = cross.expectation(parse(second), parse(first), k22, k12, k11)
    assert found.shape == (8, 3, 3)
    for m, p, q in np.ndindex(found.shape):
        value, scale = integral(first, second, k11[p, 0], c[m, 0, 0], k22[q])
        assert abs(found[m, p, q] - value) <= 1e-10 * scale
        assert abs(mirrored[m, p, q] - value) <= 1e-10 * scale


def test_equal_units_are_not_parted_by_rounding():
    """With two jumps at one place, a correlation of 1 - eps would cost half the digits."""
    q = np.linspace(0.1, 9, 50)
    found = cross.expectation(parse("sign(x)"), parse("Heaviside(x)"), q, q, q)
    np.testing.assert_allclose(found, 0.5, rtol=1e-13)


def test_blank_inputs_give_the_product_at_zero():
    zeros = np.zeros((2, 1))
    found = cross.expectation(parse("cos(x) + 1"), parse("Max(x, 3)"), zeros, zeros, zeros.T)
    np.testing.assert_array_equal(found, np.full((2, 2), 6))


def test_what_cannot_be_resolved_warns():
    q = np.array([1e12])
    with pytest.warns(AccuracyWarning, match="may be off by"):
        cross.expectation(parse("cos(x)"), parse("Max(x, 0)"), q, q / 2, q)


def test_covariances_on_a_gpu_give_the_same_values_there(cupy):
    functions = parse("relu"), parse("erf")
    covariances = np.array([[0, 1], [0, 0.5], [2, 2]])
    found = cross.expectation(*functions, *map(cupy.asarray, covariances)).get()
    np.testing.assert_array_equal(found, cross.expectation(*functions, *covariances))

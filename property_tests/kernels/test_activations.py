import itertools
import math
import re

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special

import widelimit as wl

from helpers import fcn

# Written out again, so that a slip in the catalogue cannot hide on both sides.
FUNCTIONS = {
    "relu": lambda x: max(x, 0),
    "erf": math.erf,
    "leaky_relu": lambda x: max(x, x / 100),
    "abs": abs,
    "gelu": lambda x: x * special.ndtr(x),
    "sin": math.sin,
    "cos": math.cos,
    "gaussian": lambda x: math.exp(-x * x),
    "tanh": math.tanh,
    "sigmoid": special.expit,
    "softplus": lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))),
    "silu": lambda x: x * special.expit(x),
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "selu": lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * math.expm1(x)),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
}
NO_CLOSED_FORM = ["tanh", "sigmoid", "softplus", "silu", "elu", "selu", "hard_tanh", "mish"]


def pair(k11, k22, correlation):
    """Two vectors whose input kernel has these variances and this correlation."""
    sine = math.sqrt((1 - correlation) * (1 + correlation))
    return np.sqrt([[2 * k11], [2 * k22]]) * [[1, 0], [correlation, sine]]


def by_quadrature(phi, k11, k22, correlation):
    """In polar coordinates, where a kink at 0 lies along fixed angles."""
    angle = math.acos(correlation)

    def along(alpha):
        a, b = math.sqrt(k11) * math.cos(alpha), math.sqrt(k22) * math.cos(alpha - angle)

        def integrand(r):
            return r * math.exp(-r * r / 2) * phi(a * r) * phi(b * r)

        return integrate.quad(integrand, 0, 12, epsabs=1e-13, epsrel=1e-12)[0]

    kinks = [
        (start + turn * math.pi / 2) % (2 * math.pi) for start in (0, angle) for turn in (1, 3)
    ]
    edges = sorted({0, *kinks, 2 * math.pi})
    pieces = itertools.pairwise(edges)
    return sum(integrate.quad(along, *ends, epsabs=1e-12)[0] for ends in pieces) / (2 * math.pi)


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=settings().max_examples // 6)
@given(st.floats(0.01, 9), st.floats(0.01, 9), st.floats(-1, 1))
def test_kernel_maps_against_adaptive_quadrature(name, k11, k22, correlation):
    kernel = wl.nngp(fcn(name), pair(k11, k22, correlation), backend="numpy")
    expected = by_quadrature(FUNCTIONS[name], k11, k22, correlation)
    assert kernel[0, 1] == pytest.approx(expected, abs=1e-10 * max(kernel.max(), 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*NO_CLOSED_FORM, "x*Min(Max(x + 3, 0), 6)/6", "relu(x) + cos(x)"])
@pytest.mark.thinned
def test_series_hold_at_every_variance_and_correlation(name, backend):
    variances, angles = [1e-6, 0.3, 7, 100], np.array([0, 1e-4, 0.03, 1.2, np.pi - 0.01, np.pi])
    x = np.vstack([np.sqrt(2 * v) * np.c_[np.cos(angles), np.sin(angles)] for v in variances])
    kernel, inputs, derivation = (
        wl.nngp(fcn(name), x, backend=backend),
        x @ x.T / 2,
        wl.derive(name),
    )
    for i in range(0, len(x), len(angles)):
        for j in range(i, len(x)):
            expected = derivation.quadrature(inputs[i, i], inputs[i, j], inputs[j, j]).value
            assert abs(kernel[i, j] - expected) < 1e-9 * math.sqrt(kernel[i, i] * kernel[j, j])


def test_tanh_at_large_variance(backend):
    kernel = wl.nngp(fcn("tanh"), [[1], [3]], backend=backend)
    assert np.diag(kernel) == pytest.approx([0.39429449, 0.74516671], abs=5e-9)


def test_hard_tanh_against_its_formula_on_the_diagonal():
    sd = np.array([0.2, 1, 10])
    inside = special.erf(1 / sd / math.sqrt(2))
    expected = 1 - inside + sd**2 * inside - sd * math.sqrt(2 / math.pi) * np.exp(-0.5 / sd**2)
    assert np.diag(wl.nngp(fcn("hard_tanh"), sd[:, None])) == pytest.approx(expected, rel=1e-11)


def test_an_error_that_is_too_large_is_warned_of_and_covers_the_truth():
    with pytest.warns(wl.AccuracyWarning, match=r"layer 1\.2 \(activation") as caught:
        kernel = wl.nngp(fcn("sqrt(abs(x))"), [[1.0], [-1.0]], backend="numpy")
    estimate = float(re.search(r"off by (\S+)", str(caught[0].message))[1])
    errors = abs(kernel[0] / math.sqrt(2 / math.pi) - 1)
    assert errors[0] < 1e-12
    assert 1e-9 < errors[1] < 2 * estimate


def test_a_variance_beyond_both_routes_still_has_the_right_diagonal():
    kernel = wl.nngp(fcn("gaussian"), [[1e100]], backend="numpy")
    assert kernel.item() == pytest.approx(0.5e-100, rel=1e-12, abs=0)


@pytest.mark.parametrize(("name", "power", "factor"), [("sin", 1, 1), ("1 - cos(x)", 2, 0.75)])
def test_a_closed_form_that_cancels_gives_way_to_the_series(name, power, factor):
    variance = 1e-11 ** (1 / power)
    exact = wl.derive(name).closed_form.subs(
        dict.fromkeys(wl.derive(name).symbols, sp.Rational(variance))
    )
    assert float(exact.evalf(30)) == pytest.approx(factor * variance**power, rel=1e-4)
    kernel = wl.nngp(fcn(name), [[math.sqrt(variance)]], backend="numpy")
    assert kernel.item() == pytest.approx(float(exact.evalf(30)), rel=1e-9, abs=0)


@pytest.mark.parametrize("name", ["relu", "erf", "abs", "gelu", "sin", "gaussian", "relu(x)**2"])
def test_the_ntk_uses_the_derivative_of_the_closed_form(name):
    derivation, x = wl.derive(name), pair(0.7, 1.8, -0.4)
    k = x @ x.T / 2
    at = dict(zip(derivation.symbols, (k[0, 0], k[0, 1], k[1, 1]), strict=True))
    slope = float(derivation.closed_form.diff(derivation.symbols[1]).subs(at))
    assert (wl.ntk(fcn(name), x) - wl.nngp(fcn(name), x))[0, 1] == pytest.approx(
        slope * k[0, 1], rel=1e-12
    )

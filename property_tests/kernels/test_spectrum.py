import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.verify.checks.strategies import networks_with_inputs

mp = mpmath.MPContext()
mp.dps = 30


def shallow(activation, weight_var=1):
    return wl.Network(wl.Dense(weight_var=weight_var), wl.Activation(activation))


def deep(activation, depth=3):
    dense = wl.Dense(weight_var=1.7, bias_var=0.1)
    return wl.Network(dense, wl.Repeat(depth, wl.Activation(activation), dense))


def of_relu(d, k):
    """A unit is |w| max(c, 0) sqrt(d), so an eigenvalue is d times the square of that of max(c, 0).

    That is a moment of a Gegenbauer polynomial over [0, 1], which gamma functions give.
    """
    half = mp.mpf(d) / 2
    root = mp.gamma(half) / 4 * mp.rgamma(1.5 - k / 2) * mp.rgamma(half + (k + 1) / 2)
    return float(d * root**2)


def of_exponential(d, k, q):
    """E exp(u) exp(v) = exp(q + q c), whose eigenvalues are Bessel functions."""
    q = mp.mpf(q)
    order = mp.mpf(d) / 2 - 1
    return float(mp.exp(q) * mp.gamma(order + 1) * (2 / q) ** order * mp.besseli(k + order, q))


@pytest.mark.parametrize(("d", "degrees"), [(2, 60), (3, 100), (10, 120), (784, 40), (10**6, 20)])
def test_relu_in_any_dimension(d, degrees):
    found = wl.spectrum(shallow("relu"), d, degrees)
    true = np.array([of_relu(d, k) for k in range(degrees)])
    assert found.eigenvalues == pytest.approx(true, rel=1e-12, abs=0)
    assert np.array_equal(found.resolved, true > 0)
    assert np.all(np.abs(found.eigenvalues - true) <= found.errors + 2e-16 * true)


@pytest.mark.parametrize("d", [2, 3, 784])
def test_tiny_eigenvalues_are_right_or_given_as_zero(d):
    found = wl.spectrum(shallow("exp", 0.5), d, 50)
    true = np.array([of_exponential(d, k, 0.5) for k in range(50)])
    large = true * found.multiplicities > 1e-40 * found.trace
    assert found.eigenvalues[large] == pytest.approx(true[large], rel=1e-12, abs=0)
    assert np.all(np.abs(found.eigenvalues - true) <= found.errors + 2e-16 * true)
    assert large.sum() >= 25
    assert not found.eigenvalues[~found.resolved].any()
    assert not found.resolved[-1]


@pytest.mark.parametrize(
    ("activation", "d", "kind"),
    [("erf", 2, "ntk"), ("erf", 784, "ntk"), ("relu", 3, "ntk"), ("relu", 784, "nngp")],
)
def test_series_give_the_spectrum_of_a_closed_form(activation, d, kind):
    """With a term that is too small to matter, the activation has no closed form."""
    true = wl.spectrum(deep(activation, 2), d, 14, kernel=kind)
    found = wl.spectrum(deep(f"{activation}(x) + 1e-25*tanh(x)", 2), d, 14, kernel=kind)
    assert found.resolved.all()
    assert np.all(np.abs(found.eigenvalues - true.eigenvalues) <= found.errors)


def test_an_odd_series_has_no_even_degrees():
    found = wl.spectrum(shallow("tanh"), 784)
    assert np.array_equal(found.resolved, found.degrees % 2 == 1)
    assert not found.eigenvalues[::2].any()


def test_what_quadrature_cannot_resolve_warns():
    """Near correlation 1 the sum is too long, and the quadrature there is in floats."""
    with pytest.warns(wl.AccuracyWarning, match="cannot resolve"):
        found = wl.spectrum(shallow("relu(x) + 1e-25*tanh(x)"), 10, 300)
    true = np.array([of_relu(10, k) for k in range(300)])
    assert np.all(np.abs(found.eigenvalues - true) <= found.errors)
    assert found.resolved[:20:2].all()


@settings(max_examples=settings().max_examples // 6)
@given(
    networks_with_inputs(extras="all", axes=[0], activations=["relu", "erf", "sin"]),
    st.sampled_from([2, 3, 17, 784]),
)
def test_the_ntk_is_above_zero_and_within_its_trace(problem, d):
    net, _ = problem
    found = wl.spectrum(net, d, 6, kernel="ntk")
    diagonal = wl.ntk(net, np.ones((1, d)), backend="numpy")[0, 0]
    assert found.trace + found.nugget == pytest.approx(diagonal, rel=1e-7)
    assert found.eigenvalues.min() >= 0
    assert found.shares.sum() <= 1 + 1e-12


def test_a_polynomial_has_its_whole_trace_in_a_few_degrees():
    found = wl.spectrum(deep("x + x^2", 2), 7, 8)
    assert found.resolved.tolist() == [True] * 5 + [False] * 3
    diagonal = wl.nngp(deep("x + x^2", 2), np.ones((1, 7)), backend="numpy")[0, 0]
    assert found.eigenvalues @ found.multiplicities == pytest.approx(diagonal, rel=1e-13)


def test_dropout_adds_a_nugget_and_no_eigenvalue():
    found = wl.spectrum(wl.Network(wl.Dense(), wl.Dropout(0.2), wl.Dense()), 4, 3)
    assert found.eigenvalues.tolist() == [0, 0.25, 0]
    assert (found.trace, found.nugget) == (1, 0.25)
    assert "Dropout adds 0.25" in repr(found)


def test_a_kernel_that_is_constant_or_zero():
    constant = wl.spectrum(wl.Network(wl.Dense(weight_var=0, bias_var=2)), 3, 3)
    assert constant.eigenvalues.tolist() == [2, 0, 0]
    zero = wl.spectrum(shallow("relu", 0), 3, 3)
    assert not zero.eigenvalues.any()
    assert zero.plot().axes


def test_jumps_in_a_row():
    """The kernel is 1 - (1 - c)^(1/8) near 1. On the circle the eigenvalues are a cosine series."""
    net = wl.Network(wl.Repeat(3, wl.Dense(), wl.Activation("sign")))

    def kernel(angle):
        return 1 - 2 * mp.acos(1 - 2 * mp.acos(1 - 2 * angle / mp.pi) / mp.pi) / mp.pi

    true = mp.quad(lambda angle: kernel(angle) * mp.cos(5 * angle), [0, 1, 2, mp.pi]) / mp.pi
    assert wl.spectrum(net, 2, 6).eigenvalues[5] == pytest.approx(float(true), rel=1e-12)


def test_a_closed_form_that_cancels():
    """At a tiny variance q, 1 - cos(x) is x^2 / 2, whose kernel is q^2 (1 + 2 c^2) / 4."""
    found = wl.spectrum(shallow("1 - cos(x)", 1e-80), 2, 3)
    assert found.eigenvalues == pytest.approx([1e-160 / 2, 0, 1e-160 / 8], rel=1e-12, abs=0)


def test_multiplicities():
    assert wl.spectrum(shallow("x"), 2, 4).multiplicities.tolist() == [1, 2, 2, 2]
    assert wl.spectrum(shallow("x"), 784, 1).multiplicities.tolist() == [1]
    many = wl.spectrum(shallow("x"), 784).multiplicities
    assert many[19] == float(Fraction(2 * 19 + 782, 19) * math.comb(19 + 781, 18))


def test_spectra_share_a_plot():
    first, second = (wl.spectrum(shallow("relu"), 3, kernel=kind) for kind in ("nngp", "ntk"))
    figure = first.plot()
    (axes,) = figure.axes
    assert second.plot(axes, label="$") is figure
    drawn = [line.get_xdata().tolist() for line in axes.lines if len(line.get_xdata())]
    assert drawn[0] == [0, 1, *range(2, 20, 2)]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["NNGP, d = 3", "$"]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("net", "arguments", "message"),
    [
        (shallow("relu"), (1,), "dimension"),
        (shallow("relu"), (2.5,), "dimension"),
        (shallow("relu"), (3, 0), "degrees"),
        (shallow("relu"), (3, 10**4), "degrees"),
        (shallow("relu"), (784, 1000), "degrees=2.. or fewer"),
        (shallow("relu", sp.Symbol("w")), (3,), "net.bind"),
        (shallow("relu", 1e-290), (784,), "underflows"),
        (deep("exp", 6), (3,), "overflows"),
        (wl.Network(wl.Conv([2]), wl.Flatten()), (3,), "needs pixels"),
    ],
)
def test_refusals(net, arguments, message):
    with pytest.raises(wl.InputError, match=message):
        wl.spectrum(net, *arguments)

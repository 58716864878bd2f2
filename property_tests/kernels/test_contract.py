"""The search for silent errors: a number is right to its promise, or warns, or is refused."""

import contextlib
import math
import warnings
from unittest import mock

import mpmath
import numpy as np
import pytest
import sympy as sp
from hypothesis import event, given, reject, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.expectations import activation_maps, guards
from widelimit.kernels.model.functions.expressions import parse
from widelimit.kernels.runtime import fitting, probe

import referee
from helpers import fcn

PROMISES = {(wl.nngp, "float64"): 1e-9, (wl.ntk, "float64"): 1e-7}
PROMISES |= {(wl.nngp, "float32"): 1e-4, (wl.ntk, "float32"): 1e-4}

_SMOOTH = "tanh erf erfc sin cos exp atan asinh sinh cosh gelu gaussian sigmoid softplus silu mish"
_KINKED = "relu abs sign step elu hard_tanh"
_OF_ONE = [f"{name}({{0}})" for name in f"{_SMOOTH} {_KINKED}".split()] + [
    *("({0})**2", "({0})**3", "sqrt(abs({0}))", "sqrt(1 + ({0})**2)", "log(1 + abs({0}))"),
    *("1/(1 + ({0})**2)", "log(cosh({0}))", "(exp({0}) - 1)", "(1 - cos({0}))"),
    *("exp({0})/(1 + exp({0}))", "(exp({0}) - exp(-({0})))/(exp({0}) + exp(-({0})))"),
    *("Min(Max({0}, 0), 6)", "Max(0, 1 - abs({0}))", "(1 if abs({0}) < 1 else 0)"),
]
_OF_TWO = [
    *("({0} + {1})", "({0} - {1})", "({0})*({1})", "({0})/(2 + abs({1}))", "({0} + 0.001*{1})"),
    *("Max({0}, {1})", "Min({0}, {1})", "({0} if x >= 0 else {1})"),
]
_arguments = st.just("x") | st.builds(
    "({}*(x - {}))".format,
    st.sampled_from([1, 2, 0.01, 0.3, 30, 250]),
    st.sampled_from([0, 1, -1, 0.705, -0.02, 3, 20]),
)


def _applied(parts):
    return st.builds(str.format, st.sampled_from(_OF_ONE), parts)


def _combined(parts):
    return _applied(parts) | st.builds(str.format, st.sampled_from(_OF_TWO), parts, parts)


_simple = _applied(_arguments)
expressions = _simple | _combined(_simple | _arguments) | _combined(_combined(_simple | _arguments))
variances = st.builds(
    lambda digits, decade: digits * 10.0**decade,
    st.floats(1, 10),
    st.integers(-2, 1) | st.integers(-12, 8) | st.integers(-30, 24),
)
correlations = st.floats(-1, 1) | st.builds(
    lambda sign, decade: sign * (1 - 10.0**-decade), st.sampled_from([1, -1]), st.integers(1, 18)
)


@st.composite
def pairs(draw):
    first, c = draw(variances), draw(correlations)
    second = draw(st.just(first) | st.floats(0.1, 10).map(first.__mul__) | variances)
    directions = [[1, 0], [c, math.sqrt((1 - c) * (1 + c))]]
    return np.sqrt([[2 * first], [2 * second]]) * directions


@contextlib.contextmanager
def unless_excused():
    """Ends the example at a warning, a refusal, or a value that the referee cannot give."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", wl.AccuracyWarning)
        try:
            yield
            event("outcome", "checked")
        except wl.AccuracyWarning:
            event("outcome", "warned")
        except wl.InputError:
            event("outcome", "refused")
        except referee.TooHardError:
            reject()


def assert_within(found, true, scale, promise):
    if min(np.diag(scale)) < 1e-280:  # such a variance may be taken as 0
        raise referee.TooHardError
    errors = (abs(found.astype(float) - true) / scale).astype(float)
    assert errors.max() <= promise, (found, true.astype(float))


def diagonal_scale(kernel):
    norms = np.array([referee.mp.sqrt(each) for each in np.diag(kernel)])
    return np.outer(norms, norms)


def hold_kernel(text, x, function, dtype, backend="numpy"):
    found = function(fcn(text), x, dtype=dtype, backend=backend, progress=False)
    phi, places = referee.function_of(text), referee.places_in(text)
    true = referee.kernel(phi, x, places)
    if function is wl.ntk:
        true += x @ x.T / 2 * referee.kernel(referee.slope_of(phi), x, places)
    assert_within(found, true, diagonal_scale(true), PROMISES[function, dtype])


few = settings(max_examples=settings().max_examples // 5)


@settings(max_examples=settings().max_examples // 2)
@given(expressions, pairs(), st.sampled_from(list(PROMISES)))
def test_kernels(text, x, kind):
    with unless_excused():
        hold_kernel(text, x, *kind)


@few
@given(_simple, pairs(), st.sampled_from(list(PROMISES)))
def test_compiled_kernels(text, x, kind):
    with unless_excused():
        hold_kernel(text, x, *kind, backend="numba")


@few
@given(_applied(st.just("x") | _applied(st.just("x"))), pairs(), st.sampled_from(list(PROMISES)))
def test_kernels_of_long_jobs(text, x, kind):
    with unless_excused(), mock.patch.object(fitting, "_is_long", return_value=True):
        hold_kernel(text, x, *kind)


@given(
    st.sampled_from(list(referee.MAPS)),
    st.integers(2, 40),
    st.floats(0.3, 9),
    st.just(0) | st.floats(1e-3, 3),
    pairs(),
    st.sampled_from(list(PROMISES)),
)
def test_deep_kernels(name, depth, weight_var, bias_var, x, kind):
    """The errors of the layers add."""
    (function, dtype), net = kind, fcn(name, depth, weight_var=weight_var, bias_var=bias_var)
    with unless_excused():
        found = function(net, x, dtype=dtype, backend="numpy", progress=False)
        true = referee.deep_kernel(name, x, depth, weight_var, bias_var, tangent=function is wl.ntk)
        assert_within(found, true, diagonal_scale(true), depth * PROMISES[kind])


@few
@given(expressions, pairs())
def test_derivations(text, x):
    k = x @ x.T / 2
    phi, places = referee.function_of(text), referee.places_in(text)
    with unless_excused():
        derivation = wl.derive(text)
        found = derivation.quadrature(k[0, 0], k[0, 1], k[1, 1])
        sides = [referee.Amplitude(phi, variance, places) for variance in np.diag(k).tolist()]
        scale = referee.mp.sqrt(sides[0].mean_square * sides[1].mean_square)
        c = referee.mp.mpf(k[0, 1]) / referee.mp.sqrt(referee.mp.mpf(k[0, 0]) * k[1, 1])
        true = scale * referee.correlation(*sides, c)
        assert abs(found.value - true) <= 2 * found.error + 1e-11 * scale + 1e-140
        if derivation.closed_form is not None and abs(c) < 1:
            at = dict(zip(derivation.symbols, k.ravel()[[0, 1, 3]].tolist(), strict=True))
            exact = {name: referee.mp.mpf(value) for name, value in at.items()}
            assert abs(_evaluated(derivation.closed_form, exact) - true) <= 1e-9 * scale


def _evaluated(form, point):
    with mpmath.workdps(400):
        return referee.mp.mpf(
            mpmath.re(sp.lambdify(list(point), form, "mpmath")(*map(mpmath.mpf, point.values())))
        )


@few
@given(expressions, pairs())
def test_the_variance_at_finite_width(text, x):
    """One hidden layer has no bias, and its variance is that of phi(u) phi(v)."""
    phi, places = referee.function_of(text), referee.places_in(text)
    with unless_excused():
        found = wl.finite_width(fcn(text), x, progress=False)
        second, fourth = (referee.kernel(f, x, places) for f in (phi, lambda u: phi(u) ** 2))
        assert_within(found.kernel, second, diagonal_scale(second), 1e-5)
        assert_within(found.variance, fourth - second**2, diagonal_scale(fourth), 1e-5)


@few
@given(expressions, variances)
def test_critical_points(text, q):
    phi, places = referee.function_of(text), referee.places_in(text)
    with unless_excused():
        point = wl.critical_point(text, q)
        value, slope = (
            referee.Amplitude(f, q, places).mean_square for f in (phi, referee.slope_of(phi))
        )
        assert point.weight_var * slope == pytest.approx(1, rel=1e-6)
        assert point.bias_var + point.weight_var * value == pytest.approx(q, rel=2e-6, abs=0)


@few
@given(expressions, variances, st.just(0) | variances)
def test_fixed_points(text, weight_var, bias_var):
    """q* is fixed, and the layers lead toward it from the start and from half-way."""
    phi, places = referee.function_of(text), referee.places_in(text)

    def after(q):
        return bias_var + weight_var * referee.Amplitude(phi, q, places).mean_square

    with unless_excused():
        q = wl.fixed_point(text, weight_var=weight_var, bias_var=bias_var).variance
        if 0 < q < math.inf:
            assert after(q) / q == pytest.approx(1, rel=1e-6)
            return
        reached = 1
        for _ in range(6):
            reached, before = after(reached), reached
            if not 1e-30 < reached < 1e30:
                return
        assert reached >= before * (1 - 1e-9) if q else reached <= before * (1 + 1e-9)


@pytest.mark.parametrize(
    ("module", "name", "planted", "text", "scale"),
    [
        (guards, "steps", lambda function: (), "Max(x - 1, 0)", [[0.1], [0.1]]),
        (probe, "_changes", lambda *_: np.zeros((2, 2)), "Min(Max(x, 0), 6)", [[1e9], [2e9]]),
    ],
)
def test_the_search_catches_a_planted_bug(monkeypatch, module, name, planted, text, scale):
    monkeypatch.setattr(activation_maps, "_choose", activation_maps._choose.__wrapped__)
    monkeypatch.setattr(module, name, planted)
    if module is guards:
        monkeypatch.setattr(probe, "_changes", lambda *_: np.zeros((2, 2)))
    with pytest.raises(AssertionError):
        hold_kernel(text, np.array([[1, 0], [0.6, 0.8]]) * scale, wl.nngp, "float64")


_TOKENS = "x 0 1 2 0.5 1e30 1e-30 pi E + - * / ** ^ ( ) , < >= & | if else True Max( Piecewise(("
_tokens = st.sampled_from(
    [*_TOKENS.split(), *(f"{name}(" for name in f"{_SMOOTH} {_KINKED}".split())]
)
_atoms = st.sampled_from(["x", "x", "0", "1", "-1", "2", "0.5", "1e-30", "1e30", "pi", "-x"])
_ANY = [*_OF_TWO, "({0})/({1})", "({0})**({1})", "({0} if {1} > 0 else 1)", "Heaviside({0}, {1})"]
_ANY += [*_OF_ONE, "log({0})", "sqrt({0})", "tan({0})", "Piecewise(({0}, ({1} < 1) | (x > 2)))"]
_well_formed = st.recursive(
    _atoms, lambda parts: st.builds(str.format, st.sampled_from(_ANY), parts, parts), max_leaves=6
)


@settings(max_examples=4 * settings().max_examples)
@given(st.text() | st.lists(_tokens, max_size=12).map(" ".join) | _well_formed)
def test_any_text_is_an_activation_or_is_refused(text):
    with contextlib.suppress(wl.InputError):
        layer = wl.Activation(expr=text)
        net = wl.Network(wl.Dense(), layer)
        assert wl.Network.from_dict(net.to_dict()) == net
        assert parse(layer.expr).free_symbols <= parse("x").free_symbols
        event("outcome", "read")

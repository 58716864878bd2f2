"""Closed forms with parameters, and with pieces that meet away from 0."""

import functools
import math
import warnings

import mpmath
import numpy as np
import pytest
import sympy as sp
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.expectations import cases, closed_form, cross_forms, regions
from widelimit.kernels.model.functions import normal
from widelimit.kernels.model.functions.expressions import parse
from widelimit.kernels.support.formulas.rules import k11, k12, k22

from helpers import fcn

a, b, c, w = sp.symbols("a b c w", real=True)
numbers = st.integers(-300, 300).map(lambda n: n / 100)
FAMILIES = {
    "sin(w*x + b)": {"w": numbers, "b": numbers},
    "exp(a*x**2)": {"a": numbers.map(lambda n: -abs(n))},
    "Max(x, a*x)": {"a": numbers},
    "x*(1 + erf(a*x))/2": {"a": numbers},
    "erf(a*x + b)": {"a": numbers, "b": numbers},
    "Max(x - b, 0)": {"b": numbers},
    "Min(Max(x, 0), c)": {"c": numbers.map(abs)},
    "Max(-c, Min(x, c))": {"c": numbers.map(abs)},
    "x if x > 0 else a*(exp(x) - 1)": {"a": numbers},
    "Min(Max(x, 0), 6)": {},
    "hard_tanh": {},
    "selu": {},
}
# Squares, so that a correlation of +-1 is exact.
variances = st.sampled_from([2.0**-26, 2.0**-6, 0.25, 0.5625, 1, 2.25, 9, 64, 2.0**14])
correlations = st.sampled_from([-1, 0, 1, 1 - 2.0**-40, 2.0**-40 - 1]) | st.floats(-1, 1, width=16)


@functools.cache
def derived(text):
    return wl.derive(text, list(FAMILIES[text]))


def run(source):
    module = {}
    exec(source, module)
    return module["expectation"]


def assert_matches_quadrature(derivation, first, correlation, second, values):
    point = first, correlation * math.sqrt(first) * math.sqrt(second), second
    for slope in (False, True):
        integral = functools.partial(derivation.quadrature, values=values, slope=slope)
        scale = math.prod(math.sqrt(integral(q, q, q).value) for q in (first, second))
        found = derivation.evaluate(*point, values, slope=slope)
        assert found == pytest.approx(integral(*point).value, rel=0, abs=1e-10 * scale + 1e-150)


@pytest.mark.parametrize("text", FAMILIES)
@settings(max_examples=settings().max_examples // 6)
@given(first=variances, correlation=correlations, second=variances, data=st.data())
def test_both_forms_match_quadrature(text, first, correlation, second, data):
    values = data.draw(st.fixed_dictionaries(FAMILIES[text]))
    assume("sin" not in text or max(first, second) < 100)  # or quadrature takes seconds
    assert_matches_quadrature(derived(text), first, correlation, second, values)


@pytest.mark.parametrize("text", ["Min(Max(x, 0), 6)", "hard_tanh", "selu"])
@pytest.mark.parametrize("correlation", [-1, 0, 1])
@pytest.mark.parametrize("variances", [(2.0**-26, 2.0**-26), (2.0**14, 2.0**14), (0.25, 64)])
def test_the_ends_of_the_range(text, correlation, variances):
    assert_matches_quadrature(derived(text), variances[0], correlation, variances[1], {})


@pytest.mark.parametrize("text", ["Max(x - b, 0)", "hard_tanh", "Min(Max(x, 0), 6)"])
@pytest.mark.parametrize("q", [0.7, 1.3, 29.0])
def test_equal_variances_whose_roots_are_rounded(text, q):
    derivation, values = derived(text), dict.fromkeys(FAMILIES[text], -0.4)
    for point in ((q, q, q), (q, -q, q), (q, 2 * q, 4 * q)):
        expected = pytest.approx(derivation.quadrature(*point, values).value, abs=1e-12)
        assert derivation.evaluate(*point, values) == expected
        assert run(derivation.code())(*point, **values) == expected


def test_sympy_itself_evaluates_a_form_at_correlation_one():
    derivation = derived("Max(x - b, 0)")
    found = derivation.closed_form.subs({k11: 1, k12: 1, k22: 1, b: 1})
    second_moment = 2 * mpmath.ncdf(-1) - mpmath.npdf(1)  # of the excess over 1
    assert float(found) == pytest.approx(float(second_moment), rel=1e-14)
    at_rest = sp.lambdify([k11, k12, k22, b], derivation.slope_form)(1.0, 0.0, 4.0, 1.0)
    assert at_rest == pytest.approx(float(mpmath.ncdf(-1) * mpmath.ncdf(-0.5)), rel=1e-13)


@pytest.mark.parametrize("text", ["Max(x - b, 0)", "erf(a*x + b)", "selu"])
def test_the_slope_form_is_the_derivative_in_the_covariance(text):
    derivation = derived(text)
    difference = derivation.closed_form.diff(k12) - derivation.slope_form
    assert abs(difference.subs({k11: 0.7, k12: -0.4, k22: 1.9, a: 1.2, b: 0.3}).evalf()) < 1e-13


@pytest.mark.parametrize(
    ("text", "options", "conditions"),
    [
        ("sin(a*x)", {}, ()),
        ("Max(x, a*x)", {}, ()),
        ("Abs(a*x)", {}, ()),
        ("exp(a*x**2)", {}, (a <= 0,)),
        ("exp(-x**2/a**2)", {}, (sp.Ne(a, 0),)),
        ("sign(a*x)", {}, (sp.Ne(a, 0),)),
        ("sqrt(a)*x", {}, (a >= 0,)),
        ("Min(Max(x, 0), a)", {}, (a >= 0,)),
        ("Min(Max(x, 0), a)", {"assume": "a < 0"}, (a <= 0,)),
        ("Max(a*x, 0) + relu(x)", {}, (a >= 0,)),
        ("Max(a*x, 0) + relu(x)", {"assume": a < -1000}, (a <= 0,)),
    ],
)
def test_the_conditions(text, options, conditions):
    derivation = wl.derive(text, ["a"], **options)
    assert derivation.closed_form is not None
    assert derivation.conditions == conditions
    assert ("holds if" if conditions else "all values of a") in repr(derivation)
    assert ("holds if" if conditions else "all values of") in derivation.latex()


@settings(max_examples=settings().max_examples // 4)
@given(
    st.sampled_from(["Max(a*x, b*x, 0)", "Heaviside(a*x - b)", "Abs(a*x) + sign(b*x)"]), st.data()
)
def test_a_form_holds_wherever_its_conditions_do(text, data):
    """Boundaries included."""
    values = {name: data.draw(st.sampled_from([-2, -1, 0, 1, 2])) for name in "ab"}
    found = closed_form.attempt(parse(text, ["a", "b"]), bivariate=True)
    point = {a: sp.Integer(values["a"]), b: sp.Integer(values["b"])}
    assume(found.closed_form is not None and cases.holds(sp.And(*found.conditions), point))
    derivation = wl.derive(text, ["a", "b"])
    value = found.closed_form.subs({k11: 0.7, k12: -0.4, k22: 1.9, a: values["a"], b: values["b"]})
    assert float(value) == pytest.approx(derivation.quadrature(0.7, -0.4, 1.9, values).value)


def test_other_readers_get_no_form_that_holds_only_in_part():
    assert closed_form.closed_form(parse("Max(a*x, 0) + relu(x)", ["a"])) is None
    assert cross_forms.of_gain(parse("Min(a*x, 0)**2", ["a"])) is None
    assert cross_forms.of_gain(parse("Max(a*x, 0)", ["a"])) == a / 2
    assert closed_form.closed_form(parse("exp(a*x**2)", ["a"])) is not None


@pytest.mark.parametrize("text", ["elu", "hard_tanh", "erf(x + 1)"])
def test_kernels_do_not_derive_what_they_cannot_run(text, monkeypatch):
    def refuse(*_):
        raise AssertionError

    closed_form._attempt.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(closed_form, "_of_atoms", refuse)
        assert closed_form.closed_form(parse(text)) is None
    x = np.array([[1.0, 0.2], [-0.5, 1.5]])
    k = x @ x.T / 2
    expected = wl.derive(text).evaluate(k[0, 0], k[0, 1], k[1, 1])
    assert wl.nngp(fcn(text), x, backend="numpy")[0, 1] == pytest.approx(expected, abs=1e-9)


def test_the_users_own_symbols_come_back():
    z, cap = sp.Symbol("z"), sp.Symbol("cap", positive=True)
    derivation = wl.derive(sp.Min(sp.Max(z, 0), cap), [cap])
    assert derivation.parameters == (cap,)
    assert derivation.conditions == ()
    assert derivation.slope_form.free_symbols == {k11, k12, k22, cap}
    assert derivation.evaluate(1, 0.5, 2, {cap: 2}) == derivation.evaluate(1, 0.5, 2, {"cap": 2})
    with pytest.raises(wl.InputError, match="positive"):
        derivation.evaluate(1, 0.5, 2, {cap: -1})
    layer = wl.Activation("sin(w*x)", parameters=["w"])
    assert wl.derive(layer).closed_form == wl.derive("sin(w*x)", ["w"]).closed_form


def test_values_that_break_the_conditions_are_refused():
    with pytest.raises(wl.InputError, match="only if c >= 0"):
        derived("Min(Max(x, 0), c)").evaluate(1, 0.5, 2, {"c": -1})


def test_a_jump_has_no_slope_form():
    derivation = wl.derive("Heaviside(x - b)", ["b"])
    assert derivation.closed_form is not None
    assert derivation.slope_form is None
    assert "jumps at x = b" in repr(derivation)
    with pytest.raises(wl.InputError, match="jumps"):
        derivation.quadrature(1, 0, 1, {"b": 1}, slope=True)


@pytest.mark.parametrize("text", ["Max(x - b, 0)", "selu", "Max(x, a*x)"])
@settings(max_examples=settings().max_examples // 6)
@given(variances, correlations, variances, st.booleans())
@example(2.0**-26, 1, 2.0**-26, False)
@example(64, -1, 64, False)
def test_the_code_is_right_or_warns(text, first, correlation, second, slope):
    derivation = derived(text)
    values = dict.fromkeys(FAMILIES[text], 0.7)
    point = first, correlation * math.sqrt(first) * math.sqrt(second), second
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", wl.AccuracyWarning)
        found = run(derivation.code(slope=slope))(*point, **values)
    if 0.25 <= min(first, second) <= max(first, second) <= 64 and not 0.999 < abs(correlation) < 1:
        assert not caught
    if not caught:
        exact = functools.partial(derivation.evaluate, values=values, slope=slope)
        scale = math.prod(math.sqrt(exact(q, q, q)) for q in (first, second))
        assert found == pytest.approx(exact(*point), rel=0, abs=1e-9 * scale + 1e-150)


def test_the_code_checks_its_conditions_and_takes_any_names():
    expectation = run(wl.derive("exp(np*x**2)", ["np"]).code())
    assert expectation(np.ones((2, 3)), 0, 1, np=-1) == pytest.approx(np.full((2, 3), 1 / 3))
    with pytest.raises(ValueError, match="only if np <= 0"):
        expectation(1, 0, 1, 0.1)


scores = st.floats(-26, 26, width=16)


@given(scores, scores, st.floats(-1, 1, width=16))
@example(0, 0, 0.5)
@example(-20, -20, 0.25)
@example(-20, 20, -0.5)
def test_two_ways_to_phi2_agree_far_into_the_tails(h, k, rho):
    """Owen's series in arbitrary precision, and Plackett's integral in floats."""
    with mpmath.workdps(30):
        precise = float(normal.bivariate(mpmath.mp, *map(mpmath.mpf, (h, k, rho))))
    nearly_empty = 1e-16 * float(mpmath.ncdf(min(h, k))) if h + k > 0 else 0
    found = normal.bivariate_on_arrays(h, k, rho)
    assert found == pytest.approx(precise, rel=1e-11, abs=1e-290 + 10 * nearly_empty)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.derive("sin(w*x)"), "unknown name 'w'"),
        (lambda: wl.derive("sin(x)", ["w"]), "does not use the parameter w"),
        (lambda: wl.derive("sin(w*x)", "w"), "list of names"),
        (lambda: wl.derive("k12*x", ["k12"]), "cannot name a parameter"),
        (lambda: wl.derive("a*x", ["a"], assume="b > 0"), "unknown name 'b'"),
        (lambda: wl.derive("a*x", ["a"], assume="a"), "not an inequality"),
        (lambda: wl.derive("a*x", ["a"], assume="1 < a < 0"), "no values"),
        (lambda: wl.derive("a*x", ["a"]).evaluate(1, 0, 1), "an entry for each of a"),
        (lambda: wl.derive("a*x", ["a"]).evaluate(1, 0, 1, {"a": math.nan}), "a must"),
        (lambda: wl.derive("x/a", ["a"]).quadrature(1, 0, 1, {"a": 0}), "needs"),
        (lambda: wl.derive("exp(a*x**2)", ["a"]).quadrature(1, 0, 1, {"a": 1}), "diverges"),
        (lambda: wl.derive("tanh(a*x)", ["a"]).evaluate(1, 0, 1, {"a": 1}), "no closed form"),
        (lambda: wl.critical_point(wl.Activation("sin(w*x)", parameters=["w"]), 1), "parameter"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


def test_conditions_on_one_expression_are_merged():
    assert regions.tidied([a >= 0, sp.Ne(a, 0), 2 * b <= 2, c + 1 > 0]) == (a > 0, b <= 1, c > -1)

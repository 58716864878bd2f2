import threading

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.expectations import closed_form, polar
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.support.formulas.rules import k11, k12, k22

from helpers import fcn

CLOSED = [
    *("relu", "leaky_relu", "abs", "sign", "step", "relu(x)**2", "relu(x)**3", "erf", "gelu"),
    *("identity", "x**3 - x", "sin", "cos", "sin(2*x + 1)", "x*sin(x)", "x + sin(x)**2", "exp"),
    *("cosh(x)", "gaussian", "x*exp(-x**2/2)", "exp(-x**2)*cos(3*x)", "erfc(-2*x)"),
    *("Max(x, 0) + sin(x)", "relu(x) + cos(x)", "gelu(x) + abs(x)", "erf(x) + sin(x)"),
]
POINT = (0.31, -0.27, 0.52)  # not one of those that `derive` checks for itself


def assert_derived(expr):
    derivation = wl.derive(expr)
    assert derivation.closed_form is not None, derivation
    value = derivation.closed_form.subs(zip(derivation.symbols, POINT, strict=True))
    expected = derivation.quadrature(*POINT).value
    assert float(value) == pytest.approx(expected, rel=1e-10, abs=1e-11)
    x = np.linalg.cholesky(2 * np.array([POINT[:2], POINT[1:]]))
    kernel = wl.nngp(fcn(expr), x, backend="numpy")
    assert kernel[0, 1] == pytest.approx(expected, abs=1e-9 * kernel.max())


@pytest.mark.parametrize("expr", CLOSED)
def test_closed_forms(expr):
    assert_derived(expr)


rates = st.sampled_from(["1", "2", "0.5"])
powers = st.sampled_from(["1", "x", "x**2"])
FAMILIES = {
    "polynomials": st.builds("x**{}".format, st.integers(0, 6)),
    "waves": st.builds("{}*{}({}*x)".format, powers, st.sampled_from(["sin", "cos", "exp"]), rates),
    "gaussians": st.builds("{}*exp(-{}*x**2)".format, powers, rates),
    "pieces": st.builds(
        "{}*{}".format,
        powers,
        st.sampled_from(["relu(x)", "abs(x)", "sign(x)", "step(-x)", "Min(x, 0)"]),
    ),
    "erfs": st.builds("{}*erf({}*x)".format, st.sampled_from(["1", "x"]), rates),
}


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_combinations_within_a_family(family, data):
    term = st.builds("{}*{}".format, st.sampled_from([1, -2, 0.3]), FAMILIES[family])
    assert_derived(" + ".join(data.draw(st.lists(term, min_size=2, max_size=3))))


@pytest.mark.parametrize("name", [name for name, e in ACTIVATIONS.items() if e.expectation])
def test_the_rules_reproduce_every_stored_form(name):
    assert sp.simplify(wl.derive(name).closed_form - ACTIVATIONS[name].expectation) == 0


def test_forms_known_from_the_literature():
    assert wl.derive("x**2").closed_form == k11 * k22 + 2 * k12**2  # Isserlis
    sine = sp.exp(-(k11 + k22) / 2) * sp.sinh(k12)
    assert (wl.derive("sin").closed_form - sine.rewrite(sp.exp)).expand() == 0


def test_a_form_that_quadrature_contradicts_is_never_used(monkeypatch):
    monkeypatch.setattr(polar, "expectation", lambda m, n: {sp.S.One: k12})
    derivation = wl.derive("1.234*abs(x)")
    assert derivation.closed_form is None
    assert "could not confirm" in repr(derivation)


def test_the_time_limit_stops_sympy_on_any_thread(monkeypatch):
    monkeypatch.setattr(closed_form, "SECONDS", 0.2)
    results = []
    thread = threading.Thread(target=lambda: results.append(wl.derive("(x + 1)**22*erf(x)")))
    thread.start()
    thread.join()
    assert results[0].closed_form is None
    assert "time limit" in repr(results[0])


@pytest.mark.filterwarnings("error")
def test_steps_as_text_latex_and_code():
    derivation = wl.derive("gelu(x) + relu(x)")
    for rule in ("Linearity", "Gaussian moments", "Stein", "Price", "Polar", "quadrature"):
        assert rule in repr(derivation)
        assert rule in derivation.latex()
    module = {}
    exec(derivation.code(), module)
    assert module["expectation"](*POINT) == pytest.approx(derivation.quadrature(*POINT).value)


def test_sympy_expressions_in_any_symbol():
    z = sp.Symbol("z")
    leaky = sp.Piecewise((z, z > 0), (0.2 * z, True))
    assert (
        wl.derive(leaky).closed_form
        == wl.derive(wl.Activation("leaky_relu", slope=0.2)).closed_form
    )
    assert wl.Activation(sp.Heaviside(z) * sp.exp(-z)) == wl.Activation(expr="exp(-x)*Heaviside(x)")


@pytest.mark.parametrize(
    ("expr", "envelope", "derivative"),
    [
        ("relu", True, True),
        ("tanh", True, True),
        ("x**2", False, True),
        ("exp", False, True),
        ("x*log(1 + abs(x))", False, True),
        ("sqrt(abs(x))", True, False),
        ("sign", False, False),
        ("exp(abs(x)**1.5)", False, False),
    ],
)
def test_each_papers_condition(expr, envelope, derivative):
    derivation = wl.derive(expr)
    assert derivation.linear_envelope is envelope
    assert derivation.exponentially_bounded_derivative is derivative


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        ("exp(x**2)", "diverges"),
        ("exp(exp(exp(x)))", "diverges"),
        ("1/x", "pole at x = 0"),
        ("tan(x)", "pole"),
        ("log(x)", "no real value"),
        ("sqrt(-1)*x", "not a real function"),
        ("x/0", "not a real function"),
        ("", "Write a formula"),
        ("2x", "Write a formula"),
        ("sin(x", "never closed"),
        ("y + 1", "unknown name 'y'"),
        ("reul", "Did you mean 'relu'"),
        ("sin(x, x)", "cannot take 2"),
        ("9**9**9", "the limit is 32"),
        ("((x**32)**32)**32", "the limit is 32"),
        ("exp(1e20*log(2))", "exponent is too large"),
        ("1e400*x", "out of range"),
        ("exp(exp(100))", "out of range"),
        pytest.param("x+" * 600 + "x", "the limit is 1,000", id="long"),
        pytest.param("-" * 900 + "x", "nested too deeply", id="deep"),
        ("mish(" * 7 + "x" + ")" * 7, "over 500 operations"),
        ("open('marker', 'w')", "unknown function"),
        ("__import__('pathlib').Path('marker').touch()", "not allowed"),
        ("(lambda: x)()", "not allowed"),
        ("x.__class__", "not allowed"),
        (sp.Symbol("a") * sp.Symbol("b"), "one variable"),
        (np.tanh, "text or a SymPy expression"),
    ],
)
def test_refusals(expr, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(wl.InputError, match=message):
        wl.derive(expr)
    assert not list(tmp_path.iterdir())

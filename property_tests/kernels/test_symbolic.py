import math

import pytest
import sympy as sp
from hypothesis import given, settings

import widelimit as wl
from widelimit.verify.checks.strategies import EXTRAS, networks_with_inputs

from helpers import cnn, fcn, normal


@settings(max_examples=settings().max_examples // 2)
@given(networks_with_inputs(extras=EXTRAS, axes=[0, 1], activations=["relu", "erf", "sin"]))
def test_the_formula_has_the_kernels_value(problem):
    net, x = problem
    kernel, formula = wl.nngp(net, x[:2]), wl.symbolic_kernel(net, x.shape[1:])
    assert formula.evaluate(x[0], x[1]) == pytest.approx(kernel[0, 1], abs=1e-11 * kernel.max())


@pytest.mark.parametrize("activation", ["gelu", "tanh"])
def test_a_dense_network_by_norms(activation):
    net, x = fcn(activation, depth=3, bias_var=0.1), normal(2, 100)
    formula = wl.symbolic_kernel(net, (100,), by_norms=True)
    free = set().union(*(step.free_symbols for step in formula.steps.values())) - set(formula.steps)
    assert {str(symbol) for symbol in free} == {"norm1", "norm2", "inner"}
    assert formula.evaluate(*x) == pytest.approx(wl.nngp(net, x)[0, 1], rel=1e-9)


def test_variances_may_be_symbols():
    w, b = sp.symbols("w b", positive=True)
    net = wl.Network(wl.Dense(weight_var=w, bias_var=b))
    formula = wl.symbolic_kernel(net, (2,))
    assert sp.expand(sp.sympify(formula) - b - w * formula.x @ formula.y / 2) == 0
    assert formula.evaluate([1, 2], [3, 4], {w: 2, "b": 0.5}) == 11.5
    for numeric in (lambda: wl.nngp(net, [[1.0]]), net.to_dict):
        with pytest.raises(wl.InputError, match="symbol"):
            numeric()
    renamed = wl.symbolic_kernel(fcn(), (1,), symbolic_variances=True).expression
    assert {"weight_var2", "bias_var1"} < {str(symbol) for symbol in renamed.free_symbols}


def test_depth_adds_steps_and_no_size():
    formula = wl.symbolic_kernel(fcn(depth=200, weight_var=2), (2,))
    assert len(formula.steps) < 6 * 201
    assert max(map(sp.count_ops, formula.steps.values())) < 40
    assert math.isfinite(formula.evaluate([1, 0], [0, 1]))
    with pytest.raises(wl.InputError, match="use its steps"):
        sp.sympify(formula)


def test_large_inputs_are_refused():
    with pytest.raises(wl.InputError, match="fewer pixels"):
        wl.symbolic_kernel(cnn(readout=wl.GlobalAvgPool()), (28, 28, 1))


def test_latex():
    net = wl.Network(wl.Conv([3]), wl.Residual(wl.Activation("x^2"), wl.Dense()), wl.Flatten())
    assert r"\phi(x) = x^{2}" in net._repr_latex_()
    formula = wl.symbolic_kernel(wl.Network(wl.Dense(bias_var=1), wl.Flatten()), (2, 1))
    assert "K^{(1)}(x_{0}, y_{0})" in formula._repr_latex_()

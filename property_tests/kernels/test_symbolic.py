import math

import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.verify.checks.strategies import networks_with_inputs

from helpers import assert_close, cnn, fcn, normal

# ReLU's NTK takes the square root of the numeric kernel's rounding, for parallel inputs.
TOLERANCE = {"nngp": 1e-9, "ntk": 1e-6}
RELU, ERF, TANH = map(wl.Activation, ["relu", "erf", "tanh"])
SIGMOID = wl.Activation("sigmoid")
DENSE, CONV = wl.Dense(weight_var=1.5, bias_var=0.1), wl.Conv([2], weight_var=2, bias_var=0.2)
MEAN, BLUR = wl.GlobalAvgPool(), wl.AvgPool([2], stride=1, padding="same")
BODIES = {
    "gains": [wl.Sum([RELU], [BLUR], [wl.Scale(-0.5)]), MEAN],
    "means": [wl.Sum([RELU, BLUR], [CONV, RELU, wl.Scale(3)], [DENSE, wl.Activation("cos")]), MEAN],
    "two activations": [wl.Sum([RELU], [BLUR, ERF]), MEAN],
    "no closed forms": [wl.Sum([SIGMOID], [BLUR, TANH], [BLUR], [DENSE, RELU]), wl.Pixel([0])],
    "product": [wl.Sum([wl.Product([RELU], [DENSE, RELU])], [RELU], [CONV, RELU]), MEAN],
    "concat": [wl.Concat([], [RELU, CONV], shares=[1, 2]), RELU, wl.Flatten()],
    "composed": [RELU, wl.Scale(2), wl.Activation("x^2"), wl.Flatten()],
    "conv_transpose": [RELU, wl.ConvTranspose([3], stride=2, trainable=False), ERF, MEAN],
    "resize": [wl.Resize([3], method="linear"), RELU, wl.Resize([4]), wl.GlobalSumPool()],
    "pools": [
        wl.SumPool([2], stride=1, padding="circular"),
        RELU,
        wl.AvgPool([2], stride=1, padding="same", normalize_edges=True),
        MEAN,
    ],
    "layer norm": [wl.Sum([wl.LayerNorm(over="all")], []), RELU, wl.Flatten()],
}


@settings(max_examples=settings().max_examples // 2)
@given(
    networks_with_inputs(extras="all", axes=[0, 1], activations=["relu", "erf", "sin"]),
    st.sampled_from(["nngp", "ntk"]),
)
def test_the_formula_has_the_kernels_value(problem, kind):
    net, x = problem
    kernel = getattr(wl, kind)(net, x[:2], backend="numpy")
    found = wl.symbolic_kernel(net, x.shape[1:], kernel=kind).evaluate(x[0], x[1])
    assert found == pytest.approx(kernel[0, 1], abs=TOLERANCE[kind] * kernel.max())


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("name", BODIES)
def test_each_layer_has_a_formula(name, kind):
    net, x = wl.Network(CONV, *BODIES[name], DENSE), normal(2, 2, 2)
    kernel = getattr(wl, kind)(net, x, backend="numpy")
    formula = wl.symbolic_kernel(net, (2, 2), kernel=kind)
    assert formula.evaluate(*x) == pytest.approx(kernel[0, 1], abs=TOLERANCE[kind] * kernel.max())
    assert not any(step.has(sp.Float) for step in formula.steps.values())
    assert len({name.name for name in formula.steps}) == len(formula.steps)


def test_correlated_branches_by_hand():
    """E relu(u) is sqrt(q / 2 pi), and E[relu(u) v] is half of E[u v]."""
    a = sp.Symbol("a", real=True)
    norm1, norm2 = sp.symbols("norm1 norm2", positive=True)

    def kernel(*layers):
        return wl.symbolic_kernel(wl.Network(*layers), (1,), by_norms=True).expression

    linear, relu = kernel(wl.Dense()), kernel(wl.Dense(), RELU)
    skip = kernel(wl.Dense(), wl.Sum([wl.Scale(a)], [RELU]))
    assert sp.expand(skip - relu - (a**2 + a) * linear) == 0
    apart = kernel(wl.Sum([wl.Dense(), RELU], [wl.Dense(), RELU]))
    assert sp.expand(apart - 2 * relu - norm1 * norm2 / sp.pi) == 0


def test_kept_pixels_give_a_matrix_or_one_entry():
    net, x = wl.Network(wl.Conv((1, 2)), RELU, wl.KeepPixels(), DENSE), normal(2, 2, 2, 1)
    kernel = wl.ntk(net, x[:1], x[1:], backend="numpy")
    assert_close(wl.symbolic_kernel(net, (2, 2, 1), kernel="ntk").evaluate(*x), kernel, 1e-11)
    one = wl.symbolic_kernel(net, (2, 2, 1), kernel="ntk", pixels=(1, 2))
    assert one.evaluate(*x) == pytest.approx(kernel[1, 2], rel=1e-11)
    assert r"\Theta(x, y)" in one._repr_latex_()


def test_the_ntk_of_equal_inputs_by_norms():
    x = normal(7)
    formula = wl.symbolic_kernel(fcn(depth=2, weight_var=2), (7,), by_norms=True, kernel="ntk")
    assert formula.evaluate(x, x) == pytest.approx(3 * x @ x / 7, rel=1e-14)


def test_layer_norm_leaves_a_blank_input_blank():
    """The last layer's bias is then all that y has, and E[u^2 v^2] = (1 + 1) 1 + 2 1^2."""
    net = wl.Network(wl.Dense(), wl.LayerNorm(), wl.Dense(bias_var=1), wl.Activation("x^2"))
    formula = wl.symbolic_kernel(net, (1,))
    assert formula.evaluate([3], [0]) == 4
    assert formula.evaluate([3], [2]) == 12


def test_steps_keep_their_numbers():
    net = wl.Network(CONV, wl.Residual(RELU, DENSE), wl.AvgPool([2]), wl.Flatten(), DENSE)
    names = {name.name.split("_")[0] for name in wl.symbolic_kernel(net, (2, 2)).steps}
    assert names == {"K0", "K1", "K3", "K4", "K6", "K7", "K9"}


@pytest.mark.parametrize(
    ("layers", "keys", "message"),
    [
        ([wl.Flatten()], {"kernel": "gp"}, "kernel"),
        ([wl.Flatten()], {"pixels": (0, 0)}, "net has none"),
        ([wl.KeepPixels()], {"pixels": (0, 2)}, "each of pixels"),
        ([wl.KeepPixels()], {"pixels": 0}, "two numbers"),
        ([wl.Resize([500]), wl.KeepPixels()], {}, "ask for one entry"),
        ([wl.Resize([10**6]), wl.Flatten()], {}, "fewer pixels"),
        ([wl.Activation("sign"), wl.Flatten()], {"kernel": "ntk"}, "layer 2 .* NTK is infinite"),
        ([wl.MaxPool([2]), wl.Flatten()], {}, "layer 2 .* no exact kernel"),
    ],
)
def test_refusals(layers, keys, message):
    with pytest.raises(wl.InputError, match=message):
        wl.symbolic_kernel(wl.Network(CONV, *layers), (2, 1), **keys)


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

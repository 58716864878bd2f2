"""Formulas, fixed points and 1/n terms, where a network has sequence layers, graphs or ties."""

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit import strategies

from helpers import assert_close, normal, random_graphs

RELU, ERF = wl.Activation("relu"), wl.Activation("erf")
DENSE = wl.Dense(weight_var=1.5, bias_var=0.1)
TIED = wl.Dense(weight_var=1.5, bias_var=0.1, tie="shared")
TIED_CONV = wl.Conv([2], bias_var=0.1, padding="circular", tie="filter")
RECURRENT = wl.Recurrent("relu", input_var=1.7, state_var=1.3, bias_var=0.3)
TIED_RESIDUAL = wl.Repeat(3, wl.Residual(RELU, DENSE), tied=True)
SEQUENCES = normal(2, 3, 2)

ON_SEQUENCES = {
    "last step": (DENSE, RELU, wl.Conv([2]), wl.LastStep()),
    "positions": (DENSE, wl.PositionEmbedding(embedding_var=0.6), RELU, wl.KeepPixels()),
    "attention": (wl.Attention(score_var=1.4, weight_var=1.7), DENSE, RELU, wl.KeepPixels()),
    "causal encoder": (
        DENSE,
        wl.Residual(wl.LayerNorm(), wl.Attention(causal=True), DENSE),
        ERF,
        wl.GlobalAvgPool(),
    ),
    "tied attention": (
        DENSE,
        wl.Sum([wl.Attention(tie="a")], [ERF, wl.Attention(tie="a")]),
        wl.KeepPixels(),
    ),
    "recurrent": (RECURRENT, DENSE, wl.KeepPixels()),
    "stacked": (RECURRENT, wl.Recurrent("erf", trainable=False), wl.LastStep(), DENSE),
    "no closed form": (wl.Recurrent("tanh"), wl.LastStep()),
    "tied recurrent": (
        DENSE,
        wl.Repeat(2, wl.Residual(RECURRENT, DENSE), tied=True),
        wl.LastStep(),
    ),
    "a filter on two sizes": (
        DENSE,
        wl.Sum([TIED_CONV, wl.LastStep()], [wl.Resize([2]), TIED_CONV, wl.LastStep()]),
    ),
}
ON_VECTORS = {
    "chain": (DENSE, wl.Repeat(3, RELU, DENSE, tied=True)),
    "residual": (DENSE, TIED_RESIDUAL, RELU, DENSE),
    "two uses": (DENSE, wl.Sum([ERF, TIED], [wl.Dense(), ERF, TIED]), RELU, DENSE),
}


def numeric(kernel, net, x):
    return getattr(wl, kernel)(net, x, backend="numpy")


@pytest.mark.parametrize("kernel", ["nngp", "ntk"])
@pytest.mark.parametrize("name", ON_SEQUENCES)
def test_a_formula_on_sequences_gives_the_numeric_kernel(name, kernel):
    net = wl.Network(*ON_SEQUENCES[name])
    formula = wl.symbolic_kernel(net, (3, 2), kernel=kernel)
    expected = numeric(kernel, net, SEQUENCES)
    rows = len(expected) // 2
    assert_close(np.atleast_2d(formula.evaluate(*SEQUENCES)), expected[:rows, rows:], 1e-6)
    own = formula.evaluate(SEQUENCES[0], SEQUENCES[0])
    assert_close(np.atleast_2d(own), expected[:rows, :rows], 1e-6)
    assert formula.latex().count("&=") > len(formula.steps)


@settings(max_examples=10)
@given(
    strategies.networks(
        [3],
        kinds=["attention", "recurrent", "dense", "conv"],
        readouts=["last_step", "global_avg_pool", "flatten"],
        extras=["position_embedding", "residual", "sum", "layer_norm", "repeat", "tie", "tied"],
    ),
    st.sampled_from(["nngp", "ntk"]),
)
def test_any_formula_on_sequences_gives_the_numeric_kernel(net, kernel):
    expected = numeric(kernel, net, SEQUENCES)
    found = wl.symbolic_kernel(net, (3, 2), kernel=kernel).evaluate(*SEQUENCES)
    assert found == pytest.approx(expected[0, 1], abs=1e-6 * expected.max())


def test_a_linear_recurrence_is_a_geometric_sum():
    u, w = sp.symbols("u w", positive=True)
    net = wl.Network(wl.Recurrent("x", input_var=u, state_var=w), wl.LastStep())
    formula = wl.symbolic_kernel(net, (3, 1))
    products = formula.x[:, 0] * formula.y[:, 0]
    expected = u * (w**2 * products[0] + w * products[1] + products[2])
    assert sp.expand(formula.expression - expected) == 0
    tangent = wl.symbolic_kernel(net, (3, 1), kernel="ntk").expression
    assert sp.expand(tangent - u * expected.diff(u) - w * expected.diff(w)) == 0


@pytest.mark.parametrize(
    "layer",
    [lambda a: wl.Attention(score_var=a), lambda a: wl.Recurrent("relu", state_var=a)],
    ids=["scores", "states"],
)
def test_a_formula_has_the_slope_in_a_new_layers_variance(layer):
    net = wl.Network(layer(sp.Symbol("a", positive=True)), wl.LastStep())
    formula = wl.symbolic_kernel(net, (3, 2), kernel="ntk")
    above, below = (numeric("ntk", net.bind(a=a), SEQUENCES)[0] for a in (1.0001, 0.9999))
    found = [formula.evaluate(SEQUENCES[0], y, {"a": 1}, derivative="a") for y in SEQUENCES]
    assert_close(np.array(found), (above - below) / 2e-4, 1e-6)


def test_tied_layers_share_their_symbolic_variances():
    net = wl.Network(wl.Dense(), wl.Repeat(2, wl.Residual(wl.Dense()), tied=True))
    found = wl.symbolic_kernel(net, (1,), symbolic_variances=True)
    first, second = sp.symbols("weight_var1 weight_var2")
    unbiased = found.expression.subs({"bias_var1": 0, "bias_var2": 0})
    # (1 + W)^2 = 1 + 2 W + W^2, and at infinite width the three are orthogonal.
    assert sp.expand(unbiased - first * (1 + 4 * second + second**2) * found.x[0] * found.y[0]) == 0


@pytest.mark.parametrize("kernel", ["nngp", "ntk"])
@pytest.mark.parametrize("name", ON_VECTORS)
def test_a_tied_networks_map_series_and_spectrum(name, kernel):
    net = wl.Network(*ON_VECTORS[name])
    angles = np.arange(512) * 2 * np.pi / 512
    circle = np.sqrt(2) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    expected = getattr(wl, kernel)(net, circle[:1], circle, backend="numpy")[0]
    found = wl.kernel_map(net, kernel=kernel)
    assert_close(found.evaluate(np.cos(angles[::64])), expected[::64], 1e-6)

    # 1 - c is 8e-5 at the first angle, so what follows the power 3/2 is of the order of 1e-8.
    near = found.series(1.5).subs(found.correlation, np.cos(angles[1]))
    assert float(near) == pytest.approx(expected[1], rel=1e-6)

    # On a circle the eigenvalues are Fourier's coefficients. A cusp's alias as 1/512^2.
    coefficients = np.fft.rfft(expected).real[:4] / 512
    assert_close(wl.spectrum(net, 2, degrees=4, kernel=kernel).eigenvalues, coefficients, 1e-4)


@pytest.mark.parametrize(
    "block",
    [
        lambda tie: [ERF, wl.Dense(weight_var=3, bias_var=0.1, tie=tie)],
        lambda tie: [wl.Residual(wl.Dense(tie=tie), ERF, DENSE), wl.Scale(0.5)],
    ],
    ids=["chain", "inside a branch"],
)
def test_a_tie_that_no_join_sees_keeps_the_fixed_point(block):
    found = wl.fixed_point(block("shared"))
    assert found == wl.fixed_point(block(None))
    deep = wl.Network(wl.Dense(), wl.Repeat(60, *block("shared")))
    assert numeric("nngp", deep, [[1.0]])[0, 0] == pytest.approx(found.variance)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ([wl.Residual(RELU, TIED), wl.Scale(0.5)], r"layer 1\.2 \(dense\) shares its weights"),
        (TIED_RESIDUAL, r"layer 1\.1\.2 \(dense, pass 2\) shares its weights"),
        ([wl.Sum([ERF, TIED], [RELU, TIED])], "shares its weights"),
        ([wl.Residual(ERF, TIED), ERF, DENSE, ERF, TIED], "shares its weights"),
        (
            [wl.Concat([ERF, TIED], [ERF, DENSE]), ERF, TIED],
            r"layer 3 .*has the weights of layer 1.*widths",
        ),
        ([DENSE, wl.Attention()], r"layer 2 \(attention\) acts on pixels"),
        ([wl.PositionEmbedding()], r"layer 1 \(position_embedding\) acts on pixels"),
        ([RECURRENT], r"layer 1 \(recurrent\) acts on pixels"),
        ([wl.Aggregate(), DENSE], r"layer 1 \(aggregate\) acts on pixels"),
        ([wl.BatchNorm(), RELU, DENSE], r"layer 1 \(batch_norm\).*no exact kernel"),
    ],
)
def test_blocks_with_no_map_from_one_repeat_to_the_next(block, message):
    with pytest.raises(wl.InputError, match=message):
        wl.fixed_point(block)


@pytest.mark.parametrize(
    "layer", [wl.Attention(), wl.PositionEmbedding(), RECURRENT, wl.Aggregate(), wl.BatchNorm()]
)
def test_refusals_name_the_layer(layer):
    net = wl.Network(DENSE, layer, wl.Flatten(), DENSE)
    for refused in (
        lambda: wl.kernel_map(net),
        lambda: wl.spectrum(net, 3),
        lambda: wl.symbolic_kernel(net, (3, 1), symbolic_variances=True),
    ):
        with pytest.raises(wl.InputError, match=rf"layer 2 \({layer.type_name}\)"):
            refused()


@pytest.mark.parametrize(
    ("layers", "x", "message"),
    [
        ((wl.Attention(),), SEQUENCES, r"layer 2 \(attention\).*in its own way"),
        ((wl.Aggregate(),), random_graphs([2, 3]), r"layer 2 \(aggregate\).*in its own way"),
        ((RECURRENT,), SEQUENCES, r"layer 2 \(recurrent\) is outside"),
        ((wl.BatchNorm(),), SEQUENCES, r"layer 2 \(batch_norm\) is outside"),
        ((RELU, TIED, RELU, TIED), SEQUENCES, r"layer 5 .*has the weights of layer 3"),
        ((wl.Repeat(2, RELU, DENSE, tied=True),), SEQUENCES, "pass 2.*has the weights of"),
    ],
)
def test_the_theory_of_finite_width_refuses(layers, x, message):
    with pytest.raises(wl.InputError, match=message):
        wl.finite_width(wl.Network(DENSE, *layers, wl.LastStep(), DENSE), x)


@pytest.mark.parametrize("function", [wl.critical_point, wl.phase_diagram])
def test_a_recurrent_layer_is_not_taken_for_its_activation(function):
    with pytest.raises(wl.InputError, match="one activation, and was given a recurrent layer"):
        function(RECURRENT)


def test_positions_and_the_last_step_have_the_terms_of_the_layers_that_they_equal():
    def terms(positions, readout, widths):
        net = wl.Network(DENSE, positions, ERF, wl.Conv([2]), RELU, readout, DENSE)
        return wl.finite_width(net, SEQUENCES, relative_widths=widths, points=4096)

    found = terms(wl.PositionEmbedding(embedding_var=0.6), wl.LastStep(), [2, 3])
    biases = wl.Residual(wl.Local([1], weight_var=0, bias_var=0.6))
    expected = terms(biases, wl.Pixel([2]), [2, 2, 3])
    for name in ("kernel", "bias", "variance"):
        assert_close(getattr(found, name), getattr(expected, name), 1e-12)

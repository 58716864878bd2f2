"""Joins of branches, against values worked out by hand or by plain quadrature."""

import pickle

import numpy as np
import pytest
from scipy import integrate, stats

import widelimit as wl
from widelimit.kernels.runtime import dense_gram, gram
from widelimit.kernels.runtime.sides import sides_of

from helpers import assert_close, normal

RELU, ERF, TANH = map(wl.Activation, ("relu", "erf", "tanh"))
DENSE = wl.Dense()
CONV = wl.Conv([3], weight_var=2, bias_var=0.1)
POOL = wl.AvgPool([2], stride=1, padding="circular")
UNIT = [[1.0]]  # a dense layer makes z of variance 1 from it
MEAN_OF_RELU = 1 / np.sqrt(2 * np.pi)


def on_planes(net, x):
    return gram.graph_on_planes(net, sides_of(net, x, None)) is not None


@pytest.mark.parametrize(
    ("join", "nngp", "ntk"),
    [
        (wl.Sum([], []), 4, 4),
        (wl.Sum([], [wl.Scale(-1)]), 0, 0),
        (wl.Sum([], [wl.Sum([], [DENSE])]), 5, 6),  # 2 z + w
        (wl.Sum([], [RELU]), 2.5, 2.5),  # 2 z half the time, and otherwise z
        (wl.Sum([RELU], [DENSE, RELU]), 1 + 2 * MEAN_OF_RELU**2, 1.5),
        (wl.Sum([RELU], [wl.Residual(DENSE)]), 3.5, 4.5),  # relu(z) + z + w
        (wl.Product([], []), 3, 4),
        (wl.Product([], [DENSE]), 1, 3),
        (
            wl.Sum([], [wl.Product([], [DENSE, RELU])]),
            1.5 + 2 * MEAN_OF_RELU,
            2.5 + 2 * MEAN_OF_RELU,
        ),
        (wl.Concat([], [wl.Scale(3)]), 5, 5),
        (wl.Concat([], [wl.Dense(weight_var=5)], shares=[3, 1]), 2, 3.25),
        (wl.Sum([wl.Dropout(0.5)], [wl.Dropout(0.5)]), 6, 6),  # each has its own mask
    ],
    ids=repr,
)
def test_joins_of_one_unit(join, nngp, ntk, backend):
    net = wl.Network(DENSE, join)
    assert wl.nngp(net, UNIT, backend=backend).item() == pytest.approx(nngp, rel=1e-11)
    assert wl.ntk(net, UNIT, backend=backend).item() == pytest.approx(ntk, rel=1e-9)


def test_an_activation_meets_each_block_of_a_concat_at_its_own_variance():
    """Averaging the variances first would give erf a variance of 5."""
    net = wl.Network(DENSE, wl.Concat([], [wl.Scale(3)]), ERF)
    expected = np.mean([2 / np.pi * np.arcsin(2 * q / (1 + 2 * q)) for q in (1, 9)])
    assert wl.nngp(net, UNIT, backend="numpy").item() == pytest.approx(expected, rel=1e-13)


def test_a_sum_after_a_concat_meets_each_block():
    net = wl.Network(DENSE, wl.Concat([], [wl.Scale(3)]), wl.Residual(DENSE), ERF)
    expected = np.mean([2 / np.pi * np.arcsin(2 * q / (1 + 2 * q)) for q in (1 + 5, 9 + 5)])
    assert wl.nngp(net, UNIT, backend="numpy").item() == pytest.approx(expected, rel=1e-13)


def test_two_activations_that_share_weights(backend):
    """relu(z) + tanh(z + w), for independent z and w."""
    net = wl.Network(DENSE, wl.Sum([RELU], [wl.Residual(DENSE), TANH]))

    def weighted(w, z):
        return (max(z, 0) + np.tanh(z + w)) ** 2 * stats.norm.pdf(z) * np.exp(-(w**2) / 2)

    halves = (
        integrate.nquad(weighted, [(-9, 9), side], opts={"epsabs": 1e-9})
        for side in ((-9, 0), (0, 9))
    )
    expected = sum(value for value, _ in halves) * MEAN_OF_RELU
    assert not on_planes(net, UNIT)
    assert wl.nngp(net, UNIT, backend=backend).item() == pytest.approx(expected, rel=1e-8)


def test_a_value_plus_its_own_pooling_is_one_linear_map(backend):
    x = normal(3, 5, 2)
    joined = wl.Network(CONV, wl.Sum([], [POOL]), wl.KeepPixels())
    before = wl.nngp(wl.Network(CONV, wl.KeepPixels()), x, backend="numpy")
    matrix = np.kron(np.eye(3), 1.5 * np.eye(5) + 0.5 * np.roll(np.eye(5), 1, axis=1))
    assert not on_planes(joined, x)
    assert_close(wl.nngp(joined, x, backend=backend), matrix @ before @ matrix.T, 1e-13)


@pytest.mark.parametrize("name", ["unet", "densenet"])
@pytest.mark.parametrize("readout", [wl.GlobalAvgPool(), wl.KeepPixels(), wl.Flatten()], ids=repr)
def test_the_examples_run_on_planes(name, readout, backend, request):
    body = wl.load_model(request.config.rootpath / f"examples/{name}.toml").layers[:-2]
    net, x = wl.Network(*body, readout, DENSE), normal(2, 4, 8, 2)
    assert on_planes(net, x)
    assert_close(wl.ntk(net, x, backend=backend), dense_gram.kernel(net, x, tangent=True), 1e-7)


def test_one_kept_pixel_is_the_flattened_kernel(backend):
    """The last level is then laid out like the one before it."""
    x = normal(2, 1, 3)
    kept, flat = (wl.Network(CONV, RELU, readout) for readout in (wl.KeepPixels(), wl.Flatten()))
    assert_close(wl.ntk(kept, x, backend=backend), wl.ntk(flat, x, backend="numpy"), 1e-7)


def test_a_norm_of_blocks_needs_the_variance_of_them_all(backend):
    """Nothing but the norm reads the concat's own covariance."""
    blocks = wl.Concat([], [RELU, CONV])
    net = wl.Network(CONV, blocks, wl.LayerNorm("all"), ERF, wl.Pixel([1]))
    x = normal(3, 6, 2)
    assert on_planes(net, x)
    assert_close(wl.nngp(net, x, backend=backend), dense_gram.kernel(net, x), 1e-12)


def test_each_branch_may_have_its_own_readout():
    x = normal(3, 5, 2)
    heads = [wl.Flatten(), DENSE], [wl.GlobalAvgPool(), DENSE]
    apart = [wl.ntk(wl.Network(CONV, RELU, *head), x, backend="numpy") for head in heads]
    assert_close(wl.ntk(wl.Network(CONV, RELU, wl.Sum(*heads)), x), sum(apart), 1e-7)


def test_activations_in_a_row_are_composed():
    x, scaled = normal(4, 3), wl.Activation("relu(-2*erf(x))")
    one_by_one = wl.Network(DENSE, ERF, wl.Scale(-2), RELU)
    expected = wl.nngp(wl.Network(DENSE, scaled), x, backend="numpy")
    assert_close(wl.nngp(one_by_one, x, backend="numpy"), expected, 1e-12)
    with pytest.raises(wl.InputError, match=r"layer 3 \(exp\), after layer 2 \(exp\)"):
        wl.Network(DENSE, wl.Activation("exp"), wl.Activation("exp"))


def test_a_jump_after_frozen_layers_has_an_ntk():
    net = wl.Network(wl.Dense(trainable=False), wl.Activation("sign"), DENSE)
    x = normal(3, 4)
    assert_close(wl.ntk(net, x, backend="numpy"), wl.nngp(net, x, backend="numpy"), 1e-14)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (
            [DENSE, RELU, wl.Residual(DENSE), RELU],
            r"layer 4 \(relu\).*layer 3 \(residual\), a skip",
        ),
        ([DENSE, wl.Product([], [DENSE]), RELU], r"layer 3 \(relu\).*layer 2 \(product\)"),
        ([DENSE, wl.Dropout(0.1), RELU], r"layer 3 \(relu\).*layer 2 \(dropout\)"),
        ([DENSE, RELU, wl.LayerNorm()], r"layer 3 \(layer_norm\) needs units of mean 0"),
        ([DENSE, wl.Product([], [wl.Residual(DENSE)])], r"layer 2 \(product\).*the same weights"),
        ([DENSE, wl.Repeat(300, TANH)], "inside one another"),
        ([DENSE, wl.Repeat(6, wl.Product([], []))], "a power of 32"),
    ],
)
def test_a_limit_with_no_formula_is_left_to_monte_carlo(layers, cause):
    net = wl.Network(*layers)
    with pytest.raises(wl.InputError, match=rf"{cause}.*no formula.*monte_carlo"):
        wl.nngp(net, UNIT)
    assert np.isfinite(wl.monte_carlo(net, UNIT, width=4, draws=3, seed=0).mean).all()


def test_channels_of_one_layer_are_not_taken_for_each_other():
    """z lies at two places, so channel i of one branch meets channel i + n/2 of the other."""
    moved = wl.Concat([DENSE], [], [DENSE], shares=[1, 2, 1])
    net = wl.Network(DENSE, wl.Sum([wl.Concat([], [DENSE])], [moved]))
    with pytest.raises(wl.InputError, match=r"layer 2 \(sum\).*no formula"):
        wl.nngp(net, UNIT)


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (
            wl.Sum([], [wl.AvgPool([2])]),
            r"layer 2 \(sum\): branch 2 gives 3 pixels and branch 1 gives 6",
        ),
        (wl.Concat([], [wl.AvgPool([7])]), r"layer 2.branch2.1 \(avg_pool\): its 7 window"),
        (
            wl.Sum([], [wl.Concat([], [])]),
            r"layer 2 \(sum\): the channels of branch 2 and branch 1",
        ),
        (wl.Concat([], [POOL], shares=[1, 2]), r"layer 2 \(concat\).*branch 2.*as its shares ask"),
        (
            wl.Product([], [wl.GlobalAvgPool()]),
            r"layer 2.branch2.1 \(global_avg_pool\) is a readout",
        ),
    ],
)
def test_bad_shapes_name_the_branch_and_the_layer(join, message):
    with pytest.raises(wl.InputError, match=message):
        wl.nngp(wl.Network(CONV, join, wl.Flatten()), normal(2, 6, 1))


@pytest.mark.parametrize("layer", [wl.Flatten(), wl.Local([1])], ids=repr)
def test_weights_for_each_pixel_refuse_inputs_of_different_sizes(layer):
    net, x = wl.Network(CONV, layer, wl.Flatten()), [normal(4, 2), normal(5, 2)]
    with pytest.raises(wl.InputError, match=r"layer 2 .* needs the same pixels.*resize"):
        wl.nngp(net, x)
    assert wl.nngp(wl.Network(wl.Resize([3]), *net.layers), x).shape == (2, 2)


@pytest.mark.filterwarnings("ignore:the kernel lost its accuracy")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_branches_that_cancel_give_a_warning(dtype):
    tiny = [wl.Dense(weight_var=1e-12), wl.Activation("cos")]
    net = wl.Network(wl.Sum(tiny, [*tiny, wl.Scale(-1)]))
    with pytest.warns(wl.AccuracyWarning, match=r"layer 1 \(sum\): its branches nearly cancel"):
        wl.nngp(net, UNIT, backend="numpy", dtype=dtype)
    flat = wl.Network(wl.Dense(), wl.Sum([], [POOL, wl.Scale(-1)]), wl.Flatten())
    with pytest.warns(wl.AccuracyWarning, match="nearly cancel"):
        wl.nngp(flat, 1 + 1e-7 * normal(2, 5, 1), dtype=dtype)


@pytest.mark.parametrize("x", [normal(2, 3, 1), [normal(2, 1), normal(3, 1)]])
def test_a_factor_whose_square_is_no_float_is_refused(x):
    net = wl.Network(DENSE, wl.Scale(1e-200), wl.LayerNorm(), wl.GlobalAvgPool())
    with pytest.raises(wl.InputError, match=r"layer 2 \(scale\).* for float64"):
        wl.nngp(net, x, backend="numpy")


@pytest.mark.parametrize("factor", [1e100, -1e100, np.float32(2)])
def test_a_factor_may_be_at_its_limit_or_of_any_float_type(factor):
    assert wl.Scale(factor).factor == factor


def test_shares_may_be_at_their_limits():
    assert wl.Concat([], [DENSE], shares=[1e-6, 1e6]).shares == (1e-6, 1e6)


def test_deep_joins_take_steps_in_proportion_to_their_depth():
    growth = wl.Concat([], [RELU, DENSE])
    skip = wl.Residual(DENSE, RELU, wl.Scale(0.01))
    for block in (growth, skip):
        net = pickle.loads(pickle.dumps(wl.Network(DENSE, wl.Repeat(1200, block), DENSE)))
        graph = gram.graph_on_planes(net, sides_of(net, UNIT, None))
        assert len(graph.nodes) < 8 * 1200
        assert np.isfinite(wl.nngp(net, UNIT, backend="numpy")).all()


def test_the_dense_executor_warns_where_rounding_is_magnified():
    signs = wl.Repeat(4, wl.Dense(), wl.Activation("sign"))
    close = np.array([[[1.0, 0]], [[1.0, 1e-5]]])
    with pytest.warns(wl.AccuracyWarning, match="magnifies rounding"):
        wl.nngp(wl.Network(signs, wl.GlobalAvgPool()), [*close, normal(2, 2)])


def test_generated_source_lists_the_dense_executors_equations():
    source = wl.generated_source(
        wl.Network(CONV, wl.Sum([], [POOL]), wl.Flatten()), normal(1, 4, 1), backend="numpy"
    )
    assert "dense executor" in source
    assert "layer 3 (flatten): K" in source

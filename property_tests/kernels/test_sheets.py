"""Sheets, which run what planes cannot, against the dense executor."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import widelimit as wl
from widelimit.kernels.backends.numba.machine import NumbaMachine
from widelimit.kernels.runtime import dense_gram

from helpers import assert_close, normal

DENSE = wl.Dense(weight_var=1.5, bias_var=0.1)
RELU, ERF, TANH = map(wl.Activation, ("relu", "erf", "tanh"))
POOL, LAST = wl.GlobalAvgPool(), wl.LastStep()
RNN = wl.Recurrent("erf", state_var=1.2, bias_var=0.1)
BLOCK = wl.Residual(wl.LayerNorm(), wl.Attention(causal=True), DENSE)

ON_SEQUENCES = {
    "attention": (DENSE, wl.PositionEmbedding(), BLOCK, ERF, wl.KeepPixels()),
    "tied attention": (DENSE, wl.Repeat(2, BLOCK, tied=True), POOL),
    "recurrent, pooled": (RNN, wl.Conv([3], stride=2), ERF, POOL, DENSE, RELU),
    "recurrent, stepwise": (RNN, wl.Residual(RNN), wl.Dropout(0.2), DENSE, LAST, ERF),
    "recurrent, by a series": (wl.Recurrent("tanh"), LAST),
    "recurrent, then an activation": (RNN, wl.Activation("x**2"), LAST),
    "tied recurrence": (DENSE, wl.Repeat(2, wl.Residual(RNN), tied=True), LAST),
    "flattened": (RNN, wl.Resize([3], method="linear"), wl.Local([2]), ERF, wl.Flatten(), DENSE),
    "two functions": (DENSE, wl.Sum([ERF], [wl.LayerNorm(), wl.Activation("sin")]), POOL),
}
GRAPH_NETWORK = wl.Network(
    *(wl.Aggregate(), DENSE, ERF),
    wl.Sum([], [wl.Aggregate(self_loops=False, normalize="symmetric")], [DENSE]),
    wl.GlobalSumPool(),
)


def sequences(*lengths):
    generator = np.random.default_rng(0)
    return [generator.normal(size=(length, 2)) for length in lengths]


def graphs(*sizes):
    generator = np.random.default_rng(0)
    return [wl.Graph(x, generator.random((len(x), len(x))) < 0.3) for x in sequences(*sizes)]


def assert_like_the_dense_executor(net, x1, x2=None, **options):
    assert_close(wl.nngp(net, x1, x2, **options), dense_gram.kernel(net, x1, x2), 1e-10)
    assert_close(wl.ntk(net, x1, x2, **options), dense_gram.kernel(net, x1, x2, True), 1e-8)


@pytest.mark.parametrize("name", ON_SEQUENCES)
@pytest.mark.parametrize("backend", ["numba", "cupy"], indirect=True)
@pytest.mark.thinned
def test_each_kind_of_instruction(name, backend):
    net = wl.Network(*ON_SEQUENCES[name])
    x = sequences(3, 1, 6, 3)
    assert_close(wl.ntk(net, x, backend=backend), dense_gram.kernel(net, x, tangent=True), 1e-8)


@pytest.mark.parametrize("backend", ["numba", "cupy"], indirect=True)
def test_directed_graphs(backend):
    assert_like_the_dense_executor(GRAPH_NETWORK, graphs(4, 1, 9, 4), graphs(7), backend=backend)


@pytest.mark.parametrize("name", ["attention", "recurrent, pooled", "recurrent, stepwise"])
def test_inputs_that_are_wider_than_a_register(name):
    net = wl.Network(*ON_SEQUENCES[name])
    assert_like_the_dense_executor(net, sequences(5, 290), backend="numba")


@pytest.mark.parametrize("other", [None, (2, 5, 5)], ids=["symmetric", "two sides"])
@pytest.mark.parametrize("name", ["attention", "recurrent, stepwise", "graphs"])
def test_strips_and_blocks_change_nothing(monkeypatch, name, other):
    net = GRAPH_NETWORK if name == "graphs" else wl.Network(*ON_SEQUENCES[name])
    made = graphs if name == "graphs" else sequences
    x1, x2 = made(3, 3, 1, 3, 3, 7, 2, 3, 4), other and made(*other)
    whole = wl.ntk(net, x1, x2, backend="numba")
    monkeypatch.setattr(NumbaMachine, "side", 2 if "stepwise" in name else 7)
    monkeypatch.setattr(dense_gram, "_BYTES_IN_A_BLOCK", 1500)
    assert_close(wl.ntk(net, x1, x2, backend="numba", threads=3), whole, 1e-13)


@given(st.tuples(*[st.integers(1, 37)] * 3), st.booleans())
def test_small_products_are_numpys_and_touch_nothing_else(sizes, transposed):
    height, inner, width = sizes
    a = normal(2, height, inner)
    b = normal(2, width, inner).swapaxes(1, 2) if transposed else normal(2, inner, width)
    whole, expected = np.ones((2, height + 1, 2, width + 1))
    expected[:-1, :, :-1] = (a @ b).swapaxes(0, 1)
    NumbaMachine().multiply(a, b, whole[:-1, :, :-1].swapaxes(0, 1))
    assert_close(whole, expected, 1e-14)


def peak_bytes(net, x):
    wl.nngp(net, x[:1, :2], backend="numba")  # it compiles
    tracemalloc.start()
    try:
        wl.nngp(net, x, x[:1], backend="numba", threads=1)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_attentions_weights_are_held_a_block_at_a_time(monkeypatch):
    net, x = wl.Network(wl.Attention(), POOL), normal(200, 128, 1)
    monkeypatch.setattr(dense_gram, "_BYTES_IN_A_BLOCK", 2**20)
    all_weights = 8 * 200 * 128**2
    assert peak_bytes(net, x) < all_weights / 2


def test_a_last_step_needs_no_pairs_of_different_steps():
    one_sheet = 8 * 2000**2
    assert peak_bytes(wl.Network(RNN, LAST), normal(2, 2000, 1)) < one_sheet


def test_a_graph_too_large_for_its_covariance_is_refused_and_never_made_dense():
    nodes = 10**6
    graph = wl.Graph(np.ones((nodes, 1)), sparse.eye_array(nodes, k=1))
    with pytest.raises(wl.InputError, match=r"one pair of inputs of .* needs .* bytes"):
        wl.nngp(GRAPH_NETWORK, [graph], backend="numba")


def test_a_state_that_overflows_is_refused_with_its_layer():
    net = wl.Network(wl.Recurrent("relu", state_var=1e20), LAST)
    with pytest.raises(wl.InputError, match=r"layer 1 \(recurrent\).* too large .* 17 steps"):
        wl.nngp(net, np.ones((1, 30, 1)))


def test_scores_that_magnify_rounding_warn():
    net = wl.Network(wl.Attention(score_var=1e9), LAST)
    with pytest.warns(wl.AccuracyWarning, match=r"layer 1 \(attention\): its scores"):
        wl.nngp(net, np.array([[[1.0, 0], [1, 1e-5]]]))
    assert wl.nngp(net, np.eye(2)[None]) == 0.5  # each token attends to itself alone


def test_neighbours_that_cancel_before_a_layer_norm_warn():
    net = wl.Network(wl.Aggregate(), wl.Dense(), wl.LayerNorm(), POOL)
    with pytest.warns(wl.AccuracyWarning, match="some pixels cancel"):
        wl.nngp(net, wl.Graph([[0.1], [0.2], [-0.3]], 1 - np.eye(3)))


def test_a_recurrent_layer_that_drives_sequences_apart_warns():
    net = wl.Network(wl.Recurrent("erf", state_var=25), LAST)
    x = np.ones((2, 60, 1))
    x[1, 0] += 1e-8
    with pytest.warns(wl.AccuracyWarning) as warned:
        wl.nngp(net, x)
    assert any("magnifies rounding" in str(each.message) for each in warned)


@pytest.mark.parametrize("readout", [LAST, wl.Pixel([79])])
def test_a_chaotic_state_keeps_its_own_variance(readout):
    """Each step more than doubles an error in it."""
    x = normal(1, 80, 1)
    nodes = np.linspace(-9, 9, 4001)
    density = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()
    state = 0
    for value in x.ravel():
        state = density @ np.tanh(np.sqrt(value**2 + 16 * state) * nodes) ** 2
    net = wl.Network(wl.Recurrent("tanh", state_var=16), readout, wl.Dense(), RELU)
    np.testing.assert_allclose(wl.nngp(net, x), state / 2, rtol=1e-9)


def test_the_generated_source_lists_the_instructions_and_their_code():
    source = wl.generated_source(wl.Network(RNN, LAST), sequences(2, 3))
    assert "For each step of the sequences" in source
    assert "a step earlier on both sides" in source
    assert "layer 1 (recurrent): r" in source
    compile(source, "sheets", "exec")

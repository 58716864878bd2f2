"""Users' own kernels and samplers, on sequences and graphs and with the layers for those."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings

import widelimit as wl
from widelimit import strategies, testing
from widelimit.kernels.model.inputs import as_inputs
from widelimit.limits.networks.finite import conditional_kernels
from widelimit.limits.networks.normals import Block
from widelimit.limits.networks.tangent import FiniteTangent
from widelimit.limits.sampling import ragged
from widelimit.limits.sampling.drawing import Drawing
from widelimit.verify.claims.layers.without_formulas import (
    batch_norm_kernels,
    sqrt_attention_kernels,
)

from helpers import FALSE_ALARM, assert_close, normal, random_graphs

RELU = wl.Activation("relu")
DENSE = wl.Dense(weight_var=1.5, bias_var=0.1)
SEQUENCES = np.split(normal(9, 2), [2, 6])
GRAPHS = random_graphs([3, 5, 3])
KEYS = {"seed": 0, "tolerance": 0.05, "error_rate": FALSE_ALARM, "progress": False}
EXACT = {"nngp": wl.nngp, "ntk": wl.ntk}

check = functools.partial(wl.check_kernel, **KEYS)


def on_graphs(normalize, readout):
    return wl.Network(DENSE, RELU, wl.Aggregate(normalize=normalize), readout, DENSE)


def encoder(causal):
    """Large scores need wide networks, and so minutes."""
    block = wl.Residual(wl.Attention(score_var=0.3, weight_var=2, causal=causal, heads=2))
    return wl.Network(DENSE, wl.PositionEmbedding(), block, RELU, wl.KeepPixels(), DENSE)


def rnn(state_var):
    return wl.Network(wl.Recurrent("erf", state_var=state_var), wl.LastStep(), DENSE)


def blocks(tied):
    return wl.Network(DENSE, wl.Repeat(2, wl.Residual(RELU, DENSE), tied=tied), DENSE)


# A network, one that is mistaken for it, and inputs.
CASES = {
    "graphs": (*(on_graphs(n, wl.GlobalSumPool()) for n in ("none", "mean")), GRAPHS),
    "nodes, with a copy": (
        *(on_graphs(n, wl.KeepPixels()) for n in ("mean", "none")),
        [GRAPHS[0], GRAPHS[1], GRAPHS[0]],
    ),
    "graphs that differ only in their edges": (
        *(on_graphs(n, wl.GlobalAvgPool()) for n in ("none", "mean")),
        [wl.Graph(np.ones((3, 1)), edges) for edges in (np.tri(3), np.ones((3, 3)))],
    ),
    "attention": (encoder(True), encoder(False), SEQUENCES[:2]),
    "recurrence": (rnn(1.5), rnn(0), SEQUENCES),
    "ties": (blocks(True), blocks(False), normal(2, 3)),
    "no hidden layer": (
        *(wl.Network(wl.Aggregate(self_loops=s), wl.KeepPixels(), DENSE) for s in (True, False)),
        GRAPHS,
    ),
}


@pytest.mark.parametrize("kernel", EXACT)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.thinned
def test_the_true_kernel_is_confirmed_and_its_rival_refuted(case, kernel):
    net, rival, x = CASES[case]
    true, wrong = (functools.partial(EXACT[kernel], n, backend="numpy") for n in (net, rival))
    testing.assert_kernel(net, x, true, kernel=kernel, **KEYS)
    assert check(net, x, wrong, kernel=kernel).verdict == "refuted"


def test_a_wrong_entry_is_named_by_its_own_row():
    net, _, x = CASES["nodes, with a copy"]
    claimed = wl.nngp(net, x, backend="numpy")
    claimed[9, 4] += 0.3 * np.sqrt(claimed[9, 9] * claimed[4, 4])
    assert check(net, x, claimed).off == [(9, 4)]


@pytest.mark.parametrize("kernel", EXACT)
def test_sqrt_attention_is_checked_though_it_stays_random(kernel):
    x = normal(2, 2, 3)
    net = wl.Network(wl.Attention(score_var=1.5, scaling="sqrt"), wl.KeepPixels())
    for score_var, verdict in (1.5, "confirmed"), (1e-9, "refuted"):
        limits = dict(zip(EXACT, sqrt_attention_kernels(x, score_var, causal=False), strict=True))
        assert check(net, x, limits[kernel], kernel=kernel).verdict == verdict


BATCH_NORM = wl.Network(wl.Dense(), wl.BatchNorm(), wl.KeepPixels(), wl.Dense())


def batch_norm_kernel(x, kernel):
    tokens = np.concatenate(x)
    limits = batch_norm_kernels(tokens @ tokens.T / tokens.shape[1])
    return dict(zip(EXACT, limits, strict=True))[kernel]


@pytest.mark.parametrize("kernel", EXACT)
def test_batch_norm_counts_every_input_and_every_copy(kernel):
    short, long = np.split(normal(12, 32), [3])
    x = [short + 1, long, short + 1]
    assert check(BATCH_NORM, x, batch_norm_kernel(x, kernel), kernel=kernel)
    rows = [*range(12), *range(3)]
    without_the_copy = batch_norm_kernel(x[:2], kernel)[np.ix_(rows, rows)]
    assert check(BATCH_NORM, x, without_the_copy, kernel=kernel).verdict == "refuted"


def test_a_batch_of_two_directions_has_a_kernel_and_no_ntk():
    assert check(BATCH_NORM, SEQUENCES, np.eye(9)).verdict == "refuted"
    result = check(BATCH_NORM, SEQUENCES, np.eye(9), kernel="ntk")
    assert result.verdict == "inconclusive"
    assert "layer 2 (batch_norm) vary in too few directions" in result.detail


def test_a_batch_that_differs_only_by_rounding_leaves_no_verdict():
    x = [np.full((2, 1), 0.1), np.full((3, 1), 0.1 + 2e-17)]
    assert "hardly differs between inputs" in check(BATCH_NORM, x, np.eye(5)).detail


def test_near_pixels_of_two_lengths_leave_no_verdict_in_a_sharp_network():
    net = wl.Network(wl.Repeat(4, wl.Dense(), wl.Activation("sign")), wl.LastStep(), wl.Dense())
    result = check(net, [[[1, 0]], [[0, 1], [1, 1e-5]]], np.ones((2, 2)))
    assert result.verdict == "inconclusive"
    assert "do not tell inputs 0 and 1 apart" in result.detail


@pytest.mark.parametrize(
    ("net", "x", "claimed", "message"),
    [
        (rnn(1), SEQUENCES, "k12", "two arrays of one shape"),
        (on_graphs("none", wl.GlobalSumPool()), GRAPHS[::2], "k12", "two arrays of one shape"),
        (BATCH_NORM, normal(2, 2, 2), "k12", "an entry depends on all the inputs"),
        (encoder(True), SEQUENCES, np.eye(3), r"keeps 9 pixels in all, so it must be \(9, 9\)"),
        (encoder(True), [normal(1, 2), normal(129, 2)], np.eye(130), "up to 258 rows"),
        (on_graphs("none", wl.GlobalSumPool()), SEQUENCES, np.eye(3), "needs graphs"),
        (wl.Network(DENSE, wl.Flatten()), SEQUENCES, np.eye(3), "needs the same pixels"),
    ],
)
def test_refusals(net, x, claimed, message):
    with pytest.raises(wl.InputError, match=message):
        check(net, x, claimed)


def gcn_sampler(graphs, width, seed, *, self_loops):
    generator = np.random.default_rng(seed)
    first, last = generator.normal(size=(2, width)), generator.normal(size=(width, 64))
    hidden = [np.maximum(graph.features @ first / 2**0.5, 0) for graph in graphs]
    summed = [g.adjacency @ h + self_loops * h for g, h in zip(graphs, hidden, strict=True)]
    return np.concatenate(summed) @ last / width**0.5


def test_a_sampler_on_graphs_of_several_sizes():
    net = wl.Network(wl.Dense(), RELU, wl.Aggregate(), wl.KeepPixels(), wl.Dense())
    right, wrong = (functools.partial(gcn_sampler, self_loops=s) for s in (1, 0))
    keys = KEYS | {"tolerance": 0.15}
    testing.assert_sampler(net, GRAPHS[:2], right, **keys)
    assert wl.check_sampler(net, GRAPHS[:2], wrong, **keys).verdict == "refuted"


def rnn_sampler(sequences, width, seed, *, fresh):
    generator = np.random.default_rng(seed)
    inward, last = generator.normal(size=(1, width)), generator.normal(size=(width, 64))
    onward = generator.normal(size=(3, width, width)) / width**0.5
    states = np.zeros((len(sequences), width))
    for state, sequence in zip(states, sequences, strict=True):
        for time, step in enumerate(sequence):
            state[:] = np.maximum(step @ inward + state @ onward[time if fresh else 0], 0)
    return states @ last / width**0.5


def test_a_sampler_must_use_one_matrix_at_every_step():
    """Only sequences of different lengths show it."""
    net = wl.Network(wl.Recurrent("relu"), wl.LastStep(), wl.Dense())
    x = [np.array([[2.0], [0]]), np.array([[0.0], [2], [0]])]
    for fresh, verdict in (False, "confirmed"), (True, "refuted"):
        sampler = functools.partial(rnn_sampler, fresh=fresh)
        assert wl.check_sampler(net, x, sampler, **KEYS | {"tolerance": 0.15}).verdict == verdict


EXTRAS = ["residual", "dropout", "batch_norm", "position_embedding", "tied", "keep_pixels"]


@settings(max_examples=settings().max_examples // 2)
@given(
    strategies.networks_with_sequences(extras=EXTRAS)
    | strategies.networks_with_graphs(extras=[*EXTRAS, "aggregate"])
)
@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
def test_the_checks_draw_the_networks_of_monte_carlo(problem):
    net, x = problem[0], as_inputs(problem[1], "x", ragged=True)
    network, counts = ragged.network_on(net, x, 4), ragged.row_counts(net, x)
    job = Drawing(net, x, 4, 1, 2, 0, False, "numpy", "float64", tangent=True)
    both = job.draw(Block(0, 0, 2))
    expected = conditional_kernels(0, job.forward(both, "features"))
    found = conditional_kernels(0, FiniteTangent(network).factors(x, *np.split(both, 2, axis=1)))
    own, repeated = ragged.own_rows(counts, range(len(x))), ragged.repeated_rows(counts)
    assert_close(found, expected[:, repeated[:, None], repeated], 1e-12)
    assert (repeated[own] == np.arange(counts.sum())).all()

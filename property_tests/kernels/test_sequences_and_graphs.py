"""The laws of attention, recurrence, graphs and tied weights, each with a bug that it catches."""

import dataclasses
import itertools
import json

import networkx as nx
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import sparse

import widelimit as wl
from widelimit import strategies
from widelimit.kernels.model import graphs
from widelimit.kernels.model.layers import branching
from widelimit.kernels.recursion import covariances, own_maps
from widelimit.verify.checks.strategies import generators

from helpers import assert_close, edited, normal, toml
from plain_recursion import PlainRecursion
from planting import changed_result, replaced

RELU = wl.Activation("relu")
DENSE = wl.Dense(weight_var=1.5, bias_var=0.1)
# Two routes round differently, and the NTK of a kink takes the square root of that.
TOLERANCES = {wl.nngp: 1e-10, wl.ntk: 1e-6}

ANY_INPUT = ["residual", "sum", "layer_norm", "repeat", "trainable", "tie", "tied"]
WITH_POSITIONS = [*ANY_INPUT, "position_embedding", "heads"]
WITH_EDGES = [*ANY_INPUT, "aggregate", "aggregate", "aggregate"]
BY_PIXEL = {"readouts": ["keep_pixels"]}

GRAPHS = strategies.networks_with_graphs(extras=WITH_EDGES, kinds=["dense", "dense", "attention"])
NODES = strategies.networks_with_graphs(extras=WITH_EDGES, **BY_PIXEL)
SEQUENCES = strategies.networks_with_sequences(extras=WITH_POSITIONS)
STEPS = strategies.networks_with_sequences(extras=WITH_POSITIONS, **BY_PIXEL)
FILTERS = strategies.networks_with_sequences(
    kinds=["conv", "conv", "attention", "recurrent"], extras=WITH_POSITIONS
)
PROBLEMS = st.one_of(GRAPHS, NODES, SEQUENCES, STEPS, FILTERS)

LAWS = {}


def law(problems):
    """A law takes a network, its inputs, `nngp` or `ntk`, and a random generator."""

    def entered(function):
        LAWS[function] = problems
        return function

    return entered


def assert_same(function, first, second):
    """Each is a network and its inputs."""
    found, expected = (function(*problem, backend="numpy") for problem in (first, second))
    assert_close(found, expected, TOLERANCES[function])


def with_key(problem, kind, **keys):
    net, x = problem
    return edited(net, lambda table: table | keys if table["type"] == kind else table), x


def has(word):
    return lambda problem: word in str(problem[0].to_dict())


def unmasked(problem):
    return with_key(problem, "attention", causal=False)


@law(GRAPHS.map(unmasked) | NODES)
def relabelling_nodes_only_permutes_their_rows(net, x, function, generator):
    orders = [generator.permutation(len(graph.features)) for graph in x]
    relabelled = [
        wl.Graph(graph.features[order], graph.adjacency[order][:, order])
        for graph, order in zip(x, orders, strict=True)
    ]
    expected = function(net, x, backend="numpy")
    if wl.KeepPixels() in net.layers:
        starts = np.cumsum([0, *map(len, orders)])
        expected = expected[:, np.concatenate([*map(np.add, starts, orders)])]
    assert_close(function(net, x, relabelled, backend="numpy"), expected, TOLERANCES[function])


def as_networkx(graph):
    """Its nodes have names that are not in sorted order. A node reads those that point to it."""
    made = nx.DiGraph()
    made.add_nodes_from((-node, {"label": row}) for node, row in enumerate(graph.features))
    for (reader, read), weight in graph.adjacency.todok().items():
        made.add_edge(-read, -reader, weight=weight)
    return wl.Graph("label", made)


def as_halves(graph):
    """Each edge is listed twice, out of order, and a 0 is stored."""
    edges = graph.adjacency.tocoo()
    rows, columns = (np.r_[each[::-1], each, 0] for each in (edges.row, edges.col))
    weights = np.r_[edges.data[::-1] / 2, edges.data / 2, 0]
    return wl.Graph(graph.features, sparse.coo_matrix((weights, (rows, columns)), edges.shape))


@law(NODES)
def every_form_of_an_adjacency_gives_one_kernel(net, x, function, _):
    dense = [wl.Graph(graph.features, graph.adjacency.toarray().tolist()) for graph in x]
    for form in as_networkx, as_halves:
        assert_same(function, (net, [*map(form, x)]), (net, dense))


@law(
    strategies.networks_with_sequences(
        kinds=["attention", "attention", "dense"], readouts=["global_avg_pool"], extras=ANY_INPUT
    ).map(unmasked)
)
def pooled_attention_ignores_the_order_of_tokens(net, x, function, generator):
    assert_same(function, (net, x, [*map(generator.permutation, x)]), (net, x))


@law(STEPS.map(lambda problem: with_key(problem, "attention", causal=True)))
def a_causal_output_ignores_later_tokens(net, x, function, generator):
    cuts = [generator.integers(1, len(each) + 1) for each in x]
    prefixes = [each[:cut] for each, cut in zip(x, cuts, strict=True)]
    early = np.concatenate([np.arange(len(each)) < cut for each, cut in zip(x, cuts, strict=True)])
    expected = function(net, x, backend="numpy")[:, early]
    assert_close(function(net, x, prefixes, backend="numpy"), expected, TOLERANCES[function])


@law(PROBLEMS)
def an_entry_is_that_of_its_pair_alone(net, x, function, _):
    blocks = [[None] * len(x) for _ in x]
    for i, j in itertools.combinations_with_replacement(range(len(x)), 2):
        blocks[i][j] = function(net, [x[i]], [x[j]], backend="numpy")
        blocks[j][i] = blocks[i][j].T
    assert_close(function(net, x, backend="numpy"), np.block(blocks), TOLERANCES[function])


@law(
    strategies.networks_with_sequences(extras=["position_embedding", "layer_norm"], **BY_PIXEL)
    | strategies.networks_with_graphs(extras=["aggregate"], **BY_PIXEL)
)
def tying_a_plain_chain_changes_nothing(net, x, function, _):
    """No two uses of a matrix meet."""
    body = net.layers[: net.layers.index(wl.KeepPixels())]
    tied, untied = (
        wl.Network(DENSE, wl.Repeat(2, *body, tied=tied), wl.KeepPixels()) for tied in (True, False)
    )
    assert_same(function, (tied, x), (untied, x))


@law(
    st.tuples(
        st.sampled_from([[DENSE], [wl.Conv([2])], [wl.Aggregate(normalize="mean"), DENSE]]),
        strategies.graphs(),
    )
)
def tying_residual_blocks_adds_variance(layers, x, function, _):
    """What the passes add to the stream is then positively correlated, since ReLU is positive."""
    blocks = (wl.Repeat(3, wl.Residual(RELU, *layers), tied=tied) for tied in (True, False))
    tied, untied = (
        function(wl.Network(DENSE, block, wl.KeepPixels()), x, backend="numpy") for block in blocks
    )
    assert (tied.diagonal() > (1 + 10 * TOLERANCES[function]) * untied.diagonal()).all()


def with_names_for_ties(net):
    """Each tied repeat becomes a plain one, in which each layer with weights has a name."""
    names = map(str, itertools.count())

    def named(table):
        inner = {key: [*map(named, table[key])] for key in ("layers", "shortcut") if key in table}
        if "branches" in table:
            inner["branches"] = [[*map(named, branch)] for branch in table["branches"]]
        if table.get("times", 1) > 1:  # its own passes have weights of their own
            inner = {"times": 1, "layers": [*map(named, table["layers"] * table["times"])]}
        has_weights = any(key.endswith("_var") for key in table)
        return ({"tie": next(names)} if has_weights else {}) | table | inner

    def untied(table):
        if not table.get("tied"):
            return table
        return {
            "type": "repeat",
            "times": 1,
            "layers": [*map(named, table["layers"])] * table["times"],
        }

    return edited(net, untied)


@law(PROBLEMS.filter(has("tied")))
def a_tied_repeat_equals_its_passes_tied_by_name(net, x, function, _):
    assert_same(function, (with_names_for_ties(net), x), (net, x))


@law(PROBLEMS)
def the_kernel_is_positive_semi_definite(net, x, function, _):
    kernel = function(net, x, backend="numpy")
    assert np.linalg.eigvalsh(kernel).min() >= -TOLERANCES[function] * kernel.max()


@law(PROBLEMS)
def the_back_ends_agree_with_a_plain_recursion(net, x, function, _):
    if isinstance(x[0], wl.Graph):
        plain = PlainRecursion([g.features for g in x], [g.adjacency.toarray() for g in x])
    else:
        plain = PlainRecursion(x)
    kernel, tangent = plain.kernels(net.to_dict()["layers"])
    for backend in "numpy", "numba":
        expected = tangent if function is wl.ntk else kernel
        assert_close(function(net, x, backend=backend), expected, TOLERANCES[function])


def try_law(law, function, **options):
    @settings(**options)
    @given(LAWS[law], generators)
    def run(problem, generator):
        law(*problem, function, generator)

    run()


@pytest.mark.parametrize("function", [wl.nngp, wl.ntk])
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.thinned
def test_the_law_holds(law, function):
    try_law(law, function, max_examples=settings().max_examples // 4)


def changed_arguments(owner, name, change):
    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *given, **keys: original(*change(*given), **keys))

    return plant


def built_with(kind, **keys):
    """A layer that builds its primitives as if it had these keys."""
    return changed_arguments(
        kind, "build", lambda layer, site: (dataclasses.replace(layer, **keys), site)
    )


def adjacencies_changed(change):
    return changed_arguments(own_maps, "of_graphs", lambda all_, rule: (change(all_), rule))


PLANTED = {
    "only the upper triangle of an adjacency is read": (
        adjacencies_changed(lambda matrices: [*map(sparse.triu, matrices)]),
        relabelling_nodes_only_permutes_their_rows,
    ),
    "a NetworkX node reads those that it points to": (
        changed_result(graphs, "_from_networkx", lambda found, *_: (found[0], found[1].T)),
        every_form_of_an_adjacency_gives_one_kernel,
    ),
    "attention is always causal": (
        built_with(wl.Attention, causal=True),
        pooled_attention_ignores_the_order_of_tokens,
    ),
    "attention is never causal": (
        built_with(wl.Attention, causal=False),
        a_causal_output_ignores_later_tokens,
    ),
    "graphs of one size swap their edges": (
        adjacencies_changed(lambda matrices: matrices[::-1]),
        an_entry_is_that_of_its_pair_alone,
    ),
    "a tied pass loses its last layer": (
        changed_result(branching, "_with_layers_of", lambda found, *_: found[:-1] or found),
        tying_a_plain_chain_changes_nothing,
    ),
    "a repeat is never tied": (
        replaced(branching, "_with_ties", tuple),
        tying_residual_blocks_adds_variance,
    ),
    "a tied repeat does not tie a recurrent layer": (
        replaced(wl.Recurrent, "with_tie", lambda layer, _: layer),
        a_tied_repeat_equals_its_passes_tied_by_name,
    ),
    "two uses of a matrix covary twice as much": (
        changed_result(
            covariances._Builder,
            "_through_weights",
            lambda terms, _, left, right: {
                e: f * (1 if left is right else -2) for e, f in terms.items()
            },
        ),
        the_kernel_is_positive_semi_definite,
    ),
    **{
        f"{kind.__name__} ignores its {key}": (
            built_with(kind, **{key: value}),
            the_back_ends_agree_with_a_plain_recursion,
        )
        for kind, key, value in [
            (wl.Attention, "score_var", 1),
            (wl.Recurrent, "state_var", 1),
            (wl.PositionEmbedding, "embedding_var", 1),
            (wl.Aggregate, "normalize", "mean"),
        ]
    },
}


def test_every_law_has_a_bug():
    assert {law for _, law in PLANTED.values()} == set(LAWS)


@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
@pytest.mark.parametrize("bug", PLANTED)
def test_the_law_catches_the_bug(bug, monkeypatch):
    plant, law = PLANTED[bug]
    plant(monkeypatch)
    # The search ends at its first find.
    options = {"phases": [Phase.generate], "database": None, "report_multiple_bugs": False}
    with pytest.raises(AssertionError):
        try_law(law, wl.ntk, max_examples=2000, **options)


@pytest.mark.parametrize("function", [wl.nngp, wl.ntk])
@pytest.mark.parametrize(
    "layers",
    [
        [wl.PositionEmbedding(), RELU, wl.Attention()],
        [wl.Attention(causal=True)],
        [wl.Recurrent("erf")],
    ],
)
def test_positions_masks_and_recurrence_see_the_order_of_tokens(layers, function):
    net, x = wl.Network(DENSE, *layers, wl.GlobalAvgPool()), normal(4, 3)
    (own, between), (_, reversed_own) = function(net, [x, x[::-1]])
    assert own + reversed_own - 2 * between > 1e4 * TOLERANCES[function] * own


@given(
    PROBLEMS
    | strategies.networks_with_inputs(
        kinds=["attention", "recurrent"], extras=["batch_norm", "scaling", "heads", "last_step"]
    )
)
def test_model_files_round_trip(tmp_path, problem):
    net, _ = problem
    (tmp_path / "m.json").write_text(json.dumps(net.to_dict()))
    (tmp_path / "m.toml").write_text(f"layers = {toml(net.to_dict()['layers'])}")
    assert wl.load_model(tmp_path / "m.json") == net == wl.load_model(tmp_path / "m.toml")
    assert eval(repr(net), vars(wl).copy()) == net

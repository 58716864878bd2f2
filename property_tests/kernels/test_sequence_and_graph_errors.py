"""A wrong graph, list of inputs, layer or tie is refused, with its cause."""

import re

import networkx as nx
import numpy as np
import pytest
from hypothesis import Phase, find, settings
from scipy import sparse

import widelimit as wl
from widelimit import strategies

RELU = wl.Activation("relu")
FEATURES, EDGES = np.ones((3, 2)), np.ones((3, 3))
GRAPH = wl.Graph(FEATURES, EDGES)
ON_GRAPHS = wl.Network(wl.Aggregate(), wl.Dense(), wl.GlobalAvgPool())
ON_SEQUENCES = wl.Network(wl.Recurrent("erf"), wl.LastStep())
TIED = wl.Dense(tie="shared")


def refused(message):
    return pytest.raises(wl.InputError, match=re.escape(message))


def with_entry(matrix, value):
    changed = matrix.copy()
    changed[2, 1] = value
    return changed


@pytest.mark.parametrize(
    ("features", "adjacency", "message"),
    [
        (FEATURES, np.ones((3, 4)), "shape (3, 4), but the features have 3 nodes"),
        (FEATURES, nx.path_graph(4), "shape (4, 4), but the features have 3 nodes"),
        (FEATURES, [[0, 1], [1, 2], [2, 0]], "If it is a list of edges"),
        (FEATURES, [[0, 1, 0], [1], [0]], "adjacency must be a rectangular array"),
        (FEATURES, {0: [1]}, "adjacency must hold real numbers; got {0: [1]}"),
        (FEATURES, 1j * EDGES, "adjacency must hold real numbers"),
        (FEATURES, np.ma.masked_equal(np.eye(3), 0), "adjacency has masked entries"),
        (FEATURES, with_entry(EDGES, -1), "adjacency[2, 1] is -1.0"),
        (FEATURES, sparse.csc_array(with_entry(EDGES, np.nan)), "adjacency[2, 1] is nan"),
        (FEATURES, 1e308 * EDGES, "from 0 to 1e+300"),  # a mean would divide by infinity
        (FEATURES[:2], nx.Graph([(0, 1, {"weight": "heavy"})]), "'weight' must be a number"),
        ([], [], "the graph is empty"),
        (np.ones((0, 2)), np.ones((0, 0)), "the graph is empty"),
        ("label", nx.Graph(), "the graph is empty"),
        ("label", nx.path_graph(3), "node 0 has no attribute 'label'"),
        (nx.path_graph(3), FEATURES, "comes second"),
        (None, EDGES, "np.ones((nodes, 1))"),
        (np.ones(3), EDGES, "features[:, None]"),
        (with_entry(FEATURES, np.inf), EDGES, "features[2, 1] is inf"),
    ],
)
def test_a_wrong_graph(features, adjacency, message):
    with refused(message):
        wl.Graph(features, adjacency)


def test_a_graph_does_not_follow_the_arrays_that_it_was_made_from():
    features, edges = FEATURES.copy(), sparse.csr_array(EDGES)
    graph = wl.Graph(features, edges)
    features[:] = edges.data[:] = 7
    assert graph == GRAPH


@pytest.mark.parametrize(
    ("net", "sides", "message"),
    [
        (ON_GRAPHS, [[]], "x1 is empty"),
        (ON_GRAPHS, [[GRAPH, FEATURES]], "x1[0] is a Graph and x1[1] is not"),
        (ON_GRAPHS, [[FEATURES]], "layer 1 (aggregate) needs graphs"),
        (ON_GRAPHS, [[GRAPH], [FEATURES]], "x2 has no adjacency"),
        (ON_GRAPHS, [[nx.path_graph(3)]], "widelimit.Graph(features, adjacency)"),
        (ON_GRAPHS, [[GRAPH, wl.Graph(EDGES, EDGES)]], "but not in their channels"),
        (ON_SEQUENCES, [[GRAPH], [FEATURES]], "must both be graphs, or neither"),
        (ON_SEQUENCES, [[FEATURES, EDGES]], "but not in their channels"),
        (ON_SEQUENCES, [[FEATURES, FEATURES[:0]]], "x1[1] is empty"),
        (ON_SEQUENCES, [[np.ones(3), np.ones(4)]], "give sequence[:, None]"),
        (ON_SEQUENCES, [FEATURES], "If it is a single input: x1[None]"),
        (ON_SEQUENCES, [np.ones((2, 3, 3, 1))], "layer 1 (recurrent) needs 1 pixel axes"),
        (wl.Network(wl.Attention(), wl.Dense()), [FEATURES], "(attention) needs pixel axes"),
        (wl.Network(wl.Attention(scaling="sqrt"), wl.LastStep()), [[FEATURES]], "monte_carlo"),
        (wl.Network(wl.Dense(), wl.BatchNorm(), wl.Dense()), [FEATURES], "monte_carlo"),
        (
            wl.Network(wl.Dense(), wl.PositionEmbedding(), wl.GlobalAvgPool()),
            [[np.ones((2, 3, 1)), np.ones((2, 4, 1))]],
            "may differ only along the first axis",
        ),
        (
            wl.Network(wl.Dense(), wl.Repeat(2, wl.Local([2], stride=2), tied=True), wl.Flatten()),
            [np.ones((1, 8, 1))],
            "one has 2 pixels and the other 4",
        ),
    ],
)
def test_inputs_that_do_not_suit_the_network(net, sides, message):
    for function in wl.nngp, wl.ntk:
        with refused(message):
            function(net, *sides)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"type": "attention", "heads": 0}, "heads must be a whole number, 1 or more"),
        ({"type": "attention", "scaling": "root"}, "Choose from: linear, sqrt"),
        ({"type": "attention", "causal": "yes"}, "causal must be true or false"),
        ({"type": "attention", "score_var": -1}, "score_var is a variance"),
        ({"type": "position_embedding", "embedding_var": -1}, "embedding_var is a variance"),
        ({"type": "recurrent"}, "the key 'activation' is missing"),
        ({"type": "recurrent", "activation": "tnah"}, "Did you mean 'tanh'?"),
        ({"type": "recurrent", "activation": "erf", "hidden_size": 8}, "A layer has no width"),
        ({"type": "lstm"}, "there are no gated recurrent layers"),
        ({"type": "aggregate", "normalize": "sum"}, "Choose from: none, mean, symmetric"),
        ({"type": "aggregate", "self_loops": 1}, "self_loops must be true or false"),
        ({"type": "dense", "tie": True}, "tie must be a name"),
        ({"type": "dense", "tie": " "}, "tie must be a name"),
        ({"type": "repeat", "times": 2, "layers": [{"type": "relu"}], "tied": "a"}, "true or"),
    ],
)
def test_a_wrong_key(table, message):
    with refused(message) as caught:
        wl.Network.from_dict({"layers": [{"type": "dense"}, table, {"type": "flatten"}]})
    assert str(caught.value).startswith("layer 2")


@pytest.mark.parametrize("kind", [wl.Attention, wl.PositionEmbedding, wl.Recurrent])
def test_a_width_is_no_argument(kind):
    with refused("A layer has no width"):
        kind(64)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([wl.Repeat(2, wl.Dense(), RELU, tied=True)], "one reads the input's channels"),
        (
            [wl.Dense(), TIED, wl.Dense(tie="shared", bias_var=1)],
            "must agree in their type and all",
        ),
        ([wl.Dense(), TIED, wl.Conv([1], tie="shared")], "must agree in their type and all"),
        ([wl.Dense(), TIED, wl.Concat([], wl.Dense()), TIED], "takes 2 widths of channels to 1"),
        ([wl.Dense(), TIED, wl.Flatten(), TIED], "only one reads all the pixels of layer 3"),
        ([wl.PositionEmbedding()], "acts on the input"),
        ([wl.AvgPool([2]), wl.Aggregate()], "layer 1 (avg_pool) has moved them"),
        ([wl.LastStep(), wl.Aggregate()], "layer 1 (last_step) has removed them"),
        ([wl.Conv([3, 3]), wl.Recurrent("erf")], "has 1 pixel axes, but layer 1 (conv) has 2"),
    ],
)
def test_layers_that_do_not_go_together(layers, message):
    with refused(message):
        wl.Network(*layers, wl.Flatten(), wl.Dense())


def test_a_strategy_for_arrays_refuses_to_aggregate():
    problems = strategies.networks_with_inputs(axes=[1], kinds=["dense"], extras=["aggregate"])
    with refused("networks_with_graphs"):
        find(problems, lambda _: False, settings=settings(phases=[Phase.generate], database=None))

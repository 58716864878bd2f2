"""Modules on sequences and graphs, with ties and batch norm, are the finite networks."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import sparse, stats

import widelimit as wl
from widelimit import strategies
from widelimit.limits.bayesian.problem import Problem
from widelimit.limits.pytorch import training
from widelimit.limits.pytorch.nuts import Chains
from widelimit.torch import empirical_ntk, linearize, to_module

from helpers import FALSE_ALARM, assert_close, normal

RELU, ERF = wl.Activation("relu"), wl.Activation("erf")
DENSE = wl.Dense(weight_var=1.5, bias_var=0.3)
PATH = np.array([[0, 2, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0.0]])
GRAPHS = [wl.Graph(normal(4, 2), PATH), wl.Graph(-normal(3, 2), np.ones((3, 3)))]
SEQUENCES = [graph.features for graph in GRAPHS]
ON_GRAPHS = wl.Network(
    DENSE,
    wl.Residual(RELU, wl.Aggregate(self_loops=False, normalize="symmetric"), DENSE),
    wl.Aggregate(normalize="mean"),
    wl.KeepPixels(),
    DENSE,
)
ON_SEQUENCES = wl.Network(
    wl.Recurrent("tanh", bias_var=0.1),
    wl.PositionEmbedding(),
    wl.Repeat(2, wl.Residual(wl.Attention(causal=True, heads=2), DENSE), tied=True),
    wl.LastStep(),
    DENSE,
)


def module_of(net, shape=(4, 2), **keys):
    return to_module(net, shape, **{"width": 8, "seed": 3, "dtype": torch.float64} | keys)


def values(tensor):
    return tensor.detach().numpy()


EXTRAS = [
    *("residual", "concat", "product", "repeat", "layer_norm", "batch_norm", "trainable"),
    *("attention", "position_embedding", "scaling", "heads", "tie", "tied"),
]


@given(
    strategies.networks_with_sequences(extras=[*EXTRAS, "keep_pixels"])
    | strategies.networks_with_graphs(extras=[*EXTRAS, *["aggregate"] * 3, "keep_pixels"])
    | strategies.networks_with_inputs(extras=[*EXTRAS, "last_step"], axes=[0, 2]),
    st.sampled_from([None, "standard", "ntk"]),
)
def test_the_module_is_the_sampled_network(problem, parameterization):
    net, x = problem
    with warnings.catch_warnings(record=True, action="always") as lost_to_rounding:
        expected = wl.sample(net, x, width=8, draws=1, seed=3)[0]
    assume(not lost_to_rounding)
    module = module_of(net, max(one.shape for one in x), parameterization=parameterization)
    assert_close(values(module(list(x))), expected, 1e-9)


def test_every_way_to_give_graphs_agrees():
    module, features = module_of(ON_GRAPHS), normal(3, 4, 2)
    x, path = torch.tensor(features), torch.tensor(PATH)
    expected = values(module([wl.Graph(each, PATH) for each in features]))
    for adjacency in path, path.expand(3, 4, 4), path.to_sparse(), sparse.csr_array(PATH):
        assert_close(values(module(x, adjacency)), expected.reshape(3, 4, 1), 1e-13)
    assert_close(values(module(wl.Graph(features[0], PATH))), expected[:4], 1e-13)

    each = np.array([PATH, PATH.T, np.eye(4)])
    expected = values(module([*map(wl.Graph, features, each)]))
    assert_close(values(module(x, torch.tensor(each))), expected.reshape(3, 4, 1), 1e-13)


def test_a_sparse_graph_stays_sparse():
    nodes = 200_000  # dense, its adjacency would take 320 GB
    ring = sparse.eye_array(nodes, k=1) + sparse.eye_array(nodes, k=1 - nodes)
    module = module_of(ON_GRAPHS, width=2)
    outputs = module(wl.Graph(np.ones((nodes, 2)), ring))
    outputs.sum().backward()
    alike = module(wl.Graph(np.ones((1, 2)), [[1]]))
    assert torch.allclose(outputs, alike)


def test_a_list_of_tensors_keeps_its_gradients():
    x = [torch.tensor(each, requires_grad=True) for each in SEQUENCES]
    assert torch.autograd.gradcheck(lambda *some: module_of(ON_SEQUENCES)(some), x)


X = torch.ones(3, 4, 2, dtype=torch.float64)


@pytest.mark.parametrize(
    ("net", "arguments", "message"),
    [
        (ON_GRAPHS, [X], r"layer 2.2 \(aggregate\) needs graphs"),
        (ON_GRAPHS, [SEQUENCES], "needs graphs"),
        (ON_GRAPHS, [X, torch.ones(3, 3)], r"must be \(4, 4\), or else dense and \(3, 4, 4\)"),
        (ON_GRAPHS, [X, torch.ones(3, 4, 4).to_sparse()], "several sparse graphs as a list"),
        (ON_GRAPHS, [X, PATH], "must be a tensor or a SciPy matrix"),
        (ON_GRAPHS, [GRAPHS, torch.ones(4, 4)], "goes with one tensor"),
        (ON_GRAPHS, [[GRAPHS[0], X[0]]], "is a Graph and"),
        (ON_GRAPHS, [[wl.Graph(PATH, PATH)]], "takes inputs such as 4x2"),
        (ON_SEQUENCES, [[]], "x is empty"),
        (ON_SEQUENCES, [[X[0], X[0, :0]]], "takes inputs such as 4x2"),
        (ON_SEQUENCES, [X.repeat(1, 2, 1)], "has vectors for 4 positions, and 8 reach it"),
    ],
)
def test_inputs_that_do_not_suit_the_module(net, arguments, message):
    with pytest.raises(wl.InputError, match=message):
        module_of(net)(*arguments)


def test_tied_layers_have_one_parameter_for_all_uses():
    def names(times):
        block = wl.Repeat(times, wl.Residual(wl.PositionEmbedding(), wl.Attention()), tied=True)
        module = module_of(wl.Network(wl.Recurrent("erf"), block, wl.LastStep()))
        twins = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module.float()
        return {tuple(dict(twin.named_parameters())) for twin in twins}

    expected = (
        *("layers.0.from_input.weight", "layers.0.from_input.bias", "layers.0.from_state.weight"),
        *("layers.1.layers.0.vectors", "layers.1.layers.1.queries.weight"),
        "layers.1.layers.1.values.weight",
    )
    assert names(3) == names(1) == {expected}


def test_attention_and_recurrence_take_one_width_and_positions_none():
    layers = wl.Recurrent("erf"), wl.PositionEmbedding(), wl.Attention(), wl.LastStep(), DENSE
    net = wl.Network(*layers)
    module = module_of(net, width=[5, 7])
    assert module.layers[1].vectors.shape == (4, 5)
    expected = wl.sample(net, SEQUENCES, width=[5, 7], draws=1, seed=3)[0]
    assert_close(values(module(SEQUENCES)), expected, 1e-12)


def products_of_gradients(module, *inputs):
    trained = [each for each in module.parameters() if each.requires_grad]
    rows = [
        torch.cat([*map(torch.ravel, torch.autograd.grad(output, trained, retain_graph=True))])
        for output in module(*inputs).ravel()
    ]
    return values(torch.stack(rows) @ torch.stack(rows).T)


def blocks(tied):
    return DENSE, wl.Repeat(3, wl.Residual(RELU, DENSE), tied=tied)


# Each has a twin, whose NTK the modules must not have.
LIMITS = {
    "attention": (
        [DENSE, wl.Attention(weight_var=3, causal=True, heads=2)],
        [DENSE, wl.Attention(causal=True, heads=2)],
    ),
    "positions": (
        [DENSE, wl.PositionEmbedding(embedding_var=9), RELU],
        [DENSE, wl.PositionEmbedding(), RELU],
    ),
    "recurrent": ([wl.Recurrent("erf", state_var=2)], [wl.Recurrent("erf", state_var=0)]),
    "aggregate": ([DENSE, RELU, wl.Aggregate()], [DENSE, RELU, wl.Aggregate(normalize="mean")]),
    "tied": (blocks(True), blocks(False)),
}


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
@pytest.mark.parametrize("case", LIMITS)
@pytest.mark.thinned
def test_the_gradients_tend_to_the_ntk(case, parameterization):
    """Twice the error at width 2n, less that at n, leaves terms in 1/n^2: far below the noise."""
    net, twin = (wl.Network(*layers, wl.LastStep(), wl.Dense()) for layers in LIMITS[case])
    widths, draws = (64, 128), 100
    kernels = {
        width: [
            products_of_gradients(
                module_of(net, width=width, seed=seed, parameterization=parameterization), GRAPHS
            )
            for seed in range(width * draws, (width + 1) * draws)
        ]
        for width in widths
    }

    def sizes_of_errors(network):
        ratios = []
        for width in widths:
            keys = {"parameterization": "standard", "width": width}
            limit = wl.ntk(network, GRAPHS, **keys if parameterization == "standard" else {})
            ratios.append((kernels[width] - limit) / np.sqrt(np.outer(*[limit.diagonal()] * 2)))
        errors = 2 * ratios[1] - ratios[0]
        return abs(errors.mean(axis=0)) / stats.sem(errors)

    most = stats.t.isf(FALSE_ALARM / (2 * 3), draws - 1)
    assert sizes_of_errors(net).max() < most < sizes_of_errors(twin).max()


FEATURES = torch.tensor(normal(3, 4, 2))
CALLS = {
    "sequences": (ON_SEQUENCES, [FEATURES]),
    "dense graphs": (ON_GRAPHS, [FEATURES, torch.tensor(np.array([PATH, PATH.T, np.eye(4)]))]),
    "sparse graphs": (ON_GRAPHS, [GRAPHS]),
}


@pytest.mark.parametrize("case", ["sequences", "dense graphs"])
def test_empirical_ntk_takes_the_modules(case):
    net, inputs = CALLS[case]
    module = module_of(net, parameterization="ntk")
    expected = products_of_gradients(module, *inputs)
    found = empirical_ntk(module, tuple(inputs), per_output=True).transpose(1, 2)
    assert_close(values(found).reshape(expected.shape), expected, 1e-12)


@pytest.mark.parametrize("case", CALLS)
def test_a_linearised_module_has_the_same_outputs_and_gradients(case):
    net, inputs = CALLS[case]
    module = module_of(net)
    linear = linearize(module)
    assert_close(values(linear(*inputs)), values(module(*inputs)), 1e-13)
    expected = products_of_gradients(module, *inputs)
    assert_close(products_of_gradients(linear, *inputs), expected, 1e-12)


BATCH_NORM = wl.Network(DENSE, wl.BatchNorm(), RELU, DENSE)


def test_batch_norm_sees_all_the_inputs_in_any_mode():
    x = normal(300, 2)
    module = module_of(BATCH_NORM, [2]).eval()
    expected = wl.sample(BATCH_NORM, x, width=8, draws=1, seed=3)[0]
    assert_close(training.applied(module, x), expected, 1e-12)
    assert not module.layers[1](torch.full((3, 8), 0.1)).any()
    with pytest.raises(wl.InputError, match="depends on the rest of the batch"):
        empirical_ntk(module, x[:3])


def test_training_changes_every_parameter_and_refuses_to_guess_edges():
    recipe = training.Recipe(rate=0.1, weight_decay=0, batch=3, steps=2, slow_after=9, stop_after=9)
    module = module_of(ON_SEQUENCES).float()
    before = copy.deepcopy(module.state_dict())
    training.train(module, normal(3, 4, 2), normal(3, 1), recipe, seed=0)
    assert not any(now.equal(before[name]) for name, now in module.state_dict().items())
    with pytest.raises(wl.InputError, match="needs graphs"):
        training.train(module_of(ON_GRAPHS).float(), normal(3, 4, 2), normal(3, 4, 1), recipe, 0)


def test_nuts_moves_the_weights_of_the_finite_network():
    """A tied matrix is sampled once, and every use of it sees the sample."""
    x = normal(3, 4, 2)
    problem = Problem(ON_SEQUENCES, 2, x, x[:, :1, 0], 1.0)
    chains = Chains(problem, chains=1, draws=1, warmup=0, seed=0, progress=False)
    hidden = module_of(ON_SEQUENCES, width=2).layers[:-1]
    weights = torch.nn.utils.parameters_to_vector(hidden.parameters())
    normals = (weights / chains._sds).nan_to_num()  # a bias of variance 0 stays 0
    features = chains._features(normals, torch.tensor(x))[:, :-1]
    assert_close(values(features), (1.5 / 2) ** 0.5 * values(hidden(torch.tensor(x))), 1e-12)

"""Gradients through attention, positions, recurrence, graphs and tied weights."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit import torch as bridge
from widelimit.kernels.gradients import pairs, variances
from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.model.network import with_layers_changed
from widelimit.verify.checks.strategies import (
    generators,
    networks_with_graphs,
    networks_with_inputs,
    networks_with_sequences,
)

from helpers import assert_close, normal

w, b, s = sp.symbols("w b s", real=True)
AT = {"w": 1.1, "b": 0.4, "s": 0.8}
JOINS = ["sum", "concat", "product", "dropout", "trainable", "tie", "tied"]
PROBLEMS = (
    networks_with_sequences()
    | networks_with_sequences(extras=["position_embedding", "avg_pool", *JOINS])
    | networks_with_sequences(readouts=["keep_pixels"])
    | networks_with_graphs(extras=["aggregate", "aggregate", "attention", *JOINS])
    | networks_with_graphs(readouts=["keep_pixels"])
    | networks_with_inputs(extras=["position_embedding", "attention", "tie", "tied"])
)
RELU = wl.Activation("relu")
DENSE = wl.Dense(weight_var=w, bias_var=b)
ON_GRAPHS = wl.Network(wl.Aggregate(), wl.Dense(), RELU, wl.Aggregate(), wl.GlobalSumPool())
PATH = [[0, 1, 0], [0, 0, 2], [0, 0, 0]]


def with_symbols_in(net):
    """Each variance times a symbol, which leaves a bias of 0 at 0."""
    symbols = {"weight_var": w, "input_var": w, "bias_var": b, "embedding_var": b}
    symbols |= {"score_var": s, "state_var": s}

    def change(layer):
        scaled = {key: symbols[key] * getattr(layer, key) for key in symbols if hasattr(layer, key)}
        return dataclasses.replace(layer, **scaled) if scaled else layer

    return with_layers_changed(net, change)


def values_of(net):
    return {name: AT[name] for name in net.parameters}


def assert_same(first, second, within):
    first, second = (
        np.concatenate([[*each.parameters.values()], *map(np.ravel, each.x1)])
        for each in (first, second)
    )
    assert_close(first, second, within)


@pytest.mark.thinned("ntk")
@pytest.mark.parametrize("kernel", [bridge.nngp, bridge.ntk])
@settings(max_examples=settings().max_examples // 4)
@given(problem=PROBLEMS, generator=generators, two_sets=st.booleans())
def test_gradcheck_passes_on_drawn_networks(kernel, problem, generator, two_sets):
    """The inputs are drawn anew, since differences do not converge across a cusp."""
    net, like = with_symbols_in(problem[0]), problem[1]
    given = [*(generator.normal(size=one.shape) for one in like), *values_of(net).values()]
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in given]

    def function(*tensors):
        x = list(tensors[: len(like)])
        if isinstance(like[0], wl.Graph):
            x = [wl.Graph(one, graph.adjacency) for one, graph in zip(x, like, strict=True)]
        values = dict(zip(net.parameters, tensors[len(like) :], strict=True))
        sides = (x[:1], x[1:]) if two_sets else (x, None)
        return kernel(net, *sides, values, backend="numpy")

    size = function(*tensors).abs().max().item() or 1
    scaled = lambda *tensors: function(*tensors) / size  # noqa: E731
    assert torch.autograd.gradcheck(scaled, tensors, eps=1e-5, atol=1e-6, rtol=1e-4, fast_mode=True)


@settings(max_examples=settings().max_examples // 2)
@given(PROBLEMS, st.booleans())
def test_the_compiled_pass_equals_numpys(problem, tangent):
    """Some inputs are equal, opposite or blank."""
    net, x = with_symbols_in(problem[0]), problem[1]
    cotangent = normal(*wl.nngp(problem[0], x, backend="numpy").shape)
    found = (
        pullback(net, values_of(net), x, None, cotangent, tangent=tangent, backend=route)
        for route in ("numba", "numpy")
    )
    assert_same(*found, 1e-6 if tangent else 1e-10)


@pytest.mark.parametrize("readout", [wl.LastStep(), wl.GlobalAvgPool()])
def test_positions_and_ties_on_planes(readout):
    block = wl.Repeat(2, wl.Residual(DENSE), tied=True)
    net = wl.Network(DENSE, wl.PositionEmbedding(embedding_var=s), block, RELU, readout, DENSE)
    x, cotangent = normal(3, 3, 2, 2), normal(3, 3)
    first, second = (
        pullback(net, AT, x, None, cotangent, tangent=True, backend=route)
        for route in ("numba", "numpy")
    )
    assert_same(first, second, 1e-10)


@pytest.mark.parametrize("readout", [wl.LastStep(), wl.GlobalAvgPool()])
def test_tiles_batches_and_threads_do_not_change_it(readout, monkeypatch):
    layers = wl.Aggregate(), wl.Attention(score_var=s), wl.Recurrent("erf", state_var=w), readout
    net, values = wl.Network(*layers), {"s": 0.8, "w": 1.1}
    edges = np.abs(normal(9, 4, 4))
    x = [wl.Graph(one, own) for one, own in zip(normal(9, 4, 2), edges, strict=True)]
    x.insert(2, wl.Graph(normal(3, 2), PATH))
    whole = pullback(net, values, x, None, normal(10, 10), tangent=True, threads=1)
    monkeypatch.setattr(pairs, "_ENTRIES_IN_A_TILE", 4 * 16)
    monkeypatch.setattr(variances, "_ENTRIES_IN_A_BATCH", 2 * 16)
    assert_same(
        pullback(net, values, x, None, normal(10, 10), tangent=True, threads=3), whole, 1e-11
    )


@pytest.mark.parametrize("tangent", [False, True])
def test_a_recurrent_layer_at_equal_opposite_and_blank_steps(tangent):
    """With a smooth activation there is a true gradient at all of them."""
    net = wl.Network(wl.Recurrent("erf", state_var=1.5), wl.GlobalAvgPool())
    first = normal(3, 2)
    x = np.array([first, first, -first, first * [[0], [0], [1]], 0 * first])
    cotangent, way = normal(5, 5), normal(*x.shape)
    kernel = wl.ntk if tangent else wl.nngp
    before, after = (kernel(net, x + step * way, backend="numpy") for step in (-1e-5, 1e-5))
    found = pullback(net, {}, x, None, cotangent, tangent=tangent).x1
    assert (found * way).sum() == pytest.approx((cotangent * (after - before)).sum() / 2e-5, 1e-7)


def test_a_chaotic_recurrence_keeps_the_gradient_on_its_diagonal():
    """Rounding in k12 would grow at each step, while the variance forgets the first inputs."""
    net = wl.Network(wl.Recurrent("erf", state_var=8, input_var=0.01), wl.LastStep())
    found = pullback(net, {}, normal(2, 100, 3), None, np.eye(2), tangent=False).x1
    assert np.abs(found[:, :50]).max() < 1e-12 * np.abs(found).max()


@pytest.mark.parametrize("layer", [wl.Attention(causal=True), wl.Recurrent("relu")])
def test_a_causal_output_has_no_gradient_in_later_tokens(layer):
    x = torch.tensor(normal(2, 5, 3), requires_grad=True)
    bridge.ntk(wl.Network(layer, wl.Pixel([2])), x).sum().backward()
    assert x.grad[:, :3].all()
    assert not x.grad[:, 3:].any()


def test_a_graph_follows_its_tensor_through_an_optimisers_steps():
    features = torch.tensor(normal(3, 2), requires_grad=True)
    graph = wl.Graph(features, PATH)
    before = copy.deepcopy(graph)
    bridge.nngp(ON_GRAPHS, graph).backward()
    torch.optim.SGD([features], lr=0.01).step()
    moved = wl.Graph(features.detach().numpy(), PATH)
    assert graph == moved == pickle.loads(pickle.dumps(graph)) != before
    assert bridge.nngp(ON_GRAPHS, graph).item() == wl.nngp(ON_GRAPHS, moved).item()
    assert wl.nngp(ON_GRAPHS, graph) < wl.nngp(ON_GRAPHS, before)


def test_each_way_to_give_graphs_has_the_same_gradient():
    features = torch.tensor(normal(3, 2), requires_grad=True)
    plain = wl.Graph(normal(2, 2), np.ones((2, 2)))
    held = np.array([wl.Graph(features * 1, PATH), plain], object)
    (expected,) = torch.autograd.grad(bridge.ntk(ON_GRAPHS, held)[0, 1], features)
    assert expected.all()
    by_func = torch.func.grad(lambda x: bridge.ntk(ON_GRAPHS, plain, [wl.Graph(x, PATH)]).sum())
    assert_close(by_func(features).detach().numpy(), expected.numpy(), 1e-13)


def test_a_gradient_in_the_adjacency_is_refused():
    with pytest.raises(wl.InputError, match=r"adjacency\.detach"):
        wl.Graph(normal(3, 2), torch.ones(3, 3, requires_grad=True))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (torch.ones(3), r"must be \(nodes, channels\)"),
        (torch.ones(2, 1), "features have 2 nodes"),
        (torch.full((3, 1), torch.nan), "must be finite"),
        (torch.ones(3, 1, dtype=torch.complex64), "real numbers"),
    ],
)
def test_a_bad_tensor_of_features_is_named(features, message):
    with pytest.raises(wl.InputError, match=message):
        bridge.nngp(ON_GRAPHS, wl.Graph(features.requires_grad_(), PATH))


@pytest.mark.parametrize("layer", [wl.Aggregate(), wl.Attention(score_var=s), wl.Recurrent("erf")])
def test_tune_ends_where_the_evidence_is_level(layer):
    generator = np.random.default_rng(0)
    sizes = generator.integers(2, 4, 16)
    x = [wl.Graph(generator.normal(size=(n, 2)), generator.random((n, n))) for n in sizes]
    y = np.array([np.tanh(graph.features.sum()) + 1 for graph in x])
    net = wl.Network(DENSE, layer, wl.GlobalAvgPool())
    bounds = dict.fromkeys(net.parameters, (0.01, 10))
    options = {"noise_var": 0.1, "backend": "numpy", "progress": False}
    tuned = wl.tune(net, x, y, start=values_of(net), bounds=bounds, **options)
    for name, value in tuned.values.items():
        for nearby in np.clip([0.9 * value, 1.1 * value], *bounds[name]):
            moved = wl.posterior(net.bind(**{**tuned.values, name: nearby}), x, y, **options)
            assert moved.log_evidence < tuned.log_evidence + 1e-4

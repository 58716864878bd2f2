"""Draw small graphs, and give a network a layer that reads their edges."""

import numpy as np
from hypothesis import strategies as st

from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.layers import Aggregate, trials
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.verify.checks.drawn_layers import generators

_MOST_NODES = 7


def some_graphs(draw: st.DrawFn, channels: int) -> list[Graph]:
    """Two to four of them."""
    generator = draw(generators)
    sizes = draw(st.lists(st.integers(1, _MOST_NODES), min_size=2, max_size=4))
    features = [generator.normal(size=(nodes, channels)) for nodes in sizes]
    match draw(st.sampled_from(["generic", "generic", "same features", "unlabelled"])):
        case "same features":
            features[1] = features[0]
        case "unlabelled":
            features = [np.ones_like(each) for each in features]
    return [Graph(each, _adjacency(draw, generator, len(each))) for each in features]


def _adjacency(draw: st.DrawFn, generator: np.random.Generator, nodes: int) -> Array:
    density = draw(st.sampled_from([0.5, 0.5, 0.2, 1, 0]))
    edges: Array = (generator.random((nodes, nodes)) < density).astype(float)
    is_weighted, has_loops, is_directed = (draw(st.booleans()) for _ in range(3))
    if is_weighted:
        edges *= generator.uniform(0.1, 2, edges.shape)
    if not has_loops:
        np.fill_diagonal(edges, 0)
    if not is_directed:
        edges = np.triu(edges) + np.triu(edges, 1).T
    return edges


def aggregating(draw: st.DrawFn, network: Network) -> Network:
    """The network, with an `Aggregate` in front if no layer of it reads the edges."""
    if any(layer.needs_graphs for layer in every_layer(network)):
        return network
    keys = {
        key: draw(st.sampled_from(trial.values))
        for key, trial in Aggregate.trials.keys.items()
        if isinstance(trial, trials.EachOf)
    }
    return Network(Aggregate(**keys), *network.layers)

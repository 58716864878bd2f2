"""Inputs that are equal, which rounding could part, and inputs that are slightly changed."""

import numpy as np

from widelimit.kernels.model.graphs import Graph, arrays_in, features_of
from widelimit.kernels.model.inputs import as_object_array, is_ragged
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array


def first_copies(x: Array, network: Network) -> Array:
    """For each checked input, the index of the first that the network need not tell from it."""
    if any(layer.couples_inputs for layer in every_layer(network)):  # each one counts in the batch
        return np.arange(len(x))
    firsts: dict[object, int] = {}
    found = []
    for index, one in enumerate(x):
        values = (np.add(array, 0.0, dtype=float).tobytes() for array in arrays_in(one))  # no -0
        found.append(firsts.setdefault((one.shape, *values), index))
    return np.array(found)


def as_rows(x: Array) -> Array:
    """(inputs, values). A smaller input's values are repeated in turn, and edges are left out."""
    if not is_ragged(x):
        return x.reshape(len(x), -1)
    most = max(features_of(one).size for one in x)
    return np.array([np.resize(features_of(one), most) for one in x])


def changed(x: Array, changes: Array | float) -> Array:
    """x (1 + changes), where those are one number or are laid out as `as_rows`."""
    factors = 1 + np.broadcast_to(changes, as_rows(x).shape)
    if not is_ragged(x):
        return np.asarray(x * factors.reshape(x.shape))
    found: list[Array | Graph] = []
    for one, own in zip(x, factors, strict=True):
        features = features_of(one) * np.resize(own, one.shape)
        found.append(Graph(features, one.adjacency) if isinstance(one, Graph) else features)
    return as_object_array(found)

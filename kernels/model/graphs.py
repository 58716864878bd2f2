"""A graph as one input: features for its nodes, which are the pixels, and an adjacency."""

import sys
from typing import Any

import numpy as np
from scipy import sparse

from widelimit.kernels.model.layers.arguments import MAX_PIXELS
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown

_HEAVIEST_EDGE = 1e300  # so that no node's degree overflows


class Graph:
    """One input for a network with `Aggregate` layers. Give a list of them in place of x.

    Args:
        features: An array (nodes, channels). If `adjacency` is a NetworkX graph, it may instead be
            the name of the attribute that holds each node's number or vector. A PyTorch tensor that
            needs a gradient gets one from `widelimit.torch.nngp` and `ntk`.
        adjacency: A matrix (nodes, nodes), dense or SciPy sparse, or a NetworkX graph, whose nodes
            are taken in its own order and whose edges may have a "weight". Entry [a, b] is the
            weight, 0 or more, with which node a reads node b. An undirected graph has each edge
            both ways. In a directed NetworkX graph, a node reads those that point to it.

    Attributes:
        tensor: The features, if they are a tensor that needs a gradient, or else None. It is not
            copied, so the graph follows an optimiser's steps. A copy of the graph has no tensor.
        adjacency: A copy of that, as a `scipy.sparse.csr_array` in float64.

    Examples:
        >>> Graph([[1.0], [0.0], [2.0]], [[0, 1, 0], [1, 0, 1], [0, 1, 0]])
        Graph(3 nodes, 1 channel, 4 entries in the adjacency)
    """

    tensor: Any
    adjacency: Any

    def __init__(self, features: Any, adjacency: Any) -> None:
        if is_networkx(features):
            raise InputError(
                "a NetworkX graph is the adjacency, and comes second: Graph(features, graph)"
            )
        if is_networkx(adjacency):
            features, adjacency = _from_networkx(features, adjacency)
        if _needs_gradient(adjacency):
            raise InputError(
                "the adjacency needs a gradient, but the kernels have none in it. Give "
                "adjacency.detach()"
            )
        self.tensor = None
        if _needs_gradient(features):  # inside torch.func.grad its values cannot yet be read
            self.tensor, features = features, np.zeros(features.shape)
        self._features = _checked_features(features)
        self.adjacency = _checked_adjacency(adjacency, len(self._features))

    @property
    def features(self) -> Array:
        """A copy of those that were given, in float64. Of a `tensor`, its present values."""
        if self.tensor is None:
            return self._features
        if self.tensor.is_complex():
            raise InputError("a graph's features must hold real numbers; got a complex tensor")
        return _checked_features(self.tensor.detach().cpu().double())

    @property
    def shape(self) -> tuple[int, ...]:
        """(nodes, channels)."""
        return self._features.shape

    def __getstate__(self) -> dict[str, Any]:
        return {"tensor": None, "_features": self.features, "adjacency": self.adjacency}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        return all(map(np.array_equal, arrays_in(self), arrays_in(other)))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        nodes, channels = self.shape
        return (
            f"Graph({_counted(nodes, 'node')}, {_counted(channels, 'channel')}, "
            f"{self.adjacency.nnz:,} entries in the adjacency)"
        )


def features_of(one: Array | Graph) -> Array:
    """One input's (*pixels, channels)."""
    return one.features if isinstance(one, Graph) else one


def arrays_in(one: Array | Graph) -> list[Array]:
    """All that tells one input from another."""
    if not isinstance(one, Graph):
        return [one]
    matrix = one.adjacency
    return [one.features, matrix.indptr, matrix.indices, matrix.data]


def is_networkx(value: object) -> bool:
    networkx = sys.modules.get("networkx")  # whoever has such a graph has imported it
    return networkx is not None and isinstance(value, networkx.Graph)


def _needs_gradient(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.requires_grad


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _from_networkx(features: Any, graph: Any) -> tuple[Any, Any]:
    if not len(graph):
        raise InputError("the graph is empty; it needs one node or more")
    if isinstance(features, str):
        for node, attributes in graph.nodes(data=True):
            if features not in attributes:
                raise InputError(f"node {shown(node)} has no attribute {shown(features)}")
        features = [np.atleast_1d(value) for _, value in graph.nodes(data=features)]
    try:
        leaving = sys.modules["networkx"].to_scipy_sparse_array(graph, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"each edge's 'weight' must be a number: {error}") from None
    return features, leaving.T


def _as_numbers(given: Any, name: str) -> Any:
    values = given
    if np.ma.is_masked(values):
        raise InputError(f"a graph's {name} has masked entries; fill them")
    if not sparse.issparse(values):
        try:
            values = np.asarray(devices.on_host(values))
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"a graph's {name} must be a rectangular array of numbers: {error}"
            ) from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"a graph's {name} must hold real numbers; got {shown(given)}")
    return values


def _checked_features(given: Any) -> Array:
    if given is None:
        raise InputError("a graph needs features. If its nodes have none, give np.ones((nodes, 1))")
    values = _as_numbers(given, "features")
    if values.shape[:1] == (0,):
        raise InputError("the graph is empty; it needs one node or more")
    if values.ndim != 2 or not values.shape[1]:
        raise InputError(
            f"a graph's features have shape {values.shape}, but must be (nodes, channels). For "
            "one number at each node give features[:, None], and for none, np.ones((nodes, 1))"
        )
    if values.shape[0] > MAX_PIXELS:
        raise InputError(f"the graph has {values.shape[0]:,} nodes; the limit is {MAX_PIXELS:,}")
    features = np.array(values if isinstance(values, np.ndarray) else values.toarray(), np.float64)
    for node, channel in np.argwhere(~np.isfinite(features))[:1]:
        raise InputError(
            f"a graph's features[{node}, {channel}] is {features[node, channel]}; they must be "
            "finite"
        )
    return features


def _checked_adjacency(given: Any, nodes: int) -> Any:
    values = _as_numbers(given, "adjacency")
    if values.shape != (nodes, nodes):
        hint = ""
        if values.ndim == 2 and 2 in values.shape and values.shape != (2, 2):
            hint = (
                ". If it is a list of edges, make a matrix of it: scipy.sparse.coo_array((np.ones("
                "len(rows)), (rows, columns)), shape=(nodes, nodes))"
            )
        raise InputError(
            f"the adjacency has shape {values.shape}, but the features have {nodes:,} nodes, so it "
            f"must be ({nodes}, {nodes}){hint}"
        )
    # One graph has one form, whatever the order of its entries and however many are a stored 0.
    matrix = sparse.csr_array(values.astype(np.float64))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    is_weight = (matrix.data >= 0) & (matrix.data <= _HEAVIEST_EDGE)
    for place in np.flatnonzero(~is_weight)[:1]:
        row = np.searchsorted(matrix.indptr, place, "right") - 1
        raise InputError(
            f"adjacency[{row}, {matrix.indices[place]}] is {matrix.data[place]}; the weight of an "
            f"edge must be a number from 0 to {_HEAVIEST_EDGE:g}"
        )
    return matrix

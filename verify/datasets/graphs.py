"""A set in the TU text format, as graphs and their targets."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, blamed_on, shown
from widelimit.kernels.support.progress import Progress
from widelimit.verify.datasets.tu_files import Numbers, Parts, numbers_in, opened


class Channels(NamedTuple):
    """What the features of a node are, in their order."""

    attributes: int
    labels: list[Array]  # for each column of node labels, those that have a channel

    def __str__(self) -> str:
        counts = {"attributes": self.attributes, "one-hot labels": sum(map(len, self.labels))}
        named = [f"{name} ({count:,})" for name, count in counts.items() if count]
        return " and ".join(named) or "the constant 1"


class GraphSet(NamedTuple):
    graphs: list[Graph]
    y: Array | None
    channels: Channels
    unread: list[str]  # the names of its other files


def read_graphs(
    path: str | os.PathLike[str], *, like: str | os.PathLike[str] | None = None
) -> tuple[list[Graph], Array | None]:
    """The graphs of a set in the TU text format, such as MUTAG, and their labels.

    A node's features are its attributes, and then a one-hot code of its label, with a channel for
    each label that occurs, in rising order. If the set has neither, every node has the feature 1.
    Each edge has the weight 1: the labels and attributes of edges are not read.

    Args:
        path: A folder or a zip with NAME_A.txt and NAME_graph_indicator.txt in it, any one of the
            set's files, or their prefix, as in "data/NAME".
        like: For a test set in files of its own, the path of the training set. Its node labels
            then have the channels, and a label that it lacks has none, with a warning.

    Returns:
        A list of `Graph`s, and the graph labels or else the graph attributes, with shape (count,)
        or (count, columns). The second is None if the set has neither.
    """
    channels = None if like is None else read_set(_as_path("like", like)).channels
    found = read_set(_as_path("path", path), channels)
    return found.graphs, found.y


def _as_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{name} must be the path of a set of graphs; got {shown(path)}")
    return Path(path).expanduser()


def read_set(path: Path, like: Channels | None = None) -> GraphSet:
    """As `read_graphs`, with the channels that a second set must share."""
    with opened(path) as parts:
        owners = _owners(numbers_in(parts.pop("graph_indicator"), columns=1))
        y = _targets(parts, owners.max() + 1)
        adjacency = _adjacency(numbers_in(parts.pop("a"), columns=2), owners)
        features, channels = _features(parts, len(owners), like, path)
        unread = sorted(file.name for file in parts.values())

    order = np.argsort(owners, kind="stable")  # a graph's nodes need not be listed together
    adjacency = adjacency[order][:, order]
    ends = np.cumsum(np.bincount(owners))
    graphs = []
    with Progress("graphs", len(ends), show=True) as bar:
        for number, nodes in enumerate(map(slice, [0, *ends[:-1]], ends), 1):
            with blamed_on(f"{path}, graph {number}"):
                graphs.append(Graph(features[order[nodes]], adjacency[nodes, nodes]))
            bar.advance(1)
    return GraphSet(graphs, y, channels, unread)


def _owners(indicator: Numbers) -> Array:
    """The graph of each node, counted from 0."""
    fault = "graphs are numbered 1, 2, 3 and so on"
    owners: Array = indicator.whole(fault)[:, 0] - 1
    if not len(owners):
        raise InputError(f"{indicator.file} is empty; it needs a line for each node")
    indicator.refuse(owners < 0, fault)
    present = np.unique(owners)
    for absent in np.flatnonzero(present != np.arange(len(present)))[:1]:
        raise InputError(
            f"{indicator.file} gives graph {absent + 1} no node, though it goes up to graph "
            f"{present[-1] + 1}. A graph needs one node or more"
        )
    return owners


def _adjacency(edges: Numbers, owners: Array) -> Any:
    """Of all the nodes. As for NetworkX, a node reads those that point to it."""
    nodes = len(owners)
    fault = f"nodes are numbered from 1 to {nodes}, as the lines of the graph indicator are"
    ends = edges.whole(fault) - 1
    if not len(ends):
        warnings.warn(f"{edges.file} is empty, so no graph has an edge", stacklevel=4)
    edges.refuse((ends < 0) | (ends >= nodes), fault)
    sources, targets = ends.T
    crosses = owners[sources] != owners[targets]
    if crosses.any():
        first, second = owners[ends[crosses.argmax()]] + 1
        edges.refuse(
            crosses,
            f"the edge joins graph {first} to graph {second}. Nodes are numbered from 1 through "
            "the whole set, and an edge stays within one graph",
        )
    # As Booleans, an edge that is listed twice counts once.
    matrix = sparse.csr_array((np.ones(len(ends), bool), (targets, sources)), shape=(nodes, nodes))
    if one_way := (matrix > matrix.T).nnz:
        warnings.warn(
            f"{edges.file} lists {one_way:,} of its edges in one direction only, so the second "
            "node reads the first and not the reverse. List an undirected edge both ways",
            stacklevel=4,
        )
    return matrix


def _one_for_each(parts: Parts, part: str, count: int) -> Numbers | None:
    """Takes that file out of `parts`, if the set has it."""
    if part not in parts:
        return None
    numbers = numbers_in(parts.pop(part))
    if len(numbers.values) != count:
        noun = part.partition("_")[0]
        raise InputError(
            f"{numbers.file} needs a line for each {noun}. It has {len(numbers.values):,}, and "
            f"the graph indicator's count of {noun}s is {count:,}"
        )
    return numbers


def _targets(parts: Parts, count: int) -> Array | None:
    labels = _one_for_each(parts, "graph_labels", count)
    numbers = labels or _one_for_each(parts, "graph_attributes", count)
    if numbers is None:
        return None
    y = numbers.values
    if labels and labels.are_whole().all():
        y = y.astype(np.int64)
    return y[:, 0] if y.shape[1] == 1 else y


def _features(
    parts: Parts, nodes: int, like: Channels | None, path: Path
) -> tuple[Array, Channels]:
    attributes = _one_for_each(parts, "node_attributes", nodes)
    labels = _one_for_each(parts, "node_labels", nodes)
    blocks = [attributes.values] if attributes else []
    columns = []
    if labels:
        columns = list(labels.whole("a label is a whole number; others are node attributes").T)
    own = Channels(blocks[0].shape[1] if blocks else 0, [np.unique(each) for each in columns])
    channels = like or own
    if (own.attributes, len(own.labels)) != (channels.attributes, len(channels.labels)):
        raise InputError(
            f"the nodes of {path} have {own}, and those of the first set have {channels}; both "
            "sets need the same columns of node attributes and of node labels"
        )

    width = channels.attributes + sum(map(len, channels.labels))
    advice = "If the node labels are measurements, save them as node attributes"
    hardware.require_memory(24 * nodes * width, f"{path}, with {width:,} channels,", advice)
    for column, known in zip(columns, channels.labels, strict=True):
        blocks.append(column[:, None] == known)
        if unseen := np.setdiff1d(column, known).tolist():
            warnings.warn(
                f"{path} has the node labels {shown(unseen)}, which the first set lacks. They "
                "have no channel, so their one-hot code is all 0",
                stacklevel=4,
            )
    return np.hstack(blocks or [np.ones((nodes, 1))]), channels

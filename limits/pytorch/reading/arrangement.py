"""From the labels of a tensor to the node that it holds, however the model has laid it out."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading.graph import BATCH, Graph, Node, Pixels
from widelimit.limits.pytorch.reading.labels import Origin

_MOST_PARTS = 256  # of one concat
_DISORDER = (
    "the tensor that it acts on has pixels that are cropped, shifted or reordered, or it takes "
    "the inputs of a batch or their pixels for channels. Check that the input's shape is "
    "(*pixels, channels)"
)
_SPREAD = "it spreads one vector over pixels, which is read only for a mean or a sum of them"


class Positions(NamedTuple):
    """For each label, the number of its node in the ledger, and where in that node it lies."""

    number: Array
    input: Array
    pixel: Array
    channel: Array


def positions(graph: Graph, labels: Array) -> Positions:
    ledger = graph.ledger
    numbers = ledger.numbers(labels)
    channels, areas = np.ones((2, len(ledger.sources)), np.int64)
    for number in np.flatnonzero(np.bincount(numbers.ravel())):
        node = _require_units(ledger.sources[number])
        channels[number] = node.channels
        areas[number] = node.area
    row, channel = np.divmod(labels - np.asarray(ledger.starts)[numbers], channels[numbers])
    inputs, pixels = np.divmod(row, areas[numbers])
    return Positions(numbers, inputs, pixels, channel)


def _require_units(source: object) -> Node:
    if isinstance(source, Node):
        return source
    if source is None:
        raise InputError("the tensor that it acts on is padded, or joined with constants")
    if isinstance(source, Origin):
        raise InputError(
            f"the tensor that it acts on holds the parameter {source.name} itself, as with a "
            "class token or a parametrized weight"
        )
    raise InputError("it acts on products between pixels, which are read only in attention")


def node_of(graph: Graph, labels: Array, *, flat: bool = False, grid: Pixels = ()) -> Node:
    """The node whose units have these labels.

    Args:
        graph: It gains the readouts and concats that the labels imply.
        labels: (inputs, pixels, channels).
        flat: Whether a single pixel is to be no pixel axes at all.
        grid: The pixels over which a value that has only one may have been broadcast.
    """
    if len(labels) != BATCH:
        raise InputError(_DISORDER)
    first = positions(graph, labels[0, 0])
    if labels.shape[1] == 1 and _covers_pixels(graph, first):
        order = np.argsort(first.pixel, kind="stable")
        by_pixel = labels[:, 0, order].reshape(BATCH, first.pixel.max() + 1, -1)
        return graph.flattened(node_of(graph, by_pixel), order.tobytes())

    breaks = (np.diff(first.number) != 0) | (np.diff(first.pixel) != 0)
    breaks |= np.diff(first.channel) <= 0
    edges = [0, *(np.flatnonzero(breaks) + 1), len(first.number)]
    if len(edges) > _MOST_PARTS:
        raise InputError(
            f"its channels come in over {_MOST_PARTS} pieces, as when they are shuffled, or when "
            "flattened tensors of different sizes are joined"
        )
    parts = [
        _part(graph, labels[..., start:stop], Positions(*(at[start:stop] for at in first)), grid)
        for start, stop in itertools.pairwise(edges)
    ]
    graph.progress += 1
    node = graph.joined(nn.Concat, parts)
    return graph.flattened(node) if flat and node.area == 1 else node


def _covers_pixels(graph: Graph, at: Positions) -> bool:
    """Whether a vector has as many entries from each pixel of its nodes, as after a flatten."""
    areas = {graph.ledger.sources[number].area for number in np.unique(at.number)}
    counts = np.bincount(at.pixel)
    return len(counts) > 1 and areas == {len(counts)} and len(set(counts)) == 1


def _part(graph: Graph, labels: Array, first: Positions, grid: Pixels) -> Node:
    """The node for channels that come from one node, in its own order."""
    node = graph.ledger.sources[first.number[0]]
    area = labels.shape[1]
    pixels = np.arange(area) if area == node.area else first.pixel[:1]
    rows = np.arange(BATCH)[:, None] * node.area + pixels
    if (labels != graph.starts[node] + rows[..., None] * node.channels + first.channel).any():
        positions(graph, labels)  # it may find a plainer cause
        raise InputError(_DISORDER)
    node = graph.part(node, first.channel)
    if area == node.area:
        return node
    if area == 1:
        return graph.after(node, _readout_at(int(pixels[0]), node.pixels), pixels=())
    if not grid or (node.pixels and node.pixels != (1,) * len(grid)):
        raise InputError(_SPREAD)
    return graph.after(_on_one_pixel(graph, node, len(grid)), nn.Resize(grid), pixels=grid)


def _on_one_pixel(graph: Graph, node: Node, axes: int) -> Node:
    """The same vector, with pixel axes of size 1: no branch that rejoins may have a readout."""
    if node.pixels:
        return node
    if isinstance(node.layer, nn.GlobalAvgPool | nn.GlobalSumPool):
        (source,) = node.sources
        kind = nn.AvgPool if isinstance(node.layer, nn.GlobalAvgPool) else nn.SumPool
        if len(source.pixels) == axes:
            return graph.after(source, kind(source.pixels), pixels=(1,) * axes)
    if node.layer is None or node.layer.is_readout:
        raise InputError(_SPREAD)
    sources = tuple(_on_one_pixel(graph, source, axes) for source in node.sources)
    return graph.added(replace(node, sources=sources, pixels=(1,) * axes))


def _readout_at(pixel: int, pixels: Pixels) -> nn.Layer:
    if pixels == (pixel + 1,):
        return nn.LastStep()
    return nn.Pixel([int(each) for each in np.unravel_index(pixel, pixels)])


def _by_input_and_pixel(graph: Graph, labels: Array) -> Array:
    """The positions in a vector of labels, sorted into (inputs, pixels, what is left)."""
    at = positions(graph, labels)
    rows = at.input * (at.pixel.max() + 1) + at.pixel
    counts = np.bincount(rows)
    counts = counts[counts > 0]
    if len(counts) % BATCH or (counts != counts[0]).any():
        raise InputError(_DISORDER)
    return np.argsort(rows, kind="stable").reshape(BATCH, -1, counts[0])


def _inverse(order: Array) -> Array:
    inverse = np.empty(order.size, np.int64)
    inverse[order.ravel()] = np.arange(order.size)
    return inverse


def units(graph: Graph, labels: Array) -> tuple[Node, Array]:
    """The node that a whole tensor holds, and the number within it of each entry's unit."""
    (node,), within = aligned(graph, [labels], vectors_first=True)
    return node, within


def aligned(
    graph: Graph, tensors: list[Array], *, vectors_first: bool = False
) -> tuple[list[Node], Array]:
    """As `units`, for tensors of one shape whose entries are combined one by one.

    A matrix with a row for each input may be read as vectors, or as the pixels that it came from.
    The reading that is not first is tried only if the other fails.
    """
    lead = tensors[0]
    is_vectors = lead.ndim in (1, 2) and len(lead) == BATCH

    def read(as_vectors: bool) -> tuple[list[Node], Array]:
        if as_vectors:
            order = np.arange(lead.size).reshape(BATCH, 1, -1)
        else:
            order = _by_input_and_pixel(graph, lead.ravel())
        nodes: list[Node] = []
        for labels in tensors:
            grid = nodes[0].pixels if nodes else ()
            nodes.append(node_of(graph, labels.ravel()[order], flat=is_vectors, grid=grid))
        return nodes, _inverse(order).reshape(lead.shape)

    if not is_vectors:
        return read(as_vectors=False)
    try:
        return read(as_vectors=vectors_first)
    except InputError:
        return read(as_vectors=not vectors_first)


def along_last_axis(graph: Graph, labels: Array) -> tuple[Node, Array]:
    """The node whose channels lie along the last axis, and which (input, pixel) each row is."""
    rows = labels.reshape(-1, labels.shape[-1])
    order = _by_input_and_pixel(graph, rows[:, 0])
    if order.shape[-1] > 1:
        raise InputError(
            "it acts along pixels, or on groups of channels. For all of them at once, put a "
            "Flatten before it"
        )
    node = node_of(graph, rows[order[..., 0]], flat=labels.ndim == 2)
    return node, _inverse(order).reshape(labels.shape[:-1])


def channels_first(graph: Graph, labels: Array, axes: int) -> Node:
    """The node that a tensor of (inputs, channels, *pixels) holds, with so many pixel axes."""
    if labels.ndim != axes + 2:
        raise InputError(f"it needs {axes} pixel axes, and {labels.ndim - 2} reach it")
    node = node_of(graph, labels.reshape(*labels.shape[:2], -1).swapaxes(1, 2))
    if node.pixels != labels.shape[2:] and node.area > 1:
        raise InputError("its pixels have been reshaped to another grid")
    return node


def labels_channels_first(graph: Graph, node: Node, shape: tuple[int, ...]) -> Array:
    """The node's labels, for a tensor of that (inputs, channels, *pixels)."""
    return np.moveaxis(graph.labels(node), -1, 1).reshape(shape)

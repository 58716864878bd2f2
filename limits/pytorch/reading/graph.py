"""The values that a model computes from its input, as layers that act on one another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading.labels import Ledger
from widelimit.limits.pytorch.reading.parameters import Entries
from widelimit.limits.pytorch.reading.places import Place

Pixels: TypeAlias = tuple[int, ...]

BATCH = 2  # enough to see whether inputs are mixed


@dataclass(frozen=True, eq=False)
class Node:
    """A layer's units. Their labels run over (input, pixel, channel), in C order.

    Attributes:
        layer: With default variances. A join is given as its class, and the input as None.
        sources: The nodes that it acts on.
        weights: What its variances are measured from.
        mark: What else tells it from a node like it: a dropout's draw, or a flatten's order.
    """

    layer: Any
    sources: "tuple[Node, ...]" = field(repr=False)
    pixels: Pixels
    channels: int
    weights: tuple[Entries, ...] = ()
    mark: object = None
    place: Place = field(default_factory=Place)

    @property
    def area(self) -> int:
        return math.prod(self.pixels)

    @property
    def size(self) -> int:
        return BATCH * self.area * self.channels


class Graph:
    """The nodes of one run. A value that is computed twice is one node.

    Attributes:
        place: That of the operation that is being read.
        progress: How many values have been recognised, which tells which layout fits best.
        cautions: For each warning, the places that it is about.
    """

    def __init__(self, ledger: Ledger, shape: Sequence[int]) -> None:
        self.ledger = ledger
        self.place = Place()
        self.progress = 0
        self.cautions: dict[str, list[Place]] = {}
        self.starts: dict[Node, int] = {}  # each node's first label. Its sources come before it
        self._nodes: dict[object, Node] = {}
        self._parts: dict[tuple[Node, bytes], Node] = {}
        self.input = self.added(Node(None, (), tuple(shape[:-1]), shape[-1]))

    def caution(self, text: str) -> None:
        self.cautions.setdefault(text, []).append(self.place)

    def after(self, source: Node, *layers: nn.Layer, **changed: Any) -> Node:
        """The layers in turn on `source`. `changed` has the fields in which they differ from it."""
        fields: dict[str, Any] = {"pixels": source.pixels, "channels": source.channels, **changed}
        for layer in layers:
            source = self.added(Node(layer, (source,), place=self.place, **fields))
        return source

    def joined(self, kind: type, sources: Sequence[Node]) -> Node:
        """The `Sum`, `Product` or `Concat` of nodes."""
        if len(sources) == 1:
            return sources[0]
        if len({source.pixels for source in sources}) > 1:
            if any(source.area > 1 for source in sources):
                raise InputError("it joins values whose pixels lie on different grids")
            sources = [self.flattened(source) for source in sources]
        channels = sources[0].channels
        if kind is nn.Concat:
            sources = self._with_earlier_concat(tuple(sources))
            channels = sum(source.channels for source in sources)
        if len(sources) == 1:
            return sources[0]
        return self.added(Node(kind, tuple(sources), sources[0].pixels, channels, place=self.place))

    def _with_earlier_concat(self, sources: tuple[Node, ...]) -> tuple[Node, ...]:
        """cat(a, b, f(cat(a, b))), as in a DenseNet, is one branch around f if cat(a, b) is one."""
        for count in range(2, len(sources) + 1):
            earlier = self._nodes.get((nn.Concat, sources[:count], (), None))
            if earlier:
                return self._with_earlier_concat((earlier, *sources[count:]))
        return sources

    def flattened(self, node: Node, order: object = None) -> Node:
        """The node without pixel axes. A pool over all the pixels becomes the global readout."""
        if not node.pixels:
            return node
        if isinstance(node.layer, nn.AvgPool | nn.SumPool) and node.layer.padding == "valid":
            (source,) = node.sources
            if node.layer.window == source.pixels:
                averages = isinstance(node.layer, nn.AvgPool)
                readout = nn.GlobalAvgPool() if averages else nn.GlobalSumPool()
                return self.after(source, readout, pixels=())
        channels = node.area * node.channels
        return self.after(node, nn.Flatten(), pixels=(), channels=channels, mark=order)

    def part(self, node: Node, channels: Array) -> Node:
        """Some of a node's channels, in rising order, as made by those rows of the weights."""
        if len(channels) == node.channels:
            return node
        key = node, channels.tobytes()
        if key not in self._parts:
            self._parts[key] = self._new_part(node, channels)
        return self._parts[key]

    def _new_part(self, node: Node, channels: Array) -> Node:
        if node.layer is nn.Concat:
            ends = np.cumsum([source.channels for source in node.sources])
            parts = []
            for source, end in zip(node.sources, ends, strict=True):
                own = channels[(end - source.channels <= channels) & (channels < end)]
                if len(own):
                    parts.append(self.part(source, own - end + source.channels))
            return self.joined(nn.Concat, parts)
        if node.layer is None:
            raise InputError("it takes only some of the input's channels, or changes their order")
        if isinstance(node.layer, nn.LayerNorm | nn.Flatten | nn.Attention | nn.Recurrent):
            raise InputError(
                f"it takes only some of the channels of a {node.layer.type_name} layer, or changes "
                "their order"
            )
        sources = node.sources
        if not isinstance(node.layer, nn.WithWeights):
            sources = tuple(self.part(source, channels) for source in sources)
        weights = tuple(entries.rows(channels) for entries in node.weights)
        return self.added(replace(node, sources=sources, channels=len(channels), weights=weights))

    def labels(self, node: Node) -> Array:
        """Those of all its units, as (inputs, *pixels, channels)."""
        start = self.starts[node]
        return np.arange(start, start + node.size).reshape(BATCH, *node.pixels, node.channels)

    def added(self, node: Node) -> Node:
        """The node with labels of its own, or the one like it that the graph has already."""
        key = node.layer, node.sources, tuple(each.key for each in node.weights), node.mark
        if key not in self._nodes:
            self._nodes[key] = node
            self.starts[node] = self.ledger.add(node, node.size)
        return self._nodes[key]

"""From the nodes that reach a model's output to a network of layers and branches."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers.arguments import MAX_LAYERS, MAX_NESTING
from widelimit.kernels.model.layers.declaration import walk, written_out
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading.graph import Graph, Node
from widelimit.limits.pytorch.reading.labels import Origin, block_of
from widelimit.limits.pytorch.reading.parameters import ROLES, Entries
from widelimit.limits.pytorch.reading.places import Place


class _Step(NamedTuple):
    node: Node
    branches: "tuple[list[_Step], ...]"


class Outline:
    """A network, but for its variances.

    A join's branches start at the last node that every path to it passes. A node that lies on two
    branches is written in both, with tied weights.

    Attributes:
        nodes: Those that reach the output, each after its sources.
        consumers: For each of them, those that act on it.
        weights: All their entries, in the order of a table of variances.
    """

    def __init__(self, graph: Graph, output: Node) -> None:
        self.consumers: dict[Node, list[Node]] = {output: []}
        for node in reversed(graph.starts):
            for source in node.sources if node in self.consumers else ():
                self.consumers.setdefault(source, []).append(node)
        self.nodes = [node for node in graph.starts if node in self.consumers]
        self.weights = [entries for node in self.nodes for entries in node.weights]
        self._forks = _dominators(self.nodes)
        self._uses: collections.Counter[Node] = collections.Counter()
        self._count = 0
        self._steps = self._path(graph.input, output, 0)
        self._ties = self._named_ties()

    def _path(self, start: Node, end: Node, nesting: int) -> list[_Step]:
        steps = []
        while end is not start:
            self._uses[end] += 1
            self._count += 1
            _require_writable(end, self._uses[end], self._count, nesting)
            fork = self._forks[end]
            ends = self._operands(end) if len(end.sources) > 1 else []
            steps.append(_Step(end, tuple(self._path(fork, each, nesting + 1) for each in ends)))
            end = fork
        return steps[::-1]

    def _operands(self, join: Node) -> list[Node]:
        """Its sources, with (a + b) + c as one sum of three."""
        found = []
        waiting = list(join.sources)
        while waiting:
            node = waiting.pop(0)
            is_inner = node.layer is join.layer is nn.Sum and len(self.consumers[node]) == 1
            if is_inner and self._forks[node] is self._forks[join]:
                waiting[:0] = node.sources
            else:
                found.append(node)
        return found

    def _named_ties(self) -> dict[Node, str]:
        """A name for each layer whose weights are used again. Any other sharing is refused."""
        alike: dict[object, list[Node]] = {}
        for node in self.nodes:
            if node.weights:
                key = node.layer, *(each.key for each in node.weights), _flatten_order(node)
                alike.setdefault(key, []).append(node)
        _require_apart([nodes[0] for nodes in alike.values()])
        ties: dict[Node, str] = {}
        names: collections.Counter[str] = collections.Counter()
        for nodes in alike.values():
            if sum(self._uses[node] for node in nodes) > 1:
                name = nodes[0].weights[0].origin.name
                names[name] += 1
                ties |= dict.fromkeys(nodes, name if names[name] == 1 else f"{name} {names[name]}")
        return ties

    def network(self, variances: Array) -> Network:
        """The network with a variance for each of `weights`."""
        table = dict(zip(self.weights, variances.tolist(), strict=True))
        places: dict[int, Place] = {}
        layers = list(self._layers(self._steps, table, places))
        if not layers:
            raise Place().refusal("it is the input itself, so there are no layers")
        if self.nodes[-1].pixels:
            layers.append(nn.KeepPixels())
        try:
            return Network(*layers)
        except InputError as error:
            at_fault = (
                places.get(id(layer), Place())
                for label, layer, _ in walk(tuple(written_out(layers)))
                if str(error).startswith(label)
            )
            raise next(at_fault, Place()).refusal(f"in the network, {error}") from None

    def _layers(
        self, steps: Sequence[_Step], table: dict[Entries, float], places: dict[int, Place]
    ) -> Iterator[nn.Layer]:
        for node, branches in steps:
            inner = [list(self._layers(branch, table, places)) for branch in branches]
            layer: Any = _join(node, inner) if inner else node.layer
            if node.weights:
                layer = replace(layer, tie=self._ties.get(node), **_variances(node, table))
            places[id(layer)] = node.place
            yield layer


def _dominators(nodes: Sequence[Node]) -> dict[Node, Node]:
    """For each node but the input, the last node before it that all paths to it pass."""
    rank = {node: number for number, node in enumerate(nodes)}
    found: dict[Node, Node] = {}
    for node in nodes[1:]:
        ends = set(node.sources)
        while len(ends) > 1:
            latest = max(ends, key=rank.__getitem__)
            ends = ends - {latest} | {found[latest]}
        (found[node],) = ends
    return found


def _require_writable(node: Node, uses: int, count: int, nesting: int) -> None:
    if count > MAX_LAYERS or nesting > MAX_NESTING:
        raise node.place.refusal(
            f"written as branches, the model has over {MAX_LAYERS:,} layers, or nests them over "
            f"{MAX_NESTING} deep"
        )
    if uses > 1 and isinstance(node.layer, nn.Dropout):
        raise node.place.refusal(
            "its result feeds branches that cross, and two dropout layers cannot share a mask. "
            "Call eval() on the model"
        )


def _flatten_order(node: Node) -> object:
    """How the flatten that feeds a layer, if one does, has ordered its entries."""
    source = node.sources[0]
    while len(source.sources) == 1 and not source.weights:
        if isinstance(source.layer, nn.Flatten):
            return source.mark
        source = source.sources[0]
    return None


def _require_apart(nodes: Sequence[Node]) -> None:
    """Refuse layers that are not tied as wholes, but have entries in common."""
    uses: dict[Origin, list[tuple[Node, Entries]]] = {}
    for node in nodes:
        for entries in node.weights:
            uses.setdefault(entries.origin, []).append((node, entries))
    for origin, found in uses.items():
        is_taken = np.zeros(len(block_of(origin.tensor)), bool)
        for node, entries in found:
            if is_taken[entries.places].any():
                raise node.place.refusal(
                    f"it shares its weights, {origin.name}, with another use that is not the same "
                    "layer: one that is transposed, or has only some of them, or other biases or "
                    "settings"
                )
            is_taken[entries.places] = True


def _join(node: Node, branches: list[list[nn.Layer]]) -> nn.Layer:
    if node.layer is nn.Concat:
        return nn.Concat(*branches, shares=[source.channels for source in node.sources])
    if node.layer is nn.Sum and len(branches) == 2 and any(branches):
        shortcut, layers = sorted(branches, key=len)
        return nn.Residual(*layers, shortcut=shortcut)
    layer: nn.Layer = node.layer(*branches)
    return layer


def _variances(node: Node, table: dict[Entries, float]) -> dict[str, Any]:
    found: dict[str, float] = {}
    for entries in node.weights:
        key = ROLES[entries.role]
        if not math.isfinite(table[entries]):
            raise node.place.refusal(f"its {entries.role} are not finite")
        if key == "score_var":
            found[key] = found.get(key, node.layer.score_var) * math.sqrt(table[entries])
        else:
            found[key] = found.get(key, 0.0) + table[entries]
    return found

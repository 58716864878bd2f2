"""The graph as steps on registers, and the planes of pixel pairs that its body runs on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.compiler.graph import Graph, Node
from widelimit.kernels.compiler.planes import Link, Planes
from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.conditions import has_tangent_kernel, is_continuous
from widelimit.kernels.model.functions.pieces import derivative
from widelimit.kernels.recursion import layer_rules
from widelimit.kernels.recursion.geometry import Window
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import lower, with_equal_weights
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import KERNEL, SLOPE, TANGENT, Step


class Placed(NamedTuple):
    """A step, its node, and where its terms lie in an input's row.

    That part of the row is (terms, 1 + pixels), with a zero first; in the head it is (terms,).
    """

    node: Node
    step: Step
    span: slice


class Plan:
    """With `tangent`, the NTK is carried beside the covariance. For `pinned`, see chaos.py, and
    for `jitter`, probe.py. Steps run in `dtype`, and the kernel is then stored in `result_dtype`.

    An activation's steps depend on the variances that reach it. Until `ranges` has those, it has
    no steps, and the plan serves only to find them (see variances.py). A stored closed form waits
    for them only if the plan is `wary`.
    """

    def __init__(
        self,
        graph: Graph,
        dtype: np.dtype,
        *,
        tangent: bool = False,
        ranges: Mapping[Node, activation_maps.Range] | None = None,
        pinned: bool = False,
        wary: bool = False,
        jitter: float = 0,
        result_dtype: np.dtype | None = None,
    ) -> None:
        self.graph, self.dtype, self.tangent, self.ranges = graph, dtype, tangent, ranges or {}
        self.pinned, self.wary, self.jitter = pinned, wary, jitter
        self.result_dtype = dtype if result_dtype is None else result_dtype
        self.maps: dict[
            Node, list[activation_maps.Map]
        ] = {}  # of each activation, and then of its slope
        self.steps = {node: self._steps(node) for node in (*graph.body, *graph.head)}
        self.body, self.head = self._placed(graph.body), self._placed(graph.head)
        self.results = [KERNEL, TANGENT] if tangent else [KERNEL]
        self.registers = TANGENT + 1 + 2 * max(node.depth for node in graph.nodes)

        self.magnified = _magnified(graph.nodes)

        # The most values that are added up before their sum is divided.
        self.longest_sum = max(math.prod(w.positions for w in n.windows) for n in graph.nodes)
        self.crosses_pixels = bool(graph.body) and _crosses_pixels(graph.body[-1])
        planes = planes_of(graph.body) if graph.body else Planes((), (), (), ())
        self.own_plane, self.slots = planes.own, planes.slots

    @property
    def term_slots(self) -> int:
        """How many values one input's terms come to, laid out on a plane."""
        return sum(step.terms * self.slots[node.level] for node, step, _ in self.body)

    def for_distinct_inputs(self) -> "Plan":
        """Without pins, unless an input is run against itself to find its pooled variance."""
        if self.crosses_pixels:
            return self
        return self.changed(pinned=False)

    def changed(self, **changes: Any) -> "Plan":
        """The plan with other arguments."""
        names = ("graph", "dtype", "tangent", "ranges", "pinned", "wary", "jitter", "result_dtype")
        return Plan(**{name: getattr(self, name) for name in names} | changes)

    def awaits_range(self, node: Node) -> bool:
        if not isinstance(node.layer, nn.Activation) or node in self.ranges:
            return False
        return self.wary or activation_maps.depends_on_range(node.layer.function)

    def _placed(self, nodes: list[Node]) -> list[Placed]:
        placed, start = [], 0
        for node in nodes:
            for step in self.steps[node]:
                size = step.terms * (math.prod(node.shape) + bool(node.shape))
                placed.append(Placed(node, step, slice(start, start + size)))
                start += size
        return placed

    def _steps(self, node: Node) -> list[Step]:
        if isinstance(node.layer, nn.Activation):
            place, before = register(node), []
            if self.jitter:
                before.append(
                    Step(lower(rules.JITTERED), place, place, None, {"jitter": self.jitter})
                )
            if self.pinned:
                before.append(Step(lower(rules.PINNED), place, place))
            return before + self._activation(node, node.layer.function)
        source, target = register(node.source or node), register(node)
        other = register(node.other) if node.other else None
        uniform = isinstance(node.layer, nn.Filtered) and node.layer.filter_var is None
        rule = with_equal_weights(node.rule) if uniform else node.rule
        forward = Step(lower(rule), source, target, other, node.constants)
        if not self.tangent:
            return [forward]
        if node.source is None:
            return [forward, Step(lower(sp.S.Zero), KERNEL, TANGENT, tangent=True)]
        own = target if isinstance(node.layer, nn.WithWeights) else other and other + 1
        formula = lower(layer_rules.tangent(rule))
        return [forward, Step(formula, source + 1, target + 1, own, node.constants, tangent=True)]

    def _activation(self, node: Node, function: sp.Expr) -> list[Step]:
        if self.tangent and not has_tangent_kernel(function):
            raise InputError(
                f"{node.label} jumps or is infinitely steep, so its NTK is infinite. Only the NNGP "
                "kernel exists"
            )
        if self.awaits_range(node):
            return []
        kernel, variances = register(node), self.ranges.get(node)
        value = self._map(node, function, variances, slack=1)
        if not self.tangent:
            return value.on(kernel, kernel)
        # By Price's theorem, the map's derivative in k12 is the map of phi'. Where a variance is
        # 0 the NTK is too, so the slope there does not matter.
        variances = variances and replace(variances, has_zero=False)
        slack = activation_maps.TANGENT_SLACK[self.dtype.itemsize]
        slope = self._map(node, derivative(function), variances, math.sqrt(slack))
        carry = Step(lower(k12 * rules.other), kernel + 1, kernel + 1, SLOPE)
        carried = [replace(step, tangent=True) for step in (*slope.on(kernel, SLOPE), carry)]
        return carried + value.on(kernel, kernel)

    def _map(
        self, node: Node, function: sp.Expr, variances: activation_maps.Range | None, slack: float
    ) -> activation_maps.Map:
        try:
            chosen = activation_maps.choose(function, variances, self.dtype, slack)
        except InputError as error:
            raise InputError(f"{node.label}: {error}") from None
        self.maps.setdefault(node, []).append(chosen)
        return chosen.doubted() if self.jitter else chosen


def register(node: Node) -> int:
    """Where the node's covariance is kept. Its NTK is in the next register."""
    return KERNEL + 2 * node.depth


def row_length(placed: list[Placed]) -> int:
    return placed[-1].span.stop if placed else 0


def planes_of(nodes: Sequence[Node], base: int = 0, pool: Sequence[Window] = ()) -> Planes:
    """What the last node needs, with levels counted from `base`. It is a readout, or pools."""

    def links(node: Node) -> list[Link]:
        assert node.source is not None
        twin = node.other.level - base if node.other else None
        return [Link(window, node.source.level - base, twin) for window in node.windows]

    last = nodes[-1]
    nothing = (None,) * len(last.shape)
    return Planes(
        list(zip(*(links(node) for node in nodes if node.windows), strict=True)),
        last.shape if _crosses_pixels(last) else (1,) * len(last.shape),
        last.layer.index if isinstance(last.layer, nn.Pixel) else nothing,
        pool or nothing,
    )


def _magnified(nodes: Sequence[Node]) -> set[Node]:
    """The nodes before the last layer that tells the least variance from 0."""
    for number, node in reversed(list(enumerate(nodes))):
        jumps = isinstance(node.layer, nn.Activation) and not is_continuous(node.layer.function)
        if jumps or isinstance(node.layer, nn.LayerNorm):
            return set(nodes[:number])
    return set()


def _crosses_pixels(node: Node) -> bool:
    return isinstance(node.layer, nn.GlobalAvgPool | nn.Project | nn.AvgPool)

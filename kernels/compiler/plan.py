"""The graph as steps on registers, with the NTK beside it and a map for each activation."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.compiler.graph import Graph, Node
from widelimit.kernels.compiler.planes import Link, Planes
from widelimit.kernels.compiler.registers import allocated
from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.expectations.activation_maps import Map, Range
from widelimit.kernels.recursion import conditioning
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.recursion.expectation_steps import chosen_map, steps_before
from widelimit.kernels.recursion.geometry import Window
from widelimit.kernels.recursion.parameterization import NominalWidth, fan_ins
from widelimit.kernels.recursion.tangent import tangents
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas.lowering import lower, with_terms_for_each_side
from widelimit.kernels.support.formulas.steps import CHAIN, KERNEL, SLOPE, TANGENT, Step

_KEPT_PLANS = 12  # a job makes up to five
_MOST_KEPT_PIXELS = 2**18
_ARGUMENTS = (
    *("graph", "dtype", "tangent", "standard_width", "ranges"),
    *("pinned", "wary", "jitter", "result_dtype"),
)


class Placed(NamedTuple):
    """A step, its node, and where its terms lie in an input's row.

    That part of the row is (terms, 1 + pixels), with a zero first; in the head it is (terms,).
    """

    node: Node
    step: Step
    span: slice


class Plan:
    """Steps run in `dtype`, and the kernel is then stored in `result_dtype`.

    With `tangent`, the NTK is carried beside the covariance: that of the standard parameterisation
    if there is a `standard_width`. For `pinned`, see equal_inputs.py, and for `jitter`, probe.py.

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
        standard_width: NominalWidth | None = None,
        ranges: Mapping[Node, Range] | None = None,
        pinned: bool = False,
        wary: bool = False,
        jitter: float = 0,
        result_dtype: np.dtype | None = None,
    ) -> None:
        self.graph = graph
        self.dtype = dtype
        self.tangent = tangent
        self.standard_width = standard_width
        self.ranges = ranges or {}
        self.pinned = pinned
        self.wary = wary
        self.jitter = jitter
        self.result_dtype = dtype if result_dtype is None else result_dtype
        self.results = [KERNEL, TANGENT] if tangent else [KERNEL]

        self._tangents = self._tangent_nodes()
        # For each activation, its own map and then that of its slope.
        self.maps = {node: self._maps(node) for node in graph.nodes if node.functions}
        self.steps: dict[Node, list[Placed]] = {}
        self.body_registers = allocated(graph.body)
        self.head_registers = allocated(graph.head)
        self.body = self._placed(graph.body, self.body_registers)
        self.head = self._placed(graph.head, self.head_registers)
        self.registers = (
            max([KERNEL, *self.body_registers.values(), *self.head_registers.values()]) + 2
        )

        self.magnified = conditioning.magnified(graph.nodes)
        # The most values that are added up before their sum is divided.
        self.longest_sum = max(math.prod(w.positions for w in n.windows) for n in graph.nodes)
        planes = planes_of(graph, graph.body, whole_levels=graph.whole_levels)
        self.own_plane = planes.own
        self.slots = planes.slots

    @property
    def term_slots(self) -> int:
        """How many values one input's terms come to, laid out on a plane."""
        return sum(step.terms * self.slots[node.level] for node, step, _ in self.body)

    def for_distinct_inputs(self) -> "Plan":
        """Without pins, unless an input is run against itself to find its pooled variance."""
        if self.graph.crosses_pixels:
            return self
        return self.changed(pinned=False)

    def changed(self, **changes: Any) -> "Plan":
        """The plan with other arguments."""
        return plan_of(**{name: getattr(self, name) for name in _ARGUMENTS} | changes)

    def awaits_range(self, node: Node) -> bool:
        if node.functions is None or node in self.ranges:
            return False
        return self.wary or activation_maps.depends_on_range(node.functions[0])

    def bound(self, ranges: Mapping[Node, Range]) -> conditioning.Bound:
        """On what rounding does to the kernel, where the activations meet those variances."""
        channels = self.graph.input_shape[-1]
        return conditioning.bound(
            self.graph.nodes, ranges, self.maps, self.dtype, channels, tangent=self.tangent
        )

    def on_registers(self, node: Node, registers: Mapping[Equation, int]) -> list[Placed]:
        """The node's steps and spans, for another allocation of registers."""
        steps = zip(self._steps(node, registers), self.steps[node], strict=True)
        return [Placed(part, step, placed.span) for (part, step), placed in steps]

    def _tangent_nodes(self) -> dict[Node, tuple[Node, ...]]:
        graph = self.graph
        if not self.tangent:
            return {}
        if self.standard_width is None:
            return tangents(graph.nodes)
        program = graph.recursion.program
        return tangents(
            graph.nodes, fan_ins(program, graph.shapes, graph.channels, self.standard_width)
        )

    def _maps(self, node: Node) -> list[Map]:
        if self.awaits_range(node):
            return []
        slopes = [each for each in self._tangents.get(node, ()) if each.is_slope]
        with blamed_on(node.label):
            return [chosen_map(each, self.ranges.get(node), self.dtype) for each in (node, *slopes)]

    def _placed(self, nodes: list[Node], registers: Mapping[Equation, int]) -> list[Placed]:
        start = 0
        for node in nodes:
            self.steps[node] = []
            for part, step in self._steps(node, registers):
                size = step.terms * term_length(node)
                self.steps[node].append(Placed(part, step, slice(start, start + size)))
                start += size
        return [placed for node in nodes for placed in self.steps[node]]

    def _steps(self, node: Node, registers: Mapping[Equation, int]) -> list[tuple[Node, Step]]:
        """Those of the node and of its NTK, each with the node that it comes from."""
        if self.awaits_range(node):
            return []
        places = {each: registers[each] for each in (node, *node.operands)}
        parts = [node]
        if self.tangent:
            *temporaries, tangent = self._tangents[node]
            for each in filter(None, (node, node.source, node.other)):
                places[self._tangents[each][-1]] = registers[each] + 1
            places |= dict(zip(temporaries, (SLOPE, CHAIN), strict=False))
            # The temporaries come first, since they read the source that the node may overwrite.
            if node.functions and temporaries:
                parts = [*temporaries, tangent, node]
            else:  # the NTK may read the new covariance
                parts = [*temporaries, node, tangent]

        steps = []
        if node.functions and node.source:
            before = steps_before(places[node.source], pinned=self.pinned, jitter=self.jitter)
            steps += [(node, step) for step in before]
        for part in parts:
            own = self._map_steps(node, part, places) if part.functions else [_step(part, places)]
            steps += [(part, replace(step, tangent=part is not node)) for step in own]
        return steps

    def _map_steps(self, node: Node, part: Node, places: Mapping[Equation, int]) -> list[Step]:
        assert part.source is not None
        chosen = self.maps[node][1 if part.is_slope else 0]
        if self.jitter:
            chosen = chosen.doubted()
        return chosen.on(places[part.source], places[part])


def plan_of(graph: Graph, ranges: Mapping[Node, Range] | None = None, **arguments: Any) -> Plan:
    """A `Plan`. Unless it is large, a later call with the same arguments gets it again."""
    if not is_worth_keeping(graph):
        return Plan(graph, ranges=ranges, **arguments)
    return kept_plan(graph, tuple((ranges or {}).items()), **arguments)


@functools.lru_cache(_KEPT_PLANS)
def kept_plan(graph: Graph, ranges: tuple[tuple[Node, Range], ...], **arguments: Any) -> Plan:
    return Plan(graph, ranges=dict(ranges), **arguments)


def is_worth_keeping(graph: Graph) -> bool:
    """A plan's tables grow with the pixels of its nodes."""
    return sum(math.prod(node.shape) for node in graph.nodes) <= _MOST_KEPT_PIXELS


def _step(node: Node, places: Mapping[Equation, int]) -> Step:
    formula = lower(node.rule)
    left, right = node.moments
    if left and right and left is not right:
        formula = with_terms_for_each_side(formula)
    other = places[node.other] if node.other else None
    step = Step(formula, places[node.source or node], places[node], other, node.constants)
    if node.interpolates:
        return replace(step, table=functools.partial(_interpolation_weights, node), rows=range(8))
    return step


def _interpolation_weights(node: Node, like: Array) -> Any:
    """The eight terms of rules.INTERPOLATE, each with the shape (inputs, 1 + pixels) of `like`."""
    assert node.interpolates is not None
    axis, axis_map = node.interpolates
    weights = axis_map.weights[np.indices(node.shape, sparse=True)[axis]]
    near, far = np.broadcast_to(weights, (*node.shape, 2)).reshape(-1, 2).T
    xp = devices.of(like)
    table = xp.zeros((8, *like.shape))
    table[:, :, 1:] = xp.asarray(np.array([near, near, far, far, near, far, near, far])[:, None])
    return table


def term_length(node: Node) -> int:
    """How many values one term takes in an input's row."""
    return 1 + math.prod(node.shape) if node.shape else 1


def row_length(placed: list[Placed]) -> int:
    return placed[-1].span.stop if placed else 0


def planes_of(
    graph: Graph,
    nodes: Sequence[Node],
    pool: Sequence[Window] = (),
    whole_levels: frozenset[int] = frozenset(),
) -> Planes:
    """The planes that the last node needs. It is the readout, or what is summed into `pool`.

    The nodes' levels count from 0. At `whole_levels`, every pixel is also paired with itself.
    """
    if not nodes:
        return Planes((), (), (), ())

    def links(node: Node) -> list[Link]:
        whole = node.level in whole_levels
        if node.source is None:
            return [Link(Window(size), None, None, whole) for size in node.shape]
        twin = node.other.level if node.other else None
        return [Link(window, node.source.level, twin, whole) for window in node.windows]

    shape = nodes[-1].shape
    nothing = (None,) * len(shape)
    by_level = [links(node) for node in nodes if node.windows or node.source is None]
    return Planes(
        list(zip(*by_level, strict=True)),
        shape if graph.crosses_pixels else (1,) * len(shape),
        graph.only_pixel or nothing,
        pool or nothing,
    )

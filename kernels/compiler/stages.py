"""The route that a back end takes through the body: stages, each a sum over planes.

A plane that passes through pooling takes in its neighbours, so it outgrows the cache, and with a
pooled readout most pairs are computed several times. Where it is small enough, the pooled
covariance is *kept* whole instead. One stage adds its planes up into it, and later ones read it.
What skips the pooling, as in a U-Net, is computed again by each stage that needs it.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.compiler.plan import Placed, Plan, planes_of
from widelimit.kernels.compiler.planes import Plane
from widelimit.kernels.compiler.registers import allocated
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.recursion.geometry import Window, in_place
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.steps import Step

PLANES_IN_A_PART = 32
PACKED_PARTS = 8  # that a back end keeps, for the next tile of pairs
_MOST_KEPT = 2**25  # for one pair
_MOST_WORK = 2**30  # for one pair in one part
_MOST_WORK_IN_STAGES = 2**35  # they are one part, so threads cannot share a pair
# Of strands. A long signal's planes share none, and each is as long as the signal.
_MOST_SLOTS_IN_A_PART, _MOST_SLOTS_IN_STAGES = 2**18, 2**22

# Planes for each stage. The readout is the sum over all parts.
Part: TypeAlias = tuple[tuple[Plane, ...], ...]


class Stage:
    """The steps that lead to `last`, from the input and from what earlier stages have kept.

    `inlets` gives the stage that keeps each of those nodes. If this stage ends in a `pool`, then
    its result is kept, and `last` is a node of its own that gives the terms of that sum.
    """

    def __init__(
        self, plan: Plan, last: Node, inlets: Mapping[Node, int], pool: Sequence[Window] = ()
    ) -> None:
        nodes = _leading_to(last, inlets)
        local = _renumbered(nodes, inlets)
        local_registers = allocated(list(local.values()))
        registers: dict[Equation, int] = {node: local_registers[local[node]] for node in nodes}

        self.steps: list[Placed] = []
        for node in nodes:
            if node in inlets or node not in plan.steps:
                self.steps += _on_results(plan, local[node], local_registers)
                continue
            for placed in plan.on_registers(node, registers):
                self.steps.append(
                    placed._replace(node=replace(placed.node, level=local[node].level))
                )

        self.planes = planes_of(plan.graph, list(local.values()), pool)
        self.kept = math.prod(window.outputs**2 for window in pool) if pool else 0
        # What the pixels of each level count up to. At the outlet they are pooled pairs.
        self.shapes = list({node.level: node.shape for node in local.values()}.values())
        if pool:
            self.shapes.append(tuple(window.outputs**2 for window in pool))
        slots = self.planes.slots
        self.term_slots = sum(step.terms * slots[node.level] for node, step, _ in self.steps)
        self.work = self.term_slots + sum(slots[node.level] for node, _, _ in self.steps)


class Route:
    """`work` is roughly how many values one pair reads in one part, of `batch` planes."""

    def __init__(self, plan: Plan, batch: int = PLANES_IN_A_PART) -> None:
        graph = plan.graph
        self.stages = _staged(plan)
        self.work = sum(stage.work * stage.planes.count for stage in self.stages)
        self.batch = max((stage.planes.count for stage in self.stages), default=1)
        self.part_count = 1
        if graph.body and not graph.output_pixels and not self._suits_stages():
            self._in_parts(Stage(plan, graph.body[-1], {}), batch)
        self._only = next(self._parts()) if self.stages and self.part_count == 1 else None

    def _suits_stages(self) -> bool:
        fits = 0 < self.kept <= _MOST_KEPT and self.work <= _MOST_WORK_IN_STAGES
        return fits and self.table_slots <= _MOST_SLOTS_IN_STAGES

    def _in_parts(self, whole: Stage, batch: int) -> None:
        self.stages = [whole]
        self.batch = max(min(whole.planes.count, batch, _MOST_WORK // whole.work), 1)
        while self.batch > 1 and self.table_slots > _MOST_SLOTS_IN_A_PART:
            self.batch //= 2
        self.work = whole.work * self.batch
        self.part_count = -(-whole.planes.count // self.batch)

    @property
    def kept(self) -> int:
        """The entries that all stages keep, of one result of one pair."""
        return sum(stage.kept for stage in self.stages)

    def kept_starts(self, margin: int = 0) -> list[int]:
        """Where each stage's entries start in one row, and last the row's length."""
        sizes = (stage.kept + margin if stage.kept else 0 for stage in self.stages)
        return [0, *itertools.accumulate(sizes)]

    @property
    def table_slots(self) -> int:
        """In the strands of one part."""
        return sum(stage.planes.table_slots(self.batch) for stage in self.stages)

    def parts(self) -> Iterator[Part]:
        """The grouping fixes the rounding."""
        return iter([self._only]) if self._only else self._parts()

    def _parts(self) -> Iterator[Part]:
        planes = [iter(stage.planes) for stage in self.stages]
        for _ in range(self.part_count):
            yield tuple(tuple(itertools.islice(some, self.batch)) for some in planes)


def _staged(plan: Plan) -> list[Stage]:
    """A stage for each pooling whose windows do not overlap, and then one for the readout."""
    graph = plan.graph
    stages: list[Stage] = []
    inlets: dict[Node, int] = {}
    for nodes in graph.poolings if graph.crosses_pixels else ():
        pool = [node.windows[axis] for axis, node in enumerate(nodes)]
        if all(window.disjoint for window in pool):
            stages.append(Stage(plan, _terms_of_pooling(nodes[0], pool), inlets, pool))
            inlets[nodes[-1]] = len(inlets)
    if graph.output_pixels:  # the result is kept too, by pooling that changes nothing
        stages.append(Stage(plan, graph.body[-1], inlets, in_place(graph.output_pixels)))
    elif stages:
        stages.append(Stage(plan, graph.body[-1], inlets))
    return stages


def _terms_of_pooling(first: Node, pool: Sequence[Window]) -> Node:
    shape = tuple(window.size for window in pool)
    constants = {"filter_size": math.prod(window.positions for window in pool)}
    return replace(
        first, rule=rules.POOL_TERM, constants=constants, shape=shape, windows=in_place(shape)
    )


def _leading_to(last: Node, inlets: Mapping[Node, int]) -> list[Node]:
    found = {last}
    waiting = [last]
    while waiting:
        node = waiting.pop()
        operands = set() if node in inlets else {node.source, node.other}
        new = {operand for operand in operands if operand} - found
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.number)


def _renumbered(nodes: Sequence[Node], inlets: Mapping[Node, int]) -> dict[Node, Node]:
    """Each node within the stage: levels count from 0, and an inlet copies what was kept."""
    levels = {level: n for n, level in enumerate(dict.fromkeys(node.level for node in nodes))}
    local: dict[Node, Node] = {}
    for node in nodes:
        level = levels[node.level]
        if node in inlets:
            copy = node.entrywise(rules.k12, node)
            windows = in_place(node.shape)
            local[node] = replace(
                copy, source=None, windows=windows, level=level, inlet=inlets[node]
            )
        else:
            source, other = (operand and local[operand] for operand in (node.source, node.other))
            local[node] = replace(node, source=source, other=other, level=level)
    return local


def _on_results(plan: Plan, node: Node, registers: Mapping[Equation, int]) -> list[Placed]:
    """A linear rule, on the covariance and on the NTK alike."""
    source, target = registers[node.source or node], registers[node]
    return [
        Placed(
            node, Step(lower(node.rule), source + n, target + n, None, node.constants), slice(0, 0)
        )
        for n in range(len(plan.results))
    ]

"""The route that a back end takes through the body: stages, each a sum over planes.

A plane that passes through average pooling takes in its neighbours, so it outgrows the cache, and
with a pooled readout most pairs are computed several times. Where it is small enough, the pooled
covariance is kept whole instead. One stage adds its planes up into it, and the next reads it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import sympy as sp

from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.compiler.plan import Placed, Plan, planes_of
from widelimit.kernels.compiler.planes import Plane
from widelimit.kernels.model import layers as nn
from widelimit.kernels.recursion.geometry import Window, in_place
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import Step

PLANES_IN_A_PART = 32
PACKED_PARTS = 8  # that a back end keeps, for the next tile of pairs
# For one pair. A staged route cannot be shared among threads, nor interrupted.
_MOST_KEPT, _MOST_WORK = 2**22, 2**30
# Of strands. A long signal's planes share none, and each is as long as the signal.
_MOST_SLOTS_IN_A_PART, _MOST_SLOTS_IN_STAGES = 2**18, 2**22

# Planes for each stage. The readout is the sum over all parts.
Part: TypeAlias = tuple[tuple[Plane, ...], ...]


class Stage:
    """Steps whose levels count from the stage's start. `pool` is the pooling that it ends in."""

    def __init__(
        self, plan: Plan, inlet: Node | None, nodes: Sequence[Node], pool: Sequence[Node] = ()
    ) -> None:
        self.pool = tuple(node.windows[axis] for axis, node in enumerate(pool))
        base, own = inlet.level if inlet else 0, set(nodes)
        steps = [placed for placed in plan.body if placed.node in own]
        if pool:
            shape, size = tuple(window.size for window in self.pool), _positions(self.pool)
            share = replace(pool[0], shape=shape, windows=in_place(shape))
            steps += _on_results(plan, share, rules.POOL_TERM, filter_size=size)
            nodes = [*nodes, share]
        if inlet:
            steps[:0] = _on_results(plan, replace(inlet, windows=in_place(inlet.shape)), k12)
        self.planes = planes_of(nodes, base, self.pool)
        local = {node: replace(node, level=node.level - base) for node, _, _ in steps}
        self.steps = [placed._replace(node=local[placed.node]) for placed in steps]
        self.kept = math.prod(window.outputs**2 for window in self.pool) if pool else 0

        # What the pixels of each level count up to. At the outlet they are pooled pairs.
        self.shapes = list({node.level: node.shape for node, _, _ in self.steps}.values())
        self.shapes += [tuple(window.outputs**2 for window in self.pool)] * bool(pool)
        slots = self.planes.slots
        self.term_slots = sum(step.terms * slots[node.level] for node, step, _ in self.steps)
        self.work = self.term_slots + sum(slots[node.level] for node, _, _ in self.steps)


class Route:
    """`work` is roughly how many values one pair reads in one part, of `batch` planes."""

    def __init__(self, plan: Plan, *, staged: bool, batch: int = PLANES_IN_A_PART) -> None:
        self.stages = _staged(plan) if staged and plan.crosses_pixels else []
        self.work = sum(stage.work * stage.planes.count for stage in self.stages)
        kept = sum(stage.kept for stage in self.stages)
        self.batch = max((stage.planes.count for stage in self.stages), default=1)
        fits = 0 < kept <= _MOST_KEPT and self.work <= _MOST_WORK
        if fits and self.table_slots <= _MOST_SLOTS_IN_STAGES:
            self.part_count = 1
        elif plan.body:
            whole = Stage(plan, None, plan.graph.body)
            self.stages = [whole]
            self.batch = max(min(whole.planes.count, batch, _MOST_WORK // whole.work), 1)
            while self.batch > 1 and self.table_slots > _MOST_SLOTS_IN_A_PART:
                self.batch //= 2
            self.work = whole.work * self.batch
            self.part_count = -(-whole.planes.count // self.batch)
        else:
            self.part_count = 1
        self._only = next(self._parts()) if self.stages and self.part_count == 1 else None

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
    """Cut at each pooling layer outside a residual whose windows do not overlap."""
    body, axes = plan.graph.body, len(plan.graph.input.shape)
    cuts, branches, at = [], 0, 1
    while at < len(body):
        node = body[at]
        branches += (node.depth > body[at - 1].depth) - isinstance(node.layer, nn.Residual)
        if isinstance(node.layer, nn.AvgPool):
            windows = [pool.windows[axis] for axis, pool in enumerate(body[at : at + axes])]
            if not branches and _positions(windows) > 1 and all(w.disjoint for w in windows):
                cuts.append(at)
            at += axes - 1
        at += 1
    starts = [0, *(cut + axes for cut in cuts)]
    return [
        Stage(plan, body[start - 1] if start else None, body[start:end], body[end : end + axes])
        for start, end in zip(starts, [*cuts, len(body)], strict=True)
        if cuts
    ]


def _positions(windows: Sequence[Window]) -> int:
    return math.prod(window.positions for window in windows)


def _on_results(plan: Plan, node: Node, rule: sp.Expr, **constants: float) -> list[Placed]:
    """A linear rule, on the covariance and on the NTK alike."""
    steps = (Step(lower(rule), place, place, None, constants) for place in plan.results)
    return [Placed(node, step, slice(0, 0)) for step in steps]

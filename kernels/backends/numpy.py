"""The readable back end: every step on whole arrays of pairs, a plane at a time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends import runner
from widelimit.kernels.compiler.plan import Placed, Plan
from widelimit.kernels.compiler.planes import Level, Plane
from widelimit.kernels.compiler.stages import Part, Route, Stage
from widelimit.kernels.recursion.geometry import NOTHING
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import array_code, bilinear_forms
from widelimit.kernels.support.formulas.steps import KERNEL

_ENTRIES_IN_A_TILE = 2**16  # keeps temporaries in cache
_KEPT_IN_A_TILE = 2**22
TEMPORARIES = 12  # arrays that a formula has alive at once, at most
BYTES_IN_A_VIEW = 256  # `windows` makes one for each filter position
_BYTES_OF_INDICES = 32  # for each slot


def listing(plan: Plan) -> runner.Listing:
    def source(group: Sequence[Placed]) -> str:
        formula = group[0].step.formula
        return array_code.source(formula, array_code.arguments(formula))

    steps = [placed for stage in Route(plan).stages for placed in stage.steps] + plan.head
    calls, code = runner.numbered(([placed] for placed in steps), source)
    header = f"import numpy as xp\nfrom scipy import special\n\n\n{array_code.SATURATE}"
    if any(step.formula.result.has(bilinear_forms.bilinear) for _, step, _ in steps):
        header = f"from {bilinear_forms.__name__} import on_arrays as bilinear\n{header}"
    return runner.Listing(calls, f"{header}\n\n{code}")


def windows(k: Any, levels: Sequence[Level]) -> list[Any]:
    """`k`, of shape (pairs, *slots), under each filter position. `levels` has one for each axis."""
    xp = devices.of(k)
    padded = xp.zeros((k.shape[0], *(size + 1 for size in k.shape[1:])), k.dtype)
    padded[(slice(None), *map(slice, k.shape[1:]))] = k
    for axis, level in enumerate(levels, 1):  # NOTHING is -1, which reads the zero at the end
        padded = xp.take(padded, xp.asarray(level.source % padded.shape[axis]), axis=axis)
    slices = ([slice(shift, shift + level.used) for shift in level.shifts] for level in levels)
    return [padded[(slice(None), *position)] for position in itertools.product(*slices)]


def pixel_numbers(levels: Sequence[Level], side: str, shape: tuple[int, ...]) -> Array:
    """Each slot's pixel on one side, counted from 1 in C order; 0 for a slot not in use."""
    axes = np.broadcast_arrays(*np.ix_(*(getattr(level, side)[: level.used] for level in levels)))
    in_use = np.logical_and.reduce([axis >= 0 for axis in axes])
    numbers: Array = (np.ravel_multi_index(axes, shape, mode="clip") + 1) * in_use
    return numbers


def _run_plane(
    stage: Stage, plane: Plane, kept: list[Array], rows: tuple[Array, Array], pairs: Array
) -> dict[int | None, Any]:
    """The registers after the stage's steps, each of shape (pairs, *slots)."""
    held: dict[int | None, Any] = {}
    for placed in stage.steps:
        node, step, _ = placed
        levels = [strand.levels[node.level] for strand in plane]
        if node.inlet is not None:
            result = kept[node.inlet][(step.source - KERNEL) % 2]
            window = [result[:, *np.ix_(*(level.source for level in levels))]]
        elif node.windows:
            window = windows(held[step.source], levels)
        else:
            window = [held[step.source] if node.source else None]
        sides = zip(("left", "right"), rows, pairs, strict=True)
        terms = (_terms(placed, levels, *side) for side in sides)
        held[step.target] = array_code.apply(step, window, held.get(step.other), *terms)
    return held


def _terms(placed: Placed, levels: list[Level], side: str, rows: Array, inputs: Array) -> Any:
    """Of one side, with shape (terms, pairs, *slots)."""
    node, step, span = placed
    if not step.terms:
        return None
    table = rows[:, span].reshape(len(rows), step.terms, -1)
    at_slots = np.take(table, pixel_numbers(levels, side, node.shape), axis=2)
    return np.take(at_slots.swapaxes(0, 1), inputs, axis=1)


def _add_to_pooled(pooled: Array, k: Array, plane: Plane) -> None:
    outlets = [strand.levels[-1] for strand in plane]
    places = np.ix_(*(outlet.left[outlet.left != NOTHING] for outlet in outlets))
    slots = np.ix_(*(outlet.source[outlet.left != NOTHING] for outlet in outlets))
    np.add.at(np.moveaxis(pooled, 0, -1), places, np.moveaxis(k[:, *slots], 0, -1))


class NumpyRunner(runner.Runner):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.route = Route(plan)
        slots = max((max(stage.planes.slots) for stage in self.route.stages), default=1)
        pairs = min(_ENTRIES_IN_A_TILE // max(slots, 1), _KEPT_IN_A_TILE // max(self.route.kept, 1))
        self.tile = max(math.isqrt(pairs), 1)

    def body(self, part: Part, left: Array, right: Array, pairs: Array) -> Array:
        results = self.plan.results
        count = pairs.shape[1]
        totals = np.zeros((len(results), count))
        kept: list[Array] = []  # by each stage: (results, pairs, *pairs of pixels along each axis)
        for stage, planes in zip(self.route.stages, part, strict=True):
            if stage.kept:
                kept.append(np.zeros((len(results), count, *stage.shapes[-1]), self.plan.dtype))
            for plane in planes:
                held = _run_plane(stage, plane, kept, (left, right), pairs)
                for number, result in enumerate(results):
                    if stage.kept:
                        _add_to_pooled(kept[-1][number], held[result], plane)
                    else:
                        totals[number] += held[result].reshape(count, -1).sum(axis=1, dtype=float)
        if self.plan.graph.output_pixels:
            return kept[-1].reshape(len(results), count, -1)
        return totals

    def head(self, kernels: Array, left: Array, right: Array) -> Array:
        rows, columns = left.T[:, :, None], right.T[:, None, :]
        held: dict[int | None, Any] = dict(zip(self.plan.results, kernels, strict=True))
        for _, step, span in self.plan.head:
            operands = [held[step.source]], held.get(step.other), rows[span], columns[span]
            held[step.target] = array_code.apply(step, *operands)
        return np.array([held[result] for result in self.plan.results])

    def body_bytes(self, inputs: int, pairs: int) -> int:
        plan = self.plan
        sizes = []
        for stage in self.route.stages:
            slots = stage.planes.most_slots
            terms = max(step.terms * slots[node.level] for node, step, _ in stage.steps)
            arrays = (plan.registers + TEMPORARIES) * max(slots)
            reals = (4 * pairs + 2 * inputs) * terms + pairs * arrays
            sizes.append(reals * plan.dtype.itemsize + _BYTES_OF_INDICES * max(slots))
        kept = pairs * len(plan.results) * self.route.kept * plan.dtype.itemsize
        return max(sizes) + kept + BYTES_IN_A_VIEW * plan.longest_sum

    def head_bytes(self, height: int, width: int) -> int:
        return (self.plan.registers + TEMPORARIES) * height * width * self.plan.dtype.itemsize


RUNNER = NumpyRunner

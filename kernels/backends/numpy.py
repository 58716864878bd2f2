"""The readable reference: every step on whole arrays of pairs, a plane at a time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends import runner
from widelimit.kernels.compiler.plan import Placed, Plan
from widelimit.kernels.compiler.planes import Level
from widelimit.kernels.compiler.stages import Part, Route
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import array_code

_ENTRIES_IN_A_TILE = 2**16  # keeps temporaries in cache
TEMPORARIES = 12  # arrays that a formula has alive at once, at most
BYTES_IN_A_VIEW = 256  # `windows` makes one for each filter position


def listing(plan: Plan) -> runner.Listing:
    def source(group: Sequence[Placed]) -> str:
        formula = group[0].step.formula
        return array_code.source(formula, array_code.arguments(formula))

    calls, code = runner.numbered(([placed] for placed in plan.body + plan.head), source)
    header = f"import numpy as xp\nfrom scipy import special\n\n\n{array_code.SATURATE}"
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


class Runner(runner.Runner):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.route = plan, Route(plan, staged=False)
        self.tile = max(1, math.isqrt(_ENTRIES_IN_A_TILE // max(plan.slots, default=1)))

    def body(self, part: Part, left: Array, right: Array, pairs: Array) -> Array:
        sides = {"left": (left, pairs[0]), "right": (right, pairs[1])}

        def terms(side: str, placed: Placed, levels: list[Level]) -> Array | None:
            (node, step, span), (rows, inputs) = placed, sides[side]
            if not step.terms:
                return None
            table = rows[:, span].reshape(len(rows), step.terms, -1)
            at_slots = np.take(table, pixel_numbers(levels, side, node.shape), axis=2)
            return np.asarray(np.take(at_slots.swapaxes(0, 1), inputs, axis=1))

        totals = np.zeros((len(self.plan.results), pairs.shape[1]))
        for plane in part[0]:
            held: dict[int | None, Any] = {}
            for placed in self.plan.body:
                node, step, _ = placed
                levels = [strand.levels[node.level] for strand in plane]
                k = held.get(step.source)
                window = windows(k, levels) if node.windows else [k]
                on_left, on_right = (terms(side, placed, levels) for side in sides)
                other = held.get(step.other)
                held[step.target] = array_code.apply(step, window, other, on_left, on_right)
            for total, result in zip(totals, self.plan.results, strict=True):
                total += held[result].sum(axis=tuple(range(1, len(plane) + 1)), dtype=np.float64)
        return totals

    def head(self, kernels: Array, left: Array, right: Array) -> Array:
        rows, columns = left.T[:, :, None], right.T[:, None, :]
        held: dict[int | None, Any] = dict(zip(self.plan.results, kernels, strict=True))
        for _, step, span in self.plan.head:
            operands = [held[step.source]], held.get(step.other), rows[span], columns[span]
            held[step.target] = array_code.apply(step, *operands)
        return np.array([held[result] for result in self.plan.results])

    def body_bytes(self, inputs: int, pairs: int) -> int:
        plan, slots = self.plan, self.route.stages[0].planes.most_slots
        terms = max(step.terms * slots[node.level] for node, step, _ in plan.body)
        array_code = (plan.registers + TEMPORARIES) * max(slots)
        reals = (4 * pairs + 2 * inputs) * terms + pairs * array_code
        indices = 8 * 4 * max(slots)
        return reals * plan.dtype.itemsize + indices + BYTES_IN_A_VIEW * plan.longest_sum

    def head_bytes(self, height: int, width: int) -> int:
        return (self.plan.registers + TEMPORARIES) * height * width * self.plan.dtype.itemsize

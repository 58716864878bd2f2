"""The readable reference: every step on whole arrays of pairs, a plane at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels import machine, rules
from widelimit.kernels.activations import k12
from widelimit.kernels.backends import arrays
from widelimit.kernels.backends.lowering import Formula
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Placed, Plan
from widelimit.kernels.planes import Level, Plane
from widelimit.kernels.steps import Step

_ENTRIES_IN_A_TILE = 2**16  # keeps temporaries in cache


def source(placed: Placed, dtype: np.dtype) -> str:
    return arrays.source(placed.step.formula, arrays.arguments(placed.step.formula))


def windows(k: Any, levels: Sequence[Level], xp: Any = np) -> list[Any]:
    """`k`, of shape (pairs, *slots), under each filter position. `levels` has one for each axis."""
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


class Runner:
    xp: Any = np

    def __init__(self, plan: Plan) -> None:
        self.plan, self.threads = plan, machine.cores()
        self.tile = max(1, math.isqrt(_ENTRIES_IN_A_TILE // max(plan.slots, default=1)))

    def apply(self, step: Step, window: Sequence[Any], other: Any, left: Any, right: Any) -> Any:
        return arrays.apply(step, window, other, left, right)

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def body(self, planes: list[Plane], left: Array, right: Array, pairs: Array) -> Array:
        xp = self.xp
        sides = {"left": xp.asarray(left), "right": xp.asarray(right)}
        inputs = dict(zip(sides, xp.asarray(pairs), strict=True))

        def terms(side: str, placed: Placed, levels: list[Level]) -> Any:
            node, step, span = placed
            if not step.terms:
                return None
            table = sides[side][:, span].reshape(len(sides[side]), step.terms, -1)
            at_slots = xp.take(table, xp.asarray(pixel_numbers(levels, side, node.shape)), axis=2)
            return xp.take(at_slots.swapaxes(0, 1), inputs[side], axis=1)

        totals = xp.zeros((len(self.plan.results), pairs.shape[1]), np.float64)
        for plane in planes:
            held: dict[int | None, Any] = {}
            for placed in self.plan.body:
                node, step, _ = placed
                levels = [strand.levels[node.level] for strand in plane]
                k = held.get(step.source)
                window = windows(k, levels, xp) if node.windows else [k]
                on_left, on_right = (terms(side, placed, levels) for side in sides)
                held[step.target] = self.apply(
                    step, window, held.get(step.other), on_left, on_right
                )
            for total, result in zip(totals, self.plan.results, strict=True):
                total += xp.sum(
                    held[result], axis=tuple(range(1, len(plane) + 1)), dtype=np.float64
                )
        return self.to_host(totals)

    def inputs(self, x1: Array, x2: Array) -> Array:
        return self.to_host(input_kernel(self.xp.asarray(x1), self.xp.asarray(x2)))

    def head(self, kernels: Array, left: Array, right: Array) -> Array:
        rows, columns = map(self.xp.asarray, (left.T[:, :, None], right.T[:, None, :]))
        held: dict[int | None, Any] = dict(
            zip(self.plan.results, self.xp.asarray(kernels), strict=True)
        )
        for _, step, span in self.plan.head:
            operands = [held[step.source]], held.get(step.other), rows[span], columns[span]
            held[step.target] = self.apply(step, *operands)
        return np.array([self.to_host(held[result]) for result in self.plan.results])


def input_kernel(x1: Any, x2: Any) -> Any:
    """The input rule on vectors, with its sum of products left to BLAS."""
    return _after_inner_product()(x1 @ x2.T, x1.shape[1])


@functools.cache
def _after_inner_product() -> Callable[..., Any]:
    inner = sp.Sum(rules.x1[rules.i] * rules.x2[rules.i], (rules.i, 0, rules.channels - 1))
    return arrays.function(Formula((), rules.INPUT.xreplace({inner: k12})), ("k12", "channels"))

"""The readable reference: each rule as one vectorised function of whole arrays.

The code uses only what NumPy and CuPy share, and reaches it through `xp`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels import machine, rules
from widelimit.kernels.activations import k12
from widelimit.kernels.backends.lowering import Formula, constants, lower
from widelimit.kernels.backends.printing import Dialect
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan, Step
from widelimit.kernels.planes import Level, Plane

_ARRAYS = Dialect(
    number="{}",
    element="{}[{}]".format,
    calls={
        "sqrt": "xp.sqrt({})",
        "acos": "xp.arccos({})",
        "asin": "xp.arcsin({})",
        "clip": "xp.clip({}, -1.0, 1.0)",
        "saturate": "saturate({})",
        "KroneckerDelta": "({} == {})",
        "Sum": "sum({} for {} in range({}))",
    },
)
_ENTRIES_IN_A_TILE = 2**16  # keeps temporaries in cache


def source(formula: Formula, arguments: Sequence[str]) -> str:
    """The formula as a Python function of arrays."""
    lines = [f"def step({', '.join(arguments)}):", *_ARRAYS.body(formula, "return")]
    return "\n    ".join(lines) + "\n"


@functools.cache
def function(formula: Formula, arguments: tuple[str, ...], xp: Any = np) -> Callable[..., Any]:
    def saturate(value: Any) -> Any:
        return xp.where(xp.abs(value) > 1 - 4 * np.finfo(value.dtype).eps, xp.sign(value), value)

    namespace: dict[str, Any] = {"xp": xp, "saturate": saturate}
    exec(source(formula, arguments), namespace)  # printed from our own rules; holds no user text
    compiled: Callable[..., Any] = namespace["step"]
    return compiled


def apply(step: Step, k: Any, left: Any, right: Any, levels: Sequence[Level], xp: Any = np) -> Any:
    """One step on covariances `k` of shape (pairs, *slots). `levels` has one for each axis."""
    formula = lower(step.rule)
    window = _windows(k, levels, xp) if step.windows else [k]
    names = ("k12", "window", "left", "right", *constants(formula))
    values = (step.constants[name] for name in names[4:])
    return function(formula, names, xp)(window[0], window, left, right, *values)


def _windows(k: Any, levels: Sequence[Level], xp: Any) -> list[Any]:
    """`k` under each filter position."""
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


def term_count(step: Step) -> int:
    """How many one-sided terms the step reads at each pixel. The input's are its channels."""
    channels = step.constants.get("channels")
    return channels if isinstance(channels, int) else len(lower(step.rule).terms)


def term_starts(steps: Sequence[Step]) -> list[int]:
    """Where each step's terms start in an input's row, and last the length of the row.

    A step's part is (terms, 1 + pixels), with a zero first; in the head it is just (terms,).
    """
    sizes = (term_count(step) * (math.prod(step.shape) + bool(step.shape)) for step in steps)
    return [0, *itertools.accumulate(sizes)]


class Runner:
    xp: Any = np

    def __init__(self, plan: Plan, dtype: np.dtype) -> None:
        self.plan, self.dtype = plan, dtype
        self.threads = machine.cores()
        self.tile = max(1, math.isqrt(_ENTRIES_IN_A_TILE // math.prod(plan.input_shape)))

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def body(self, planes: list[Plane], left: Array, right: Array, pairs: Array) -> Array:
        xp, steps = self.xp, self.plan.body
        sides = {"left": xp.asarray(left), "right": xp.asarray(right)}
        inputs = dict(zip(sides, xp.asarray(pairs), strict=True))
        spans = list(itertools.pairwise(term_starts(steps)))

        def terms(side: str, step: Step, span: tuple[int, int], levels: list[Level]) -> Any:
            if not term_count(step):
                return None
            table = sides[side][:, slice(*span)].reshape(len(sides[side]), term_count(step), -1)
            at_slots = xp.take(table, xp.asarray(pixel_numbers(levels, side, step.shape)), axis=2)
            return xp.take(at_slots.swapaxes(0, 1), inputs[side], axis=1)

        total = xp.zeros(pairs.shape[1], np.float64)
        for plane in planes:
            k = None
            for step, span in zip(steps, spans, strict=True):
                levels = [strand.levels[step.level] for strand in plane]
                on_left, on_right = (terms(side, step, span, levels) for side in sides)
                k = apply(step, k, on_left, on_right, levels, xp)
            total += xp.sum(k, axis=tuple(range(1, len(plane) + 1)), dtype=np.float64)
        return self.to_host(total)

    def inputs(self, x1: Array, x2: Array) -> Array:
        return self.to_host(input_kernel(self.xp.asarray(x1), self.xp.asarray(x2)))

    def head(self, kernel: Array, left: Array, right: Array) -> Array:
        k, rows, columns = map(self.xp.asarray, (kernel, left.T[:, :, None], right.T[:, None, :]))
        for step, start in zip(self.plan.head, term_starts(self.plan.head), strict=False):
            k = apply(step, k, rows[start:], columns[start:], (), self.xp)
        return self.to_host(k)


def input_kernel(x1: Any, x2: Any) -> Any:
    """The input rule on vectors, with its sum of products left to BLAS."""
    return _after_inner_product()(x1 @ x2.T, x1.shape[1])


@functools.cache
def _after_inner_product() -> Callable[..., Any]:
    inner = sp.Sum(rules.x1[rules.i] * rules.x2[rules.i], (rules.i, 0, rules.channels - 1))
    return function(Formula((), rules.INPUT.xreplace({inner: k12})), ("k12", "channels"))

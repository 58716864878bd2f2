"""The default on a CPU: generated SIMD steps, fused for each pair of inputs by loops.py."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from widelimit.kernels import machine
from widelimit.kernels.backends import cache, numba_source
from widelimit.kernels.backends.lowering import constants, lower
from widelimit.kernels.backends.numpy import input_kernel, term_count, term_starts
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan, Step
from widelimit.kernels.planes import Plane

_BYTES_IN_A_TILE = 2**23  # of terms, which should stay in the last-level cache
_SLOTS_IN_A_CALL = 2**28  # a fraction of a second, so that Ctrl-C is prompt
_LARGEST_TILE = 128


@functools.cache
def _loops(dtype: np.dtype) -> ModuleType:
    source = Path(__file__).with_name("loops.py").read_text(encoding="utf-8")
    return cache.load(f"{source}\n\nrun_body, run_head = compile_for({dtype.name!r})\n")


def source(step: Step, dtype: np.dtype) -> str:
    """The step's generated module. It depends on the rule, not on variances or image sizes."""
    size = math.prod(window.span for window in step.windows)
    small = "filter_size" in step.constants and size <= numba_source.LARGEST_UNROLLED_FILTER
    unrolled = size if small else None
    return numba_source.source(step.rule, dtype, unrolled=unrolled, windowed=bool(step.windows))


def _compile(steps: Sequence[Step], dtype: np.dtype) -> tuple[Array, Array]:
    """The table of steps that loops.py reads, and their constants."""
    table: list[tuple[int, ...]] = []
    values: list[float] = []
    for step, start in zip(steps, term_starts(steps), strict=False):
        address = cache.load(source(step, dtype)).step.address
        table.append((address, len(values), term_count(step), start, step.level, len(step.windows)))
        for name in constants(lower(step.rule)):
            values.extend(np.atleast_1d(step.constants[name]))
    return np.array(table, np.int64).reshape(-1, 6), np.array(values, dtype)


def _pack(planes: list[Plane]) -> tuple[Array, Array]:
    """The strands as one array, and a (planes, axes, levels, 4) table of where things lie in it."""
    parts: list[Array] = []
    places, size = {}, 0
    for strand in dict.fromkeys(strand for plane in planes for strand in plane):
        rows = []
        for level in strand.levels:
            rows.append((size, level.used, len(level.source), len(level.shifts)))
            parts += (level.left, level.right, level.source, level.shifts)
            size += 3 * len(level.source) + len(level.shifts)
        places[strand] = np.array(rows, np.int64)
    table = np.array([[places[strand] for strand in plane] for plane in planes])
    return table, np.concatenate(parts, dtype=np.int64)


def _aligned(rows: int, columns: int, dtype: np.dtype) -> Array:
    """An array that starts on a cache line: a vector that straddles two costs double."""
    spare = np.empty(rows * columns + 64, dtype)
    start = -spare.ctypes.data % 64 // dtype.itemsize
    return spare[start : start + rows * columns].reshape(rows, columns)


class Runner:
    def __init__(self, plan: Plan, dtype: np.dtype) -> None:
        self.dtype, self.threads = dtype, machine.cores()
        self._loops = _loops(dtype)
        self._body, self._head = _compile(plan.body, dtype), _compile(plan.head, dtype)
        shapes = {step.level: step.shape for step in plan.body}
        self._shapes = np.array(list(shapes.values()), np.int64)
        terms = max(term_starts(plan.body)[-1], 1)
        self.tile = max(
            min(
                _BYTES_IN_A_TILE // (2 * terms * dtype.itemsize),
                math.isqrt(_SLOTS_IN_A_CALL // (terms * plan.batch_size)),
                _LARGEST_TILE,
            ),
            1,
        )

    def body(self, planes: list[Plane], left: Array, right: Array, pairs: Array) -> Array:
        loops, (steps, _) = self._loops, self._body
        table, data = _pack(planes)
        # An axis that is empty must still leave room for those multiplied out before it.
        slots = np.maximum(table[..., loops.LENGTH], 1).prod(axis=1).max(axis=0)
        slots = (slots // loops.BLOCK + 2) * loops.BLOCK
        positions = table[0, ..., loops.SPAN].prod(axis=0).max()
        term_slots = slots[steps[:, loops.LEVEL]] @ steps[:, loops.TERMS]
        buffers = _aligned(2, slots.max() + loops.BLOCK, self.dtype)
        buffers[:] = 0
        totals = np.zeros(pairs.shape[1])
        loops.run_body(
            *(*self._body, self._shapes, table, data, left, right, pairs),
            np.empty((len(slots), 3, slots.max()), np.uint32),
            np.empty((len(slots), positions), np.int64),
            np.empty((len(slots), 4), np.int64),
            _aligned(len(left) + len(right), term_slots, self.dtype),
            buffers,
            totals,
        )
        return totals

    def inputs(self, x1: Array, x2: Array) -> Array:
        return np.asarray(input_kernel(x1, x2))

    def head(self, kernel: Array, left: Array, right: Array) -> Array:
        most_terms = self._head[0][:, self._loops.TERMS].max(initial=0)
        spread = _aligned(most_terms, kernel.shape[1], self.dtype)
        self._loops.run_head(*self._head, kernel, left, np.ascontiguousarray(right.T), spread)
        return kernel

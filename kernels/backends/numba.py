"""The default on a CPU: generated SIMD steps, fused for each pair of inputs by loops.py."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from widelimit.kernels import machine
from widelimit.kernels.backends import cache, numba_source
from widelimit.kernels.backends.lowering import constants
from widelimit.kernels.backends.numpy import input_kernel
from widelimit.kernels.backends.printing import LARGEST_UNROLLED_FILTER
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Placed, Plan
from widelimit.kernels.planes import Plane

_BYTES_IN_A_TILE = 2**23  # of terms, which should stay in the last-level cache
_BYTES_AT_MOST = 2**27
_SLOTS_IN_A_CALL = 2**28  # a fraction of a second, so that Ctrl-C is prompt
_LARGEST_TILE = 128
_MANY_TERMS, _SIDE = 64, 4


@functools.cache
def _loops(dtype: np.dtype) -> ModuleType:
    source = Path(__file__).with_name("loops.py").read_text(encoding="utf-8")
    return cache.load(f"{source}\n\nrun_body, run_head = compile_for({dtype.name!r})\n")


def source(placed: Placed, dtype: np.dtype) -> str:
    """The step's generated module. It depends on the rule, not on variances or image sizes."""
    node, step, _ = placed
    size = math.prod(window.positions for window in node.windows)
    small = "filter_size" in step.constants and size <= LARGEST_UNROLLED_FILTER
    in_place = step.source == step.target and not node.windows
    return numba_source.source(
        step.formula, dtype, unrolled=size if small else None, in_place=in_place
    )


def _compile(steps: Sequence[Placed], dtype: np.dtype) -> tuple[Array, Array]:
    """The table of steps that loops.py reads, and their constants."""
    table: list[tuple[int, ...]] = []
    values: list[float] = []
    for placed in steps:
        node, step, span = placed
        address = cache.load(source(placed, dtype)).step.address
        where = span.start, node.level, len(node.windows), step.source, step.target, step.other or 0
        table.append((address, len(values), step.terms, *where))
        for name in constants(step.formula):
            values.extend(np.atleast_1d(step.constants[name]))
    return np.array(table, np.int64).reshape(-1, 9), np.array(values, dtype)


def _pack(planes: list[Plane]) -> tuple[Array, Array]:
    """The strands as one array, and a (planes, axes, levels, 5) table of where things lie in it."""
    parts: list[Array] = []
    places, size = {}, 0
    for strand in dict.fromkeys(strand for plane in planes for strand in plane):
        rows = []
        for level in strand.levels:
            rows.append(
                (size, level.used, len(level.source), len(level.shifts), level.source_length)
            )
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
    def __init__(self, plan: Plan) -> None:
        self.dtype = dtype = plan.dtype
        self.threads, self._loops = machine.cores(), _loops(dtype)
        self._body, self._head = _compile(plan.body, dtype), _compile(plan.head, dtype)
        shapes = {node.level: node.shape for node in plan.graph.body}
        self._shapes = np.array(list(shapes.values()), np.int64)
        self._registers, self._results = plan.registers, np.array(plan.results, np.int64)
        terms = max(plan.term_slots, 1)
        pairs_of_rows = 2 * terms * dtype.itemsize
        # Laying out an input's terms costs several pairs, so a small tile is the worse evil.
        fits = max(_BYTES_IN_A_TILE // pairs_of_rows, min(_BYTES_AT_MOST // pairs_of_rows, 32))
        prompt = math.isqrt(_SLOTS_IN_A_CALL // (terms * plan.batch_size))
        # Where terms far outweigh the registers, pairs take each step together and share them.
        self._side = _SIDE if terms > _MANY_TERMS * max(plan.slots, default=1) else 1
        self.tile = max(min(fits, prompt, _LARGEST_TILE), 1)

    def body(self, planes: list[Plane], left: Array, right: Array, pairs: Array) -> Array:
        loops, (steps, _) = self._loops, self._body
        table, data = _pack(planes)
        # An axis that is empty must still leave room for those multiplied out before it.
        slots = np.maximum(table[..., loops.LENGTH], 1).prod(axis=1).max(axis=0)
        slots = (slots // loops.BLOCK + 2) * loops.BLOCK
        positions = table[0, ..., loops.SPAN].prod(axis=0).max()
        term_slots = slots[steps[:, loops.LEVEL]] @ steps[:, loops.TERMS]
        order = np.lexsort(pairs // self._side)
        together = min(self._side**2, len(order))
        buffers = _aligned(together * (self._registers + 1), slots.max() + loops.BLOCK, self.dtype)
        buffers[:] = 0
        totals = np.zeros((len(self._results), pairs.shape[1]))
        loops.run_body(
            *(*self._body, self._shapes, table, data, left, right, pairs.take(order, axis=1)),
            np.empty((len(slots), 3, slots.max()), np.uint32),
            np.empty((len(slots), positions), np.int64),
            np.empty((len(slots), 4), np.int64),
            _aligned(len(left) + len(right), term_slots, self.dtype),
            buffers.reshape(together, -1, buffers.shape[1]),
            self._results,
            totals,
        )
        return totals[:, np.argsort(order)]

    def inputs(self, x1: Array, x2: Array) -> Array:
        return np.asarray(input_kernel(x1, x2))

    def head(self, kernels: Array, left: Array, right: Array) -> Array:
        most_terms = self._head[0][:, self._loops.TERMS].max(initial=0)
        self._loops.run_head(
            *(*self._head, kernels, left, np.ascontiguousarray(right.T)),
            _aligned(most_terms, len(right), self.dtype),
            _aligned(self._registers, len(right), self.dtype),
            np.empty(self._registers, np.int64),
            self._results,
        )
        return kernels

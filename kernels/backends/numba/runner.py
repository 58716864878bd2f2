"""The default on a CPU: generated SIMD steps, fused for each pair of inputs by loops.py."""

import copy
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.backends import packing, runner
from widelimit.kernels.backends.numba import source as numba_source
from widelimit.kernels.backends.numba.source import Operation
from widelimit.kernels.backends.polynomials import with_one_arc
from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.compiler.plan import Placed, Plan, row_length
from widelimit.kernels.compiler.planes import Plane
from widelimit.kernels.compiler.stages import PACKED_PARTS, Part, Route
from widelimit.kernels.model.primitives import Filter
from widelimit.kernels.support import cache
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.formulas.lowering import Formula
from widelimit.kernels.support.formulas.printing import LARGEST_UNROLLED_FILTER, is_long
from widelimit.kernels.support.formulas.steps import KERNEL

FUSED_SLOTS = 128
_BYTES_IN_A_TILE = 2**24  # of terms, which should stay in the last-level cache
_BYTES_AT_MOST = 2**27
_BYTES_KEPT = 2**26  # of pooled covariances
_BYTES_KEPT_AT_MOST, _FEW_PAIRS = 2**28, 16
_WORK_IN_A_CALL = 2**30  # a fraction of a second, so that Ctrl-C is prompt
_LARGEST_TILE = 128
_FLOATS_IN_AVX_512 = 16
_MANY_TERMS = 64
_LONGEST_RUN = 9  # one more than the narrowest block


@functools.cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def load(source: str, *imported: str) -> ModuleType:
    """Numba would not notice a change to lanes.py or the `imported` files, whose code it takes in.

    Nor to the registers' width: told to compile for a generic CPU, it takes all CPUs for the same.
    """
    texts = "".join(map(_text, ("lanes.py", *imported)))
    return cache.load(source, depends_on=f"{texts}{_floats_in_a_register()}")


@functools.cache
def _floats_in_a_register() -> int:
    with cache.compiling:  # this imports Numba
        from widelimit.kernels.backends.numba import lanes

        return lanes.in_a_register("float32")


@functools.cache
def _loops(dtype: np.dtype) -> ModuleType:
    return load(cache.for_dtype(_text("loops.py"), dtype.name))


@functools.cache
def backward_loops() -> ModuleType:
    return load(_text("backward_loops.py"), "loops.py")


@functools.cache
def sheet_loops() -> ModuleType:
    return load(_text("sheet_loops.py"), "loops.py")


def _groups(steps: Sequence[Placed], slots: Sequence[int] = ()) -> Iterator[list[Placed]]:
    """The steps that share each loop. On small planes each is alone, as that is least to compile.

    Elsewhere a layer's steps share one, and weights share theirs with a closed form that follows.
    A filter does so only with AVX-512, since the two need more than 16 registers.
    """
    nodes = [list(own) for _, own in itertools.groupby(steps, lambda placed: placed.node.number)]
    nodes.reverse()
    while nodes:
        own = nodes.pop()
        node = own[0].node
        is_large = not node.shape or slots[node.level] >= FUSED_SLOTS
        is_filter = isinstance(node.reads, Filter)
        if not is_large or not (is_filter or node.weights or _is_short_map(own)):
            yield from ([placed] for placed in own)
            continue
        has_room = not node.shape or (is_filter and _floats_in_a_register() >= _FLOATS_IN_AVX_512)
        if node.weights and has_room and nodes and _can_follow(nodes[-1], after=own[-1]):
            own += nodes.pop()
        yield own


def _can_follow(steps: list[Placed], after: Placed) -> bool:
    """A loop has one level, and its terms lie together."""
    is_next = steps[0].node.level == after.node.level and steps[0].span.start == after.span.stop
    return is_next and _is_short_map(steps)


def _is_short_map(steps: list[Placed]) -> bool:
    is_map = any(node.functions for node, _, _ in steps)
    return is_map and not any(step.table or is_long(step.formula) for _, step, _ in steps)


class _Loop(NamedTuple):
    source: str  # it depends on the rules, not on variances or image sizes
    registers: list[int]  # -2 and -1 are the copies that windows read
    constants: list[float]
    copied: list[int]


def _loop(group: Sequence[Placed], dtype: np.dtype) -> _Loop:
    operations = []
    terms = 0
    copied: list[int] = []
    registers: dict[int, int] = {}
    values: list[float] = []
    for (node, step, _), formula in zip(group, _sharing_arcs(group, dtype), strict=True):
        reads = step.source
        if node.windows:
            if step.source not in copied:
                copied.append(step.source)
            reads = copied.index(step.source) - 2
        source, target, other = (
            registers.setdefault(register, len(registers))
            for register in (reads, step.target, reads if step.other is None else step.other)
        )
        unrolled, run = unrolling(node) if "filter_size" in step.constants else (None, 1)
        places = source, target, other, terms, len(values)
        operations.append(Operation(formula, unrolled, run, *places, in_one_row=not node.shape))
        values += step.values
        terms += step.terms
    # What an activation leaves in the registers below KERNEL is of use to it alone.
    kept = {registers[s.target] for _, s, _ in group if s.target >= KERNEL or len(group) == 1}
    text = numba_source.source(tuple(operations), tuple(sorted(kept)), dtype)
    return _Loop(text, list(registers), values, copied)


def _sharing_arcs(group: Sequence[Placed], dtype: np.dtype) -> list[Formula]:
    """The steps' formulas, where ReLU's map takes its arc cosine from that of its slope."""
    formulas = [step.formula for _, step, _ in group]
    with_lines = [number for number, formula in enumerate(formulas) if formula.lines]
    if len(with_lines) != 2 or not group[with_lines[0]].node.is_slope:
        return formulas
    slope, value = with_lines
    if group[slope].step.source == group[value].step.source:
        eps = float(np.finfo(dtype).eps)
        if shared := with_one_arc(formulas[slope], formulas[value], eps):
            formulas[slope], formulas[value] = shared
    return formulas


def unrolling(node: Node) -> tuple[int | None, int]:
    """The `unrolled` and the `run` of the operation that sums over the node's windows."""
    size = math.prod(window.positions for window in node.windows)
    run = _run(node)
    return (size, run) if size <= LARGEST_UNROLLED_FILTER * run else (None, 1)


def _run(node: Node) -> int:
    """How many neighbouring slots of one weight each row of the node's filter reads."""
    if not node.has_uniform_filter:
        return 1
    last = node.windows[-1]
    return last.span if last.stride == 1 and last.span <= _LONGEST_RUN else 1


def listing(plan: Plan) -> runner.Listing:
    stages = Route(plan).stages
    groups = [group for stage in stages for group in _groups(stage.steps, stage.planes.slots)]
    groups += _groups(plan.head)
    return runner.numbered(groups, lambda group: _loop(group, plan.dtype).source)


class _Program(NamedTuple):
    """What loops.py reads."""

    steps: Array
    constants: Array
    registers: Array

    def on(self, buffers: Array) -> tuple[Array, Array, Array]:
        *_, count, length = buffers.shape
        return self.steps, self.constants, self.registers % count * length


def _compile(
    groups: Iterable[list[Placed]], dtype: np.dtype, kept_starts: Sequence[int] = ()
) -> _Program:
    table: list[tuple[int, ...]] = []
    values: list[float] = []
    registers: list[int] = []
    address = functools.cache(lambda text: load(text).step.address)
    for group in groups:
        loop, (node, _, span) = _loop(group, dtype), group[0]
        terms = sum(step.terms for _, step, _ in group), span.start
        copies = min(loop.copied, default=0), len(loop.copied)
        inlet = -1 if node.inlet is None else kept_starts[node.inlet]
        table.append(
            (address(loop.source), len(values), len(registers), *terms, node.level, *copies, inlet)
        )
        values += loop.constants
        registers += loop.registers
    return _Program(
        np.array(table, np.int64).reshape(-1, 9),
        np.array(values, dtype),
        np.array(registers, np.int64),
    )


def aligned(rows: int, columns: int, dtype: np.dtype, make: Any = np.zeros) -> Array:
    """An array that starts on a cache line: a vector that straddles two costs double."""
    spare: Array = make(rows * columns + 64, dtype)
    start = -spare.ctypes.data % 64 // dtype.itemsize
    return spare[start : start + rows * columns].reshape(rows, columns)


class NumbaRunner(runner.Runner):
    computes_gaps = True

    def __init__(self, plan: Plan) -> None:
        self.dtype = dtype = plan.dtype
        self.route = Route(plan)
        self._loops = _loops(dtype)
        stages = self.route.stages
        self._kept_starts = starts = self.route.kept_starts(margin=2 * self._loops.BLOCK)
        self._keeps_pixels = bool(plan.graph.output_pixels)
        self._bodies = [_compile(_groups(s.steps, s.planes.slots), dtype, starts) for s in stages]
        self._head = _compile(_groups(plan.head), dtype)
        self._pack = functools.lru_cache(PACKED_PARTS)(packing.pack)
        self._of_thread = threading.local()
        self._head_terms = row_length(plan.head)
        self._registers = plan.registers
        self._results = np.array(plan.results, np.int64)

        terms = max([1, *(stage.term_slots for stage in stages)])
        pairs_of_rows = 2 * terms * dtype.itemsize
        # Laying out an input's terms costs several pairs, so a small tile is the worse evil.
        fits = max(_BYTES_IN_A_TILE // pairs_of_rows, min(_BYTES_AT_MOST // pairs_of_rows, 32))
        kept = max(self.route.kept * len(plan.results) * dtype.itemsize, 1)
        pairs = min(_WORK_IN_A_CALL // max(self.route.work, 1), _BYTES_KEPT // kept)
        if self.route.kept:  # `body` divides long stages among several calls
            pairs = max(pairs, min(_FEW_PAIRS, _BYTES_KEPT_AT_MOST // kept))
        self.tile = max(min(fits, math.isqrt(pairs), _LARGEST_TILE), 1)
        # Where terms far outweigh the registers, pairs take each step together and share them.
        slots = max([1, *(max(stage.planes.slots) for stage in stages)])
        self.square, self._together = (4, 4) if terms > _MANY_TERMS * slots else (2, 1)

    def for_a_new_job(self) -> "NumbaRunner":
        own = copy.copy(self)
        own._of_thread = threading.local()
        return own

    def release(self) -> None:
        self._of_thread.room = ()

    def _room_for_terms(self, size: int, dtype: np.dtype) -> Array:
        """A thread's, for all its tiles. Clearing new pages would take a twentieth of the time."""
        if len(getattr(self._of_thread, "room", ())) < size:
            self.release()  # before the larger one is made
            self._of_thread.room = np.empty(size, dtype)
        room: Array = self._of_thread.room
        return room

    def body(self, part: Part, left: Array, right: Array, pairs: Array) -> Array:
        results = len(self._results)
        count = pairs.shape[1]
        totals = np.zeros((results, count))
        kept = np.zeros((count, results, self._kept_starts[-1]), self.dtype)
        for number, planes in enumerate(part):
            self._run_stage(number, planes, (left, right, pairs), kept, totals)
        if not self._keeps_pixels:
            return totals
        first = self._kept_starts[-2] + self._loops.BLOCK
        return kept[:, :, first : first + self.route.stages[-1].kept].swapaxes(0, 1)

    def _run_stage(
        self,
        number: int,
        planes: tuple[Plane, ...],
        inputs: tuple[Array, Array, Array],
        kept: Array,
        totals: Array,
    ) -> None:
        loops = self._loops
        block = self._loops.BLOCK
        stage = self.route.stages[number]
        program = self._bodies[number]
        left, right, pairs = inputs
        table, data = self._pack(planes)
        slots = (packing.most_slots(table) // block + 2) * block
        positions = table[0, ..., packing.SPAN].prod(axis=0).max()
        term_slots = slots[program.steps[:, loops.LEVEL]] @ program.steps[:, loops.TERMS]
        together = min(self._together, pairs.shape[1])
        buffers = aligned(together * (self._registers + 2), slots.max() + 2 * block, self.dtype)
        buffers = buffers.reshape(together, -1, buffers.shape[1])
        working_memory = (
            np.empty((len(slots), 3, slots.max()), np.uint32),
            np.empty((len(slots), 3, 2, 2 * slots.max()), np.uint32),
            np.empty((len(slots), positions), np.int64),
            np.empty((len(slots), loops.STRAYS + 3), np.int64),
            aligned(len(left) + len(right), term_slots, self.dtype, self._room_for_terms),
            buffers,
        )
        shapes = np.array(stage.shapes, np.int64)
        outlet = self._kept_starts[number] if stage.kept else -1
        in_a_call = max(_WORK_IN_A_CALL // max(stage.work * pairs.shape[1], 1), 1)
        for some in slices(0, len(table), in_a_call):
            loops.run_body(
                *(*program.on(buffers), shapes, table[some], data),
                *(left.ravel(), right.ravel(), left.shape[1], pairs),
                *(self._results, kept, outlet, totals),
                *working_memory,
            )

    def head(self, kernels: Array, left: Array, right: Array) -> Array:
        columns = len(right) + -len(right) % self._loops.BLOCK
        by_term = aligned(right.shape[1], columns, self.dtype)
        by_term[:, : len(right)] = right.T
        buffers = aligned(self._registers, columns, self.dtype)
        program = self._head.on(buffers)
        self._loops.run_head(*program, kernels, left, by_term, self._results, buffers)
        return kernels

    def body_bytes(self, inputs: int, pairs: int) -> int:
        block = self._loops.BLOCK
        results = len(self._results)
        sizes = [0]
        for stage in self.route.stages:
            slots = [count + 2 * block for count in stage.planes.most_slots]
            terms = inputs * sum(step.terms * slots[node.level] for node, step, _ in stage.steps)
            registers = min(self._together, pairs) * (self._registers + 2)
            reals = terms + registers * (max(slots) + 2 * block)
            positions = max(math.prod(w.positions for w in p.node.windows) for p in stage.steps)
            indices = len(slots) * (60 * max(slots) + 8 * positions)
            sizes.append(reals * self.dtype.itemsize + indices)
        kept = self._kept_starts[-1] * self.dtype.itemsize
        return max(sizes) + results * pairs * (8 + kept)

    def head_bytes(self, height: int, width: int) -> int:
        columns: int = width + self._loops.BLOCK
        return (self._head_terms + self._registers) * columns * self.dtype.itemsize


RUNNER = NumbaRunner

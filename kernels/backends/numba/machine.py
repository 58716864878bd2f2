"""Sheets on a CPU: generated SIMD steps, which sheet_loops.py calls for a row at a time."""

import functools
import math
import threading
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.backends import machine
from widelimit.kernels.backends.machine import Margin, Sparse
from widelimit.kernels.backends.numba import runner
from widelimit.kernels.backends.numba import source as numba_source
from widelimit.kernels.backends.numba.runner import aligned
from widelimit.kernels.backends.numba.source import Operation
from widelimit.kernels.compiler.sheets import Run
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.formulas.lowering import Formula

_DOUBLE = np.dtype(np.float64)
_CHUNK = 256  # columns of a register, a few dozen of which stay in the nearest cache
_SOURCE, _TARGET, _OTHER = range(3)  # in a step's places


def source(run: Run) -> list[str]:
    """The code of each step."""
    return [_source_of(each.step.formula) for each in run.steps]


def _source_of(formula: Formula) -> str:
    operation = Operation(formula, None, 1, _SOURCE, _TARGET, _OTHER, 0, 0, in_one_row=True)
    return numba_source.source((operation,), (_TARGET,), _DOUBLE)


@functools.cache
def _address(formula: Formula) -> int:
    return int(runner.load(_source_of(formula)).step.address)


class _Memory(threading.local):
    """What a thread uses again. New memory is mapped a page at a time, which is slow."""

    def __init__(self) -> None:
        self.sheets: dict[int, Array] = {}  # by the id of the array that owns each one's memory
        self.free: list[Array] = []
        self.scratch = functools.cache(lambda rows, columns: aligned(rows, columns, _DOUBLE))


class _CompiledRun(machine.CompiledRun):
    def __init__(self, run: Run, memory: _Memory) -> None:
        self._run = run
        self._memory = memory
        table = []
        constants: list[float] = []
        places: list[int] = []
        first_term = 0
        for _, step, _ in run.steps:
            table.append((_address(step.formula), len(constants), len(places), first_term))
            constants += step.values
            places += [step.source, step.target, step.other or 0]
            first_term += step.terms
        self._with_pins = np.array(table, np.int64)
        self._without_pins = self._with_pins[[not each.pin for each in run.steps]]
        registers = [*run.reads.values(), *run.earlier.values(), *run.writes.values()]
        self._tables = (
            np.array(constants, _DOUBLE),
            np.array(places, np.int64) * _CHUNK,
            np.array(registers, np.int64),
        )

    def __call__(
        self,
        left: Margin,
        right: Margin,
        reads: Sequence[Array],
        earlier: Sequence[Array],
        writes: Sequence[Array],
        *,
        shift: int,
        pinned: bool,
    ) -> None:
        addresses = np.array([sheet.ctypes.data for sheet in (*reads, *earlier, *writes)], np.int64)
        runner.sheet_loops().run_entrywise(
            *(self._with_pins if pinned else self._without_pins, *self._tables),
            *(addresses, len(reads), len(earlier), shift),
            *(left.terms, right.terms, left.has_earlier, right.has_earlier),
            self._memory.scratch(self._run.registers, _CHUNK),
        )


class NumbaMachine(machine.Machine):
    xp = np
    side = _CHUNK

    def __init__(self) -> None:
        self._loops = runner.sheet_loops()
        self._memory = _Memory()

    def empty(self, shape: tuple[int, ...]) -> Array:
        entries, memory = math.prod(shape), self._memory
        if entries > _CHUNK**2:
            return np.empty(shape)
        if memory.free:
            room = memory.free.pop()
        else:
            (room,) = aligned(1, _CHUNK**2, _DOUBLE, np.empty)
            memory.sheets[id(room.base)] = room
        return room[:entries].reshape(shape)

    def release(self, sheet: Array) -> None:
        room = self._memory.sheets.get(id(sheet.base))
        if room is not None:
            self._memory.free.append(room)

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        if b.shape[1] > _CHUNK:
            super().multiply(a, b, out)
            return
        # On such small matrices BLAS is level with this on AVX2, but can take twice as long
        # on AVX-512.
        panel, sums = self._memory.scratch(2, _CHUNK * self._loops.PANEL)
        self._loops.run_products(a, b, out, panel, sums)

    def compiled(self, run: Run) -> machine.CompiledRun:
        return _CompiledRun(run, self._memory)

    def terms(self, on_host: Array, *, left: bool) -> Array:
        if left:
            return np.ascontiguousarray(on_host.T)
        count, pixels = on_host.shape
        padded = np.zeros((count, pixels + -pixels % self._loops.BLOCK))
        padded[:, :pixels] = on_host
        (laid_out,) = aligned(1, padded.size, _DOUBLE, np.empty)
        for chunk in slices(0, padded.shape[1], _CHUNK):
            laid_out[chunk.start * count : chunk.stop * count] = padded[:, chunk].ravel()
        return np.asarray(laid_out)

    def between(self, left: Sparse, sheet: Array, right: Sparse) -> Array:
        height, width = left.height, right.height
        result = self.empty((height, width))
        lanes = self._loops.WIDTH
        room = sheet.shape[1] + lanes, sheet.shape[1] * lanes, width * lanes
        self._loops.run_between(
            *(left.starts, left.columns, left.weights),
            *(right.starts, right.columns, right.weights),
            *(left.matrices, sheet, result),
            *(aligned(1, size, _DOUBLE)[0] for size in room),
        )
        return result


MACHINE = NumbaMachine

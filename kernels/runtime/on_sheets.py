"""Tiles of a kernel on sheets: a program's instructions, between two strips of inputs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends.machine import Machine, Sparse
from widelimit.kernels.compiler import sheets
from widelimit.kernels.compiler.sheets import Instruction, Run, SheetProgram
from widelimit.kernels.expectations import cross
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.runtime.strips import LEFT, RIGHT, Strip
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas import array_code

_Sheets = dict[Equation, Any]


class OnSheets:
    """The program, compiled for the machine."""

    def __init__(self, program: SheetProgram, machine: Machine) -> None:
        self.program = program
        self._machine = machine
        self._compiled = {run: machine.compiled(run) for run in program.runs}

    def covariance(self, left: Strip, right: Strip) -> Array:
        """The kernel between the strips' rows, on the host."""
        program = self.program
        pinned = left is right or not set(left.numbers.tolist()).isdisjoint(right.numbers.tolist())
        held: _Sheets = {}
        with np.errstate(all="ignore"):
            for back in reversed(range(min(left.steps, right.steps) if program.body else 0)):
                before = dict(held)
                for instruction in program.body:
                    sides = left[instruction, LEFT][back], right[instruction, RIGHT][back]
                    held |= self._made(instruction, *sides, held, before, pinned=pinned)
                self._release(before.values())
            for instruction in program.head:
                sides = left[instruction, LEFT], right[instruction, RIGHT]
                held |= self._made(instruction, *sides, held, None, pinned=pinned)
                self._release(map(held.pop, program.done_with[instruction]))
        result = np.array(devices.on_host(held[program.result]))
        self._release(held.values())
        return result

    def _release(self, finished: Iterable[Array]) -> None:
        for sheet in finished:
            self._machine.release(sheet)

    def _made(
        self,
        instruction: Instruction | Run,
        left: Any,
        right: Any,
        held: _Sheets,
        before: _Sheets | None,
        *,
        pinned: bool,
    ) -> _Sheets:
        """The new sheets. In a body, `before` has those of the step before, if there was one."""
        if not isinstance(instruction, Run):
            return {instruction.equation: self._one_sheet(instruction, left, right, held)}
        shape = len(left.has_earlier), len(right.has_earlier)
        made = {equation: self._machine.empty(shape) for equation in instruction.writes}
        # At a body's first step no pair has an earlier one, so any sheet serves.
        sources = {**held, **made, **(before or {})}
        self._compiled[instruction](
            left,
            right,
            [held[equation] for equation in instruction.reads],
            [sources[equation] for equation in instruction.earlier],
            [*made.values()],
            shift=1 if before is None else 0,
            pinned=pinned,
        )
        return made

    def _one_sheet(self, instruction: Instruction, left: Any, right: Any, held: _Sheets) -> Any:
        equation = instruction.equation
        if isinstance(instruction, sheets.InnerProducts):
            return array_code.input_kernel(left, right)
        assert equation.source is not None
        sheet = held[equation.source]
        if equation.functions:
            tolerance = cross.SLOPE_TOLERANCE if equation.is_slope else cross.TOLERANCE
            with blamed_on(equation.label):
                found = cross.expectation(
                    *equation.functions, left[:, None], sheet, right[None], tolerance
                )
            return self._machine.xp.ascontiguousarray(found)
        if isinstance(left, Sparse) and isinstance(right, Sparse):
            return self._machine.between(left, sheet, right)
        # Attention on one side alone has no map on the other.
        result = self._machine.empty(sheet.shape)
        if isinstance(right, Sparse):
            _attend_rows(self._machine, left, sheet, result)
        elif isinstance(left, Sparse):
            _attend_columns(self._machine, right, sheet, result)
        else:
            halfway = self._machine.empty(sheet.shape)
            _attend_rows(self._machine, left, sheet, halfway)
            _attend_columns(self._machine, right, halfway, result)
            self._machine.release(halfway)
        return result


def _spans(matrices: Sequence[Array]) -> Iterator[tuple[Array, slice]]:
    """Each piece's matrices, with its pixels."""
    edges = itertools.accumulate((each.shape[0] * each.shape[1] for each in matrices), initial=0)
    return zip(matrices, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)


def _attend_rows(machine: Machine, matrices: Sequence[Array], sheet: Array, result: Array) -> None:
    for weights, rows in _spans(matrices):
        shape = *weights.shape[:2], sheet.shape[1]
        machine.multiply(weights, sheet[rows].reshape(shape), out=result[rows].reshape(shape))


def _attend_columns(
    machine: Machine, matrices: Sequence[Array], sheet: Array, result: Array
) -> None:
    for weights, columns in _spans(matrices):
        shape = len(sheet), *weights.shape[:2]
        read, written = (each[:, columns].reshape(shape).swapaxes(0, 1) for each in (sheet, result))
        machine.multiply(read, weights.swapaxes(1, 2), out=written)

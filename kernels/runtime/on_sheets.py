"""Tiles of a kernel on sheets: a program's instructions, between two strips of inputs."""

import itertools
from collections.abc import Iterator, Sequence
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
            for instruction in program.head:
                sides = left[instruction, LEFT], right[instruction, RIGHT]
                held |= self._made(instruction, *sides, held, None, pinned=pinned)
                for equation in program.done_with[instruction]:
                    del held[equation]
        return np.asarray(devices.on_host(held[program.result]))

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
        xp = self._machine.xp
        if not isinstance(instruction, Run):
            return {instruction.equation: self._one_sheet(instruction, left, right, held)}
        shape = len(left.has_earlier), len(right.has_earlier)
        made = {equation: xp.empty(shape) for equation in instruction.writes}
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
        if not isinstance(left, Sparse):
            sheet = _rows_attended(left, sheet)
        if not isinstance(right, Sparse):
            sheet = _columns_attended(right, sheet)
        return sheet


def _spans(matrices: Sequence[Array]) -> Iterator[tuple[Array, slice]]:
    """Each piece's matrices, with its pixels."""
    edges = itertools.accumulate((each.shape[0] * each.shape[1] for each in matrices), initial=0)
    return zip(matrices, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)


def _rows_attended(matrices: Sequence[Array], sheet: Array) -> Array:
    xp = devices.of(sheet)
    result: Array = xp.empty_like(sheet)
    for weights, rows in _spans(matrices):
        shape = *weights.shape[:2], sheet.shape[1]
        xp.matmul(weights, sheet[rows].reshape(shape), out=result[rows].reshape(shape))
    return result


def _columns_attended(matrices: Sequence[Array], sheet: Array) -> Array:
    xp = devices.of(sheet)
    result: Array = xp.empty_like(sheet)
    for weights, columns in _spans(matrices):
        shape = len(sheet), *weights.shape[:2]
        read, written = (each[:, columns].reshape(shape).swapaxes(0, 1) for each in (sheet, result))
        xp.matmul(read, weights.swapaxes(1, 2), out=written)
    return result

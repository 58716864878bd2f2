"""Sheets on a GPU: one generated CUDA kernel for each run, on the loops of sheets.cuh."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends import machine
from widelimit.kernels.backends.cuda import source as cuda_source
from widelimit.kernels.backends.cuda.launching import launch, unit
from widelimit.kernels.backends.machine import Margin, Sparse
from widelimit.kernels.compiler.sheets import Run
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array

_DOUBLE = np.dtype(np.float64)
_SIDE_FOR_A_SHARE = 512

# `left` is (rows, terms) and `right` is (terms, columns).
_ENTRYWISE = """\
{steps}
extern "C" __global__ void __launch_bounds__(256) entrywise(
    wide height, wide width, wide terms, wide shift, wide pinned,
    const real* __restrict__ constants, const real* __restrict__ left_terms,
    const real* __restrict__ right_terms, const bool* left_has_earlier,
    const bool* right_has_earlier, {sheets}
) {{
    for_entries(height, width, left_has_earlier, {recurrent}, [&](wide row, wide column) {{
        const wide entry = row * width + column;
        const Terms left = {{left_terms, row * terms, 1}}, right = {{right_terms, column, width}};
        real k[{registers}] = {{}};
        {lines}
    }});
}}
"""
_BETWEEN = """\
extern "C" __global__ void __launch_bounds__(256) between(
    wide left_moves, const wide* left_starts, const wide* left_columns,
    const real* left_weights,
    wide right_moves, const wide* right_starts, const wide* right_columns,
    const real* right_weights,
    wide count, const real* sheet, wide sheet_width, real* result, wide height, wide width
) {
    const Sparse left = {left_moves ? left_starts : nullptr, left_columns, left_weights};
    const Sparse right = {right_moves ? right_starts : nullptr, right_columns, right_weights};
    sum_between(left, right, count, sheet, sheet_width, result, height, width);
}
"""


def source(run: Run) -> list[str]:
    """One translation unit. Its constants are arguments, so other networks may share it."""
    layers = itertools.groupby(run.steps, lambda each: each.equation.label)
    own = ([(equation, step) for equation, step, _ in layer] for _, layer in layers)
    calls = cuda_source.calls(own, _DOUBLE)
    formulas = [*dict.fromkeys(call.formula for call in calls)]
    steps = [
        cuda_source.function(formula, _DOUBLE).replace(" step(", f" step{number}(")
        for number, formula in enumerate(formulas)
    ]
    reads = {f"read{n}": register for n, register in enumerate(run.reads.values())}
    earlier = {f"earlier{n}": register for n, register in enumerate(run.earlier.values())}
    writes = {f"written{n}": register for n, register in enumerate(run.writes.values())}

    lines = [f"k[{register}] = {name}[entry];" for name, register in reads.items()]
    for name, register in earlier.items():
        condition = "left_has_earlier[row] && right_has_earlier[column]"
        lines.append(f"if ({condition}) k[{register}] = {name}[entry - shift * (width + 1)];")
    for (_, step, formula, first_term, first_constant), (*_, pin) in zip(
        calls, run.steps, strict=True
    ):
        lines.append(
            f"{'if (pinned) ' if pin else ''}k[{step.target}] = step{formulas.index(formula)}("
            f"k[{step.source}], k[{step.other or 0}], left.from({first_term}), "
            f"right.from({first_term}), constants + {first_constant});"
        )
    lines += [f"{name}[entry] = k[{register}];" for name, register in writes.items()]
    kernel = _ENTRYWISE.format(
        steps="\n".join(steps),
        sheets=", ".join(f"real* {name}" for name in (*reads, *earlier, *writes)),
        recurrent="shift" if run.earlier.keys() & run.writes.keys() else "false",
        registers=run.registers,
        lines="\n        ".join(lines),
    )
    return [unit(kernel)]


def summed(left: Sparse, sheet: Array, right: Sparse, moving: tuple[bool, bool]) -> Array:
    """As `Machine.between`, but a side that is not `moving` stays as it is."""
    xp = devices.of(sheet)
    sides = zip((left, right), moving, sheet.shape, strict=True)
    shape = [side.height if moves else size for side, moves, size in sides]
    result: Array = xp.empty(shape)
    arguments = (
        *(moving[0], left.starts, left.columns, left.weights),
        *(moving[1], right.starts, right.columns, right.weights),
        *(left.matrices, sheet, sheet.shape[1], result, *shape),
    )
    launch(xp, _unit_between(), "between", result.size, arguments)
    return result


@functools.cache
def _unit_between() -> str:
    return unit(_BETWEEN)


class _CompiledRun(machine.CompiledRun):
    def __init__(self, run: Run, xp: Any) -> None:
        self._xp = xp
        (self._code,) = source(run)
        values = [value for each in run.steps for value in each.step.values]
        self._constants = xp.asarray(np.array(values, _DOUBLE))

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
        height, terms = left.terms.shape
        width = len(right.has_earlier)
        arguments = (
            *(height, width, terms, shift, pinned, self._constants),
            *(left.terms, right.terms, left.has_earlier, right.has_earlier),
            *(*reads, *earlier, *writes),
        )
        launch(self._xp, self._code, "entrywise", height * width, arguments)


class CudaMachine(machine.Machine):
    def __init__(self) -> None:
        self.xp = devices.for_backend("cupy")
        self.side = _SIDE_FOR_A_SHARE * math.isqrt(devices.shares(self.xp))

    def compiled(self, run: Run) -> machine.CompiledRun:
        return _CompiledRun(run, self.xp)

    def terms(self, on_host: Array, *, left: bool) -> Any:
        return self.xp.asarray(np.ascontiguousarray(on_host.T if left else on_host))

    def between(self, left: Sparse, sheet: Array, right: Sparse) -> Array:
        if left.matrices > 1:  # a filter's, with one entry in each row
            return summed(left, sheet, right, moving=(True, True))
        # A side at a time, so that the two rows' entries add and do not multiply.
        halfway = summed(left, sheet, right, moving=(True, False))
        return summed(left, halfway, right, moving=(False, True))


MACHINE = CudaMachine

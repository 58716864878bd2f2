"""A plan as one CUDA translation unit, and the tables that drive its two kernels (loops.cuh).

The steps of a level share one pass over its slots, with a barrier between levels. Equal levels
share their code, so depth adds nothing to compile.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.backends import runner
from widelimit.kernels.backends.cuda import source as cuda_source
from widelimit.kernels.compiler.plan import Placed, Plan
from widelimit.kernels.compiler.stages import Route
from widelimit.kernels.recursion.geometry import Window
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import KERNEL

PACK_BYTES = 16  # the widest access that a thread can make
_LARGEST_UNROLLED_FILTER = 49
_VALUE = "value.of[pair]"  # under one position of a window


class Table(NamedTuple):
    rows: Array
    constants: Array
    buffers: int  # how many planes a block holds at once


class TranslationUnit:
    def __init__(self, plan: Plan, route: Route) -> None:
        self._plan = plan
        self.group = PACK_BYTES // plan.dtype.itemsize
        steps = [placed for stage in route.stages for placed in stage.steps] + plan.head
        formulas = [call.formula for call in self._calls(steps)]
        in_order = iter(formulas)
        self._steps = runner.numbered(
            ([placed] for placed in steps),
            lambda _: cuda_source.function(next(in_order), plan.dtype),
        )
        numbers = (number for _, number in self._steps.calls)
        self._numbers = dict(zip(formulas, numbers, strict=True))
        self._levels: dict[str, int] = {}
        self._layers: dict[str, int] = {}
        self._kept_starts = route.kept_starts()
        self.bodies = [self._body(stage.steps) for stage in route.stages]
        self.head = self._head()

    def listing(self, *, in_shared: bool) -> runner.Listing:
        """Without `in_shared`, planes lie in global memory and terms have 64-bit offsets.

        That is slower, and takes far larger inputs.
        """
        plan = self._plan
        sizes = {
            "AXES": max(len(plan.graph.input.shape), 1),
            "GROUP": self.group,
            "RESULTS": len(plan.results),
            "REGISTERS": plan.registers,
            "KERNEL": KERNEL,
        }
        parts = [
            f"typedef {'double' if plan.dtype == np.float64 else 'float'} real;\n"
            f"typedef {'unsigned' if in_shared else 'long long'} offset;\n"
            f"constexpr int {', '.join(f'{name} = {size}' for name, size in sizes.items())};\n"
            f"constexpr bool IN_SHARED = {str(in_shared).lower()};\n",
            cuda_source.with_loops("loops.cuh"),
            self._steps.code,
            _switch("run_level(int kind, const Level& level, const Pass& pass)", self._levels),
            _switch(
                "run_layer(int kind, real (&k)[REGISTERS], Terms left, Terms right, "
                "const real* constants)",
                self._layers,
            ),
        ]
        return runner.Listing(self._steps.calls, "\n".join(parts))

    def _calls(self, steps: Iterable[Placed]) -> list[cuda_source.Call]:
        layers = itertools.groupby(steps, lambda placed: placed.node.number)
        own = ([(node, step) for node, step, _ in layer] for _, layer in layers)
        return cuda_source.calls(own, self._plan.dtype)

    def _head(self) -> Table:
        rows: list[tuple[int, ...]] = []
        values: list[float] = []
        for _, own in itertools.groupby(self._plan.head, lambda placed: placed.node.number):
            group = list(own)
            lines = [
                f"k[{step.target}] = step{self._numbers[formula]}(k[{step.source}], "
                f"k[{step.other or 0}], left.from({term}), right.from({term}), "
                f"constants + {first});"
                for _, step, formula, term, first in self._calls(group)
            ]
            kind = self._layers.setdefault("\n".join(lines), len(self._layers))
            rows.append((kind, group[0].span.start, len(values)))
            values += (value for placed in group for value in placed.step.values)
        return self._table(rows, values, 0)

    def _body(self, steps: Sequence[Placed]) -> Table:
        rows: list[tuple[int, ...]] = []
        values: list[float] = []
        holder: dict[int, int] = {}  # which buffer has each register
        most = 0
        for group in _passes(steps):
            node = group[0].node
            code, read, written = self._level(group)
            # A thread writes its slot while others still read it through their windows.
            free = (number for number in itertools.count() if number not in holder.values())
            fresh = dict(zip(written, free, strict=False))
            first_term = next((span.start for _, step, span in group if step.terms), 0)
            kind = self._levels.setdefault(code, len(self._levels))
            buffers = (*(holder[register] for register in read), *fresh.values())
            inlet = 0 if node.inlet is None else self._kept_starts[node.inlet]
            rows.append((kind, node.level, first_term, len(values), inlet, *buffers))
            values += (value for placed in group for value in placed.step.values)
            holder |= fresh
            most = max(most, *(number + 1 for number in holder.values()))
        rows.append((0, 0, 0, 0, 0, *(holder[result] for result in self._plan.results)))
        return self._table(rows, values, most)

    def _level(self, group: Sequence[Placed]) -> tuple[str, list[int], list[int]]:
        """The code, and the registers whose buffers it reads and writes, in that order."""
        read: list[int] = []
        written: list[int] = []
        loads: list[str] = []
        sums: list[_WindowSum] = []
        calls = []

        def buffer(register: int) -> str:
            read.extend({register} - set(read))
            return f"buffer{read.index(register)}"

        def operand(register: int | None, *, needed: bool) -> str:
            if register is None or not needed:
                return "0"
            if register not in written and (load := f"k[{register}] = ") not in "".join(loads):
                loads.append(f"{load}{buffer(register)}[slot.place];")
            return f"k[{register}].of[pair]"

        for number, (_, step, formula, term, first) in enumerate(self._calls(group)):
            node = group[number].node
            has = step.formula.expressions.has
            if node.windows:
                name = f"window{number}"
                if node.inlet is None:
                    plane = buffer(step.source)
                else:
                    plane = f"pass.kept({(step.source - KERNEL) % 2})"
                summand = cuda_source.summand(step.formula, _VALUE, term, first)
                slides = node.inlet is None and summand == _VALUE and _overlap(node.windows)
                sums.append((_sliding if slides else _window)(name, plane, node.windows, summand))
                source = f"{name}.of[pair]"
            else:
                source = operand(step.source, needed=has(k12))
            other = operand(step.other, needed=has(rules.other))
            calls.append(
                f"k[{step.target}].of[pair] = step{self._numbers[formula]}({source}, {other}, "
                f"left.from({term}), right.from({term}), pass.constants + {first});"
            )
            written.append(step.target)

        # What an activation leaves in the registers below KERNEL is of use to it alone.
        written = sorted({register for register in written if register >= KERNEL})
        stores = (f"buffer{n}[slot.place] = k[{r}];" for n, r in enumerate(written, len(read)))
        buffers = (f"Pack* buffer{n} = pass.buffer({n});" for n in range(len(read) + len(written)))
        terms = (f"const Terms {s} = at(pass.{s}[pair], slot.{s});" for s in ("left", "right"))
        rows = _block(
            "for (unsigned row = column.top; row < column.bottom; row++)",
            *(line for each in sums for line in each.for_a_row),
            "const Slot slot = level.slot(column, row);",
            "if (!slot.in_use) continue;",
            "Pack k[REGISTERS];",
            *loads,
            *(line for each in sums for line in each.for_a_slot),
            *_block("FOR_EACH(pair, GROUP)", *terms, *calls),
            *stores,
        )
        columns = _block(
            "for (unsigned number = threadIdx.x;; number += blockDim.x)",
            "const Column column = level.column(number);",
            "if (column.top >= column.bottom) break;",
            "if (!column.in_use) continue;",
            *(line for each in sums for line in each.for_a_column),
            *rows,
        )
        return "\n".join([*buffers, *columns]), read, written

    def _table(self, rows: list[tuple[int, ...]], values: list[float], buffers: int) -> Table:
        columns = max(map(len, rows), default=0)
        table = np.array([row + (0,) * (columns - len(row)) for row in rows], np.int64)
        return Table(table, np.array(values, self._plan.dtype), buffers)


def _passes(steps: Sequence[Placed]) -> list[list[Placed]]:
    """Nodes in a row share a pass if they are at one level, and their terms lie together."""
    passes: list[list[Placed]] = []
    for _, own in itertools.groupby(steps, lambda placed: placed.node.number):
        group = list(own)
        if passes and passes[-1][0].node.level == group[0].node.level:
            before, after = ([p.span for p in each if p.step.terms] for each in (passes[-1], group))
            if not before or not after or before[-1].stop == after[0].start:
                passes[-1] += group
                continue
        passes.append(group)
    return passes


class _WindowSum(NamedTuple):
    """Lines by how often they run, since the compiler lifts no load out of a loop."""

    for_a_column: list[str]
    for_a_row: list[str]  # whether its slot is in use or not
    for_a_slot: list[str]


def _is_unrolled(windows: Sequence[Window]) -> bool:
    return math.prod(window.positions for window in windows) <= _LARGEST_UNROLLED_FILTER


def _overlap(windows: Sequence[Window]) -> bool:
    """Whether the next slot of a column reads the same rows but one."""
    first = windows[0]
    is_in_step = first.stride == 1 and not first.crossed
    return len(windows) > 1 and is_in_step and first.positions > 1 and _is_unrolled(windows)


def _row_of_window(
    name: str, plane: str, windows: Sequence[Window], term: str
) -> tuple[list[str], list[str]]:
    """What is the same for a whole column, and loops that add the row `at0` to the pack `name`.

    The rules are linear, so zero padding adds nothing.
    """
    last = len(windows) - 1
    strides = (math.prod(w.positions for w in windows[axis + 1 :]) for axis in range(last + 1))
    beta = " + ".join(f"{stride} * position{axis}" for axis, stride in enumerate(strides))
    place = "at0"
    for axis in range(1, last + 1):
        place = f"({place}) * level.source_length[{axis}] + at{axis}"
    is_padding = f"({' | '.join(f'at{axis}' for axis in range(last + 1))}) < 0"
    lines = []
    if plane.startswith("buffer") and term == _VALUE:
        place = f"{is_padding} ? -1 : {place}"
    else:
        lines.append(f"if ({is_padding}) continue;")
    if "beta" in term:
        lines.append(f"const int beta = {beta};")
    lines += [
        f"const Pack value = {plane}[{place}];",
        f"FOR_EACH(pair, GROUP) {name}.of[pair] += {term};",
    ]
    lifted = []
    for axis in range(last, 0, -1):
        at = f"level.entry({axis}, level.sources({axis}, position{axis}) + column.along[{axis}])"
        before, at = _lifted("int", f"{name}_at{axis}", at, windows, axis)
        lifted += before
        lines = _block(_loop(windows, axis), f"const int at{axis} = {at};", *lines)
    return lifted, lines


def _loop(windows: Sequence[Window], axis: int) -> str:
    index, count = f"position{axis}", windows[axis].positions
    if _is_unrolled(windows):
        return f"FOR_EACH({index}, {count})"
    return f"for (int {index} = 0; {index} < {count}; {index}++)"


def _lifted(
    kind: str, array: str, value: str, windows: Sequence[Window], axis: int
) -> tuple[list[str], str]:
    """Lines that keep `value` for each position along the axis, and how to read it back.

    Only an unrolled loop can keep the array in registers, so any other computes `value` again.
    """
    if not _is_unrolled(windows):
        return [], value
    element = f"{array}[position{axis}]"
    declaration = f"{kind} {array}[{windows[axis].positions}];"
    return [declaration, f"{_loop(windows, axis)} {element} = {value};"], element


def _window(name: str, plane: str, windows: Sequence[Window], term: str) -> _WindowSum:
    """The sum of `term` over each slot's whole window."""
    lifted, row = _row_of_window(name, plane, windows, term)
    before, sources = _lifted(
        "unsigned", f"{name}_sources", "level.sources(0, position0)", windows, 0
    )
    rows = _block(_loop(windows, 0), f"const int at0 = level.entry(0, {sources} + row);", *row)
    return _WindowSum(lifted + before, [], [f"Pack {name} = {{}};", *rows])


def _sliding(name: str, plane: str, windows: Sequence[Window], term: str) -> _WindowSum:
    """As `_window`, but a thread keeps the sum of each row for the slots below that read it."""
    lifted, row = _row_of_window(name, plane, windows, term)
    last = windows[0].positions - 1
    *row_sum, closing = _block(
        f"const auto {name}_row = [&](unsigned row)",
        "const int at0 = level.entry(0, 2 * level.length[0] + row);",
        f"Pack {name} = {{}};",
        *row,
        f"return {name};",
    )
    rows = f"{name}_rows"
    for_a_column = [
        *lifted,
        *row_sum,
        f"{closing};",
        f"Pack {rows}[{last + 1}];",
        f"FOR_EACH(n, {last}) {rows}[n + 1] = {name}_row(column.top + n);",
    ]
    for_a_row = [
        f"FOR_EACH(n, {last}) {rows}[n] = {rows}[n + 1];",
        f"{rows}[{last}] = {name}_row(row + {last});",
    ]
    for_a_slot = [
        f"Pack {name} = {rows}[0];",
        f"FOR_EACH(n, {last}) FOR_EACH(pair, GROUP) {name}.of[pair] += {rows}[n + 1].of[pair];",
    ]
    return _WindowSum(for_a_column, for_a_row, for_a_slot)


def _switch(declaration: str, cases: dict[str, int]) -> str:
    blocks = (_block(f"case {kind}:", *code.splitlines(), "break;") for code, kind in cases.items())
    switch = _block("switch (kind)", *itertools.chain.from_iterable(blocks))
    return "\n".join(_block(f"INLINE void {declaration}", *switch)) + "\n"


def _block(opening: str, *lines: str) -> list[str]:
    return [f"{opening} {{", *(f"    {line}" for line in lines), "}"]

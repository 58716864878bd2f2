"""A plan as one CUDA translation unit, and the tables that drive its two kernels (loops.cuh).

The steps of a level share one pass over its slots, with a barrier between levels. Equal levels
share their code, so depth adds nothing to compile.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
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
from widelimit.kernels.support.formulas.steps import KERNEL, Step

PACK_BYTES = 16  # the widest access that a thread can make
_LARGEST_UNROLLED_FILTER = 49


class Table(NamedTuple):
    rows: Array
    constants: Array
    buffers: int  # how many planes a block holds at once


class TranslationUnit:
    def __init__(self, plan: Plan, route: Route) -> None:
        self._plan = plan
        self.group = PACK_BYTES // plan.dtype.itemsize
        steps = [placed for stage in route.stages for placed in stage.steps] + plan.head
        self._steps = runner.numbered(
            ([placed] for placed in steps),
            lambda group: cuda_source.function(group[0].step.formula, plan.dtype),
        )
        self._numbers = {group[0].step.formula: number for group, number in self._steps.calls}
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

    def _head(self) -> Table:
        rows: list[tuple[int, ...]] = []
        values: list[float] = []
        for _, own in itertools.groupby(self._plan.head, lambda placed: placed.node.number):
            group = list(own)
            lines = [
                f"k[{step.target}] = step{self._numbers[step.formula]}(k[{step.source}], "
                f"k[{step.other or 0}], left.from({term}), right.from({term}), "
                f"constants + {first});"
                for step, term, first in _offsets(group)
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
        before: list[str] = []  # the loop. The compiler lifts no load out of it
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

        for number, (step, term, first) in enumerate(_offsets(group)):
            node = group[number].node
            has = step.formula.expressions.has
            if node.windows:
                name = f"window{number}"
                if node.inlet is None:
                    plane = buffer(step.source)
                else:
                    plane = f"pass.kept({(step.source - KERNEL) % 2})"
                summand = cuda_source.summand(step.formula, "value.of[pair]", term, first)
                lifted, loops = _window(name, plane, node.windows, summand)
                before += lifted
                loads += loops
                source = f"{name}.of[pair]"
            else:
                source = operand(step.source, needed=has(k12))
            other = operand(step.other, needed=has(rules.other))
            calls.append(
                f"k[{step.target}].of[pair] = step{self._numbers[step.formula]}({source}, {other}, "
                f"left.from({term}), right.from({term}), pass.constants + {first});"
            )
            written.append(step.target)

        # What an activation leaves in the registers below KERNEL is of use to it alone.
        written = sorted({register for register in written if register >= KERNEL})
        stores = (f"buffer{n}[slot.place] = k[{r}];" for n, r in enumerate(written, len(read)))
        before += (f"Pack* buffer{n} = pass.buffer({n});" for n in range(len(read) + len(written)))
        terms = (f"const Terms {s} = at(pass.{s}[pair], slot.{s});" for s in ("left", "right"))
        lines = _block(
            "for (int number = threadIdx.x; number < level.count; number += blockDim.x)",
            "const Slot slot = level.slot(number);",
            "if (!slot.in_use) continue;",
            "Pack k[REGISTERS];",
            *loads,
            *_block("FOR_EACH(pair, GROUP)", *terms, *calls),
            *stores,
        )
        return "\n".join([*before, *lines]), read, written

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


def _offsets(group: Iterable[Placed]) -> Iterator[tuple[Step, int, int]]:
    """Each step, with its first term and first constant counted from the group's."""
    terms = values = 0
    for _, step, _ in group:
        yield step, terms, values
        terms = terms + step.terms
        values = values + len(step.values)


def _window(
    name: str, plane: str, windows: Sequence[Window], term: str
) -> tuple[list[str], list[str]]:
    """What is the same for every slot, and loops over the filter's axes.

    The rules are linear, so zero padding adds nothing.
    """
    last = len(windows) - 1
    strides = (math.prod(w.positions for w in windows[axis + 1 :]) for axis in range(last + 1))
    beta = " + ".join(f"{stride} * position{axis}" for axis, stride in enumerate(strides))
    place = "at0"
    for axis in range(1, last + 1):
        place = f"({place}) * level.source_length[{axis}] + at{axis}"
    lines = [f"if ({' || '.join(f'at{axis} < 0' for axis in range(last + 1))}) continue;"]
    if "beta" in term:
        lines.append(f"const int beta = {beta};")
    lines += [
        f"const Pack value = {plane}[{place}];",
        f"FOR_EACH(pair, GROUP) {name}.of[pair] += {term};",
    ]
    unroll = math.prod(window.positions for window in windows) <= _LARGEST_UNROLLED_FILTER
    lifted = []
    for axis in range(last, -1, -1):
        index = f"position{axis}"
        count = windows[axis].positions
        loop = f"for (int {index} = 0; {index} < {count}; {index}++)"
        sources = f"level.sources({axis}, {index})"
        if unroll:
            loop, array = f"FOR_EACH({index}, {count})", f"{name}_sources{axis}"
            lifted += [f"unsigned {array}[{count}];", f"{loop} {array}[{index}] = {sources};"]
            sources = f"{array}[{index}]"
        at = f"const int at{axis} = level.entry({axis}, {sources} + slot.along[{axis}]);"
        lines = _block(loop, at, *lines)
    return lifted, [f"Pack {name} = {{}};", *lines]


def _switch(declaration: str, cases: dict[str, int]) -> str:
    blocks = (_block(f"case {kind}:", *code.splitlines(), "break;") for code, kind in cases.items())
    switch = _block("switch (kind)", *itertools.chain.from_iterable(blocks))
    return "\n".join(_block(f"INLINE void {declaration}", *switch)) + "\n"


def _block(opening: str, *lines: str) -> list[str]:
    return [f"{opening} {{", *(f"    {line}" for line in lines), "}"]

"""Any recursion as a few kinds of instruction on *sheets*, for what planes cannot run.

A sheet is one covariance as a matrix. Its rows are all the pixels of some inputs, one input after
another, and its columns are those of some others. So inputs of any sizes share a sheet, unpadded.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import sympy as sp

from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.model.primitives import Delay, Value
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing, are_aligned
from widelimit.kernels.recursion.expectation_steps import chosen_map
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.steps import KERNEL, TANGENT, Step

_LONGEST_RUN = 64  # equations, so that its registers stay in the cache


@dataclass(frozen=True, eq=False)
class Instruction:
    """It makes the sheet of one `equation` from that of the equation's source."""

    equation: Equation


class InnerProducts(Instruction):
    """The input's covariance, by a matrix product."""


class TwoFunctions(Instruction):
    """An expectation of two different functions, which has no steps."""


class PixelSum(Instruction):
    """The sum over pixels that the equation `reads`: of some products A K B^T, or of one."""


class RunStep(NamedTuple):
    """A step, with the equation whose moments give its terms.

    One that is a `pin` does nothing unless some input is on both sides, and may then be left out.
    """

    equation: Equation
    step: Step
    pin: bool = False


@dataclass(eq=False)
class Run:
    """Entrywise equations on sheets of one size. Each entry goes through all their steps at once.

    Attributes:
        values: Two values that have the pixels of the rows and of the columns.
        reads: The register that each of these earlier sheets is put in first.
        earlier: The same for the entry a step earlier on both sides, which is 0 at the start of a
            sequence. These sheets may be among those that the run itself writes.
        writes: The register from which each new sheet is taken last.
    """

    values: tuple[Value, Value]
    steps: list[RunStep] = field(default_factory=list)
    reads: dict[Equation, int] = field(default_factory=dict)
    earlier: dict[Equation, int] = field(default_factory=dict)
    writes: dict[Equation, int] = field(default_factory=dict)
    registers: int = TANGENT + 1


Program: TypeAlias = list[Instruction | Run]


class _Entrywise(NamedTuple):
    """What is left of an equation once its sum over pixels, which is then `source`, is taken."""

    equation: Equation
    rule: sp.Expr
    source: Equation | None

    @property
    def operands(self) -> list[Equation]:
        return [each for each in (self.source, self.equation.other) if each is not None]


class SheetProgram:
    """The `equations`, of which the last is the kernel, on inputs whose values have those `sizes`.

    Args:
        equations: In order.
        sizes: For each value, its pixels on the inputs of each shape.
        ranges: The variances that reach each activation.
        jitter: See runtime/probe.py.

    Attributes:
        body: If the equations `are_aligned`, a sheet has just one step of each sequence, counted
            from its end, and this runs once for each step. Otherwise it is empty.
        head: What runs once, after that.
        done_with: For each instruction of the head, the sheets that nothing reads after it.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        sizes: Mapping[Value, tuple[object, ...]],
        ranges: Mapping[Equation, Range],
        *,
        jitter: float = 0,
    ) -> None:
        stepwise = are_aligned(equations)
        self.result = equations[-1]
        self._sizes = sizes
        self._ranges = ranges
        self._jitter = jitter
        in_body = {each for each in equations if stepwise and any(sizes[each.values[0]])}
        parts = [part for each in equations for part in _parts(each, stepwise=stepwise)]
        body = self._grouped([part for part in parts if part.equation in in_body])
        head = self._grouped([part for part in parts if part.equation not in in_body])

        self._as_sheets = {self.result}
        for group in (*body, *head):
            self._as_sheets.update(_read_from_sheets(group))
        self.body: Program = [*map(self._compiled, body)]
        self.head: Program = [*map(self._compiled, head)]
        last_reader = {each: reader for reader in self.head for each in sheets_read_by(reader)}
        self.done_with: dict[Instruction | Run, list[Equation]] = {each: [] for each in self.head}
        for equation, reader in last_reader.items():
            if equation is not self.result:
                self.done_with[reader].append(equation)

    @property
    def runs(self) -> list[Run]:
        return [each for each in (*self.body, *self.head) if isinstance(each, Run)]

    def _grouped(
        self, parts: Sequence[Instruction | _Entrywise]
    ) -> list[Instruction | list[_Entrywise]]:
        """Entrywise parts join the latest run, and others go before it where they can."""
        groups: list[Instruction | list[_Entrywise]] = []
        run: list[_Entrywise] = []
        for part in parts:
            if isinstance(part, Instruction):
                ends_run = any(each.equation is part.equation.source for each in run)
            else:
                ends_run = bool(run) and self._size(part) != self._size(run[0])
            if ends_run or len(run) == _LONGEST_RUN:
                groups.append(run)
                run = []
            if isinstance(part, Instruction):
                groups.append(part)
            else:
                run.append(part)
        return [*groups, run] if run else groups

    def _size(self, part: _Entrywise) -> list[tuple[object, ...]]:
        return [self._sizes[value] for value in part.equation.values]

    def _compiled(self, group: Instruction | list[_Entrywise]) -> Instruction | Run:
        if isinstance(group, Instruction):
            return group
        run = Run(group[0].equation.values)
        fresh = itertools.count(run.registers)
        for equation in _read_in_place(group):
            run.reads[equation] = next(fresh)
        for equation in _read_earlier(group):
            run.earlier[equation] = next(fresh)

        registers = dict(run.reads)
        last_reader = {each: part.equation for part in group for each in part.operands}
        free: list[int] = []
        for part in group:
            equation = part.equation
            registers[equation] = free.pop() if free else next(fresh)
            run.steps += self._steps(part, registers, run.earlier)
            if equation in self._as_sheets:
                run.writes[equation] = registers[equation]
            for operand in {*part.operands} - run.writes.keys():
                if last_reader[operand] is equation and not _is_delay(equation):
                    free.append(registers[operand])
        run.registers = next(fresh)
        return run

    def _steps(
        self, part: _Entrywise, registers: Mapping[Equation, int], earlier: Mapping[Equation, int]
    ) -> Iterator[RunStep]:
        equation = part.equation
        target = registers[equation]
        constants = equation.numbers()
        if part.source is None:
            source = target  # the rule reads none
        elif _is_delay(equation):
            source = earlier[part.source]
        else:
            source = registers[part.source]
        if equation.feedback:
            feeding = Step(lower(rules.FED_BACK), source, KERNEL, earlier[equation], constants)
            yield RunStep(equation, feeding)
            source = KERNEL
        if not equation.functions:
            other = registers[equation.other] if equation.other else None
            yield RunStep(equation, Step(lower(part.rule), source, target, other, constants))
            return

        with blamed_on(equation.label):
            chosen = chosen_map(equation, self._ranges[equation], np.dtype(np.float64))
        if self._jitter:
            jitter = {"jitter": self._jitter}
            yield RunStep(equation, Step(lower(rules.JITTERED), source, KERNEL, None, jitter))
            chosen = chosen.doubted()
            source = KERNEL
        if equation.is_own:
            yield RunStep(equation, Step(lower(rules.PINNED), source, source), pin=True)
        yield from (RunStep(equation, step) for step in chosen.on(source, target))


def sheets_read_by(instruction: Instruction | Run) -> list[Equation]:
    """The equations whose sheets it needs."""
    if isinstance(instruction, Run):
        return [*instruction.reads, *instruction.earlier]
    return [*instruction.equation.operands]


def _parts(equation: Equation, *, stepwise: bool) -> Iterator[Instruction | _Entrywise]:
    functions = equation.functions
    if equation.reads is Contraction.CHANNELS:
        yield InnerProducts(equation)
    elif functions and functions[0] != functions[1]:
        yield TwoFunctions(equation)
    elif equation.reads is None:
        yield _Entrywise(equation, equation.rule, equation.source)
    elif _is_delay(equation) or stepwise:  # the last step's sheet is the readout
        yield _Entrywise(equation, rules.k12, equation.source)
    elif isinstance(equation.reads, Mixing | Contraction):
        yield PixelSum(equation)
    else:
        summed = replace(equation, other=None)
        yield PixelSum(summed)
        yield _Entrywise(equation, _after_its_sum(equation.rule), summed)


@functools.cache
def _after_its_sum(rule: sp.Expr) -> sp.Expr:
    return rule.replace(sp.Sum, lambda *_: rules.k12)


def _is_delay(equation: Equation) -> bool:
    return equation.reads == Mixing(Delay(), Delay())


def _read_in_place(run: Sequence[_Entrywise]) -> list[Equation]:
    own = {part.equation for part in run}
    operands = (each for part in run if not _is_delay(part.equation) for each in part.operands)
    return [each for each in dict.fromkeys(operands) if each not in own]


def _read_earlier(run: Sequence[_Entrywise]) -> list[Equation]:
    fed_back = [part.equation for part in run if part.equation.feedback]
    delayed = [each for part in run if _is_delay(part.equation) for each in part.operands]
    return [*dict.fromkeys(fed_back + delayed)]


def _read_from_sheets(group: Instruction | list[_Entrywise]) -> list[Equation]:
    if isinstance(group, Instruction):
        return [*group.equation.operands]
    return _read_in_place(group) + _read_earlier(group)

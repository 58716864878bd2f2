"""Operations on a GPU, each as generated CUDA kernels on the loops of adjoints.cuh."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.backends.cuda.adjoint_source import Targets, adjoint_source
from widelimit.kernels.backends.cuda.launching import launch
from widelimit.kernels.gradients.operations import Operation, Operations
from widelimit.kernels.gradients.runs import InOperands, InTurn, Sides
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import Formula
from widelimit.kernels.support.formulas.steps import in_a_row

_ENTRIES_IN_A_LANE = 16  # so the lanes' sums for a group of a series take half a covariance's room


def on_gpu(xp: Any) -> Callable[..., InTurn]:
    """What takes the place of `OnArrays`, for one job. It prepares each operation once."""
    return functools.partial(_OnGpu, functools.cache(functools.partial(_Kernels, xp)))


class _Kernels:
    """An operation's source, and its constants on the device."""

    def __init__(self, xp: Any, operation: Operation) -> None:
        formula, adjoint = _with_kept(operation.formula, operation.kept), operation.adjoint
        self.targets = Targets.of(adjoint)
        self.constants = [
            xp.asarray(np.array(in_a_row(each, operation.constants), float))
            for each in (formula, adjoint.formula)
        ]
        # On each side, the rows of its table that get a gradient.
        self.varying = [
            xp.asarray([operation.first_term + int(term.indices[0]) for term in terms], np.int64)
            for terms in (self.targets.left, self.targets.right)
        ]
        self._xp = xp
        self._code = adjoint_source(formula, adjoint)
        self._terms = max(map(_terms_read, (formula, adjoint.formula)))

    def operands(self, read: Sequence[Any]) -> list[Array]:
        """Contiguous, since a kernel sees no strides. Any array serves for one that is absent."""
        terms = (None if table is None else table[: self._terms] for table in read[2:])
        return [
            self.constants[0] if array is None else self._xp.ascontiguousarray(array)
            for array in (*read[:2], *terms)
        ]

    def launch(self, name: str, entries: int, *arguments: Any) -> None:
        launch(self._xp, self._code, name, entries, arguments)


class _OnGpu(InTurn):
    """Between two batches."""

    def __init__(
        self,
        kernels_of: Callable[[Operation], _Kernels],
        operations: Operations,
        operands: Sequence[Array | None],
        sides: Sides,
        rows: slice = slice(None),
    ) -> None:
        self._kernels_of = kernels_of
        super().__init__(operations, operands, sides, rows)

    def _do(self, operation: Operation, read: list[Any]) -> list[Array]:
        kernels = self._kernels_of(operation)
        results = self._sides.xp.empty((1 + len(operation.kept), *self._shape))
        given = *self._as_matrix(read), kernels.constants[0], *kernels.operands(read)
        kernels.launch("operation", math.prod(self._shape), *given, results)
        return list(results)

    def _undo(
        self, operation: Operation, read: list[Any], seed: Array, *, operands_only: bool
    ) -> InOperands:
        kernels = self._kernels_of(operation)
        targets = kernels.targets
        if not seed.size or not (targets.operands if operands_only else any(targets)):
            return []
        xp = self._sides.xp
        bands, height, width = sizes = self._as_matrix(read)
        given = *sizes, kernels.constants[1], *kernels.operands(read), xp.ascontiguousarray(seed)

        lanes = -(-height // _ENTRIES_IN_A_LANE)
        down = xp.empty((len(targets.right) + len(targets.constants), bands, lanes, width))
        in_operands = xp.empty((len(targets.operands), *self._shape))
        kernels.launch("adjoint_down", bands * lanes * width, *given, lanes, down, in_operands)
        if targets.right and not operands_only:
            self._to_terms(operation, 1, down[: len(targets.right)].sum(axis=2))
        if targets.constants and not operands_only:
            for constant, sums in zip(targets.constants, down[len(targets.right) :], strict=True):
                self._to_parameters(operation, constant.name, sums)
        if targets.left and not operands_only:
            lanes = -(-width // _ENTRIES_IN_A_LANE)
            across = xp.empty((len(targets.left), bands * height, lanes))
            kernels.launch("adjoint_across", bands * height * lanes, *given, lanes, across)
            self._to_terms(operation, 0, across.sum(axis=2))
        numbers = (int(target == rules.other) for target in targets.operands)
        return list(zip(numbers, in_operands, strict=True))

    def _as_matrix(self, read: list[Any]) -> tuple[int, int, int]:
        """Its bands, the rows in each, and its columns. A band's rows share the right's terms."""
        rows, inputs, *columns = self._shape
        if read[3] is None or read[3].shape[1] == 1:
            return 1, rows * inputs, math.prod(columns)
        return rows, inputs, math.prod(columns)

    def _to_terms(self, operation: Operation, side: int, gradient: Array) -> None:
        total = self._sides.gradient_in(side, operation.tables[side])
        varying = self._kernels_of(operation).varying[side]
        total[varying] += gradient.reshape(len(varying), *total.shape[1:])


@functools.cache
def _with_kept(formula: Formula, kept: tuple[Formula, ...]) -> Formula:
    """One formula for its result and for what it keeps, so that they share their lines."""
    lines = dict.fromkeys(line for each in (*kept, formula) for line in each.lines)
    result = formula.result.xreplace({rules.other: kept[1].result}) if kept else formula.result
    return Formula.of_needed(list(lines), sp.Tuple(result, *(each.result for each in kept)))


@functools.cache
def _terms_read(formula: Formula) -> int:
    """At most so many, from the operation's first."""
    return max(
        (int(each.indices[0]) + 1 for each in formula.expressions.atoms(sp.Indexed)), default=0
    )

"""One equation forward, with what its way back needs.

Its operands have been read at its own slots, and lie as layouts.py says.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy as sp

from widelimit.kernels.gradients.batches import Batch
from widelimit.kernels.gradients.layouts import Layout, contiguous
from widelimit.kernels.gradients.loop_runs import Head, InTerms
from widelimit.kernels.gradients.operations import SOURCE, Operation, Operations
from widelimit.kernels.gradients.tables import Table
from widelimit.kernels.recursion.equations import Moment
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import array_code, rules
from widelimit.kernels.support.formulas.adjoints import NO_SEED, Adjoint
from widelimit.kernels.support.formulas.lowering import Formula, constants, left
from widelimit.kernels.support.formulas.rules import k12

InOperands: TypeAlias = list[tuple[int, Array]]  # gradients, with 0 for k12 and 1 for `other`


class Sides:
    """The batch `first` against `second`, at one equation's slots.

    If `second` is None, each input meets itself alone. It makes each table once, and gathers the
    gradient in it. The batches stay on the host, wherever the layout's arrays lie.
    """

    def __init__(self, layout: Layout, first: Batch, second: Batch | None) -> None:
        self.layout = layout
        self.xp = layout.xp
        self.batches = first, first if second is None else second
        self.alone = second is None
        self.shape = layout.rows, len(first), layout.columns, 1 if second is None else len(second)
        self._tables: dict[tuple[int, Table], tuple[Array, Array]] = {}  # as made, and as placed
        self._gradients: dict[tuple[int, Table], Array] = {}

    def terms(self, side: int, table: Table, rows: slice) -> Array:
        if (side, table) not in self._tables:
            made = table.terms(self.batches[side], self.layout.sizes[side])
            placed = self.layout.placed(self.xp.asarray(made), side, alone=self.alone)
            self._tables[side, table] = made, placed
        placed = self._tables[side, table][1]
        return placed if placed.shape[1] == 1 else placed[:, rows]  # one row may serve for all

    def gradient_in(self, side: int, table: Table) -> Array:
        """It lies as the table's terms do, and is there to be added to."""
        if (side, table) not in self._gradients:
            self._gradients[side, table] = self.xp.zeros(self._tables[side, table][1].shape)
        return self._gradients[side, table]

    def receive(self, side: int, table: Table, term: int, gradient: Array) -> None:
        """Add to the gradient in one term, from that at each entry."""
        total = self.gradient_in(side, table)[term]
        spread = tuple(axis for axis, size in enumerate(total.shape) if size == 1)
        total += gradient.sum(axis=spread, keepdims=True)

    def hand_in(self) -> None:
        """Give the batches what follows from the gradients in the tables."""
        for (side, table), placed in self._gradients.items():
            gradient = devices.on_host(self.layout.gathered(placed, side, alone=self.alone))
            table.pull_back(self.batches[side], self._tables[side, table][0], gradient)


class Run(abc.ABC):
    """It runs forward when it is made."""

    result: Array

    @abc.abstractmethod
    def undone(self, gradient: Array) -> Sequence[Array | None]:
        """From the gradient in the result, those in SOURCE and OTHER, or None where one has none.

        Those in moments and parameters go to the sides.
        """


class Entrywise(Run):
    """Operations on SOURCE and OTHER, which may be just some `rows` if it is not to be undone."""

    @abc.abstractmethod
    def slope(self) -> Array | None:
        """Of each entry of the result, in the same entry of SOURCE. None stands for 0."""


class InTurn(Entrywise):
    """One operation at a time on whole arrays, with each result kept for the way back."""

    def __init__(
        self,
        operations: Operations,
        operands: Sequence[Array | None],
        sides: Sides,
        rows: slice = slice(None),
    ) -> None:
        self._operations = operations
        self._sides = sides
        self._rows = rows
        self._values: list[Any] = list(operands)  # and then each operation's result
        self._kept: dict[Operation, list[Any]] = {}
        self._shape = len(range(sides.layout.rows)[rows]), *sides.shape[1:]
        for operation in operations:
            result, *self._kept[operation] = self._do(operation, self._read(operation))
            self._values.append(result)
        self.result = self._values[-1 if operations else 0]

    def undone(self, gradient: Array) -> Sequence[Array | None]:
        return self._back(gradient, operands_only=False)

    def slope(self) -> Array | None:
        return self._back(self._sides.xp.ones(self.result.shape), operands_only=True)[SOURCE]

    @abc.abstractmethod
    def _do(self, operation: Operation, read: list[Any]) -> list[Array]:
        """Its result, and then what it keeps."""

    @abc.abstractmethod
    def _undo(
        self, operation: Operation, read: list[Any], seed: Array, *, operands_only: bool
    ) -> InOperands:
        """Unless it is `operands_only`, the terms and the parameters get their gradients too."""

    def _back(self, gradient: Array, *, operands_only: bool) -> Sequence[Array | None]:
        if not self._operations:
            return gradient, None
        in_values: list[Any] = [*[None] * (len(self._values) - 1), gradient]
        for operation in reversed(self._operations):
            seed = in_values.pop()
            if seed is None:
                continue
            read = self._read(operation)
            read[: len(operation.kept)] = self._kept[operation]
            for number, found in self._undo(operation, read, seed, operands_only=operands_only):
                operand = operation.operands[number]
                in_values[operand] = added(in_values[operand], found)
        return in_values

    def _to_parameters(self, operation: Operation, constant: str, shares: Array) -> None:
        self._sides.batches[0].in_parameters.add(operation.slopes[constant], float(shares.sum()))

    def _read(self, operation: Operation) -> list[Any]:
        """Its k12, other, left and right."""
        read: list[Any] = [None] * 4
        for number, operand in enumerate(operation.operands):
            read[number] = self._values[operand]
        for side, table in enumerate(operation.tables):
            read[2 + side] = self._sides.terms(side, table, self._rows)[operation.first_term :]
        return read


class OnArrays(InTurn):
    """By NumPy."""

    def _do(self, operation: Operation, read: list[Any]) -> list[Array]:
        kept = [_call(each, operation, read) for each in operation.kept]
        if kept:
            read[1] = kept[1]
        return [np.broadcast_to(_call(operation.formula, operation, read), self._shape), *kept]

    def _undo(
        self, operation: Operation, read: list[Any], seed: Array, *, operands_only: bool
    ) -> InOperands:
        formula, targets = _way_back(operation.adjoint, operands_only, guarded=not seed.all())
        if not targets:
            return []
        in_operands = []
        for target, found in zip(targets, _call(formula, operation, read, seed), strict=True):
            if isinstance(target, str):
                self._to_parameters(operation, target, found)
            elif isinstance(target, _Term):
                table, term = operation.tables[target.side], operation.first_term + target.term
                self._sides.receive(target.side, table, term, found)
            else:
                in_operands.append((target, found))
        return in_operands


class OnLoops(Entrywise):
    """Compiled, for SOURCE alone, between two batches. It runs forward again on its way back.

    A covariance is a matrix to the loops, with terms for each row. Those for each column are the
    same in all rows of a grid, and otherwise in the rows of one slot.
    """

    def __init__(
        self, head: Head, operands: Sequence[Any], sides: Sides, rows: slice = slice(None)
    ) -> None:
        self._head = head
        self._sides = sides
        self._source = source = operands[SOURCE]
        self._shape = math.prod(source.shape[:2]), math.prod(source.shape[2:])
        first, second = (
            np.concatenate([sides.terms(side, table, rows) for table, _ in head.tables(side)])
            for side in (0, 1)
        )
        self._terms = first.reshape(len(first), -1), second.reshape(*second.shape[:2], -1)
        self.result = np.empty(source.shape)
        self._run(self.result, back=False)

    def undone(self, gradient: Array) -> Sequence[Array | None]:
        in_source, found = self._run(np.array(gradient, order="C"), back=True)
        self._head.to_parameters(found.arena, self._sides.batches[0])
        for side, in_terms in enumerate((found.first, found.second)):
            for table, terms in self._head.tables(side):
                total = self._sides.gradient_in(side, table)
                total += in_terms[terms].reshape(total.shape)
        return in_source, None

    def slope(self) -> Array:
        return self._run(np.ones(self.result.shape), back=True)[0]

    def _run(self, ends: Array, *, back: bool) -> tuple[Array, InTerms]:
        k = np.array(self._source, order="C")
        matrices = k.reshape(1, *self._shape), ends.reshape(self._shape)
        return k, self._head.on_terms(*self._terms, *matrices, back=back)


class FedBack(Run):
    """An equation with feedback.

    Only its values, and the gradient in them, must go a step at a time. Once they are known it is
    entrywise, so its adjoint runs on all steps at once.
    """

    def __init__(
        self,
        feeding: Operations,
        in_turn: Callable[..., InTurn],
        entrywise: Callable[..., Entrywise],
        operands: Sequence[Any],
        sides: Sides,
    ) -> None:
        source, other = operands
        self._xp = sides.xp
        self._fronts = list(sides.layout.fronts())
        self.result = sides.xp.empty(sides.shape)
        earlier = sides.xp.zeros(sides.shape)
        for rows, later, before in self._fronts:
            earlier[rows][later] = self.result[before]
            fed = in_turn(feeding, (source[rows], earlier[rows]), sides, rows)
            read = fed.result, None if other is None else other[rows]
            self.result[rows] = entrywise(read, sides, rows).result
        self._feeding = in_turn(feeding, (source, earlier), sides)
        self._whole = entrywise((self._feeding.result, other), sides)
        self._state_var = feeding[0].constants["state_var"]

    def undone(self, gradient: Array) -> Sequence[Array | None]:
        in_fed, in_other = self._whole.undone(self._with_later_steps(gradient))
        return None if in_fed is None else self._feeding.undone(in_fed)[SOURCE], in_other

    def _with_later_steps(self, gradient: Array) -> Array:
        """Each entry's gradient, with what it gets through those that follow it."""
        slope = self._whole.slope()
        if slope is None:
            return gradient
        total = gradient.copy(order="K")
        for rows, later, before in reversed(self._fronts):
            passed = self._xp.where(total[rows] == 0, 0, total[rows] * slope[rows])
            total[before] += self._state_var * passed[later]
        return total


class OwnMixing(Run):
    """A K B^T on a grid, where each input has a matrix of its own. A side with None stays."""

    def __init__(self, matrices: Sequence[Moment | None], k: Array, sides: Sides) -> None:
        self._products = []
        self._moveaxis = moveaxis = sides.xp.moveaxis
        inputs_and_pixels = (1, 0), (1 if sides.alone else 3, 2)  # their axes, on each side
        for matrix, batch, axes in zip(matrices, sides.batches, inputs_and_pixels, strict=True):
            if matrix is not None:
                before = contiguous(moveaxis(k, axes, (0, 1)))
                k = moveaxis(batch.times(matrix, before), (0, 1), axes)
                self._products.append((matrix, batch, axes, before))
        self.result = contiguous(k)

    def undone(self, gradient: Array) -> Sequence[Array | None]:
        for matrix, batch, axes, before in reversed(self._products):
            after = contiguous(self._moveaxis(gradient, axes, (0, 1)))
            gradient = self._moveaxis(batch.undo_times(matrix, before, after), (0, 1), axes)
        return contiguous(gradient), None


def added(first: Array | None, second: Array | None) -> Array | None:
    """The sum of two gradients, of which None is 0."""
    if first is None or second is None:
        return second if first is None else first
    total: Array = first + second
    return total


class _Term(NamedTuple):
    side: int
    term: int


@functools.cache
def _way_back(
    adjoint: Adjoint, operands_only: bool, *, guarded: bool
) -> tuple[Formula, list[int | str | _Term]]:
    """Its formula, and its targets: an operand's number, a constant's name, or a term.

    Unless it is `guarded`, it saves the time of looking for a seed of 0.
    """
    targets: list[int | str | _Term] = []
    results = []
    for target, result in zip(adjoint.targets, adjoint.formula.result, strict=True):
        if target in (k12, rules.other):
            targets.append(0 if target == k12 else 1)
        elif operands_only:
            continue
        elif target.is_Indexed:
            targets.append(_Term(0 if target.base == left else 1, int(target.indices[0])))
        else:
            targets.append(target.name)
        results.append(result if guarded else result.xreplace({NO_SEED: sp.false}))
    return Formula.of_needed(list(adjoint.formula.lines), sp.Tuple(*results)), targets


def _call(formula: Formula, operation: Operation, read: list[Any], seed: Any = None) -> Any:
    compiled = _compiled(formula)
    return compiled(*read, seed, *(operation.constants[name] for name in constants(formula)))


@functools.cache
def _compiled(formula: Formula) -> Callable[..., Any]:
    return array_code.function(
        formula, ("k12", "other", "left", "right", "seed", *constants(formula))
    )

"""One equation forward on NumPy's arrays, with what its way back needs.

Its operands have been read at its own slots, and lie as layouts.py says.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.gradients.batches import Batch
from widelimit.kernels.gradients.layouts import Layout
from widelimit.kernels.gradients.operations import Operation, Operations
from widelimit.kernels.gradients.tables import Table
from widelimit.kernels.recursion.equations import Moment
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import array_code, rules
from widelimit.kernels.support.formulas.lowering import Formula, constants, left
from widelimit.kernels.support.formulas.rules import k12


class Sides:
    """The batch `first` against `second`, at one equation's slots.

    If `second` is None, each input meets itself alone. It makes each table once, and gathers the
    gradient in it.
    """

    def __init__(self, layout: Layout, first: Batch, second: Batch | None) -> None:
        self.layout = layout
        self.batches = first, first if second is None else second
        self.alone = second is None
        self.shape = layout.rows, len(first), layout.columns, 1 if second is None else len(second)
        self._tables: dict[tuple[int, Table], tuple[Array, Array]] = {}  # as made, and as placed
        self._gradients: dict[tuple[int, Table], Array] = {}

    def terms(self, side: int, table: Table, rows: slice) -> Array:
        if (side, table) not in self._tables:
            made = table.terms(self.batches[side], self.layout.sizes[side])
            self._tables[side, table] = made, self.layout.placed(made, side, alone=self.alone)
        return _at(self._tables[side, table][1], rows)

    def receive(self, side: int, table: Table, rows: slice, term: int, gradient: Array) -> None:
        """Add to the gradient in one term, from that at each entry of those rows."""
        if (side, table) not in self._gradients:
            self._gradients[side, table] = np.zeros(self._tables[side, table][1].shape)
        total = _at(self._gradients[side, table], rows)[term]
        spread = tuple(axis for axis, size in enumerate(total.shape) if size == 1)
        total += gradient.sum(axis=spread, keepdims=True)

    def hand_in(self) -> None:
        """Give the batches what follows from the gradients in the tables."""
        for (side, table), placed in self._gradients.items():
            gradient = self.layout.gathered(placed, side, alone=self.alone)
            table.pull_back(self.batches[side], self._tables[side, table][0], gradient)


def _at(placed: Array, rows: slice) -> Array:
    """Terms that are the same in all rows are held once."""
    return placed if placed.shape[1] == 1 else placed[:, rows]


class Run(abc.ABC):
    """It runs forward when it is made."""

    result: Array

    @abc.abstractmethod
    def undone(self, gradient: Array) -> Sequence[Array | None]:
        """From the gradient in the result, those in SOURCE and OTHER, or None where one has none.

        Those in moments and parameters go to the sides.
        """


class Entrywise(Run):
    """Operations on SOURCE and OTHER, which may be just some `rows` of the slots."""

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
        shape = len(range(sides.layout.rows)[rows]), *sides.shape[1:]
        for operation in operations:
            read = self._read(operation)
            if operation.kept:
                self._kept[operation] = [_call(each, operation, read) for each in operation.kept]
                read[1] = self._kept[operation][1]
            self._values.append(np.broadcast_to(_call(operation.formula, operation, read), shape))
        self.result = self._values[-1 if operations else 0]

    def undone(self, gradient: Array) -> Sequence[Array | None]:
        if not self._operations:
            return gradient, None
        in_values: list[Any] = [*[None] * (len(self._values) - 1), gradient]
        for operation in reversed(self._operations):
            seed = in_values.pop()
            if seed is None or not operation.adjoint.targets:
                continue
            read = self._read(operation)
            read[: len(operation.kept)] = self._kept.get(operation, [])
            results = _call(operation.adjoint.formula, operation, read, seed)
            for target, found in zip(operation.adjoint.targets, results, strict=True):
                if isinstance(target, rules.Constant):
                    in_parameters = self._sides.batches[0].in_parameters
                    in_parameters.add(operation.slopes[target.name], float(found.sum()))
                elif target.is_Indexed:
                    side = 0 if target.base == left else 1
                    term = operation.first_term + int(target.indices[0])
                    self._sides.receive(side, operation.tables[side], self._rows, term, found)
                else:
                    operand = operation.operands[0 if target == k12 else 1]
                    in_values[operand] = added(in_values[operand], found)
        return in_values

    def _read(self, operation: Operation) -> list[Any]:
        """Its k12, other, left and right."""
        read: list[Any] = [None] * 4
        for number, operand in enumerate(operation.operands):
            read[number] = self._values[operand]
        for side, table in enumerate(operation.tables):
            read[2 + side] = self._sides.terms(side, table, self._rows)[operation.first_term :]
        return read


class FedBack(Run):
    """An equation with feedback: forward through time, and then back through it."""

    def __init__(self, operations: Operations, operands: Sequence[Any], sides: Sides) -> None:
        assert operations.feeding is not None
        source, other = operands
        self.result = np.empty(sides.shape)
        self._steps = []
        for front in sides.layout.fronts():
            rows = front.rows
            earlier = np.zeros(source[rows].shape)
            earlier[front.later] = self.result[front.earlier]
            feeding = Entrywise(operations.feeding, (source[rows], earlier), sides, rows)
            read = feeding.result, None if other is None else other[rows]
            step = Entrywise(operations, read, sides, rows)
            self.result[rows] = step.result
            self._steps.append((front, feeding, step))

    def undone(self, gradient: Array) -> Sequence[Array | None]:
        gradient = np.array(gradient)  # later steps add to it
        in_source, in_other = np.zeros((2, *gradient.shape))
        for front, feeding, step in reversed(self._steps):
            in_fed, in_others = step.undone(gradient[front.rows])
            if in_others is not None:
                in_other[front.rows] = in_others
            if in_fed is not None:
                in_source[front.rows], in_earlier = feeding.undone(in_fed)
                assert in_earlier is not None
                gradient[front.earlier] += in_earlier[front.later]
        return in_source, in_other


class OwnMixing(Run):
    """A K B^T on a grid, where each input has a matrix of its own. A side with None stays."""

    def __init__(self, matrices: Sequence[Moment | None], k: Array, sides: Sides) -> None:
        self._products = []
        inputs_and_pixels = (1, 0), (1 if sides.alone else 3, 2)  # their axes, on each side
        for matrix, batch, axes in zip(matrices, sides.batches, inputs_and_pixels, strict=True):
            if matrix is not None:
                before = np.ascontiguousarray(np.moveaxis(k, axes, (0, 1)))
                k = np.moveaxis(batch.times(matrix, before), (0, 1), axes)
                self._products.append((matrix, batch, axes, before))
        self.result = np.ascontiguousarray(k)

    def undone(self, gradient: Array) -> Sequence[Array | None]:
        for matrix, batch, axes, before in reversed(self._products):
            after = np.ascontiguousarray(np.moveaxis(gradient, axes, (0, 1)))
            gradient = np.moveaxis(batch.undo_times(matrix, before, after), (0, 1), axes)
        return np.ascontiguousarray(gradient), None


def added(first: Array | None, second: Array | None) -> Array | None:
    """The sum of two gradients, of which None is 0."""
    if first is None or second is None:
        return second if first is None else first
    return np.asarray(first + second)


def _call(formula: Formula, operation: Operation, read: list[Any], seed: Any = None) -> Any:
    compiled = _compiled(formula)
    return compiled(*read, seed, *(operation.constants[name] for name in constants(formula)))


@functools.cache
def _compiled(formula: Formula) -> Callable[..., Any]:
    return array_code.function(
        formula, ("k12", "other", "left", "right", "seed", *constants(formula))
    )

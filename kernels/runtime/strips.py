"""Some inputs as one side of a sheet, with all that each instruction needs to know of them."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from widelimit.kernels.backends.machine import Machine, Margin, Sparse
from widelimit.kernels.compiler import sheets
from widelimit.kernels.compiler.sheets import Instruction, Run
from widelimit.kernels.model.primitives import Filter, Neighbours, Softmax, Value
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing, Moment
from widelimit.kernels.recursion.readings import Reading
from widelimit.kernels.runtime.dense_variances import Prepared
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import array_code

LEFT, RIGHT = range(2)


@dataclass(frozen=True)
class Piece:
    """Consecutive inputs of a batch that has met itself."""

    prepared: Prepared
    part: slice

    @property
    def count(self) -> int:
        return int(self.part.stop - self.part.start)

    def shape(self, value: Value) -> tuple[int, ...]:
        return self.prepared.batch.shapes[value]

    def pixels(self, value: Value) -> int:
        return math.prod(self.shape(value))

    def moment(self, moment: Moment) -> Any:
        found: Any = self.prepared.batch.moments[moment]
        is_of_graphs: bool = sparse.issparse(found)
        if not is_of_graphs:
            return found[self.part]
        nodes = found.shape[0] // len(self.prepared.batch.x)
        own = slice(self.part.start * nodes, self.part.stop * nodes)
        return found[own, own]

    def at_rows(self, values: Array) -> Array:
        """Its part of what the batch has for each row of the kernel."""
        return values.reshape(len(self.prepared.batch.x), -1)[self.part].ravel()


class Strip:
    """The pieces' inputs, one after another, on the machine.

    Attributes:
        rows: Of the kernel.
        diagonal: At those rows.
        numbers: Of its inputs.
        size: The pixels of all its inputs.
        steps: How many times a stepwise program's body runs for the longest of them.
    """

    def __init__(self, pieces: Sequence[Piece], machine: Machine) -> None:
        self._pieces = pieces
        self._machine = machine
        self.rows = np.concatenate([each.at_rows(each.prepared.rows) for each in pieces])
        self.diagonal = np.concatenate([each.at_rows(each.prepared.diagonal) for each in pieces])
        self.numbers = np.concatenate([each.prepared.batch.numbers[each.part] for each in pieces])
        self._lengths = np.concatenate(
            [np.full(each.count, each.prepared.batch.x.shape[1]) for each in pieces]
        )
        self.size = sum(
            each.count * math.prod(each.prepared.batch.x.shape[1:-1]) for each in pieces
        )
        self.steps = int(self._lengths.max())
        self._known: dict[tuple[Instruction | Run, int], Any] = {}

    def __getitem__(self, instruction_and_side: tuple[Instruction | Run, int]) -> Any:
        """For an instruction of a body, that is a list: for the last step, the one before, ..."""
        return self._known[instruction_and_side]

    def prepare(self, program: sheets.SheetProgram, sides: Sequence[int]) -> None:
        """Find what the program needs, if the strip is on those sides."""
        ends = np.cumsum(self._lengths) - 1
        for instruction in (*program.body, *program.head):
            tables = functools.cache(self._table)  # the steps of a series share one
            for side in sides:
                found = self._on_host(instruction, side, tables)
                if instruction not in program.body:
                    self._known[instruction, side] = self._moved(instruction, side, found)
                    continue
                # A sequence that has not yet begun stays at its first step.
                pixels = (ends - np.minimum(back, self._lengths - 1) for back in range(self.steps))
                self._known[instruction, side] = [
                    self._moved(instruction, side, found, at) for at in pixels
                ]

    def _on_host(self, instruction: Instruction | Run, side: int, tables: Any) -> Any:
        if isinstance(instruction, Run):
            value = instruction.values[side]
            positions = self._positions(value)
            terms = [np.empty((0, len(positions))), *self._terms(instruction, side, tables)]
            return Margin(np.concatenate(terms), positions > 0)
        if isinstance(instruction, sheets.InnerProducts):
            inputs = (each.prepared.batch.x[each.part] for each in self._pieces)
            return np.concatenate([x.reshape(-1, x.shape[-1]) for x in inputs])
        if isinstance(instruction, sheets.TwoFunctions):
            return self._moment(instruction.equation.moments[side])
        return self._matrices(instruction.equation, side)

    def _moved(
        self, instruction: Instruction | Run, side: int, found: Any, at: Array | slice = slice(None)
    ) -> Any:
        """To the machine, for the pixels `at`."""
        xp = self._machine.xp
        if isinstance(found, Margin):
            terms = self._machine.terms(found.terms[:, at], left=side == LEFT)
            return Margin(terms, xp.asarray(found.has_earlier[at]))
        if isinstance(found, Sparse):
            starts, columns, weights = map(xp.asarray, found[:3])
            return Sparse(starts, columns, weights, found.matrices)
        if isinstance(instruction, sheets.PixelSum):
            return [*map(xp.asarray, found)]
        return xp.asarray(found[at])

    # For entrywise steps

    def _positions(self, value: Value) -> Array:
        """The number of each pixel within its input."""
        return np.concatenate(
            [np.tile(np.arange(each.pixels(value)), each.count) for each in self._pieces]
        )

    def _moment(self, moment: Moment | None) -> Array:
        assert moment is not None
        return np.concatenate([each.moment(moment).ravel() for each in self._pieces])

    def _table(self, table: Any, moment: Moment) -> Any:
        return table(self._moment(moment))

    def _terms(self, run: Run, side: int, tables: Any) -> Iterator[Array]:
        value = run.values[side]
        positions = self._positions(value)
        counts = np.concatenate([np.full(each.count, each.pixels(value)) for each in self._pieces])
        numbers = np.repeat(self.numbers, counts)
        for equation, step, _ in run.steps:
            moment = equation.moments[side]
            if step.table:
                yield tables(step.table, moment)[step.rows.start : step.rows.stop]
            elif step.terms:
                values = np.ones(len(positions)) if moment is None else self._moment(moment)
                # Two values have no unit in common.
                inputs = numbers if equation.is_own else np.full_like(numbers, side)
                yield array_code.terms_of(step, values, positions, inputs)

    # For sums over pixels

    def _matrices(self, equation: Equation, side: int) -> Sparse | list[Array]:
        """Attention's are dense, as (inputs, pixels, pixels) for each piece."""
        assert equation.source is not None
        value = equation.source.values[side]
        reads = equation.reads
        if isinstance(reads, Mixing) and isinstance(reads[side], Softmax | Neighbours):
            moment = equation.moments[side]
            assert moment is not None
            matrices = [each.moment(moment) for each in self._pieces]
            if isinstance(reads[side], Softmax):
                return matrices
            return _as_sparse(sparse.block_diag(matrices, format="csr"), 1)

        readings = [_reading(equation, side, each.shape(value)) for each in self._pieces]
        if isinstance(reads, Mixing):
            return _as_sparse(self._for_all_inputs(readings, value), 1)
        # The two pixels of a pair move together, so each position is a product of its own.
        count = readings[0].sources.shape[1]
        at_positions = [
            self._for_all_inputs([each.at_position(position) for each in readings], value)
            for position in range(count)
        ]
        return _as_sparse(sparse.vstack(at_positions, format="csr"), count)

    def _for_all_inputs(self, readings: Sequence[Reading], value: Value) -> Any:
        """One sparse matrix, from each piece's reading of that value."""
        blocks = [
            sparse.kron(sparse.eye_array(piece.count), reading.matrix(piece.pixels(value)), "csr")
            for piece, reading in zip(self._pieces, readings, strict=True)
        ]
        return sparse.block_diag(blocks, format="csr")


def _reading(equation: Equation, side: int, shape: tuple[int, ...]) -> Reading:
    """The weight of a filter's or a trace's position goes to the left side."""
    reads: Any = equation.reads
    if isinstance(reads, Mixing):
        pixel_map: Any = reads[side]
        return Reading.of_map(pixel_map, shape)
    if isinstance(reads, Filter):
        sources = Reading.of_filter(reads, shape).sources
        weights = equation.constants["coefficients"]
    else:
        assert reads is Contraction.TRACE
        sources = np.arange(math.prod(shape))[None]
        weights = 1 / math.prod(shape)
    return Reading(sources, np.broadcast_to(weights if side == LEFT else 1.0, sources.shape))


def _as_sparse(matrix: Any, count: int) -> Sparse:
    indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
    return Sparse(*indices, np.asarray(matrix.data, float), count)

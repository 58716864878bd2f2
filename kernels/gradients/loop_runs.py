"""The body and the head on the compiled loops: their working memory and their rows of terms."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from widelimit.kernels.backends import packing
from widelimit.kernels.backends.numba import runner
from widelimit.kernels.backends.numba.adjoint_source import LANES_OF_A_SUM
from widelimit.kernels.compiler.graph import Graph, Node
from widelimit.kernels.compiler.plan import planes_of
from widelimit.kernels.compiler.stages import PACKED_PARTS, PLANES_IN_A_PART
from widelimit.kernels.gradients.batches import Batch
from widelimit.kernels.gradients.instructions import Instructions
from widelimit.kernels.gradients.operations import Operations
from widelimit.kernels.gradients.tables import Table
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array, slices

_DOUBLE = np.dtype(np.float64)
_BYTES_IN_A_TILE = 2**27  # of terms and their gradients
_LARGEST_TILE = 128
_LARGEST_MATRIX_TILE = 512
_VALUES_IN_A_ROW = 2**15  # of the head's terms and registers, which should stay in the cache
_WORK_IN_A_CALL = 2**29  # a fraction of a second
_WORK_IN_A_TILE = 2**32  # a few seconds, so that Ctrl-C is prompt


class _Part:
    """Instructions, and the rows of terms that they read."""

    def __init__(self, instructions: Instructions, length_of: Callable[[Node], int]) -> None:
        self._loops = runner.backward_loops()
        self._instructions = instructions
        self._listing = instructions.listing()
        spans = []
        self._row_length = 0
        for (table, _), node in instructions.tables.items():
            spans.append((node.level, table.count, self._row_length))
            self._row_length += table.count * length_of(node)
        self._spans = np.array(spans or [(0, 0, 0)], np.int64)

    def _terms(self, batch: Batch, side: int) -> list[Array]:
        tables = self._instructions.tables.items()
        return [pair[side].terms(batch, math.prod(node.shape)) for pair, node in tables]

    def _arena(self, margin: int, length: int) -> tuple[Array, Array]:
        """Its places, and its zeros. A register has a margin before it, which stays 0."""
        sums = LANES_OF_A_SUM * len(self._instructions.slopes)
        listing = self._listing
        starts = sums + (listing.places - 1) * (margin + length) + margin
        places = np.where(listing.places > 0, starts, listing.offsets)
        (arena,) = runner.aligned(1, sums + listing.registers * (margin + length), _DOUBLE)
        return places, arena

    def to_parameters(self, arena: Array, batch: Batch) -> None:
        slopes = self._instructions.slopes
        sums = arena[: LANES_OF_A_SUM * len(slopes)].reshape(-1, LANES_OF_A_SUM).sum(axis=1)
        for own, total in zip(slopes, sums.tolist(), strict=True):
            batch.in_parameters.add(own, total)


class InTerms(NamedTuple):
    """The gradients in each side's terms, and the arena that has those in the constants."""

    first: Array
    second: Array
    arena: Array


class Head(_Part):
    """Entrywise steps on matrices, such as the layers after the readout."""

    def __init__(self, instructions: Instructions) -> None:
        super().__init__(instructions, lambda _: 1)
        fits = _VALUES_IN_A_ROW // (4 * self._row_length + self._listing.registers)
        self._columns = max(fits // self._loops.BLOCK, 4) * self._loops.BLOCK
        self.tile = max(
            min(_LARGEST_MATRIX_TILE, _BYTES_IN_A_TILE // (64 * self._row_length + 1)), 1
        )

    def run(
        self, left: Batch, right: Batch, kernels: Array, cotangent: Array, *, keep: bool
    ) -> Array:
        """The gradient in `kernels`, which it overwrites. With `keep`, the batches get theirs."""
        terms = self._terms(left, 0), self._terms(right, 1)
        first, second = (
            np.concatenate([np.empty((0, len(batch))), *(table[:, 0] for table in own)])
            for batch, own in zip((left, right), terms, strict=True)
        )
        found = self.on_terms(first, second[:, None], kernels, cotangent, back=True)
        if keep:
            self.to_parameters(found.arena, left)
            for side, (batch, gradient) in enumerate(((left, found.first), (right, found.second))):
                for (table, rows), own in zip(self.tables(side), terms[side], strict=True):
                    table.pull_back(batch, own, gradient[rows].reshape(own.shape))
        return kernels

    def tables(self, side: int) -> list[tuple[Table, slice]]:
        """Those of one side, each with its place among all the terms."""
        tables = zip(self._instructions.tables, self._spans.tolist(), strict=False)
        return [(pair[side], slice(start, start + count)) for pair, (_, count, start) in tables]

    def on_terms(
        self, first: Array, second: Array, kernels: Array, cotangent: Array, *, back: bool
    ) -> InTerms:
        """It overwrites `kernels` with their gradients, or if not `back`, `cotangent` with values.

        `first` is (terms, rows), and `second` is (terms, bands of rows, columns).
        """
        count, bands, length = second.shape
        instructions = self._listing.instructions
        if not back:
            instructions = instructions[: self._instructions.forward_count]
        in_first, in_second = np.zeros(first.shape), np.empty(second.shape)
        rows = np.ascontiguousarray([first.T, in_first.T])
        columns = min(self._columns, length + -length % self._loops.BLOCK)
        places, arena = self._arena(0, columns)
        for part in slices(0, length, columns):
            width = part.stop - part.start
            memory = runner.aligned((bands + 1) * 2 * count, columns, _DOUBLE)
            memory = memory.reshape(bands + 1, 2, count, columns)
            by_term, spread = memory[:-1], memory[-1]
            by_term[:, 0, :, :width] = second[:, :, part].swapaxes(0, 1)
            some, ends = (np.ascontiguousarray(each[..., part]) for each in (kernels, cotangent))
            self._loops.run_head(
                *(instructions, self._listing.constants, places, self._spans),
                *(some, ends, rows, by_term, np.empty(2, np.int64), spread, arena),
            )
            if back:
                kernels[:, :, part] = some
                in_first += rows[1].T
                in_second[:, :, part] = by_term[:, 1, :, :width].swapaxes(0, 1)
            else:
                cotangent[:, part] = ends
        return InTerms(in_first, in_second, arena)


def head_of(equation: Equation, operations: Operations) -> Head:
    """The operations of an equation with one operand."""
    source = Node(label=equation.label, values=equation.values, rule=equation.rule)
    node = replace(source, source=source)
    return Head(Instructions([node], lambda _: operations, [source], [node]))


class Body(_Part):
    """From the input to the readout, a plane at a time."""

    def __init__(self, instructions: Instructions, graph: Graph) -> None:
        super().__init__(instructions, lambda node: 1 + math.prod(node.shape))
        self._planes = planes_of(graph, graph.body)
        openers = [node for node in graph.body if node.windows or node.source is None]
        self._shapes = np.array([node.shape for node in openers], np.int64)
        self._parents = np.array(
            [
                (
                    node.source.level if node.source else 0,
                    math.prod(w.positions for w in node.windows),
                )
                for node in openers
            ],
            np.int64,
        )
        self._pack = functools.lru_cache(PACKED_PARTS)(packing.pack)

        slots = np.array(self._planes.most_slots) + self._loops.BLOCK
        self._work = int(slots[self._listing.instructions[:, self._loops.LEVEL]].sum())
        terms = int(slots[self._spans[:, 0]] @ self._spans[:, 1])
        self._work += terms
        size = 2 * 8 * (2 * terms + 4 * self._row_length)  # for one input on each side
        needed = hardware.cores() * (size + 8 * self._listing.registers * 2 * int(slots.max()))
        if needed > hardware.FEW_BYTES:
            hardware.require_memory(needed, "the gradient of one pair", "Use smaller inputs")
        pairs = _WORK_IN_A_TILE // (self._work * self._planes.count)
        self.tile = max(min(_BYTES_IN_A_TILE // size, math.isqrt(pairs), _LARGEST_TILE), 1)

    def run(self, left: Batch, right: Batch, pairs: Array, seeds: Array | None) -> Array:
        """The readouts of those pairs. With their `seeds`, the batches get their gradients."""
        terms = self._terms(left, 0), self._terms(right, 1)
        rows = [np.zeros((2, len(batch), self._row_length)) for batch in (left, right)]
        for own, row in zip(terms, rows, strict=True):
            for table, place in zip(own, self._in_rows(row[0]), strict=True):
                place[:] = table
        totals = np.zeros((self._instructions.result_count, pairs.shape[1]))
        planes = iter(self._planes)
        while some := tuple(itertools.islice(planes, PLANES_IN_A_PART)):
            self._run_planes(self._pack(some), left, rows, pairs, seeds, totals)
        if seeds is not None:
            for side, batch in enumerate((left, right)):
                found = zip(terms[side], self._in_rows(rows[side][1]), strict=True)
                for pair, (table, gradient) in zip(self._instructions.tables, found, strict=True):
                    pair[side].pull_back(batch, table, gradient)
        return totals

    def _in_rows(self, rows: Array) -> list[Array]:
        """A view (terms, pixels, inputs) for each table. In a row, a zero precedes each term."""
        views = []
        for level, count, start in self._spans.tolist():
            length = 1 + int(self._shapes[level].prod())
            table = rows[:, start : start + count * length].reshape(len(rows), count, length)
            views.append(table[:, :, 1:].transpose(1, 2, 0))
        return views

    def _run_planes(
        self,
        packed: tuple[Array, Array],
        batch: Batch,
        rows: list[Array],
        pairs: Array,
        seeds: Array | None,
        totals: Array,
    ) -> None:
        block = self._loops.BLOCK
        planes, data = packed
        slots = (packing.most_slots(planes) // block + 2) * block
        longest, levels = int(slots.max()), len(slots)
        places, arena = self._arena(margin=longest, length=longest + 3 * block)
        term_slots = int(slots[self._spans[:, 0]] @ self._spans[:, 1])
        working_memory = (
            np.empty((levels, 4, longest + block), np.uint32),
            np.empty((levels, 5, 2 * longest), np.uint32),
            np.empty((3, levels, max(self._parents[:, 1].max(), 2)), np.int64),
            np.zeros((levels, 5), np.int64),
            np.zeros(len(self._spans) + 1, np.int64),
            *(
                runner.aligned(2 * side.shape[1], term_slots, _DOUBLE, np.empty).reshape(
                    2, -1, term_slots
                )
                for side in rows
            ),
            arena,
        )
        instructions = self._listing.instructions
        if seeds is None:
            instructions = instructions[: self._instructions.forward_count]
        given = totals if seeds is None else np.ascontiguousarray(seeds)
        for some in slices(
            0, len(planes), max(_WORK_IN_A_CALL // (self._work * pairs.shape[1]), 1)
        ):
            self._loops.run_body(
                *(instructions, self._listing.constants, places, self._spans),
                *(self._shapes, self._parents, planes[some], data),
                *(*rows, pairs, given, totals, *working_memory),
            )
        self.to_parameters(arena, batch)

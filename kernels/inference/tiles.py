"""A kernel matrix as tiles, each read from a store, or computed here or on a cluster."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.costs import Costs
from widelimit.kernels.inference.store import AGAINST, KERNEL, Folder, Store, fingerprint
from widelimit.kernels.model.inputs import shapes_of
from widelimit.kernels.runtime.covariance import Covariance, InputRange, TileSource
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress, Report

LARGEST_TILE = 2048  # rows, unless one input has more
_WORK_IN_A_TILE = 2**36  # about a minute of one core, which is what an interruption can lose


@dataclass(frozen=True)
class Resources:
    """Where tiles are kept and computed."""

    store: Folder | None = None
    scheduler: Scheduler = None
    threads: int | None = None
    progress: bool = True


class Strip(NamedTuple):
    """Consecutive inputs, their rows in the matrix, and where a store keeps those rows.

    A store's chunks have one size. So if a strip is shorter than that, a gap follows it there.
    """

    inputs: slice
    rows: slice
    stored: slice


Place = tuple[Strip, Strip]


def length(span: slice) -> int:
    """How many indices a slice with a start and a stop has."""
    return int(span.stop - span.start)


def described(inputs: int, rows: int) -> str:
    """What a kernel's rows are, for a message."""
    whole = "1 input" if inputs == 1 else f"{inputs:,} inputs"
    return whole if rows == inputs else f"{rows:,} pixels of {whole}"


def strips(row_counts: Array, size: int) -> list[Strip]:
    """The inputs in order, as many at a time as have `size` rows, and one at least."""
    first_rows = np.concatenate([[0], np.cumsum(row_counts)])
    found: list[Strip] = []
    start = 0
    while start < len(row_counts):
        fitting = int(np.searchsorted(first_rows, first_rows[start] + size, side="right")) - 1
        stop = max(fitting, start + 1)
        rows = slice(int(first_rows[start]), int(first_rows[stop]))
        chunk = len(found) * size
        found.append(Strip(slice(start, stop), rows, slice(chunk, chunk + length(rows))))
        start = stop
    return found


class Tiles:
    """K(left, right). Of a symmetric matrix, only the tiles on and below the diagonal exist.

    A tile holds whole inputs and depends on them alone, so it has the same bits whenever it is
    computed.

    Attributes:
        shape: Of the matrix, in rows. After `only`, of the part that is left.
        size: The most rows on a tile's side.
        costs: Of the inputs on the left, and of those on the right.
    """

    def __init__(
        self,
        covariance: TileSource,
        left: InputRange,
        right: InputRange,
        resources: Resources,
        store: Store | None,
        name: str = KERNEL,
    ) -> None:
        self.covariance = covariance
        self.left = left
        self.right = right
        self.resources = resources
        self.symmetric = left is right

        shapes = sorted(shapes_of(left.x, right.x), key=math.prod)
        covariance.require_comparable(shapes)
        counts = [covariance.row_counts(side.x) for side in (left, right)]
        most_rows = max(int(side.max()) for side in counts)
        self.shape = int(counts[0].sum()), int(counts[1].sum())
        self._kept: tuple[Array | None, Array | None] = None, None

        self.costs = Costs.of(covariance, shapes, left.x, right.x)
        self.size = self._affordable_size(counts, most_rows, are_alike=len(shapes) == 1)

        def stored_shape(size: int) -> tuple[int, ...]:
            return tuple(strips(side, size)[-1].stored.stop for side in counts)

        self.stored = None
        if store is not None:
            self.stored = store.matrix(name, stored_shape, self.size, covariance.dtype)
            self.size = self.stored.tile
        self._strips = [strips(side, self.size) for side in counts]

    def _affordable_size(self, counts: list[Array], most_rows: int, *, are_alike: bool) -> int:
        """A power of 2 of the largest inputs, and more where smaller ones lie among them."""
        largest = most_rows * max(LARGEST_TILE // most_rows, 1)
        if any(costs.alone.any() for costs in self.costs):  # small tiles would repeat that work
            return largest
        budget = math.sqrt(_WORK_IN_A_TILE)  # for one side

        def is_affordable(size: int) -> bool:
            return all(
                costs.in_pairs[strip.inputs].sum() <= budget
                for costs, side in zip(self.costs, counts, strict=True)
                for strip in strips(side, size)
            )

        dearest = max(float(costs.in_pairs.max()) for costs in self.costs)
        size = most_rows << (max(int(budget / dearest), 1).bit_length() - 1)
        while not are_alike and size < largest and is_affordable(2 * size):
            size *= 2
        return min(size, largest)

    @classmethod
    def of(
        cls, covariance: TileSource, x1: Array, x2: Array | None, resources: Resources
    ) -> "Tiles":
        """K(x1, x2), or the symmetric K(x1, x1), in the store that `resources` names."""
        left = InputRange(x1)
        right = left if x2 is None else InputRange(x2, len(x1))
        tiles = cls(covariance, left, right, resources, None)  # refuses before anything is written
        if resources.store is None:
            return tiles
        if not isinstance(covariance, Covariance):
            raise InputError(
                "a store cannot tell whether a kernel that you computed is the one that it holds; "
                "leave it out"
            )
        return cls(covariance, left, right, resources, Store(resources.store, covariance, x1, x2))

    def only(self, rows: Array | None, columns: Array | None) -> "Tiles":
        """The part of the whole matrix on these rising indices. None stands for all.

        Tiles are still computed and stored whole, since a row depends on all of its input.
        """
        part = copy.copy(self)
        part._kept = rows, columns
        height, width = (side[-1].rows.stop for side in self._strips)
        part.shape = (
            height if rows is None else len(rows),
            width if columns is None else len(columns),
        )
        return part

    @property
    def is_triangle(self) -> bool:
        """Whether `each` leaves out the tiles above the diagonal, which mirror those below."""
        return self.symmetric and self._kept[0] is self._kept[1]

    def against(self, x: Array) -> "Tiles":
        """K(x, these inputs), on this matrix's columns. The store keeps it beside this matrix."""
        left = InputRange(x, len(self.right.x))
        if self.stored is None:
            whole = Tiles(self.covariance, left, self.right, self.resources, None)
        else:
            store = self.stored.store
            name = f"{AGAINST}{fingerprint(x)[:32]}"
            whole = Tiles(self.covariance, left, self.right, self.resources, store, name)
        return whole.only(None, self._kept[1])

    def dearest_side(self) -> InputRange:
        """The inputs on the right that a tile spends the most on."""
        costs = self.costs[1].in_pairs
        sides = (strip.inputs for strip in self._strips[1])
        return self.right.part(max(sides, key=lambda inputs: costs[inputs].sum()))

    def left_diagonal(self) -> Array:
        """The diagonal of K(left, left), in float64."""
        with hardware.using(self.resources.threads):
            return self.covariance.diagonal(self.left, self.resources.progress).astype(float)

    def left_with_itself(self) -> Array:
        """K(left, left), in float64. No store keeps it."""
        own = Tiles(self.covariance, self.left, self.left, self.resources, None)
        return own.assemble(np.empty(own.shape))

    def places(self) -> Iterator[Place]:
        """The two strips that cross at each tile that is needed, row by row."""
        for down, across in itertools.product(*self._strips):
            if self.symmetric and across.rows.start > down.rows.start:
                continue
            if self._is_needed(down, across) or (self.symmetric and self._is_needed(across, down)):
                yield down, across

    def _is_needed(self, down: Strip, across: Strip) -> bool:
        rows, columns = self._kept
        return bool(length(_among(rows, down.rows)) and length(_among(columns, across.rows)))

    def _kept_of(self, down: Strip, across: Strip, values: Array) -> tuple[slice, slice, Array]:
        """What `only` leaves of a tile, after its rows and columns in the matrix that is left."""
        kept_rows, kept_columns = self._kept
        rows = _among(kept_rows, down.rows)
        columns = _among(kept_columns, across.rows)
        if kept_rows is not None:
            values = values[kept_rows[rows] - down.rows.start]
        if kept_columns is not None:
            values = values[:, kept_columns[columns] - across.rows.start]
        return rows, columns, values

    def missing(self) -> list[Place]:
        """The places of the tiles that have to be computed."""
        if self.stored is None:
            return list(self.places())
        return [
            (down, across)
            for down, across in self.places()
            if not self.stored.has(down.stored, across.stored)
        ]

    def pairs(self, place: Place) -> int:
        """How many pairs of inputs a tile computes."""
        down, across = place
        height = length(down.inputs)
        if self.symmetric and down == across:
            return height * (height + 1) // 2
        return height * length(across.inputs)

    def work_in(self, place: Place) -> float:
        """A tile's cost, in the units of `TileSource.work`."""
        left, right = self.costs
        down, across = (strip.inputs for strip in place)
        a_pair = left.in_pairs[down].mean() * right.in_pairs[across].mean()
        return float(
            self.pairs(place) * a_pair + left.alone[down].sum() + right.alone[across].sum()
        )

    def each(
        self, text: str | None, report: Report | None = None
    ) -> Iterator[tuple[slice, slice, Array]]:
        """Every tile after its rows and columns. `text` names the progress bar, if there is one."""
        missing = self.missing()
        missing_starts = {(down.rows.start, across.rows.start) for down, across in missing}
        total = max(sum(map(self.work_in, missing)), 1)
        show = self.resources.progress and text is not None
        with Progress(text or "", total, show=show, report=report) as bar:
            fresh = self._computed(missing, bar)
            for down, across in self.places():
                values: Array | None
                if self.stored is None or (down.rows.start, across.rows.start) in missing_starts:
                    values = next(fresh)
                else:
                    values = self.stored.read(down.stored, across.stored)
                if values is None:  # it was damaged
                    (values,) = self._computed([(down, across)], bar)
                if self._is_needed(down, across):
                    yield self._kept_of(down, across, values)
                has_mirror = self.symmetric and not self.is_triangle and down != across
                if has_mirror and self._is_needed(across, down):
                    yield self._kept_of(across, down, values.T)
            next(fresh, None)  # lets it close its client

    def _computed(self, places: list[Place], bar: Progress) -> Iterator[Array]:
        covariance = self.covariance
        scheduler = self.resources.scheduler
        tasks = (
            (self.left.part(down.inputs), self.right.part(across.inputs), part)
            for down, across in places
            for part in range(covariance.parts)
        )
        if places and scheduler is not None:
            covariance.warn_of_errors([self.left] if self.symmetric else [self.left, self.right])
        remote = cluster.in_order(scheduler, covariance.block, tasks)

        def one_part(work: float) -> Array:
            if scheduler is None:
                with hardware.using(self.resources.threads):
                    return covariance.block(*next(tasks), lambda done: bar.advance(done * work))
            values = next(remote)
            bar.advance(work)
            return values

        for down, across in places:
            share = self.work_in((down, across)) / covariance.parts
            values = one_part(share)
            for _ in range(1, covariance.parts):
                values = values + one_part(share)
            values = values.astype(covariance.dtype, copy=False)
            if self.stored:
                self.stored.write(down.stored, across.stored, values)
            yield values

    @property
    def nbytes(self) -> int:
        """Of the whole matrix."""
        return int(math.prod(self.shape) * np.dtype(self.covariance.dtype).itemsize)

    def assemble(self, out: Array | None = None, report: Report | None = None) -> Array:
        """The whole matrix, in `out` if that is given."""
        if out is None:
            require_room_for_kernel(self.shape, self.covariance, "Use float32, or fewer inputs")
            out = np.empty(self.shape, self.covariance.dtype)
        for rows, columns, values in self.each("kernel", report):
            out[rows, columns] = values
            if self.is_triangle and rows != columns:
                out[columns, rows] = values.T
        return out


def _among(kept: Array | None, span: slice) -> slice:
    """The places, among these rising indices, of those that lie in the span."""
    if kept is None:
        return span
    return slice(*np.searchsorted(kept, [span.start, span.stop]).tolist())


def require_room_for_kernel(shape: tuple[int, int], covariance: TileSource, advice: str) -> None:
    """Refuse a matrix that the host's memory cannot hold."""
    size = math.prod(shape) * np.dtype(covariance.dtype).itemsize
    hardware.require_memory(size, f"the {shape[0]:,} x {shape[1]:,} kernel", advice)

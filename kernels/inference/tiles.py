"""A kernel matrix as tiles, each read from a store, or computed here or on a cluster."""

import copy
import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.costs import Costs
from widelimit.kernels.inference.shared_store import shared, stored_or_returned
from widelimit.kernels.inference.store import AGAINST, KERNEL, Folder, Store, fingerprint
from widelimit.kernels.inference.strips import (
    Kept,
    Place,
    Strip,
    Tile,
    among,
    kept_of,
    length,
    strips,
)
from widelimit.kernels.model.inputs import shapes_of
from widelimit.kernels.runtime.covariance import InputRange, TileSource
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.progress import Progress, Report

LARGEST_TILE = 2048  # rows, unless one input has more
_WORK_IN_A_TILE = 2**36  # about a minute of one core, which is what an interruption can lose
_MOST_GROWTH = 4  # of a tile's side on a GPU, to half a GiB


@dataclass(frozen=True)
class Resources:
    """Where tiles are kept and computed."""

    store: Folder | None = None
    scheduler: Scheduler = None
    threads: int | None = None
    progress: bool = True


def described(inputs: int, rows: int) -> str:
    """What a kernel's rows are, for a message."""
    whole = "1 input" if inputs == 1 else f"{inputs:,} inputs"
    return whole if rows == inputs else f"{rows:,} pixels of {whole}"


class Tiles:
    """K(left, right). Of a symmetric matrix, only the tiles on and below the diagonal exist.

    A tile holds whole inputs and depends on them alone, so it has the same bits whenever it is
    computed.

    Attributes:
        shape: Of the matrix, in rows. After `only`, of the part that is left.
        size: The most rows on a tile's side.
        costs: Of the inputs on the left, and of those on the right.
        kept: The rows and the columns that `only` has left.
    """

    def __init__(
        self,
        covariance: TileSource,
        left: InputRange,
        right: InputRange,
        resources: Resources,
        store: Store | None,
        name: str = KERNEL,
        size: int | None = None,
    ) -> None:
        self.covariance = covariance
        self.left = left
        self.right = right
        self.resources = resources
        self.symmetric = left is right

        self.costs = _checked_costs(covariance, left.x, right.x)
        counts = [covariance.row_counts(side.x) for side in (left, right)]
        self.shape = int(counts[0].sum()), int(counts[1].sum())
        self.kept: Kept = None, None

        self.size = size or self._affordable_size(counts, shares=1)
        is_settled = size or (store is not None and store.has(name))
        if not is_settled and self.size < max(self.shape):
            self.size = self._affordable_size(counts, self._shares())

        def stored_shape(size: int) -> tuple[int, ...]:
            return tuple(strips(side, size)[-1].stored.stop for side in counts)

        self.stored = None
        if store is not None:
            self.stored = store.matrix(name, stored_shape, self.size, covariance.dtype)
            self.size = self.stored.tile
        self._strips = [strips(side, self.size) for side in counts]

    def _shares(self) -> int:
        """How many times more than a core the least device that computes the tiles is given."""
        scheduler = self.resources.scheduler
        if scheduler is None:
            return self.covariance.device_shares()
        return min(cluster.from_each_worker(scheduler, self.covariance.device_shares), default=1)

    def _longest_side(self, shares: int) -> int:
        """On a GPU it doubles, while a tile stays within 1/32 of the GPU's free memory."""
        side = LARGEST_TILE
        for growth in (2, _MOST_GROWTH):
            longer = growth * LARGEST_TILE
            on_the_host = 8 * longer * (4 * longer + self.shape[1])  # copies, and a row of tiles
            if growth**2 <= 2 * shares and on_the_host <= hardware.free_memory() // 4:
                side = longer
        return side

    def _affordable_size(self, counts: list[Array], shares: int) -> int:
        """A power of 2 of the largest inputs, and more where smaller ones lie among them."""
        most_rows = max(int(side.max()) for side in counts)
        are_alike = len(shapes_of(self.left.x, self.right.x)) == 1
        largest = most_rows * max(self._longest_side(shares) // most_rows, 1)
        if any(costs.alone.any() for costs in self.costs):  # small tiles would repeat that work
            return largest
        budget = math.sqrt(shares * _WORK_IN_A_TILE)  # for one side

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
        store = None
        if resources.store is not None:
            _checked_costs(covariance, left.x, right.x)  # refuses before anything is written
            store = Store.of(resources.store, covariance, x1, x2)
        return cls(covariance, left, right, resources, store)

    def only(self, rows: Array | None, columns: Array | None) -> "Tiles":
        """The part of the whole matrix on these rising indices. None stands for all.

        Tiles are still computed and stored whole, since a row depends on all of its input.
        """
        part = copy.copy(self)
        part.kept = rows, columns
        height, width = (side[-1].rows.stop for side in self._strips)
        part.shape = (
            height if rows is None else len(rows),
            width if columns is None else len(columns),
        )
        return part

    @property
    def is_triangle(self) -> bool:
        """Whether `each` leaves out the tiles above the diagonal, which mirror those below."""
        return self.symmetric and self.kept[0] is self.kept[1]

    def against(self, x: Array) -> "Tiles":
        """K(x, these inputs), on this matrix's columns. The store keeps it beside this matrix."""
        left = InputRange(x, len(self.right.x))
        if self.stored is None:
            whole = Tiles(self.covariance, left, self.right, self.resources, None)
        else:
            store = self.stored.store
            name = f"{AGAINST}{fingerprint(x)[:32]}"
            whole = Tiles(self.covariance, left, self.right, self.resources, store, name)
        return whole.only(None, self.kept[1])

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
        rows, columns = self.kept
        return bool(length(among(rows, down.rows)) and length(among(columns, across.rows)))

    def _kept_of(self, down: Strip, across: Strip, values: Array) -> Tile:
        return kept_of(self.kept, down, across, values)

    def missing(self, places: list[Place] | None = None) -> list[Place]:
        """The places of the tiles that have to be computed, among these or among all."""
        return [
            (down, across)
            for down, across in places or self.places()
            if self.stored is None or not self.stored.has(down.stored, across.stored)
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

    def minutes(self) -> float:
        """Roughly how long all the tiles take one core."""
        return sum(map(self.work_in, self.places())) / _WORK_IN_A_TILE

    def each(
        self, text: str | None, report: Report | None = None, places: list[Place] | None = None
    ) -> Iterator[Tile]:
        """Every tile, or those at `places`. `text` names the progress bar, if there is one."""
        missing = self.missing(places)
        missing_starts = {(down.rows.start, across.rows.start) for down, across in missing}
        with self._bar(text, missing, report) as bar, closing(self._fresh(missing, bar)) as fresh:
            for down, across in places or self.places():
                values = None
                if (down.rows.start, across.rows.start) in missing_starts:
                    values = next(fresh)
                if values is None and self.stored is not None:
                    values = self.stored.read(down.stored, across.stored)
                if values is None:  # it was damaged
                    (values,) = self._computed([(down, across)], bar)
                if self._is_needed(down, across):
                    yield self._kept_of(down, across, values)
                has_mirror = self.symmetric and not self.is_triangle and down != across
                if has_mirror and self._is_needed(across, down):
                    yield self._kept_of(across, down, values.T)

    def store_missing(self, text: str | None) -> None:
        """Complete the store, and read nothing from it."""
        missing = self.missing()
        with self._bar(text, missing) as bar:
            for _ in self._fresh(missing, bar):
                pass

    def _bar(self, text: str | None, places: list[Place], report: Report | None = None) -> Progress:
        total = max(sum(map(self.work_in, places)), 1)
        show = self.resources.progress and text is not None
        return Progress(text or "", total, show=show, report=report)

    def _fresh(self, places: list[Place], bar: Progress) -> Generator[Array | None, None, None]:
        """Compute and store these tiles. None stands for one that a worker has stored itself."""
        scheduler = self.resources.scheduler
        stored = self.stored
        if not places or scheduler is None or stored is None:
            yield from self._computed(places, bar)
            return
        with cluster.connected(scheduler) as client, shared(stored) as matrix:
            if self.covariance.parts > 1 and len(places) < cluster.threads(client):
                yield from self._computed(places, bar)  # only their parts keep the workers busy
                return
            self._warn_for_workers()
            tasks = (
                (matrix, (down.stored, across.stored), self.covariance, *self._sides(down, across))
                for down, across in places
            )
            results = cluster.in_order(client, stored_or_returned, tasks)
            for (down, across), values in zip(places, results, strict=True):
                if values is not None:
                    stored.write(down.stored, across.stored, values)
                    matrix.renew()
                bar.advance(self.work_in((down, across)))
                yield values

    def _sides(self, down: Strip, across: Strip) -> tuple[InputRange, InputRange]:
        return self.left.part(down.inputs), self.right.part(across.inputs)

    def _warn_for_workers(self) -> None:
        self.covariance.warn_of_errors([self.left] if self.symmetric else [self.left, self.right])

    def _computed(self, places: list[Place], bar: Progress) -> Iterator[Array]:
        covariance = self.covariance
        scheduler = self.resources.scheduler
        tasks = (
            (*self._sides(*place), part) for place in places for part in range(covariance.parts)
        )
        if places and scheduler is not None:
            self._warn_for_workers()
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


def _checked_costs(covariance: TileSource, x1: Array, x2: Array) -> tuple[Costs, ...]:
    """Of each side. Inputs that have no kernel together are refused."""
    shapes = sorted(shapes_of(x1, x2), key=math.prod)
    covariance.require_comparable(shapes)
    return Costs.of(covariance, shapes, x1, x2)


def require_room_for_kernel(shape: tuple[int, int], covariance: TileSource, advice: str) -> None:
    """Refuse a matrix that the host's memory cannot hold."""
    size = math.prod(shape) * np.dtype(covariance.dtype).itemsize
    hardware.require_memory(size, f"the {shape[0]:,} x {shape[1]:,} kernel", advice)

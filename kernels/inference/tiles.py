"""A kernel matrix as tiles, each read from a store, or computed here or on a cluster."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.store import AGAINST, KERNEL, Folder, Store, fingerprint
from widelimit.kernels.runtime.covariance import Covariance, Rows
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.progress import Progress, Report

LARGEST_TILE = 2048
_WORK_IN_A_TILE = 2**36  # about a minute of one core, which is what an interruption can lose

Place = tuple[slice, slice]


@dataclass(frozen=True)
class Resources:
    """Where tiles are kept and computed."""

    store: Folder | None = None
    scheduler: Scheduler = None
    threads: int | None = None
    progress: bool = True


def length(span: slice) -> int:
    return int(span.stop - span.start)


class Tiles:
    """K(left, right). Of a symmetric matrix, only the tiles on and below the diagonal exist.

    A tile depends on its own inputs alone, so it has the same bits whenever it is computed.
    """

    def __init__(
        self,
        covariance: Covariance,
        left: Rows,
        right: Rows,
        resources: Resources,
        store: Store | None,
        name: str = KERNEL,
    ) -> None:
        self.covariance, self.left, self.right, self.resources = covariance, left, right, resources
        self.shape, self.symmetric = (len(left.x), len(right.x)), left is right
        self.work = covariance.work(left.x.shape[1:])
        self.input_work = covariance.input_work(left.x.shape[1:])
        # Small tiles would repeat the work on each input.
        fits = max(
            math.isqrt(int(_WORK_IN_A_TILE / self.work)), LARGEST_TILE if self.input_work else 1
        )
        self.size = min(2 ** (fits.bit_length() - 1), LARGEST_TILE)
        self.stored = store and store.matrix(name, self.shape, self.size, covariance.dtype)
        if self.stored:
            self.size = self.stored.tile

    @classmethod
    def of(
        cls, covariance: Covariance, x1: Array, x2: Array | None, resources: Resources
    ) -> "Tiles":
        left, store = Rows(x1), None
        if resources.store is not None:
            covariance.work(x1.shape[1:])  # refuses a model that does not fit, before any writing
            store = Store(resources.store, covariance, x1, x2)
        return cls(covariance, left, left if x2 is None else Rows(x2, len(x1)), resources, store)

    def against(self, x: Array) -> "Tiles":
        """K(x, these inputs). The store keeps it beside this matrix."""
        store = self.stored.store if self.stored else None
        name = f"{AGAINST}{fingerprint(x)[:32]}" if store else ""
        left = Rows(x, self.shape[1])
        return Tiles(self.covariance, left, self.right, self.resources, store, name)

    def places(self) -> Iterator[Place]:
        for rows, columns in itertools.product(*(slices(0, n, self.size) for n in self.shape)):
            if not self.symmetric or columns.start <= rows.start:
                yield rows, columns

    def missing(self) -> list[Place]:
        return [place for place in self.places() if not (self.stored and self.stored.has(*place))]

    def pairs(self, place: Place) -> int:
        height, width = map(length, place)
        on_diagonal = self.symmetric and place[0] == place[1]
        return height * (height + 1) // 2 if on_diagonal else height * width

    def work_in(self, place: Place) -> float:
        return self.pairs(place) * self.work + sum(map(length, place)) * self.input_work

    def each(
        self, text: str | None, report: Report | None = None
    ) -> Iterator[tuple[slice, slice, Array]]:
        """Every tile, row by row. `text` names the progress bar, if there is to be one."""
        missing, show = self.missing(), self.resources.progress and text is not None
        starts = {(rows.start, columns.start) for rows, columns in missing}
        with Progress(
            text or "", sum(map(self.pairs, missing)) or 1, show=show, report=report
        ) as bar:
            fresh = self._computed(missing, bar)
            for place in self.places():
                if not self.stored or (place[0].start, place[1].start) in starts:
                    values = next(fresh)
                elif (found := self.stored.read(*place)) is not None:
                    values = found
                else:
                    (values,) = self._computed([place], bar)
                yield *place, values
            next(fresh, None)  # lets it close its client

    def _computed(self, places: list[Place], bar: Progress) -> Iterator[Array]:
        covariance, scheduler = self.covariance, self.resources.scheduler
        tasks = (
            (self.left.part(rows), self.right.part(columns), part)
            for rows, columns in places
            for part in range(covariance.parts)
        )
        if places and scheduler is not None:
            covariance.warn_of_errors([self.left, self.right][self.symmetric :])
        remote = cluster.in_order(scheduler, covariance.block, tasks)

        def one_part(pairs: float) -> Array:
            if scheduler is None:
                with hardware.using(self.resources.threads):
                    return covariance.block(*next(tasks), lambda done: bar.advance(done * pairs))
            values = next(remote)
            bar.advance(pairs)
            return values

        for place in places:
            values = one_part(share := self.pairs(place) / covariance.parts)
            for _ in range(1, covariance.parts):
                values = values + one_part(share)
            values = values.astype(covariance.dtype, copy=False)
            if self.stored:
                self.stored.write(*place, values)
            yield values

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * np.dtype(self.covariance.dtype).itemsize)

    def assemble(self, out: Array | None = None, report: Report | None = None) -> Array:
        """The whole matrix, in `out` if that is given."""
        if out is None:
            hardware.require_memory(
                self.nbytes,
                f"the {self.shape[0]:,} x {self.shape[1]:,} kernel",
                "Use float32, or fewer inputs",
            )
            out = np.empty(self.shape, self.covariance.dtype)
        for rows, columns, values in self.each("kernel", report):
            out[rows, columns] = values
            if self.symmetric and rows != columns:
                out[columns, rows] = values.T
        return out

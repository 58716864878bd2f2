"""All that the inducing posterior needs of the data: sums over its rows, here or on a cluster.

With L L^T = K_mm for the inducing points, the whitened kernel is A = L^-1 K_mn. Summing K_mn K_nm
and whitening afterwards would save half of the work, but would square the condition number.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.cholesky import Triangle
from widelimit.kernels.inference.fit import least_pivot
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.inference.training_rows import TrainingRows
from widelimit.kernels.runtime.covariance import InputRange, TileSource
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress, Report

_ROUNDINGS = 8  # by which a pivot must exceed the least, for the kernel's errors to leave it sound
BLOCKS_IN_A_TASK = 32
_BYTES_IN_A_TASK = 2**27  # of inputs
_BLOCKS_OF_TILES = 16  # at a time, where workers send tiles


class Whitening(NamedTuple):
    """The pivoted Cholesky factor of K_mm, as far as its rank.

    Attributes:
        pivots: The inducing points that it rests on, in its order. To rounding error, the others
            are mixtures of these.
        factor: L.
    """

    pivots: Array
    factor: Triangle

    @classmethod
    def of(cls, kernel: Array, eps: float) -> "Whitening":
        """`kernel` is K_mm, and is overwritten. `eps` is the rounding error of its entries."""
        deviations = np.sqrt(np.abs(kernel.diagonal()))
        deviations[deviations == 0] = 1
        # As correlations, so that an input is not dropped for being small.
        kernel /= deviations
        kernel /= deviations[:, None]
        least = _ROUNDINGS * least_pivot(len(kernel), eps)
        lower, order, rank, _ = linalg.lapack.dpstrf(kernel.T, least, lower=1, overwrite_a=1)
        if rank == 0:
            raise InputError(
                "the kernel has no positive variance at any inducing point, so they say nothing. "
                "Use more of them, or give the network a bias_var"
            )
        pivots = order[:rank] - 1
        return cls(pivots, Triangle.of(np.tril(lower[:rank, :rank]) * deviations[pivots, None]))

    @property
    def ranks(self) -> Array:
        """The place of each pivot among the pivots in rising order."""
        return np.argsort(np.argsort(self.pivots))

    def whitened(self, rows: Array) -> Array:
        """A^T, for rows of the kernel against the pivots in rising order."""
        return self.factor.whiten(rows.take(self.ranks, axis=1))


class Sums(NamedTuple):
    """Over some rows n of the data, where Q = A^T A is the kernel that the inducing points see."""

    rows: Array  # how many
    products: Array  # A A^T, as a packed triangle
    projected: Array  # A y
    trace: Array  # of K
    missed: Array  # K_nn - Q_nn, where that is positive
    excess: Array  # Q_nn - K_nn, where that is; only rounding can leave any

    @classmethod
    def of(cls, whitened: Array, variances: Array, y: Array) -> "Sums":
        gaps = variances - np.einsum("ij,ij->i", whitened, whitened)
        return cls(
            rows=np.array(len(y)),
            products=Triangle.of(whitened.T @ whitened).packed(),
            projected=whitened.T @ y,
            trace=variances.sum(),
            missed=np.maximum(gaps, 0).sum(),
            excess=np.maximum(-gaps, 0).sum(),
        )

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(np.add, self, other))


class Projection(NamedTuple):
    """From rows of the data that are of no inducing input, to their sums.

    Attributes:
        covariance: The kernel.
        points: The pivots, gathered.
        whitening: Their factor.
        size: The most rows on a tile's side.
    """

    covariance: TileSource
    points: TrainingRows
    whitening: Whitening
    size: int

    def in_parts(self, data: TrainingRows, resources: Resources, bar: Progress) -> Iterator[Sums]:
        """The sums over consecutive parts of the data. The bar counts rows."""
        if not len(data.y):
            return
        if resources.scheduler is None:
            yield from self._here(data, self.size, resources, bar)
            return
        sample = self._tiles(next(data.blocks(self.size)), resources)
        fitting = min(1 / sample.minutes(), _BYTES_IN_A_TASK / sample.left.x.nbytes)
        size = self.size * max(int(min(fitting, BLOCKS_IN_A_TASK)), 1)
        with cluster.connected(resources.scheduler) as client:
            if 2 * size < len(self.points.y):  # a task's tiles are fewer bytes than its sums
                resources = replace(resources, scheduler=client)
                yield from self._here(data, _BLOCKS_OF_TILES * self.size, resources, bar)
                return
            tasks = map(self._task, data.blocks(size))
            for sums in cluster.in_order(client, self._on_a_worker, tasks, send_once=True):
                bar.advance(int(sums.rows))
                yield sums

    def _task(self, part: TrainingRows) -> tuple[TrainingRows]:
        self.covariance.warn_of_errors([*self._sides(part)])
        return (part,)

    def _on_a_worker(self, part: TrainingRows) -> Sums:
        alone = Resources(threads=1, progress=False)
        return functools.reduce(
            Sums.plus, (self._summed(block, alone, None) for block in part.blocks(self.size))
        )

    def _here(
        self, data: TrainingRows, size: int, resources: Resources, bar: Progress
    ) -> Iterator[Sums]:
        for block in data.blocks(size):
            yield self._summed(block, resources, functools.partial(_advance, bar, len(block.y)))

    def _sides(self, block: TrainingRows) -> tuple[InputRange, InputRange]:
        """With no number in common, so that under dropout they share no mask."""
        return InputRange(block.x, len(self.points.x)), InputRange(self.points.x)

    def _tiles(self, block: TrainingRows, resources: Resources) -> Tiles:
        quietly = replace(resources, progress=False)
        whole = Tiles(self.covariance, *self._sides(block), quietly, None, size=self.size)
        return whole.only(block.rows, self.points.rows)

    def _summed(self, block: TrainingRows, resources: Resources, report: Report | None) -> Sums:
        tiles = self._tiles(block, resources)
        variances = tiles.left_diagonal()[block.rows]
        cross = tiles.assemble(np.empty(tiles.shape), report)
        with hardware.algebra(resources.threads):
            return Sums.of(self.whitening.whitened(cross), variances, block.y)


def _advance(bar: Progress, rows: int, share: float) -> None:
    bar.advance(rows * share)

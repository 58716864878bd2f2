"""Solve with a matrix that is larger than memory, by one pass over its stored tiles a step."""

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from widelimit.kernels.inference.checkpoints import Checkpoint
from widelimit.kernels.inference.passes import over_tiles
from widelimit.kernels.inference.strips import Tile, among
from widelimit.kernels.inference.tiles import Tiles
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.kernels.support.progress import Progress

TOLERANCE = 1e-8
MOST_STEPS = 1000
_MOST_LANDMARKS, _LANDMARK_BYTES = 2048, 2**30
_SOLVE = "solve"


def landmarks(count: int) -> int:
    """How many of the matrix's rows the preconditioner rests on."""
    return max(min(_MOST_LANDMARKS, count // 4, _LANDMARK_BYTES // (8 * count)), 1)


def bytes_needed(count: int) -> int:
    """The preconditioner, and the copies that making it takes."""
    return 3 * 8 * count * landmarks(count)


class _Iteration(NamedTuple):
    """All that the next step needs."""

    steps: Array  # how many have been taken
    solution: Array
    residual: Array
    direction: Array
    agreement: Array  # of each residual with its preconditioned self, at the last step

    @classmethod
    def first(cls, columns: Array) -> "_Iteration":
        solution, direction = np.zeros((2, *columns.shape))
        residual = np.array(columns, float)
        return cls(np.array(0), solution, residual, direction, np.ones(columns.shape[1]))


class Stored:
    """A + shift I, for the A of a symmetric store.

    The preconditioner is A's Nystrom approximation on evenly spaced rows, with the true diagonal.
    """

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles
        count = tiles.shape[0]
        marks = np.linspace(0, count - 1, landmarks(count)).round().astype(int)
        columns = np.empty((count, len(marks)))
        self._diagonal = np.empty(count)
        for pieces in over_tiles(tiles, _landmark_columns, marks, "kernel"):
            while pieces:
                rows, which, values = pieces.pop()
                if which is None:
                    self._diagonal[rows] = values
                else:
                    columns[rows, which] = values
        sizes, directions = linalg.eigh(columns[marks])
        kept = sizes > 16 * tiles.covariance.eps * sizes[-1]
        self._low_rank = columns @ (directions[:, kept] / np.sqrt(sizes[kept]))
        self.residual = math.nan

    def diagonal(self) -> Array:
        """Of A."""
        return self._diagonal

    def shift_by(self, shift: float) -> None:
        """Set the shift, and make the preconditioner for it."""
        self._shift = shift
        low = self._low_rank
        rest = np.maximum(self._diagonal - np.einsum("ij,ij->i", low, low), 0) + shift
        # At a landmark only the shift is left, and dividing by so little would lose every digit.
        self._scale = np.maximum(rest, 1e-8 * self._diagonal.mean())[:, None] ** -0.5
        self._basis, sizes, _ = linalg.svd(low * self._scale, full_matrices=False, overwrite_a=True)
        self._shrink = (1 - 1 / (1 + sizes**2))[:, None]

    def _preconditioned(self, columns: Array) -> Array:
        scaled = self._scale * columns
        inside = self._basis @ (self._shrink * (self._basis.T @ scaled))
        return np.asarray(self._scale * (scaled - inside))

    def _times(self, columns: Array) -> Array:
        product = self._shift * columns
        for pieces in over_tiles(self._tiles, _products, columns):
            for start, values in pieces.items():
                product[start : start + len(values)] += values
        return product

    def attempt(self, columns: Array) -> Array | None:
        """The solution, or None if the matrix turns out not to be positive definite.

        The store keeps each step, so the same call goes on from the last.
        """
        exponents = column_exponents(columns)
        units = np.ldexp(columns, -exponents)  # the steps square their entries
        stored = self._tiles.stored
        labelled = self._tiles.kept[0]
        rows = np.arange(len(units)) if labelled is None else labelled
        checkpoint = Checkpoint(stored.store if stored else None, _SOLVE, units, self._shift, rows)
        solution, definite = self._iterate(units, checkpoint)
        return np.ldexp(self._checked(solution, units), exponents) if definite else None

    def _iterate(self, columns: Array, checkpoint: Checkpoint) -> tuple[Array, bool]:
        sizes = _norms(columns)
        taken, solution, residual, direction, last = checkpoint.load() or _Iteration.first(columns)
        done = 0.0
        show = self._tiles.resources.progress
        with Progress("conjugate gradients", -math.log(TOLERANCE), show=show) as bar:
            for step in range(int(taken), MOST_STEPS):
                relative = np.linalg.norm(residual, axis=0) / sizes
                active = relative > TOLERANCE
                if not active.any():
                    break
                reached = max(-math.log(relative.max()), done)
                bar.advance(reached - done)
                done = reached
                guide = np.where(active, self._preconditioned(residual), 0)
                agreement = (guide * residual).sum(axis=0)
                direction = guide + direction * (agreement / last)
                image = self._times(direction)
                curvature = np.where(active, (direction * image).sum(axis=0), 1)
                if not (curvature > 0).all():
                    return solution, False
                solution += direction * (agreement / curvature)
                residual -= image * (agreement / curvature)
                last = np.where(active, agreement, 1)
                checkpoint.save(_Iteration(np.array(step + 1), solution, residual, direction, last))
        return solution, True

    def _checked(self, solution: Array, columns: Array) -> Array:
        """The residual that the steps carry along drifts, so the true one is computed."""
        gaps = np.linalg.norm(columns - self._times(solution), axis=0) / _norms(columns)
        self.residual = float(gaps.max())
        if not self.residual <= 100 * TOLERANCE:
            advice = "More noise makes the solve easier"
            if self._tiles.covariance.dtype == np.float32:
                advice += ", and so does float64 in place of float32"
            warnings.warn(
                f"conjugate gradients stopped at a relative residual of {self.residual:.1e}, where "
                f"{TOLERANCE:.0e} is the aim. {advice}",
                AccuracyWarning,
                stacklevel=1,
            )
        return solution

    def explained(self, rows: Array, *, full: bool) -> Array:
        """rows (A + shift I)^-1 rows^T, or only its diagonal. Stopping early makes it too small."""
        exponents = column_exponents(rows.T)
        units = np.ldexp(rows.T, -exponents)
        found, _ = self._iterate(units, Checkpoint(None, _SOLVE))
        solution = np.ldexp(self._checked(found, units), exponents)
        return np.asarray(rows @ solution if full else np.einsum("ij,ji->i", rows, solution))


def _landmark_columns(
    tiles: Iterable[Tile], marks: Array
) -> list[tuple[slice, slice | None, Array]]:
    """Pieces of A[:, marks] after their rows and columns. With None, they are of A's diagonal."""
    pieces: list[tuple[slice, slice | None, Array]] = []
    for rows, others, values in tiles:
        if rows == others:
            pieces.append((rows, None, values.diagonal().copy()))
        for down, across, tile in _with_mirror(rows, others, values):
            which = among(marks, across)
            pieces.append((down, which, tile[:, marks[which] - across.start]))
    return pieces


def _products(tiles: Iterable[Tile], columns: Array) -> dict[int, Array]:
    """What these tiles add to A columns, by the first row of each piece."""
    pieces: dict[int, Array] = {}
    for rows, others, values in tiles:
        for down, across, tile in _with_mirror(rows, others, values.astype(float, copy=False)):
            pieces[down.start] = pieces.get(down.start, 0) + tile @ columns[across]
    return pieces


def _with_mirror(rows: slice, columns: slice, values: Array) -> list[Tile]:
    if rows == columns:
        return [(rows, columns, values)]
    return [(rows, columns, values), (columns, rows, values.T)]


def column_exponents(columns: Array) -> Array:
    """For each column, the power of 2 of its largest entry. Scaling by that changes no digit."""
    return np.asarray(np.frexp(np.abs(columns).max(axis=0))[1])


def _norms(columns: Array) -> Array:
    norms = np.linalg.norm(columns, axis=0)
    return np.where(norms > 0, norms, 1)

"""Solve with a matrix that is larger than memory, by one pass over its stored tiles a step."""

import math
import warnings

import numpy as np
from scipy import linalg

from widelimit.kernels.inference.tiles import Tiles
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.kernels.support.progress import Progress

TOLERANCE = 1e-8
MOST_STEPS = 1000
_MOST_LANDMARKS, _LANDMARK_BYTES = 2048, 2**30


def landmarks(count: int) -> int:
    """How many of the matrix's rows the preconditioner rests on."""
    return max(min(_MOST_LANDMARKS, count // 4, _LANDMARK_BYTES // (8 * count)), 1)


def bytes_needed(count: int) -> int:
    """The preconditioner, and the copies that making it takes."""
    return 3 * 8 * count * landmarks(count)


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
        for rows, others, values in tiles.each("kernel"):
            for down, across, tile in ((rows, others, values), (others, rows, values.T)):
                first, last = np.searchsorted(marks, [across.start, across.stop])
                columns[down, first:last] = tile[:, marks[first:last] - across.start]
            if rows == others:
                self._diagonal[rows] = values.diagonal()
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
        for rows, others, values in self._tiles.each(None):
            values = values.astype(float, copy=False)
            product[rows] += values @ columns[others]
            if rows != others:
                product[others] += values.T @ columns[rows]
        return product

    def attempt(self, columns: Array) -> Array | None:
        """The solution, or None if the matrix turns out not to be positive definite."""
        exponents = column_exponents(columns)
        units = np.ldexp(columns, -exponents)  # the steps square their entries
        solution, definite = self._iterate(units)
        return np.ldexp(self._checked(solution, units), exponents) if definite else None

    def _iterate(self, columns: Array) -> tuple[Array, bool]:
        sizes = _norms(columns)
        solution = np.zeros(columns.shape)
        residual = np.array(columns, float)
        direction = np.zeros(columns.shape)
        last = np.ones(len(sizes))  # the previous step's agreement
        done = 0.0
        show = self._tiles.resources.progress
        with Progress("conjugate gradients", -math.log(TOLERANCE), show=show) as bar:
            for _ in range(MOST_STEPS):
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
        solution = np.ldexp(self._checked(self._iterate(units)[0], units), exponents)
        return np.asarray(rows @ solution if full else np.einsum("ij,ji->i", rows, solution))


def column_exponents(columns: Array) -> Array:
    """For each column, the power of 2 of its largest entry. Scaling by that changes no digit."""
    return np.asarray(np.frexp(np.abs(columns).max(axis=0))[1])


def _norms(columns: Array) -> Array:
    norms = np.linalg.norm(columns, axis=0)
    return np.where(norms > 0, norms, 1)

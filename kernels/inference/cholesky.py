"""Cholesky's factor, in the place of the matrix's lower triangle.

The triangle is kept as panels of rows, each as long as its last row. So it takes half of the
square's memory, and no array that BLAS sees comes near 2^31 entries.
"""

import numpy as np
from scipy import linalg

from widelimit.kernels.inference.strips import length, strips
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.progress import Progress

PANEL = 512


def bytes_needed(count: int) -> int:
    """The triangle, and the copy of the panel that is being factored."""
    triangle = sum(length(span) * span.stop for span in slices(0, count, PANEL))
    return 8 * (triangle + min(PANEL, count) * count)


class Triangle:
    """A symmetric matrix A, and after `factor` the L with L L^T = A + shift I."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._spans = slices(0, count, PANEL)
        self._panels = [np.empty((length(span), span.stop)) for span in self._spans]

    @classmethod
    def of(cls, matrix: Array) -> "Triangle":
        """A copy of a whole matrix."""
        triangle = cls(len(matrix))
        everything = slice(0, len(matrix))
        triangle.put(everything, everything, matrix)
        return triangle

    def packed(self) -> Array:
        """Its values as one flat array. The sum of two such is that of their matrices."""
        return np.concatenate([panel.ravel() for panel in self._panels])

    @classmethod
    def unpacked(cls, count: int, values: Array) -> "Triangle":
        """The reverse of `packed`, for a matrix of `count` rows."""
        triangle = cls(count)
        ends = np.cumsum([panel.size for panel in triangle._panels])
        for panel, part in zip(triangle._panels, np.split(values, ends[:-1]), strict=True):
            panel[:] = part.reshape(panel.shape)
        return triangle

    def put(self, rows: slice, columns: slice, values: Array) -> None:
        """Take a tile of A. What lies above the panels is left out."""
        size = length(self._spans[0])
        for number in range(rows.start // size, -(-rows.stop // size)):
            span = self._spans[number]
            panel = self._panels[number]
            top = max(rows.start, span.start)
            bottom = min(rows.stop, span.stop)
            end = max(min(columns.stop, span.stop), columns.start)
            panel[top - span.start : bottom - span.start, columns.start : end] = values[
                top - rows.start : bottom - rows.start, : end - columns.start
            ]

    def diagonal(self) -> Array:
        """Of A, or after `factor` of L."""
        parts = zip(self._spans, self._panels, strict=True)
        return np.concatenate([panel.diagonal(span.start) for span, panel in parts])

    def factor(self, shift: float, least_pivot: float, progress: bool) -> bool:
        """Whether each squared pivot is above `least_pivot` of its diagonal entry.

        If one is not, the matrix is A again, to rounding.
        """
        with Progress("Cholesky", self.count**3, show=progress) as bar:
            for number, span in enumerate(self._spans):
                rows = self._panels[number].copy()
                corner = rows[:, span]
                before = rows[:, : span.start]
                corner[:] = np.tril(corner) + np.tril(corner, -1).T + shift * np.eye(len(rows))
                floor = least_pivot * corner.diagonal()
                with np.errstate(all="ignore"):
                    self.whiten(before)
                    schur = corner - before @ before.T
                corner[:], failed = linalg.lapack.dpotrf(schur, lower=True, clean=True)
                if failed or not (corner.diagonal() ** 2 > floor).all():
                    self._multiply_out(number, shift)
                    return False
                self._panels[number] = rows
                bar.advance(span.stop**3 - span.start**3)
        return True

    def _multiply_out(self, panels: int, shift: float) -> None:
        """Undo the first panels. From the last block back, each needs only blocks before it."""
        for number in reversed(range(panels)):
            panel = self._panels[number]
            for other in reversed(range(number + 1)):
                span = self._spans[other]
                panel[:, span] = panel[:, : span.stop] @ self._panels[other].T
            panel[:, self._spans[number]] -= shift * np.eye(len(panel))

    def whiten(self, rows: Array) -> Array:
        """Replace each row r by L^-1 r. Shorter rows use as much of L as they need."""
        for span, panel in zip(self._spans, self._panels, strict=True):
            if span.stop > rows.shape[1]:
                break
            rest = rows[:, span] - rows[:, : span.start] @ panel[:, : span.start].T
            rows[:, span] = _solved(panel[:, span], rest, transposed=False)
        return rows

    def back_substitute(self, rows: Array) -> Array:
        """Replace each row r by L^-T r."""
        for span, panel in zip(self._spans[::-1], self._panels[::-1], strict=True):
            rows[:, span] = _solved(panel[:, span], rows[:, span], transposed=True)
            rows[:, : span.start] -= rows[:, span] @ panel[:, : span.start]
        return rows

    def solve(self, columns: Array) -> Array:
        """(L L^T)^-1 columns."""
        return self.back_substitute(self.whiten(np.array(columns.T, float, order="C"))).T

    def explained(self, rows: Array, *, full: bool) -> Array:
        """rows (L L^T)^-1 rows^T, or only its diagonal. `rows` is overwritten."""
        self.whiten(rows)
        return np.asarray(rows @ rows.T if full else np.einsum("ij,ij->i", rows, rows))

    def left_out(self, weights: Array, row_counts: Array) -> Array:
        """Each input's targets, less their prediction from all the other inputs.

        For the rows I of one input, that is (B[I, I])^-1 weights[I] with B = (L L^T)^-1. With one
        row an input, it is Eq. 5.12 of Rasmussen and Williams (2006).

        Args:
            weights: B targets, with shape (rows, outputs).
            row_counts: How many rows each input has.
        """
        gaps = np.empty(weights.shape)
        for inputs, rows, _ in strips(row_counts, PANEL):
            units = np.eye(length(rows), self.count, rows.start)
            if length(rows) == length(inputs):
                gaps[rows] = weights[rows] / self.explained(units, full=False)[:, None]
                continue
            start = rows.start
            for whitened in np.split(self.whiten(units), np.cumsum(row_counts[inputs])[:-1]):
                own = slice(start, start + len(whitened))
                gaps[own] = np.linalg.solve(whitened @ whitened.T, weights[own])
                start = own.stop
        return gaps

    def log_determinant(self) -> float:
        """log det(L L^T)."""
        return float(2 * np.log(self.diagonal()).sum())


def _solved(corner: Array, rows: Array, *, transposed: bool) -> Array:
    with hardware.using(None):  # SciPy has a BLAS of its own, whose idle threads would slow NumPy's
        return np.asarray(linalg.blas.dtrsm(1.0, corner, rows.T, lower=1, trans_a=transposed).T)

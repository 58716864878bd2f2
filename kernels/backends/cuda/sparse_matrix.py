"""One of SciPy's sparse matrices, as a factor of a GPU's arrays.

cuSPARSE's products differ in their rounding from run to run. Here each sum has a fixed order.
"""

import functools
from typing import Any

import numpy as np
from scipy import sparse

from widelimit.kernels.backends.cuda.machine import summed
from widelimit.kernels.backends.machine import Sparse
from widelimit.kernels.support.arrays import Array

_LONGEST_SUM = 256  # that one thread takes. A global pooling has one row, with all the pixel pairs


def for_arrays_of(xp: Any, matrix: Any) -> Any:
    """The matrix in a form that multiplies those arrays."""
    return matrix if xp is np else SparseMatrix(xp, matrix)


class SparseMatrix:
    """It goes to the device when it is first used."""

    ndim = 2

    def __init__(self, xp: Any, on_host: Any) -> None:
        self.shape = on_host.shape
        self.nbytes = 16 * on_host.nnz + 8 * self.shape[0]
        self._xp = xp
        self._on_host = on_host

    @functools.cached_property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self._xp, self._on_host.T)

    def __matmul__(self, dense: Array) -> Array:
        dense = self._xp.ascontiguousarray(dense)
        for factor in self._factors:
            dense = summed(factor, dense, factor, moving=(True, False))
        return dense

    @functools.cached_property
    def _factors(self) -> list[Sparse]:
        """The first sums parts of rows, and each of the others sums the parts before it."""
        rows: Any = sparse.csr_array(self._on_host)
        starts, columns, weights = rows.indptr, rows.indices, rows.data
        factors = []
        while np.diff(starts).max(initial=0) > _LONGEST_SUM:
            cuts = np.union1d(starts, np.arange(0, starts[-1], _LONGEST_SUM))
            factors.append(self._on_device(cuts, columns, weights))
            starts = np.searchsorted(cuts, starts)
            columns, weights = np.arange(len(cuts) - 1), np.ones(len(cuts) - 1)
        return [*factors, self._on_device(starts, columns, weights)]

    def _on_device(self, starts: Array, columns: Array, weights: Array) -> Sparse:
        copied = self._xp.asarray
        return Sparse(
            copied(starts, np.int64), copied(columns, np.int64), copied(weights, float), 1
        )

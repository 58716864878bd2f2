"""The weight-free sampler's fast route on a CPU: a filter applied to a covariance, not to patches.

The patches' inner products are sums of the pixels', which cost a filter's size less. It is compiled
and calls BLAS directly, because SciPy's wrappers hold the GIL and NumPy's know no triangles.
It is loaded through cache.py.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from numba import njit
from numba.extending import get_cython_function_address

from widelimit.kernels.inputs import Array

_MOST_JITTER = 1e-3


def convolved(y: Array, patches: Array, variances: Array, normals: Array, jitter: float) -> Array:
    """A Cholesky factor of the patches' Gram matrix, times `normals`, whose shape it has.

    That is (draws, inputs * positions, width). `y` is (draws, inputs, pixels, channels), and
    `variances` are those of the filter's positions.
    """
    z = np.array(normals, order="C")
    y, by_position = np.require(y, None, ["C", "W"]), patches.T.astype(np.uint32, "C")
    routines = _routines("d" if y.dtype == np.float64 else "s")
    _each_draw(*routines, y, by_position, variances.astype(y.dtype), jitter, z)
    return z


@functools.cache
def _routines(prefix: str) -> list[Any]:
    names = ("blas", "syrk", 10), ("lapack", "potrf", 5), ("blas", "trmm", 11)
    return [
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(
            get_cython_function_address(f"scipy.linalg.cython_{library}", prefix + name)
        )
        for library, name, arguments in names
    ]


@njit(nogil=True, cache=True)
def _each_draw(
    syrk: Any, potrf: Any, trmm: Any, y: Any, patches: Any, variances: Any, least: float, z: Any
) -> None:
    (_, inputs, pixels, channels), (draws, size, width) = y.shape, z.shape
    # Fortran takes every argument by address, and its upper triangle is the lower one here.
    letters = np.array([ord("U"), ord("T"), ord("R"), ord("N")], np.uint8)
    reals = np.array([1, 0], y.dtype)
    sizes = np.array([inputs * pixels, channels, size, width, 0], np.int32)
    upper, transposed, right, plain = [letters[n:].ctypes for n in range(4)]
    count, depth, order, columns, failed = [sizes[n:].ctypes for n in range(5)]
    one, zero = reals.ctypes, reals[1:].ctypes
    gram, factor = np.empty((sizes[0], sizes[0]), y.dtype), np.empty((size, size), y.dtype)
    blank = np.empty(size, np.bool_)
    for draw in range(draws):
        syrk(upper, transposed, count, depth, one, y[draw].ctypes, depth, zero, gram.ctypes, count)
        jitter, sizes[4] = least, 1
        while sizes[4] and jitter <= _MOST_JITTER:
            _sum_over_filter(gram, pixels, patches, variances, factor)
            for row in range(size):
                blank[row] = factor[row, row] == 0
                factor[row, row] += jitter * factor[row, row] + blank[row]
            potrf(upper, order, factor.ctypes, order, failed)
            jitter *= 10
        own = z[draw].ctypes
        trmm(right, upper, plain, plain, columns, order, one, factor.ctypes, order, own, columns)
        for row in range(size):
            if sizes[4] or blank[row]:  # only overflow can fail, and the caller reports that
                for column in range(width):
                    z[draw, row, column] = np.nan if sizes[4] else 0


@njit(nogil=True, cache=True)
def _sum_over_filter(gram: Any, pixels: int, patches: Any, variances: Any, out: Any) -> None:
    """Lower triangles in and out. `patches` is (filter, positions).

    In it, one past the last pixel stands for padding.
    """
    inputs, positions = len(gram) // pixels, patches.shape[1]
    block = np.zeros((pixels + 1, pixels + 1), gram.dtype)  # of one pair of inputs
    for first in range(inputs):
        for second in range(first + 1):
            for p in range(pixels):
                row = gram[first * pixels + p, second * pixels :]
                for q in range(p + 1 if first == second else pixels):
                    block[p, q] = row[q]
                for q in range(p if first == second else 0):
                    block[q, p] = row[q]
            for p in range(positions):
                row = out[first * positions + p, second * positions :]
                end = p + 1 if first == second else positions
                for q in range(end):
                    row[q] = 0
                for beta in range(len(variances)):
                    source, columns = block[patches[beta, p]], patches[beta]
                    variance = variances[beta]
                    for q in range(end):
                        row[q] += variance * source[columns[q]]

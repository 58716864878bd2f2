"""The weight-free sampler's fast route on a CPU: a filter applied to a covariance, not to patches.

The patches' inner products are sums of the pixels', which cost a filter's size less. It is compiled
and calls BLAS directly, because SciPy's wrappers hold the GIL and NumPy's know no triangles.
It is loaded through cache.py.
"""

import ctypes
from typing import Any

import numpy as np
from numba import njit, typeof, types
from numba.extending import get_cython_function_address

from widelimit.kernels.support.arrays import Array

DTYPE = "float64"  # cache.py fills this in
_MOST_JITTER = 1e-3


def convolved(y: Array, patches: Array, variances: Array, normals: Array, jitter: float) -> Array:
    """A Cholesky factor of the patches' Gram matrix, times `normals`, whose shape it has.

    That is (draws, inputs * positions, width). `y` is (draws, inputs, pixels, channels), and
    `variances` are those of the filter's positions.
    """
    z = np.array(normals, order="C")
    y = np.require(y, None, ["C", "W"])
    by_position = patches.T.astype(np.uint32, "C")
    _each_draw(*_ROUTINES, y, by_position, variances.astype(y.dtype), jitter, z)
    return z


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
    _, inputs, pixels, channels = y.shape
    draws, size, width = z.shape
    # Fortran takes every argument by address. Its lower triangle, the faster, is the upper here.
    letters = np.array([ord("L"), ord("T"), ord("R"), ord("N")], np.uint8)
    reals = np.array([1, 0], y.dtype)
    sizes = np.array([inputs * pixels, channels, size, width, 0], np.int32)
    lower, transposed, right, plain = [letters[n:].ctypes for n in range(4)]
    count, depth, order, columns, failed = [sizes[n:].ctypes for n in range(5)]
    one, zero = reals.ctypes, reals[1:].ctypes
    gram = np.empty((sizes[0], sizes[0]), y.dtype)
    factor = np.empty((size, size), y.dtype)
    blank = np.empty(size, np.bool_)
    shifts, weights, strays = _as_shifts(patches, pixels, variances)
    for draw in range(draws):
        syrk(lower, transposed, count, depth, one, y[draw].ctypes, depth, zero, gram.ctypes, count)
        jitter = least
        sizes[4] = 1  # what `failed` points to
        while sizes[4] and jitter <= _MOST_JITTER:
            _sum_over_filter(gram, pixels, patches, variances, shifts, weights, strays, factor)
            for row in range(size):
                blank[row] = factor[row, row] == 0
                factor[row, row] += 1 if blank[row] else jitter * factor[row, row]
            potrf(lower, order, factor.ctypes, order, failed)
            jitter *= 10
        own, root = z[draw].ctypes, factor.ctypes
        trmm(right, lower, transposed, plain, columns, order, one, root, order, own, columns)
        for row in range(size):
            if sizes[4] or blank[row]:  # only overflow can fail, and the caller reports that
                for column in range(width):
                    z[draw, row, column] = np.nan if sizes[4] else 0


@njit(nogil=True, cache=True)
def _as_shifts(patches: Any, pixels: int, variances: Any) -> tuple[Any, Any, Any]:
    """Each filter position mostly reads the image turned by some shift, which vectorises.

    `weights` is 0 where it does not. A row of `strays` counts those outputs, and then lists them.
    """
    size, positions = patches.shape
    shifts = np.zeros(size, np.uint32)
    strays = np.zeros((size, positions + 1), np.uint32)
    weights = np.zeros((size, positions), variances.dtype)
    for beta in range(size):
        votes = np.zeros(pixels, np.int64)
        for q in range(positions):
            if patches[beta, q] < pixels:
                votes[(patches[beta, q] + pixels - q) % pixels] += 1
        shifts[beta] = votes.argmax()
        for q in range(positions):
            if patches[beta, q] == (q + shifts[beta]) % pixels:
                weights[beta, q] = variances[beta]
            elif patches[beta, q] < pixels:
                strays[beta, 0] += 1
                strays[beta, strays[beta, 0]] = q
    return shifts, weights, strays


@njit(nogil=True, cache=True, fastmath={"contract"})
def _sum_over_filter(
    gram: Any,
    pixels: int,
    patches: Any,
    variances: Any,
    shifts: Any,
    weights: Any,
    strays: Any,
    out: Any,
) -> None:
    """Upper triangles in and out. `patches` is (filter, positions).

    In it, one past the last pixel stands for padding.
    """
    inputs = len(gram) // pixels
    positions = patches.shape[1]
    block = np.zeros((pixels + 1, 2 * pixels), gram.dtype)  # of one pair of inputs; rows repeat
    for first in range(inputs):
        for second in range(first, inputs):
            for p in range(pixels):
                row = gram[first * pixels + p, second * pixels :]
                once = block[p]
                again = block[p, pixels:]
                for q in range(pixels):
                    once[q] = again[q] = row[q]
                for q in range(p if first == second else 0):
                    once[q] = again[q] = block[q, p]
            for p in range(positions):
                row = out[first * positions + p, second * positions :]
                for q in range(positions):
                    row[q] = 0
                for beta in range(len(variances)):
                    turned = block[patches[beta, p], shifts[beta] :]
                    weight = weights[beta]
                    for q in range(positions):
                        row[q] += weight[q] * turned[q]
                for beta in range(len(variances)):
                    source = block[patches[beta, p]]
                    variance = variances[beta]
                    for stray in strays[beta, 1 : 1 + strays[beta, 0]]:
                        row[stray] += variance * source[patches[beta, stray]]


_ROUTINES = _routines("d" if DTYPE == "float64" else "s")
_real = getattr(types, DTYPE)
_arrays = _real[:, :, :, ::1], types.uint32[:, ::1], _real[::1], types.float64, _real[:, :, ::1]
_each_draw.compile((*map(typeof, _ROUTINES), *_arrays))
_each_draw.disable_compile()

"""bilinear(wanted, factor, t): `factor` times the sum of P_ij(t) left[i] right[j].

It is 0 unless `wanted` is above 0, and then a compiled loop works out none of the rest.

The polynomials P_ij = P_ji are the step's `coefficients`, so all such forms share their code. That
list has their number, and then for each with i <= j: i, j, its length, and its coefficients from
the highest power down. Those with i = j are halved, so that each multiplies left[i] right[j] +
left[j] right[i]. They come in twos of one length, which a SIMD loop works on together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array

bilinear = sp.Function("bilinear")  # its last argument is coefficients[0], where the list starts
HEADER = 3  # numbers before a polynomial's coefficients


def packed(polynomials: Array, first_term: int) -> list[float]:
    """The list, from the powers of t as (i, j, powers), with i and j counted from `first_term`."""
    present = [
        (i, j, np.trim_zeros(polynomials[i, j], "b") / (2 if i == j else 1))
        for i, j in np.argwhere(np.triu(polynomials.any(axis=2))).tolist()
    ]
    present.sort(key=lambda each: -len(each[2]))
    if len(present) % 2:
        present.append((0, 0, np.zeros(1)))
    found: list[float] = [len(present)]
    for number, (i, j, powers) in enumerate(present):
        length = len(present[number - number % 2][2])
        found += [first_term + i, first_term + j, length]
        found += np.pad(powers, (0, length - len(powers)))[::-1].tolist()
    return found


def on_arrays(
    wanted: Any, factor: Any, t: Any, left: Any, right: Any, coefficients: Sequence[float]
) -> Any:
    """For NumPy and CuPy. `left` and `right` have a first axis of terms."""
    xp = devices.of(t)
    matrices = _matrices(coefficients, len(left), t.dtype)
    if isinstance(wanted, float):
        return factor * _summed(t, left, right, matrices)
    picked = xp.broadcast_to(wanted > 0, t.shape)
    left, right = (xp.broadcast_to(side, (len(side), *t.shape)) for side in (left, right))
    total = xp.zeros_like(t)
    total[picked] = _summed(t[picked], left[:, picked], right[:, picked], matrices)
    return factor * total


def _matrices(coefficients: Sequence[float], terms: int, dtype: np.dtype) -> Array:
    """One for each power of t, from the highest down."""
    found = np.zeros((int(coefficients[HEADER]), terms, terms), dtype)
    start = 1
    for _ in range(int(coefficients[0])):
        i, j, length = map(int, coefficients[start : start + HEADER])
        start += HEADER + length
        found[-length:, i, j] += coefficients[start - length : start]
    return np.asarray(found + found.swapaxes(1, 2))


def _summed(t: Any, left: Any, right: Any, matrices: Array) -> Any:
    """Where pixels meet themselves, t has one value, and another for those that are blank."""
    ends = (float(t.min()), float(t.max())) if t.size else (0, 0)
    if not ((t == ends[0]) | (t == ends[1])).all():
        return _by_horner(t, left, right, matrices)
    low, high = (_by_horner(t, left, right, np.polyval(matrices, end)[None]) for end in ends)
    return devices.of(t).where(t == ends[0], low, high)


def _by_horner(t: Any, left: Any, right: Any, matrices: Array) -> Any:
    xp = devices.of(t)
    by_term = right.reshape(len(right), right[0].size)
    total = xp.zeros_like(t)
    for matrix in matrices:
        rank = np.flatnonzero(matrix.any(axis=0)).max(initial=0) + 1
        mixed = (xp.asarray(matrix[:rank, :rank]) @ by_term[:rank]).reshape(rank, *right.shape[1:])
        total = total * t + xp.einsum("i...,i...->...", left[:rank], mixed)
    return total

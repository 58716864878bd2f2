"""float32 normals in SIMD, several times as fast as NumPy's. It is loaded through cache.py.

The bits are those of NumPy's SFC64, a few streams side by side. Each 64 make two normals, which
reach 6.5 standard deviations. The series are Taylor's, cut below float32's rounding.
"""

import math
from typing import Any

import numpy as np
from numba import njit

STREAMS = 32
_LOGARITHM = tuple(np.float32(2 / n) for n in range(9, 0, -2))
_SINE, _COSINE = (
    tuple(np.float32((-1) ** (n // 2) / math.factorial(n)) for n in range(degree, -1, -2))
    for degree in (13, 12)
)
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "cache": True}


@njit(**_OPTIONS)
def _horner(coefficients: Any, x: Any) -> Any:
    total = np.float32(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@njit("void(uint64[:, ::1], float32[:, :, ::1])", nogil=True, **_OPTIONS)
def fill(states: Any, out: Any) -> None:
    """`states` is (4, streams) and `out` is (rows, 2, streams)."""
    a, b, c, counter = states[0], states[1], states[2], states[3]
    low, high = np.empty(len(a), np.int32), np.empty(len(a), np.int32)
    for row in range(len(out)):
        for n in range(len(a)):
            bits = a[n] + b[n] + counter[n]
            counter[n] += np.uint64(1)
            a[n] = b[n] ^ (b[n] >> np.uint64(11))
            b[n] = c[n] + (c[n] << np.uint64(3))
            c[n] = (c[n] << np.uint64(24) | c[n] >> np.uint64(40)) + bits
            low[n], high[n] = bits, bits >> np.uint64(32)
        first, second = out[row, 0], out[row, 1]
        for n in range(len(a)):
            signed = np.float32(np.int32(low[n] | 1)) * np.float32(2.0**-31)  # never 0
            # |signed| = 2^exponent fraction, with the fraction within a factor sqrt(2) of 1.
            size = np.float32(abs(signed)).view(np.int32)
            exponent = np.int32(size - 0x3F3504F3) >> 23
            fraction = np.int32(size - (exponent << 23)).view(np.float32)
            ratio = (fraction - np.float32(1)) / (fraction + np.float32(1))
            logarithm = np.float32(np.int32(exponent)) * np.float32(math.log(2))
            logarithm += ratio * _horner(_LOGARITHM, ratio * ratio)
            # Half a circle, and the radius has a sign.
            radius = math.copysign(math.sqrt(np.float32(-2) * logarithm), signed)
            angle = np.float32(high[n]) * np.float32(math.pi * 2.0**-32)
            first[n] = radius * _horner(_COSINE, angle * angle)
            second[n] = radius * angle * _horner(_SINE, angle * angle)

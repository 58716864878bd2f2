"""Networks that drive nearly equal inputs apart (Appendix C) do so with rounding errors too.

An input's covariance with itself is then an unstable fixed point, so it is pinned to the variance
before each activation. That costs time, and is done only where the errors would grow.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import sympy as sp

from widelimit.kernels import devices
from widelimit.kernels.activations import on_arrays
from widelimit.kernels.job import Inputs

MOST_GROWTH = 32  # of a few eps, which leaves float32 within 1e-5
_Z = np.linspace(-6, 6, 4097)
_DENSITY = np.exp(-(_Z**2) / 2)


def gain(function: sp.Expr, variance: float) -> float:
    """q E phi'(u)^2 / E phi(u)^2, roughly: what the map does to a small 1 - correlation."""
    with np.errstate(all="ignore"):
        phi = on_arrays(function)(np.sqrt(variance) * _Z)
        phi = phi / np.abs(phi).max()
        return float(np.nan_to_num(np.gradient(phi, _Z) ** 2 @ _DENSITY / (phi**2 @ _DENSITY)))


@functools.lru_cache(256)
def can_amplify(function: sp.Expr) -> bool:
    """ReLU and its homogeneous kin cannot."""
    return any(gain(function, variance) > 1.001 for variance in np.geomspace(1e-6, 1e6, 7))


def is_chaotic(gains: Iterable[float]) -> bool:
    """No other layer amplifies, so the gains' product over a run of layers is a bound."""
    growths = itertools.accumulate(gains, lambda growth, each: max(growth * each, 1), initial=1.0)
    return max(growths) > MOST_GROWTH


def with_duplicates_joined(sides: Sequence[Inputs]) -> list[Inputs]:
    """The inputs, numbered so that equal ones count as one."""
    numbers: dict[bytes, int] = {}

    def number(row: object) -> int:
        values = np.add(devices.on_host(row), 0.0, dtype=float, order="C")  # -0 becomes 0
        return numbers.setdefault(hashlib.sha256(values.tobytes()).digest(), len(numbers))

    return [Inputs(side.x, np.array([*map(number, side.x)])) for side in sides]

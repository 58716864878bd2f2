"""Networks that drive nearly equal inputs apart (Appendix C) do so with rounding errors too.

An input's covariance with itself is then an unstable fixed point, so it is pinned to the variance
before each activation. That costs time, and is done only where the errors would grow, by the
bound in conditioning.py.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.model.graphs import arrays_in
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.support import devices


def with_duplicates_joined(recursion: Recursion, sides: Sequence[Inputs]) -> list[Inputs]:
    """The inputs, numbered so that equal ones count as one."""
    if recursion.has_masks:
        return list(sides)  # equal inputs get masks of their own
    numbers: dict[tuple[object, bytes], int] = {}

    def number(row: Any) -> int:
        digest = hashlib.sha256()
        for array in arrays_in(row):
            digest.update(np.add(devices.on_host(array), 0.0, dtype=float, order="C").data)  # no -0
        key = row.shape, digest.digest()
        return numbers.setdefault(key, len(numbers))

    return [Inputs(side.x, np.array([*map(number, side.x)])) for side in sides]

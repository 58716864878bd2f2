"""Networks that drive nearly equal inputs apart (Appendix C) do so with rounding errors too.

An input's covariance with itself is then an unstable fixed point, so it is pinned to the variance
before each activation. That costs time, and is done only where the errors would grow, by the
bound in conditioning.py.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.model import layers as nn
from widelimit.kernels.runtime.evaluation import Inputs
from widelimit.kernels.support import devices


def with_duplicates_joined(graph: Graph, sides: Sequence[Inputs]) -> list[Inputs]:
    """The inputs, numbered so that equal ones count as one."""
    if any(isinstance(node.layer, nn.Dropout) for node in graph.nodes):
        return list(sides)  # equal inputs get masks of their own
    numbers: dict[bytes, int] = {}

    def number(row: object) -> int:
        values = np.add(devices.on_host(row), 0.0, dtype=float, order="C")  # -0 becomes 0
        return numbers.setdefault(hashlib.sha256(values.tobytes()).digest(), len(numbers))

    return [Inputs(side.x, np.array([*map(number, side.x)])) for side in sides]

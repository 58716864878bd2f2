"""Standard normals for many networks, reproducible from a seed.

Networks are drawn in blocks, each from its own stream, and a block's size depends on the number
of weights alone. So network m of a seed is the same whatever the inputs, the number of draws and
the number of threads.
"""

from typing import NamedTuple

import numpy as np

from widelimit.kernels.inputs import Array

_NORMALS_IN_A_BLOCK = 2**19
_LARGEST_BLOCK = 128


class Block(NamedTuple):
    seed: int
    number: int
    draws: int

    def generator(self) -> np.random.Generator:
        stream = np.random.SeedSequence(self.seed, spawn_key=(self.number,))
        return np.random.Generator(np.random.SFC64(stream))  # NumPy's fastest

    def normals(self, count: int) -> Array:
        """`count` for each draw."""
        return self.generator().standard_normal((self.draws, count))


def block_size(normals: int) -> int:
    """How many networks of that many weights share a stream."""
    return min(max(_NORMALS_IN_A_BLOCK // max(normals, 1), 1), _LARGEST_BLOCK)

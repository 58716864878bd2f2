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


def uniforms(keys: Array, start: int, count: int) -> Array:
    """Numbers `start` onwards of an endless uniform stream for each normal in the column `keys`.

    Dropout needs a mask for every input, however the inputs are batched. This is SplitMix64
    (Steele, Lea and Flood 2014), whose nth number can be had without those before it.
    """
    counters = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    bits = keys.copy().view(np.uint64) + counters * 0x9E3779B97F4A7C15
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift)) * multiplier
    return np.asarray((bits ^ (bits >> 31)) / 2.0**64)


def block_size(normals: int) -> int:
    """How many networks of that many weights share a stream."""
    return min(max(_NORMALS_IN_A_BLOCK // max(normals, 1), 1), _LARGEST_BLOCK)

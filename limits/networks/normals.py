"""Standard normals for many networks, reproducible from a seed.

Networks are drawn in blocks, each from its own stream, and a block's size depends on the number
of weights alone. So network m of a seed is the same whatever the inputs, the number of draws, the
number of threads and the back end. A position embedding has streams of its own, so that a longer
input only adds to its vectors.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.support import cache
from widelimit.kernels.support.arrays import Array

_NORMALS_IN_A_BLOCK = 2**19
_LARGEST_BLOCK = 128
_DIRECTIONS, _TABLES, _TABLES_DIRECTIONS = 1, 2, 3  # name the other streams of a block


class Block(NamedTuple):
    """`draws` networks that share stream `number` of a seed."""

    seed: int
    number: int
    draws: int

    def generator(self) -> np.random.Generator:
        """The block's stream, at its start."""
        stream = np.random.SeedSequence(self.seed, spawn_key=(self.number,))
        return np.random.Generator(np.random.SFC64(stream))  # NumPy's fastest

    def normals(self, count: int, dtype: np.dtype) -> Array:
        """`count` for each draw. The two dtypes give unrelated numbers."""
        if dtype == np.float64:
            return self.generator().standard_normal((self.draws, count))
        sampler = cache.load_file(Path(__file__).with_name("box_muller.py"))
        total = self.draws * count
        normals = np.empty((-(-total // (2 * sampler.STREAMS)), 2, sampler.STREAMS), np.float32)
        sampler.fill(self.generator().bit_generator.random_raw((4, sampler.STREAMS)), normals)
        return normals.reshape(-1)[:total].reshape(self.draws, count)

    def directions(self, count: int, dtype: np.dtype) -> Array:
        """`count` random signs for each draw, from a stream that the normals do not use.

        As a change of the weights, signs have the covariance of normals, which is all that counts
        for the NTK. They cost less, and leave less noise.
        """
        stream = np.random.SeedSequence(self.seed, spawn_key=(self.number, _DIRECTIONS))
        total = self.draws * count
        words = np.random.SFC64(stream).random_raw(-(-total // 64))
        bits = np.unpackbits(words.astype("<u8").view(np.uint8), count=total)
        signs: Array = (2 * bits.view(np.int8) - 1).astype(dtype)
        return signs.reshape(self.draws, count)

    def networks(
        self, count: int, tables: Sequence[slice], dtype: np.dtype, *, directions: bool = False
    ) -> Array:
        """`normals` or `directions`, of which no other depends on the length of any table.

        Args:
            count: How many for each draw, with those of the tables.
            tables: Where those of each position embedding lie, in order.
            dtype: That of the result.
            directions: Whether to give signs in place of normals.
        """
        draw = self.directions if directions else self.normals
        others = draw(count - in_tables(tables), dtype)
        if not tables:
            return others
        result = np.empty((self.draws, count), dtype)
        is_other = np.ones(count, bool)
        purpose = _TABLES_DIRECTIONS if directions else _TABLES
        for number, table in enumerate(tables):
            is_other[table] = False
            key = self.number, purpose, number
            stream = np.random.SFC64(np.random.SeedSequence(self.seed, spawn_key=key))
            # Every draw of a full block takes its turn, so that fewer draws are a part of more.
            shape = table.stop - table.start, block_size(others.shape[1])
            normals = np.random.Generator(stream).standard_normal(shape).T[: self.draws]
            result[:, table] = np.sign(normals) if directions else normals
        result[:, is_other] = others
        return result


def in_tables(tables: Sequence[slice]) -> int:
    """How many normals the position embeddings have in all."""
    return sum(table.stop - table.start for table in tables)


def uniforms(keys: Array, places: Array) -> Any:
    """The numbers at `places` in an endless uniform stream, for each normal in the column `keys`.

    Dropout needs a mask for every input, however the inputs are batched. This is SplitMix64
    (Steele, Lea and Flood 2014), whose nth number can be had without those before it.

    Args:
        keys: (draws, 1).
        places: (count,) of uint64, from 0.

    Returns:
        An array (draws, count), between 0 and 1.
    """
    counters = places + np.uint64(1)
    bits = keys.astype(np.float64, order="C").view(np.uint64)
    bits = bits + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return (bits ^ (bits >> np.uint64(31))) / 2.0**64


def block_size(normals: int) -> int:
    """How many networks of that many weights share a stream."""
    return min(max(_NORMALS_IN_A_BLOCK // max(normals, 1), 1), _LARGEST_BLOCK)

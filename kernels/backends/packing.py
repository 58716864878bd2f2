"""Planes as two arrays of integers, which is how compiled code reads them."""

import numpy as np

from widelimit.kernels.compiler.planes import Plane
from widelimit.kernels.support.arrays import Array

START, USED, LENGTH, SPAN, SOURCE_LENGTH = range(5)


def pack(planes: tuple[Plane, ...]) -> tuple[Array, Array]:
    """A table of shape (planes, axes, levels, 5), and the data that it points into.

    A level's row is (start, used, length, span, source length). From `start`, the data has `left`,
    `right` and `source`, each of that length, and then `span` shifts. Equal levels share a start.
    """
    starts: dict[bytes, int] = {}
    rows = {}
    size = 0
    for strand in dict.fromkeys(strand for plane in planes for strand in plane):
        table = []
        for level in strand.levels:
            if level.packed not in starts:
                starts[level.packed] = size
                size = size + len(level.packed) // 4
            sizes = level.used, len(level.source), len(level.shifts), level.source_length
            table.append((starts[level.packed], *sizes))
        rows[strand] = np.array(table, np.int64)
    data = np.frombuffer(b"".join(starts), np.int32).copy()
    return np.array([[rows[strand] for strand in plane] for plane in planes]), data


def most_slots(table: Array) -> Array:
    """At each level. An axis that is empty must still leave room for the others."""
    return np.asarray(np.maximum(table[..., LENGTH], 1).prod(axis=1).max(axis=0))

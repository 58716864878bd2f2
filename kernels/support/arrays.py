"""The type of an array, and ways to walk through a large one."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def slices(start: int, stop: int, step: int) -> list[slice]:
    """Consecutive slices that cover the range, each of at most `step` indices."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def pieces(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover an array in C order, each of at most `most` values."""
    rest = math.prod(shape[1:])
    step = max(most // rest, 1)
    whole = tuple(slice(0, size) for size in shape[1:])
    for start in range(0, shape[0], step):
        for piece in pieces(shape[1:], most) if rest > most else [whole]:
            yield slice(start, start + step), *piece

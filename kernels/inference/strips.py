"""Where a matrix's tiles lie: strips of whole inputs, and the rows of them that are wanted."""

from typing import NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array


class Strip(NamedTuple):
    """Consecutive inputs, their rows in the matrix, and where a store keeps those rows.

    A store's chunks have one size. So if a strip is shorter than that, a gap follows it there.
    """

    inputs: slice
    rows: slice
    stored: slice


Place = tuple[Strip, Strip]
Tile = tuple[slice, slice, Array]  # its rows, its columns and its values
Kept = tuple[Array | None, Array | None]  # rising rows and columns; None stands for all


def length(span: slice) -> int:
    """How many indices a slice with a start and a stop has."""
    return int(span.stop - span.start)


def strips(row_counts: Array, size: int) -> list[Strip]:
    """The inputs in order, as many at a time as have `size` rows, and one at least."""
    first_rows = np.concatenate([[0], np.cumsum(row_counts)])
    found: list[Strip] = []
    start = 0
    while start < len(row_counts):
        fitting = int(np.searchsorted(first_rows, first_rows[start] + size, side="right")) - 1
        stop = max(fitting, start + 1)
        rows = slice(int(first_rows[start]), int(first_rows[stop]))
        chunk = len(found) * size
        found.append(Strip(slice(start, stop), rows, slice(chunk, chunk + length(rows))))
        start = stop
    return found


def among(kept: Array | None, span: slice) -> slice:
    """The places, among these rising indices, of those that lie in the span."""
    if kept is None:
        return span
    return slice(*np.searchsorted(kept, [span.start, span.stop]).tolist())


def kept_of(kept: Kept, down: Strip, across: Strip, values: Array) -> Tile:
    """What is kept of a tile, after its rows and columns in the matrix that is left."""
    kept_rows, kept_columns = kept
    rows = among(kept_rows, down.rows)
    columns = among(kept_columns, across.rows)
    if kept_rows is not None and length(rows) < length(down.rows):
        values = values[kept_rows[rows] - down.rows.start]
    if kept_columns is not None and length(columns) < length(across.rows):
        values = values[:, kept_columns[columns] - across.rows.start]
    return rows, columns, values

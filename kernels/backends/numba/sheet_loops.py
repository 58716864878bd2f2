"""The compiled loops over sheets. As in loops.py they hold no formula, and cache.py loads them."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from widelimit.kernels.backends.numba.lanes import store
from widelimit.kernels.backends.numba.loops import (
    BLOCK,
    WIDTH,
    address_of,
    call,
    compiled,
    inner_loop,
    load,
    real,
)

ADDRESS, CONSTANTS, PLACES, FIRST_TERM = range(4)  # columns of the table of steps


@intrinsic
def floats_at(context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float64)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(types.int64), emit


@inner_loop
def copy(to_address: int, from_address: int, count: int) -> None:
    target: Any = floats_at(to_address)
    source: Any = floats_at(from_address)
    whole = count - count % WIDTH
    for slot in range(0, whole, WIDTH):
        store(target, slot, load(source, slot))
    for slot in range(whole, count):
        target[slot] = source[slot]


def entrywise(
    steps: Any,
    constants: Any,
    places: Any,
    registers: Any,
    sheets: Any,
    reads: int,
    earlier: int,
    shift: int,
    left: Any,
    right: Any,
    left_has_earlier: Any,
    right_has_earlier: Any,
    buffers: Any,
) -> None:
    """Take each row through the steps, as many columns at a time as a register in `buffers` holds.

    `sheets` has the addresses of so many `reads`, so many `earlier`, and then those that are
    written, and `registers` has the register of each. `left` is (rows, terms). `right` has, for
    each such chunk of columns, (terms, its columns made up to whole blocks).
    """
    columns = len(right_has_earlier)
    chunk = buffers.shape[1]
    terms = left.shape[1]
    for start in range(0, columns, chunk):
        count = min(chunk, columns - start)
        padded = count + -count % BLOCK
        for row in range(len(left)):
            entry = row * columns + start
            for number in range(reads):
                register = address_of(buffers, registers[number] * chunk)
                copy(register, sheets[number] + 8 * entry, count)
            for number in range(reads, reads + earlier):
                sheet: Any = floats_at(sheets[number])
                values = buffers[registers[number]]
                for slot in range(count):
                    if left_has_earlier[row] and right_has_earlier[start + slot]:
                        values[slot] = sheet[entry + slot - shift * (columns + 1)]
                    else:
                        values[slot] = 0
            for step in range(len(steps)):
                first_term = steps[step, FIRST_TERM]
                arguments = (
                    padded,
                    address_of(buffers, 0),
                    address_of(places, steps[step, PLACES]),
                    0,
                    address_of(left, row * terms + first_term),
                    address_of(right, start * terms + first_term * padded),
                    address_of(constants, steps[step, CONSTANTS]),
                )
                call(steps[step, ADDRESS], arguments)
            for number in range(reads + earlier, len(sheets)):
                register = address_of(buffers, registers[number] * chunk)
                copy(sheets[number] + 8 * entry, register, count)


@inner_loop
def combine_rows(total: Any, sheet: Any, starts: Any, columns: Any, weights: Any, row: int) -> None:
    """One row of a sparse matrix, times the sheet."""
    width = sheet.shape[1]
    whole = width - width % WIDTH
    for slot in range(0, width, WIDTH):
        store(total, slot, real(0))
    for entry in range(starts[row], starts[row + 1]):
        read = sheet[columns[entry]]
        weight = real(weights[entry])
        for slot in range(0, whole, WIDTH):
            store(total, slot, load(total, slot) + weight * load(read, slot))
        for slot in range(whole, width):
            total[slot] += weights[entry] * read[slot]


def between(
    left_starts: Any,
    left_columns: Any,
    left_weights: Any,
    right_starts: Any,
    right_columns: Any,
    right_weights: Any,
    count: int,
    sheet: Any,
    result: Any,
    rows: Any,
    turned: Any,
    sums: Any,
) -> None:
    """See Machine.between. A vector's worth of rows is turned, so that both sides add vectors.

    `rows` has room for a row of the sheet, `turned` for WIDTH rows, and `sums` for as many of the
    result.
    """
    height, width = result.shape
    for top in range(0, height, WIDTH):
        lanes = min(WIDTH, height - top)
        for column in range(width):
            store(sums, column * WIDTH, real(0))
        for matrix in range(count):
            for lane in range(lanes):
                row = matrix * height + top + lane
                combine_rows(rows, sheet, left_starts, left_columns, left_weights, row)
                for column in range(sheet.shape[1]):
                    turned[np.uint64(column * WIDTH + lane)] = rows[column]
            for column in range(width):
                row = matrix * width + column
                total = load(sums, column * WIDTH)
                for entry in range(right_starts[row], right_starts[row + 1]):
                    read = load(turned, right_columns[entry] * WIDTH)
                    total = total + real(right_weights[entry]) * read
                store(sums, column * WIDTH, total)
        for lane in range(lanes):
            for column in range(width):
                result[top + lane, column] = sums[np.uint64(column * WIDTH + lane)]


if not __package__:  # cache.py has loaded it
    run_entrywise = compiled(entrywise, "q2 d1 q1 q1 q1 q0 q0 q0 d2 d1 ?1 ?1 d2")
    run_between = compiled(between, "q1 q1 d1 q1 q1 d1 q0 d2 d2 d1 d1 d1")

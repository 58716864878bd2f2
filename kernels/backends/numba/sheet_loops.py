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
PANEL = 2 * WIDTH  # the columns of a product that are summed at once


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


@inner_loop
def four_rows(a: Any, top: int, panel: Any, sums: Any) -> None:
    """Those of `a` from `top`, times a `panel` of two vectors a row. The last row may repeat."""
    last = len(a) - 1
    a0, a1, a2, a3 = a[top], a[min(top + 1, last)], a[min(top + 2, last)], a[min(top + 3, last)]
    s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = real(0)  # in registers
    for inner in range(a.shape[1]):
        first, second = load(panel, inner * PANEL), load(panel, inner * PANEL + WIDTH)
        w0, w1, w2, w3 = real(a0[inner]), real(a1[inner]), real(a2[inner]), real(a3[inner])
        s0, t0 = s0 + w0 * first, t0 + w0 * second
        s1, t1 = s1 + w1 * first, t1 + w1 * second
        s2, t2 = s2 + w2 * first, t2 + w2 * second
        s3, t3 = s3 + w3 * first, t3 + w3 * second
    for number, total in enumerate((s0, t0, s1, t1, s2, t2, s3, t3)):
        store(sums, number * WIDTH, total)


def products(a: Any, b: Any, out: Any, panel: Any, sums: Any) -> None:
    """out[n] = a[n] @ b[n], where the entries of a row of `out` are adjacent.

    `panel` has room for PANEL columns of `b`, and `sums` for four rows of as many.
    """
    count, height, width = out.shape
    for n in range(count):
        for start in range(0, width, PANEL):
            columns = min(PANEL, width - start)
            for inner in range(b.shape[1]):
                row = b[n, inner, start:]
                if row.strides[0] == 8:
                    copy(address_of(panel, inner * PANEL), address_of(row, 0), columns)
                else:
                    for column in range(columns):
                        panel[inner * PANEL + column] = row[column]
            for top in range(0, height, 4):
                four_rows(a[n], top, panel, sums)
                for below in range(min(4, height - top)):
                    target = address_of(out[n, top + below], start)
                    copy(target, address_of(sums, below * PANEL), columns)


if not __package__:  # cache.py has loaded it
    run_entrywise = compiled(entrywise, "q2 d1 q1 q1 q1 q0 q0 q0 d2 d1 ?1 ?1 d2")
    run_between = compiled(between, "q1 q1 d1 q1 q1 d1 q0 d2 d2 d1 d1 d1")
    run_products = compiled(products, "D3 D3 D3 d1 d1")

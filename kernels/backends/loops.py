"""The compiled loops that carry one pair of inputs through every step while it is in cache.

They move data and hold no formula: each step is a generated function, called by its address. So
they are compiled once for all models. They are loaded through cache.py, not imported.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

# Columns of the table of steps, and of the table of each strand's levels.
ADDRESS, CONSTANTS, TERMS, TERM_START, LEVEL, OPENS_LEVEL, SOURCE, TARGET, OTHER = range(9)
START, USED, LENGTH, SPAN, SOURCE_LENGTH = range(5)
# Loops run over whole blocks, so none ends in scalar code. A block of zeros leads each buffer.
BLOCK = 16

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_inner = njit(no_cpython_wrapper=True, **_OPTIONS)


@intrinsic
def _call(context: Any, address: Any, arguments: Any) -> Any:
    """step(count, k, padded, second, shifts, left, right, constants), given their addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        count, *addresses = (builder.extract_value(values[1], n) for n in range(8))
        pointers = [builder.inttoptr(value, ir.IntType(8).as_pointer()) for value in addresses]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in (count, *pointers)])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [count, *pointers])

    return types.void(types.int64, types.UniTuple(types.int64, 8)), generate


@_inner
def _at(array: Any, index: int) -> Any:
    return np.int64(array.ctypes.data) + index * array.itemsize


@_inner
def _gather(target: Any, source: Any, index: Any) -> None:
    for slot in range(len(index)):
        target[slot] = source[index[slot]]


@_inner
def _shifted_range(index: Any) -> tuple[int, int]:
    """From the first to past the last slot that `index` fills, if it only shifts; else (0, 0)."""
    first, end = 0, 0
    for slot in range(len(index)):
        if index[slot]:
            if not end:
                first = slot
            if np.int64(index[slot]) - np.int64(index[first]) != slot - first:
                return 0, 0
            end = slot + 1
    return first, end


@_inner
def _shift(target: Any, source: Any, index: Any, first: int, end: int) -> None:
    """`_gather` for a pure shift, as between two stride-1 layers. Unlike a gather it vectorises."""
    before, after, inside = target[:first], target[end : len(index)], target[first:end]
    source, index = source[np.int64(index[first]) :], index[first:end]
    for slot in range(len(before)):
        before[slot] = 0
    for slot in range(len(inside)):
        value = source[slot]
        inside[slot] = value if index[slot] else np.float32(0)
    for slot in range(len(after)):
        after[slot] = 0


@_inner
def _extend(table: Any, size: int, axis: Any, radix: int) -> None:
    """Give a table of C-order indices one more axis, in place. They count from 1; 0 is nothing."""
    for outer in range(size - 1, -1, -1):
        base = (np.int64(table[outer]) - 1) * radix + 1
        row = table[outer * len(axis) : (outer + 1) * len(axis)]
        for inner in range(len(axis)):
            row[inner] = base + axis[inner] if base > 0 and axis[inner] >= 0 else 0


@_inner
def _lay_out(strands: Any, data: Any, level: int, shape: Any, tables: Any, shifts: Any) -> Any:
    """Multiply out the strands of a level. Returns how many slots to compute, and to copy."""
    size, span, last, empty = 1, 1, 0, False
    for table in range(3):
        tables[table, 0] = 1
    shifts[0] = 0
    for axis in range(len(strands)):
        start, length = strands[axis, level, START], strands[axis, level, LENGTH]
        for table in range(3):  # left, right, source
            radix = shape[axis] if table < 2 else strands[axis, level, SOURCE_LENGTH]
            part = data[start + table * length : start + (table + 1) * length]
            _extend(tables[table], size, part, radix)
        positions = strands[axis, level, SPAN]
        for position in range(span * positions - 1, -1, -1):
            shift = data[start + 3 * length + position % positions]
            shifts[position] = shifts[position // positions] * length + shift
        size, span = size * length, span * positions
        last = last * length + strands[axis, level, USED] - 1
        empty |= strands[axis, level, USED] == 0
    for slot in range(size, size + BLOCK):
        tables[0, slot] = tables[1, slot] = 0
    return (0, 0) if empty else (last + 1, size)


def body(
    steps: Any,
    constants: Any,
    shapes: Any,
    planes: Any,
    data: Any,
    left: Any,
    right: Any,
    pairs: Any,
    tables: Any,
    shifts: Any,
    counts: Any,
    terms: Any,
    buffers: Any,
    results: Any,
    totals: Any,
) -> None:
    """Add each plane's readout, from the registers `results`, to `totals`.

    `tables` to `buffers` are working memory. `buffers` is (pairs that take each step together,
    registers and one more, slots).
    """
    padded, length = buffers[0, -1, BLOCK:], buffers.shape[2]
    for plane in range(len(planes)):
        for level in range(len(shapes)):
            counts[level, 0], counts[level, 1] = _lay_out(
                planes[plane], data, level, shapes[level], tables[level], shifts[level]
            )
            counts[level, 2], counts[level, 3] = _shifted_range(
                tables[level, 2, : counts[level, 1]]
            )

        # Put each input's terms in the order of this plane's slots, once for all its pairs.
        for row in range(len(terms)):
            side = 0 if row < len(left) else 1
            source, done = left[row] if side == 0 else right[row - len(left)], 0
            for step in range(len(steps)):
                level, pixels = steps[step, LEVEL], 1
                for size in shapes[level]:
                    pixels *= size
                count = -(-counts[level, 0] // BLOCK) * BLOCK
                for term in range(steps[step, TERMS]):
                    start = steps[step, TERM_START] + term * (pixels + 1)
                    _gather(terms[row, done:], source[start:], tables[level, side, :count])
                    done += count

        for first in range(0, pairs.shape[1], len(buffers)):
            batch, done = min(len(buffers), pairs.shape[1] - first), 0
            for step in range(len(steps)):
                level = steps[step, LEVEL]
                count = -(-counts[level, 0] // BLOCK) * BLOCK
                index = tables[level, 2, : counts[level, 1]]
                for pair in range(batch):
                    own = pair * buffers.shape[1] * length + BLOCK
                    reads = _at(buffers, own + steps[step, SOURCE] * length)
                    if steps[step, OPENS_LEVEL]:
                        reads, k = _at(padded, 0), buffers[pair, steps[step, SOURCE], BLOCK - 1 :]
                        if counts[level, 3]:
                            _shift(padded, k, index, counts[level, 2], counts[level, 3])
                        else:
                            _gather(padded, k, index)
                    arguments = (
                        count,
                        _at(buffers, own + steps[step, TARGET] * length),
                        reads,
                        _at(buffers, own + steps[step, OTHER] * length),
                        _at(shifts, level * shifts.shape[1]),
                        _at(terms, pairs[0, first + pair] * terms.shape[1] + done),
                        _at(terms, (len(left) + pairs[1, first + pair]) * terms.shape[1] + done),
                        _at(constants, steps[step, CONSTANTS]),
                    )
                    _call(steps[step, ADDRESS], arguments)
                done += count * steps[step, TERMS]
            for pair in range(batch):
                for result in range(len(results)):
                    k = buffers[pair, results[result], BLOCK:]
                    totals[result, first + pair] += _total(k[: counts[len(shapes) - 1, 0]])


@njit(fastmath={"reassoc"}, no_cpython_wrapper=True, **_OPTIONS)
def _total(values: Any) -> float:
    total = 0.0
    for slot in range(len(values)):
        total += values[slot]
    return total


def head(
    steps: Any,
    constants: Any,
    kernels: Any,
    left: Any,
    right: Any,
    spread: Any,
    buffers: Any,
    places: Any,
    results: Any,
) -> None:
    """Apply the steps to `kernels` in place, a row at a time. `right` is (terms, columns)."""
    columns = kernels.shape[2]
    for register in range(len(buffers)):
        places[register] = _at(buffers, register * columns)
    for row in range(len(left)):
        for result in range(len(results)):
            places[results[result]] = _at(kernels, (result * len(left) + row) * columns)
        for step in range(len(steps)):
            start = steps[step, TERM_START]
            for term in range(steps[step, TERMS]):
                value = left[row, start + term]
                for column in range(columns):
                    spread[term, column] = value
            arguments = (
                columns,
                places[steps[step, TARGET]],
                places[steps[step, SOURCE]],
                places[steps[step, OTHER]],
                0,
                _at(spread, 0),
                _at(right, start * columns),
                _at(constants, steps[step, CONSTANTS]),
            )
            _call(steps[step, ADDRESS], arguments)


def _compiled(function: Any, real: Any, arrays: str) -> Any:
    """Compile for C-ordered arrays, each written r(eal), i(nt64), u(int32) or d(ouble), rank."""
    kinds = {"r": real, "i": types.int64, "u": types.uint32, "d": types.float64}
    arguments = (types.Array(kinds[code[0]], int(code[1]), "C") for code in arrays.split())
    return njit(types.void(*arguments), cache=True, **_OPTIONS)(function)


def compile_for(dtype: str) -> tuple[Any, Any]:
    real = getattr(types, dtype)
    return (
        _compiled(body, real, "i2 r1 i2 i4 i1 r2 r2 i2 u3 i2 i2 r2 r3 i1 d2"),
        _compiled(head, real, "i2 r1 r3 r2 r2 r2 r2 i1 i1"),
    )

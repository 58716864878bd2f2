"""The compiled loops that carry one pair of inputs through every step while it is in cache.

They move data and hold no formula: each step is a generated function, called by its address. So
they are compiled once for all models. They are loaded through cache.py.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from widelimit.kernels.backends.numba import lanes
from widelimit.kernels.backends.numba.lanes import masked, store

# Columns of the table of steps, of the table of levels (as in packing.py), and of a level's counts.
ADDRESS, CONSTANTS, PLACES, TERMS, TERM_START, LEVEL, FIRST_COPIED, COPIES, INLET = range(9)
START, USED, LENGTH, SPAN, SOURCE_LENGTH = range(5)
SLOTS, COPIED, TABLES, STRAYS = range(4)  # from STRAYS on, there is one for each table
LEFT, RIGHT, SOURCE = range(3)  # a level's tables

DTYPE = "float64"  # cache.py fills this in
# Steps run over whole blocks, and spare ones lie at each end of a buffer.
WIDTH = lanes.in_a_register(DTYPE)
BLOCK = lanes.REGISTERS_IN_A_BLOCK * WIDTH
real, load = lanes.of(DTYPE, WIDTH)

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
inner_loop = njit(no_cpython_wrapper=True, **_OPTIONS)


@intrinsic
def call(context: Any, address: Any, arguments: Any) -> Any:
    """step(count, buffers, places, shifts, left, right, constants), given their addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        count, *addresses = (builder.extract_value(values[1], n) for n in range(7))
        pointers = [builder.inttoptr(value, ir.IntType(8).as_pointer()) for value in addresses]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in (count, *pointers)])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [count, *pointers])

    return types.void(types.int64, types.UniTuple(types.int64, 7)), generate


@inner_loop
def address_of(array: Any, index: int) -> Any:
    return np.int64(array.ctypes.data) + index * array.itemsize


@inner_loop
def gather(target: Any, source: Any, index: Any) -> None:
    for slot in range(len(index)):
        target[slot] = source[index[slot]]


@inner_loop
def plan_copy(index: Any, count: int, moves: Any, strays: Any) -> int:
    """Split a gather into a masked shift for each vector, and the strays that those leave.

    Returns how many strays there are. Between two stride-1 layers there are few or none.
    """
    found = 0
    for vector in range(-(-count // WIDTH)):
        first = vector * WIDTH
        start = 0
        bits = 0
        covered = 0
        for guide in (WIDTH // 2, 0, WIDTH - 1):
            guess = np.int64(index[first + guide]) - guide
            fits = 0
            fitted = 0
            for lane in range(WIDTH):
                if index[first + lane] and np.int64(index[first + lane]) == guess + lane:
                    fits = fits | 1 << lane
                    fitted = fitted + 1
            if fitted > covered:
                start = int(guess)
                bits = fits
                covered = fitted
            if 2 * covered > WIDTH:
                break
        moves[2 * vector] = start + BLOCK - 1
        moves[2 * vector + 1] = bits
        for lane in range(WIDTH):
            if index[first + lane] and not bits >> lane & 1:
                strays[found] = first + lane
                strays[found + 1] = index[first + lane] + BLOCK - 1
                found += 2
    return found // 2


@inner_loop
def copy_slots(target: Any, source: Any, moves: Any, count: int, strays: Any, found: int) -> None:
    for vector in range(-(-count // WIDTH)):
        values = load(source, moves[np.uint64(2 * vector)])
        store(target, vector * WIDTH, masked(values, moves[np.uint64(2 * vector + 1)]))
    for stray in range(found):
        target[strays[np.uint64(2 * stray)]] = source[strays[np.uint64(2 * stray + 1)]]


@inner_loop
def _extend(table: Any, size: int, axis: Any, radix: int) -> None:
    """Give a table of C-order indices one more axis, in place. They count from 1; 0 is nothing."""
    for outer in range(size - 1, -1, -1):
        base = (np.int64(table[outer]) - 1) * radix + 1
        row = table[outer * len(axis) : (outer + 1) * len(axis)]
        for inner in range(len(axis)):
            row[inner] = base + axis[inner] if base > 0 and axis[inner] >= 0 else 0


@inner_loop
def lay_out(strands: Any, data: Any, level: int, shape: Any, tables: Any, shifts: Any) -> Any:
    """Multiply out the strands of a level. Returns how many slots to compute, and to copy."""
    size = 1
    span = 1
    last = 0
    empty = False
    for table in range(3):
        tables[table, 0] = 1
    shifts[0] = 0
    for axis in range(len(strands)):
        start = strands[axis, level, START]
        length = strands[axis, level, LENGTH]
        for table in range(3):  # left, right, source
            radix = shape[axis] if table < 2 else strands[axis, level, SOURCE_LENGTH]
            part = data[start + table * length : start + (table + 1) * length]
            _extend(tables[table], size, part, radix)
        positions = strands[axis, level, SPAN]
        for position in range(span * positions - 1, -1, -1):
            shift = data[start + 3 * length + position % positions]
            shifts[position] = shifts[position // positions] * length + shift
        size = size * length
        span = span * positions
        last = last * length + strands[axis, level, USED] - 1
        empty |= strands[axis, level, USED] == 0
    for slot in range(size, size + BLOCK):
        tables[0, slot] = tables[1, slot] = tables[2, slot] = 0
    return (0, 0) if empty else (last + 1, size)


@inner_loop
def _repeats(strands: Any, shapes: Any, level: int) -> bool:
    """Whether the level is laid out like the one before, as in a stack of equal layers."""
    same = level > 1
    for axis in range(len(strands)):
        same &= shapes[level, axis] == shapes[level - 1, axis]
        for column in range(5):
            same &= strands[axis, level, column] == strands[axis, level - 1, column]
    return same


@inner_loop
def _lay_out_term(
    target: Any, rows: Any, start: int, stop: int, index: Any, moves: Any, strays: int
) -> None:
    """From `rows[start:stop]`. Whole vectors are read, which may reach beyond those."""
    if start >= BLOCK and stop + BLOCK <= len(rows):
        copy_slots(target, rows[start - BLOCK + 1 :], moves[0], len(index), moves[1], strays)
    else:
        gather(target, rows[start:], index)


def body(
    steps: Any,
    constants: Any,
    places: Any,
    shapes: Any,
    planes: Any,
    data: Any,
    left: Any,
    right: Any,
    row_length: int,
    pairs: Any,
    results: Any,
    kept: Any,
    outlet: int,
    totals: Any,
    tables: Any,
    moves: Any,
    shifts: Any,
    counts: Any,
    terms: Any,
    buffers: Any,
) -> None:
    """One stage: add each plane's registers `results` to `totals`, or to `kept` from `outlet` on.

    `left` and `right` have their inputs' rows end to end. `kept` has the pooled covariances of all
    stages, as (pairs, results, entries). The arguments from `tables` on are working memory.
    `buffers` is (pairs that take each step together, registers, slots). A step that opens a level
    reads copies, laid out for its windows, in the last two.
    """
    height = len(left) // row_length
    last = len(shapes) - 1
    spare = buffers.shape[1] - 2
    for plane in range(len(planes)):
        for level in range(len(shapes)):
            if _repeats(planes[plane], shapes, level):
                for column in range(counts.shape[1]):
                    counts[level, column] = counts[level - 1, column]
                continue
            counts[level, SLOTS], copied = lay_out(
                planes[plane], data, level, shapes[level], tables[level], shifts[level]
            )
            counts[level, COPIED] = copied
            counts[level, TABLES] = level
            for table in range(3):
                count = copied if table == SOURCE else -(-counts[level, SLOTS] // BLOCK) * BLOCK
                counts[level, STRAYS + table] = plan_copy(
                    tables[level, table], count, moves[level, table, 0], moves[level, table, 1]
                )

        # Put each input's terms in the order of this plane's slots, once for all its pairs.
        for row in range(len(terms)):
            side = LEFT if row < height else RIGHT
            rows = left if side == LEFT else right
            row_start = (row if side == LEFT else row - height) * row_length
            done = 0
            for step in range(len(steps)):
                level = counts[steps[step, LEVEL], TABLES]
                pixels = 1
                for size in shapes[level]:
                    pixels *= size
                count = -(-counts[level, SLOTS] // BLOCK) * BLOCK
                index = tables[level, side, :count]
                strays = counts[level, STRAYS + side]
                for term in range(steps[step, TERMS]):
                    start = row_start + steps[step, TERM_START] + term * (pixels + 1)
                    stop = start + pixels + 1
                    target = terms[row, done:]
                    _lay_out_term(target, rows, start, stop, index, moves[level, side], strays)
                    done += count

        for first in range(0, pairs.shape[1], len(buffers)):
            batch = min(len(buffers), pairs.shape[1] - first)
            done = 0
            for step in range(len(steps)):
                level = counts[steps[step, LEVEL], TABLES]
                count = -(-counts[level, SLOTS] // BLOCK) * BLOCK
                for pair in range(batch):
                    for copy in range(steps[step, COPIES]):
                        register = steps[step, FIRST_COPIED] + copy
                        padded = buffers[pair, spare + copy, BLOCK:]
                        k = buffers[pair, register]
                        if steps[step, INLET] >= 0:
                            result = (register - results[0]) % 2
                            k = kept[first + pair, result, steps[step, INLET] :]
                        copied = counts[level, COPIED]
                        strays = counts[level, STRAYS + SOURCE]
                        own = moves[level, SOURCE]
                        copy_slots(padded, k, own[0], copied, own[1], strays)
                    arguments = (
                        count,
                        address_of(buffers[pair], BLOCK),
                        address_of(places, steps[step, PLACES]),
                        address_of(shifts, level * shifts.shape[1]),
                        address_of(terms, pairs[0, first + pair] * terms.shape[1] + done),
                        address_of(
                            terms, (height + pairs[1, first + pair]) * terms.shape[1] + done
                        ),
                        address_of(constants, steps[step, CONSTANTS]),
                    )
                    call(steps[step, ADDRESS], arguments)
                done += count * steps[step, TERMS]
            for pair in range(batch):
                for result in range(len(results)):
                    k = buffers[pair, results[result], BLOCK - 1 :]
                    count = counts[last, SLOTS]
                    if outlet >= 0:
                        pooled = kept[first + pair, result, outlet + BLOCK - 1 :]
                        index = tables[counts[last, TABLES]]
                        for slot in range(count):
                            pooled[index[0, slot]] += k[index[2, slot]]
                    else:
                        totals[result, first + pair] += total_of(k[1 : 1 + count])


@njit(fastmath={"reassoc"}, no_cpython_wrapper=True, **_OPTIONS)
def total_of(values: Any) -> float:
    total = 0.0
    for slot in range(len(values)):
        total += values[slot]
    return total


def head(
    steps: Any,
    constants: Any,
    places: Any,
    kernels: Any,
    left: Any,
    right: Any,
    results: Any,
    buffers: Any,
) -> None:
    """Apply the steps to `kernels` in place, a row at a time.

    `right` is (terms, columns), with columns made up to whole blocks.
    """
    columns = buffers.shape[1]
    for row in range(len(left)):
        for result in range(len(results)):
            assign(buffers[results[result]], kernels[result, row], kernels.shape[2])
        for step in range(len(steps)):
            start = steps[step, TERM_START]
            arguments = (
                columns,
                address_of(buffers, 0),
                address_of(places, steps[step, PLACES]),
                0,
                address_of(left, row * left.shape[1] + start),
                address_of(right, start * columns),
                address_of(constants, steps[step, CONSTANTS]),
            )
            call(steps[step, ADDRESS], arguments)
        for result in range(len(results)):
            assign(kernels[result, row], buffers[results[result]], kernels.shape[2])


@inner_loop
def assign(target: Any, source: Any, count: int) -> None:
    for slot in range(count):
        target[slot] = source[slot]


def compiled(function: Any, arrays: str) -> Any:
    """Compile for C-ordered arrays, each written as NumPy's code for its type and then its rank.

    The code r is DTYPE, and rank 0 is a plain number. D is float64 with any strides.
    """
    kinds = {"r": DTYPE, "q": "int64", "i": "int32", "I": "uint32", "d": "float64"}
    kinds |= {"?": "boolean", "D": "float64"}
    arguments = []
    for code, rank in map(tuple, arrays.split()):
        number = getattr(types, kinds[code])
        layout = "A" if code == "D" else "C"
        arguments.append(types.Array(number, int(rank), layout) if rank != "0" else number)
    return njit(types.void(*arguments), cache=True, **_OPTIONS)(function)


if not __package__:  # cache.py has loaded it. backward_loops.py imports it, for its parts
    run_body = compiled(body, "q2 r1 q1 q2 q4 i1 r1 r1 q0 q2 q1 r3 q0 d2 I3 I4 q2 q2 r2 r3")
    run_head = compiled(head, "q2 r1 q1 r3 r2 r2 q1 r2")

"""The compiled loops that carry one pair of inputs forward and then backward while it is in cache.

As in loops.py, they move data and hold no formula, and are loaded through cache.py. They follow a
list of instructions, which gradients/instructions.py writes. All registers lie in one `arena`.
"""

from typing import Any

import numpy as np

from widelimit.kernels.backends.numba.instruction_set import (
    ADDRESS,
    CONSTANTS,
    COPY,
    FIRST_TERM,
    KIND,
    LEVEL,
    PARENT,
    PLACES,
    READ_OUT,
    SEED,
    STEP,
    TABLE,
    TRANSPOSED,
    UNCOPY,
)
from widelimit.kernels.backends.numba.loops import (
    BLOCK,
    address_of,
    assign,
    call,
    compiled,
    copy_slots,
    gather,
    inner_loop,
    lay_out,
    plan_copy,
    total_of,
)

# Columns of a level's counts, and of the list of tables.
SLOTS, COPIED, STRAYS, STRAYS_BACK, REPEATS = range(5)
TABLE_LEVEL, TERMS, TERM_START = range(3)


@inner_loop
def _whole_blocks(count: int) -> int:
    return -(-count // BLOCK) * BLOCK


@inner_loop
def _fill(target: Any, start: int, stop: int, value: float) -> None:
    for slot in range(start, stop):
        target[np.uint64(slot)] = value


@inner_loop
def _invert(index: Any, count: int, inverse: Any, length: int, repeats: Any) -> int:
    """The gather that undoes one. Returns how many slots were read again, and put in `repeats`."""
    for slot in range(length + BLOCK):
        inverse[slot] = 0
    found = 0
    for slot in range(count):
        read = np.int64(index[slot]) - 1
        if read >= 0 and inverse[read] == 0:
            inverse[read] = slot + 1
        elif read >= 0:
            repeats[2 * found] = read
            repeats[2 * found + 1] = slot
            found += 1
    return found


@inner_loop
def _lay_out_levels(
    plane: Any,
    data: Any,
    shapes: Any,
    parents: Any,
    tables: Any,
    moves: Any,
    shifts: Any,
    counts: Any,
) -> None:
    """Each level's tables and shifts, and its copies in both directions."""
    for level in range(len(shapes)):
        slots, copied = lay_out(plane, data, level, shapes[level], tables[level], shifts[0, level])
        counts[level, SLOTS] = slots
        counts[level, COPIED] = copied
        if level == 0:
            continue
        positions = parents[level, 1]
        for position in range(positions):
            shifts[1, level, position] = -shifts[0, level, positions - 1 - position]
        read = tables[level, 2]
        counts[level, STRAYS] = plan_copy(read, copied, moves[level, 0], moves[level, 1])
        length = _whole_blocks(counts[parents[level, 0], SLOTS])
        inverse = tables[level, 3]
        counts[level, REPEATS] = _invert(read, copied, inverse, length, moves[level, 4])
        counts[level, STRAYS_BACK] = plan_copy(inverse, length, moves[level, 2], moves[level, 3])


@inner_loop
def _move_terms(
    rows: Any, terms: Any, spans: Any, shapes: Any, pixel_numbers: Any, counts: Any, back: bool
) -> None:
    """From one side's rows to the order of the plane's slots. Or `back`, for their gradients."""
    for row in range(rows.shape[1]):
        done = 0
        for table in range(len(spans)):
            level = spans[table, TABLE_LEVEL]
            pixels = 1
            for size in shapes[level]:
                pixels *= size
            count = _whole_blocks(counts[level, SLOTS])
            index = pixel_numbers[level, :count]
            for term in range(spans[table, TERMS]):
                start = spans[table, TERM_START] + term * (pixels + 1)
                if back:
                    at_pixels, at_slots = rows[1, row, start:], terms[1, row, done:]
                    for slot in range(count):
                        at_pixels[index[slot]] += at_slots[slot]
                else:
                    gather(terms[0, row, done:], rows[0, row, start:], index)
                    _fill(terms[1, row], done, done + count, 0.0)
                done += count


def body(
    instructions: Any,
    constants: Any,
    places: Any,
    spans: Any,
    shapes: Any,
    parents: Any,
    planes: Any,
    data: Any,
    left: Any,
    right: Any,
    pairs: Any,
    seeds: Any,
    totals: Any,
    tables: Any,
    moves: Any,
    shifts: Any,
    counts: Any,
    starts: Any,
    left_terms: Any,
    right_terms: Any,
    arena: Any,
) -> None:
    """Add each plane's readouts to `totals`, and carry their gradients, the `seeds`, back.

    `left` and `right` are (2, inputs, terms): a row of terms for each input, and its gradient.
    `parents` has each level's parent and how many positions its windows have. The arguments from
    `tables` on are working memory.
    """
    shifts[2, 0, 0] = left_terms[0].size
    shifts[2, 0, 1] = right_terms[0].size
    for plane in range(len(planes)):
        _lay_out_levels(planes[plane], data, shapes, parents, tables, moves, shifts, counts)
        _move_terms(left, left_terms, spans, shapes, tables[:, 0], counts, False)
        _move_terms(right, right_terms, spans, shapes, tables[:, 1], counts, False)
        for table in range(len(spans)):
            count = _whole_blocks(counts[spans[table, TABLE_LEVEL], SLOTS])
            starts[table + 1] = starts[table] + count * spans[table, TERMS]

        for pair in range(pairs.shape[1]):
            for number in range(len(instructions)):
                instruction = instructions[number]
                kind, level = instruction[KIND], instruction[LEVEL]
                slots, copied = counts[level, SLOTS], counts[level, COPIED]
                count = _whole_blocks(slots)
                first, second = places[instruction[PLACES]], places[instruction[PLACES] + 1]
                if kind == COPY:
                    strays = counts[level, STRAYS]
                    source = arena[first - BLOCK :]
                    copy_slots(
                        arena[second:], source, moves[level, 0], copied, moves[level, 1], strays
                    )
                elif kind == UNCOPY:
                    length = _whole_blocks(counts[instruction[PARENT], SLOTS])
                    _uncopy(arena, first, second, length, moves[level], counts[level])
                elif kind == READ_OUT:
                    totals[instruction[TABLE], pair] += total_of(arena[first : first + slots])
                elif kind == SEED:
                    _fill(arena, first, first + slots, seeds[instruction[TABLE], pair])
                    _fill(arena, first + slots, first + count, 0.0)
                else:
                    shift = address_of(shifts[0 if kind == STEP else 2], 0)
                    if kind == TRANSPOSED:  # it reads the gradient past its last slot
                        _fill(arena, first + count, first + copied + 3 * BLOCK, 0.0)
                        count = _whole_blocks(copied)
                        shift = address_of(shifts[1, level], 0)
                    elif kind == STEP:
                        shift = address_of(shifts[0, level], 0)
                    term = starts[instruction[TABLE]] + instruction[FIRST_TERM] * count
                    arguments = (
                        count,
                        address_of(arena, 0),
                        address_of(places, instruction[PLACES]),
                        shift,
                        address_of(left_terms[0, pairs[0, pair]], term),
                        address_of(right_terms[0, pairs[1, pair]], term),
                        address_of(constants, instruction[CONSTANTS]),
                    )
                    call(instruction[ADDRESS], arguments)

        _move_terms(left, left_terms, spans, shapes, tables[:, 0], counts, True)
        _move_terms(right, right_terms, spans, shapes, tables[:, 1], counts, True)


@inner_loop
def _uncopy(arena: Any, source: int, target: int, length: int, moves: Any, counts: Any) -> None:
    """The adjoint of a level's copy."""
    copy_slots(
        arena[target:], arena[source - BLOCK :], moves[2], length, moves[3], counts[STRAYS_BACK]
    )
    for repeat in range(counts[REPEATS]):
        arena[target + moves[4, 2 * repeat]] += arena[source + moves[4, 2 * repeat + 1]]


def head(
    instructions: Any,
    constants: Any,
    places: Any,
    spans: Any,
    kernels: Any,
    cotangent: Any,
    left: Any,
    right: Any,
    distances: Any,
    spread: Any,
    arena: Any,
) -> None:
    """From `cotangent` to the gradients in `kernels`, in their place, a row at a time.

    `left` is (2, rows, terms) and `right` is (bands, 2, terms, columns), with columns made up to
    whole blocks: the terms, and their gradients. The rows are cut evenly into the bands. `spread`
    is working memory, like one band's. Instructions that stop at the result put it in `cotangent`.
    """
    width, columns = cotangent.shape[1], right.shape[3]
    distances[0] = distances[1] = spread[0].size
    goes_back = instructions[-1, KIND] != READ_OUT
    for row in range(len(cotangent)):
        band = right[row * len(right) // len(cotangent)]
        for term in range(left.shape[2]):
            _fill(spread[0, term], 0, columns, left[0, row, term])
            if goes_back:
                _fill(spread[1, term], 0, columns, 0.0)
        for number in range(len(instructions)):
            instruction = instructions[number]
            kind, first = instruction[KIND], places[instruction[PLACES]]
            if kind == COPY:
                assign(arena[first:], kernels[instruction[TABLE], row], width)
            elif kind == UNCOPY:
                assign(kernels[instruction[TABLE], row], arena[first:], width)
            elif kind == SEED:
                assign(arena[first:], cotangent[row], width)
                _fill(arena, first + width, first + columns, 0.0)
            elif kind == READ_OUT:
                if not goes_back:
                    assign(cotangent[row], arena[first:], width)
            else:
                term = (spans[instruction[TABLE], TERM_START] + instruction[FIRST_TERM]) * columns
                arguments = (
                    columns,
                    address_of(arena, 0),
                    address_of(places, instruction[PLACES]),
                    address_of(distances, 0),
                    address_of(spread, term),
                    address_of(band, term),
                    address_of(constants, instruction[CONSTANTS]),
                )
                call(instruction[ADDRESS], arguments)
        for term in range(left.shape[2] if goes_back else 0):
            left[1, row, term] = total_of(spread[1, term, :width])


if not __package__:  # cache.py has loaded it
    run_body = compiled(body, "q2 r1 q1 q2 q2 q2 q4 i1 r3 r3 q2 r2 r2 I3 I3 q3 q2 q1 r3 r3 r1")
    run_head = compiled(head, "q2 r1 q1 q2 r3 r2 r3 r4 q1 r3 r1")

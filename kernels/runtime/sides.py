"""The inputs on the two sides of a kernel, each with a number."""

from typing import NamedTuple

import numpy as np

from widelimit.kernels.model.inputs import (
    InputsLike,
    are_graphs,
    as_inputs,
    is_ragged,
    require_room_for_numbers,
)
from widelimit.kernels.model.network import Network, require_numbers
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array, pieces
from widelimit.kernels.support.errors import InputError


class Inputs(NamedTuple):
    x: Array  # it may be ragged
    numbers: Array  # equal for an input on both sides of the kernel, and otherwise all different

    def part(self, rows: slice) -> "Inputs":
        return Inputs(self.x[rows], self.numbers[rows])


def sides_of(net: Network, x1: InputsLike, x2: InputsLike | None) -> list[Inputs]:
    return numbered(arrays_of(net, x1, x2))


def arrays_of(net: Network, x1: InputsLike, x2: InputsLike | None) -> list[Array]:
    """One set of inputs if the kernel is symmetric, and otherwise two."""
    first = as_inputs(x1, "x1", net, ragged=True)
    require_numbers(net)
    second = first if x2 is None else as_inputs(x2, "x2", net, ragged=True)
    if are_graphs(first) != are_graphs(second):
        raise InputError("x1 and x2 must both be graphs, or neither")
    left, right = first[0].shape, second[0].shape
    if len(left) != len(right) or left[-1] != right[-1]:
        raise InputError(
            f"x1 has shape {(len(first), *left)} and x2 has shape {(len(second), *right)}; "
            "they must agree after the first axis, but for the sizes of their pixel axes"
        )
    return [first] if first is second or _equal(first, second) else [first, second]


def numbered(arrays: list[Array]) -> list[Inputs]:
    """The first set counts up from 0, and the second down from -1."""
    require_room_for_numbers(sum(map(len, arrays)))
    first, *others = arrays
    sides = [Inputs(first, np.arange(len(first)))]
    return sides + [Inputs(x, np.arange(-1, -1 - len(x), -1)) for x in others]


def _equal(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if is_ragged(first):
        return all(first == second if are_graphs(first) else map(np.array_equal, first, second))
    xp = devices.of(first, second)
    return all(
        (xp.asarray(first[piece]) == xp.asarray(second[piece])).all()
        for piece in pieces(first.shape, 2**16 * devices.shares(xp))
    )

"""How many inputs a GPU sweeps at once."""

import math
from typing import Any

from widelimit.kernels.gradients.slots import Slots
from widelimit.kernels.support import devices, hardware

_ENTRIES_IN_A_SHARE = 2**20  # of one covariance
_PART_OF_MEMORY = 4  # a tile may take 1 / this of what is free
_PASSING_ARRAYS = 12  # as large as the widest covariance: gradients, transposes and lanes' sums


def side_of_a_tile(xp: Any, slots: Slots, values: int, terms: int) -> int:
    """If each pair keeps so many `values` for the way back, and each input has so many `terms`."""
    matrices = {matrix for own in slots.matrices.values() for matrix in own if matrix is not None}
    for_all = sum(matrix.nbytes + matrix.T.nbytes for matrix in matrices)
    widest = max(map(len, slots.pairs.values()))
    for_a_pair = 8 * (2 * values + _PASSING_ARRAYS * widest)  # ReLU and attention keep 2 more
    for_an_input = 8 * 4 * terms  # on both sides, with their gradients
    least = for_all + for_a_pair + for_an_input
    devices.require_memory(xp, least, "the gradient of one pair", "Use smaller inputs")

    room = max(devices.free_memory(xp) - for_all, 0) // _PART_OF_MEMORY
    pairs = min(_ENTRIES_IN_A_SHARE * devices.shares(xp) // widest, room // for_a_pair)
    room_on_host = hardware.free_memory() // _PART_OF_MEMORY  # where the terms are made
    return max(min(math.isqrt(pairs), min(room, room_on_host) // for_an_input), 1)

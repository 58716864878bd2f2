"""What carries the gradient back through a tile of pairs, and the way that serves any network."""

import abc
import math
from collections.abc import Callable

import numpy as np

from widelimit.kernels.gradients import gpu_tiles
from widelimit.kernels.gradients.batches import Batch, Group
from widelimit.kernels.gradients.gpu_runs import on_gpu
from widelimit.kernels.gradients.layouts import Grid
from widelimit.kernels.gradients.loop_runs import head_of
from widelimit.kernels.gradients.program import Program
from widelimit.kernels.gradients.runs import InTurn, OnArrays
from widelimit.kernels.gradients.slots import Slots
from widelimit.kernels.gradients.sweep import Sweep, rule_after_reading
from widelimit.kernels.recursion.equations import Contraction
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array

_ENTRIES_IN_A_TILE = 2**15  # of one covariance, which should stay in the cache
_VALUES_IN_A_TILE = 2**23  # all that are kept for the way back


class Pairs(abc.ABC):
    """For the inputs of two groups."""

    tile: int  # the most inputs on each side of one call

    @abc.abstractmethod
    def pull_back(self, left: Batch, right: Batch, cotangent: Array) -> None:
        """Give the batches their gradients.

        `cotangent` is (left inputs, right inputs, left's output pixels, right's).
        """


def have_one_in_common(left: Batch | Group, right: Batch | Group) -> bool:
    """Whether some input is on both sides, and so is to be pinned."""
    return bool(np.isin(left.numbers, right.numbers).any())


class SweptKernel:
    """The kernel's equations and their operations, which serve inputs of all shapes.

    On Numba its expectations, which take most of the time, have `heads`. On a GPU each operation
    has kernels of its own. SymPy's work is done here, since it is not safe on the threads.
    """

    def __init__(self, program: Program, group: Group, backend: str) -> None:
        self.xp = devices.for_backend(backend)
        self.in_turn: Callable[..., InTurn] = OnArrays if self.xp is np else on_gpu(self.xp)
        self.equations = program.of_kernel(program.recursion.equations, group)
        ranges = program.ranges
        on_numba = backend == "numba"
        self.operations = {
            pinned: {
                each: program.operations(each, rule_after_reading(each), ranges, pinned=pinned)
                for each in self.equations
            }
            for pinned in (False, True)
        }
        self.heads = {
            pinned: {
                each: head_of(each, own)
                for each, own in operations.items()
                if on_numba and each.functions and any(operation.tables for operation in own)
            }
            for pinned, operations in self.operations.items()
        }


class SweptPairs(Pairs):
    """With all the pairs of pixels that the kernel needs at once."""

    def __init__(self, kernel: SweptKernel, first: Group, second: Group) -> None:
        self._result = kernel.equations[-1]
        self._kernel = kernel
        shapes = first.shapes, second.shapes
        self._slots = slots = Slots(kernel.equations, {self._result: None}, shapes, kernel.xp)

        values = terms = 0  # for one pair, and for one input
        for equation, operations in kernel.operations[have_one_in_common(first, second)].items():
            tables = {table for operation in operations for table in operation.tables}
            layout, count = slots.layouts[equation], len(slots.pairs[equation])
            kept = 1 if equation in kernel.heads[False] else len(operations)
            values += count * (1 + kept + (3 if equation.feedback else 0))
            length = max(layout.sizes) if isinstance(layout, Grid) else count
            terms += length * sum(table.count for table in tables)
        if kernel.xp is np:
            self.tile = _side_of_a_tile(slots, values, terms)
        else:
            terms += max(_channels_at_slots(slots, group) for group in (first, second))
            self.tile = gpu_tiles.side_of_a_tile(kernel.xp, slots, values, terms)

    def pull_back(self, left: Batch, right: Batch, cotangent: Array) -> None:
        pinned = have_one_in_common(left, right)
        operations, heads = self._kernel.operations[pinned], self._kernel.heads[pinned]
        sweep = Sweep(self._slots, operations.__getitem__, left, right, heads, self._kernel.in_turn)
        for _ in sweep.forward():
            pass
        seed = self._kernel.xp.asarray(cotangent).transpose(2, 0, 3, 1)  # all pairs lie in a grid
        sweep.backward(lambda equation, _: seed if equation is self._result else None)


def _side_of_a_tile(slots: Slots, values: int, terms: int) -> int:
    """On the CPU."""
    size = 8 * (values + 2 * terms) * hardware.cores()
    if size > hardware.FEW_BYTES:
        hardware.require_memory(size, "the gradient of one pair", "Use smaller inputs")
    widest = max(len(pairs) for pairs in slots.pairs.values())
    pairs = min(_ENTRIES_IN_A_TILE // widest, _VALUES_IN_A_TILE // values)
    return max(min(math.isqrt(pairs), _VALUES_IN_A_TILE // (terms + 1)), 1)


def _channels_at_slots(slots: Slots, group: Group) -> int:
    """How many numbers an input has, once it is laid out for the inner products."""
    listed = (
        slots.layouts[equation].rows
        for equation in slots.equations
        if equation.reads is Contraction.CHANNELS
    )
    return int(max(group.x[0].size, max(listed, default=0) * group.x.shape[-1]))

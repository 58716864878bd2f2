"""The pairs of pixels that each equation needs, and the sparse matrices that read them.

A *slot* holds one pair of pixels. An equation's sum over a filter, a pooling window or a readout is
a matrix from its source's slots to its own, so the sum's adjoint is that matrix transposed.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.model.primitives import Filter, Sizes, Value
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing
from widelimit.kernels.recursion.geometry import NOTHING
from widelimit.kernels.recursion.readings import Reading
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array

Shapes = Mapping[Value, Sizes]
_BYTES_IN_AN_ENTRY = 64  # of a matrix, while it is being made


class Slots:
    """For the `wanted` pairs of some equations, between inputs with the two `shapes`.

    A pair of pixels (a, b) has the number a times the right's pixels, plus b.

    Attributes:
        pairs: The rising numbers of the pairs in each needed equation's slots.
        matrices: For each, one for each operand. None stands for the identity.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        wanted: Mapping[Equation, Array],
        shapes: tuple[Shapes, Shapes],
    ) -> None:
        self._shapes = shapes
        self.pairs = dict(wanted)
        for equation in filter(self.pairs.__contains__, reversed(equations)):
            for operand, (read, _) in zip(equation.operands, self._reads(equation), strict=False):
                before = self.pairs.get(operand, np.empty(0, int))
                self.pairs[operand] = np.union1d(before, read[read != NOTHING])
        self.equations = [equation for equation in equations if equation in self.pairs]
        self.matrices = {equation: self._matrices(equation) for equation in self.equations}

    def sizes(self, equation: Equation) -> tuple[int, int]:
        """How many pixels its left and its right value have."""
        left, right = self._pixel_shapes(equation)
        return math.prod(left), math.prod(right)

    def pixels(self, equation: Equation) -> tuple[Array, Array]:
        """The left and the right pixel of each of its slots."""
        return np.divmod(self.pairs[equation], self.sizes(equation)[1])

    def _pixel_shapes(self, equation: Equation) -> list[Sizes]:
        return [shapes[value] for shapes, value in zip(self._shapes, equation.values, strict=True)]

    def _matrices(self, equation: Equation) -> list[Any]:
        found: list[Any] = []
        for operand, reading in zip(equation.operands, self._reads(equation), strict=False):
            held = self.pairs[operand]
            is_plain = reading.sources.shape == (len(held), 1) and (reading.weights == 1).all()
            if is_plain and np.array_equal(reading.sources[:, 0], held):
                found.append(None)
                continue
            slots = np.searchsorted(held, reading.sources)
            slots[reading.sources == NOTHING] = NOTHING
            found.append(Reading(slots, reading.weights).matrix(len(held)))
        return found

    def _reads(self, equation: Equation) -> tuple[Reading, Reading]:
        """The pairs that each slot reads of the source, and of the other operand."""
        own = self.pairs[equation][:, None]
        in_place = Reading(own, np.ones(own.shape))
        if equation.source is None or equation.reads is None:
            return in_place, in_place
        shapes = self._pixel_shapes(equation.source)
        columns = math.prod(shapes[1])
        if equation.reads is Contraction.TRACE:
            diagonal = np.tile(np.arange(columns) * (columns + 1), (len(own), 1))
            return Reading(diagonal, np.full(diagonal.shape, 1 / columns)), in_place

        a, b = self.pixels(equation)
        if isinstance(equation.reads, Mixing):  # the two pixels move on their own
            first, second = map(Reading.of_map, equation.reads, shapes)
            _require_room(len(a) * first.sources.shape[1] * second.sources.shape[1], equation)
            left, right = first.sources[a, :, None], second.sources[b, None, :]
            weights = first.weights[a, :, None] * second.weights[b, None, :]
        else:  # they move together
            assert isinstance(equation.reads, Filter)
            _require_room(len(a) * equation.reads.positions, equation)
            first, second = (Reading.of_filter(equation.reads, shape) for shape in shapes)
            left, right = first.sources[a], second.sources[b]
            if not equation.reads.shared:
                left = np.where((a == b)[:, None], left, NOTHING)
            weights = np.broadcast_to(equation.constants["coefficients"], left.shape)
        read = np.where((left == NOTHING) | (right == NOTHING), NOTHING, left * columns + right)
        flat = len(a), math.prod(read.shape[1:])
        return Reading(read.reshape(flat), weights.reshape(flat)), in_place


def _require_room(entries: int, equation: Equation) -> None:
    size = entries * _BYTES_IN_AN_ENTRY
    if size > hardware.FEW_BYTES:
        what = f"{equation.label}: its gradient's table of pixel pairs"
        hardware.require_memory(size, what, "Use smaller inputs")

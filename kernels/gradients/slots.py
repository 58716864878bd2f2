"""The pairs of pixels that each equation needs, and the sparse matrices that read them.

A *slot* holds one pair of pixels. An equation's sum over a filter, a pooling window or a readout is
a matrix from its source's slots to its own, so the sum's adjoint is that matrix transposed. A map
that each input has of its own is left to the sweep, which needs all the pairs for it.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends.cuda.sparse_matrix import for_arrays_of
from widelimit.kernels.gradients.layouts import Grid, Layout, Listed
from widelimit.kernels.model.primitives import Filter, OwnMap, Sizes, Value
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing
from widelimit.kernels.recursion.geometry import NOTHING
from widelimit.kernels.recursion.readings import Reading
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array

Shapes = Mapping[Value, Sizes]
_BYTES_IN_AN_ENTRY = 64  # of a matrix, while it is being made


def has_own_maps(equation: Equation) -> bool:
    """Whether it mixes pixels by matrices that differ from input to input."""
    maps = equation.reads if isinstance(equation.reads, Mixing) else ()
    return any(isinstance(pixel_map, OwnMap) for pixel_map in maps)


class Slots:
    """For the `wanted` pairs of some equations, between inputs with the two `shapes`.

    A pair of pixels (a, b) has the number a times the right's pixels, plus b. None wants them all.
    The layouts and the matrices are for the arrays of `xp`.

    Attributes:
        pairs: The rising numbers of the pairs in each needed equation's slots.
        layouts: How each one's slots lie in an array.
        matrices: For each, one for each operand. None stands for the identity.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        wanted: Mapping[Equation, Array | None],
        shapes: tuple[Shapes, Shapes],
        xp: Any = np,
    ) -> None:
        self._xp = xp
        self._shapes = shapes
        self._counted: dict[int, Array] = {}  # equations that have all their pairs share these
        # Equal layers read alike, so depth adds no tables to make or to hold.
        self._read_pairs: dict[Hashable, list[Array]] = {}
        self._made: dict[Hashable, list[Any]] = {}
        self.pairs = {
            equation: self._all_pairs(equation) if pairs is None else pairs
            for equation, pairs in wanted.items()
        }
        for equation in filter(self.pairs.__contains__, reversed(equations)):
            if has_own_maps(equation):
                self.pairs[equation] = self._all_pairs(equation)
            elif equation.feedback and not self._has_all(equation):
                self.pairs[equation] = self._with_earlier_steps(equation)
            self._add_to_operands(equation)
        self.equations = [equation for equation in equations if equation in self.pairs]
        self.layouts = {equation: self._layout(equation) for equation in self.equations}
        self.matrices = {equation: self._matrices(equation) for equation in self.equations}

    def sizes(self, equation: Equation) -> tuple[int, int]:
        """How many pixels its left and its right value have."""
        left, right = self._pixel_shapes(equation)
        return math.prod(left), math.prod(right)

    def diagonal(self, equation: Equation) -> Array:
        """The slot of each pixel with itself. It must have them all."""
        pixels = self.sizes(equation)[1]
        return np.searchsorted(self.pairs[equation], np.arange(pixels) * (pixels + 1))

    def has_only_variances(self, equation: Equation) -> bool:
        """Whether each of its slots pairs a pixel with itself."""
        return bool(np.equal(*self._pixels(equation)).all())

    def _pixels(self, equation: Equation) -> tuple[Array, Array]:
        """The left and the right pixel of each of its slots."""
        return np.divmod(self.pairs[equation], self.sizes(equation)[1])

    def _pixel_shapes(self, equation: Equation) -> list[Sizes]:
        return [shapes[value] for shapes, value in zip(self._shapes, equation.values, strict=True)]

    def _all_pairs(self, equation: Equation) -> Array:
        count = math.prod(self.sizes(equation))
        if count not in self._counted:
            _require_room(count, equation)
            self._counted[count] = np.arange(count)
        return self._counted[count]

    def _has_all(self, equation: Equation) -> bool:
        return len(self.pairs.get(equation, ())) == math.prod(self.sizes(equation))

    def _reads_all_in_place(self, equation: Equation) -> bool:
        return self._has_all(equation) and (equation.reads is None or has_own_maps(equation))

    def _with_earlier_steps(self, equation: Equation) -> Array:
        """Its pairs, and with each (a, b) also (a - 1, b - 1), down to a first step."""
        rows, columns = self.sizes(equation)
        a, b = self._pixels(equation)
        lengths = np.zeros(rows + columns - 1, int)  # of the diagonals, by b - a from 1 - rows
        np.maximum.at(lengths, b - a + rows - 1, np.minimum(a, b) + 1)
        _require_room(int(lengths.sum()), equation)
        shifts = np.arange(1 - rows, columns)
        firsts = np.where(shifts < 0, -shifts * columns, shifts)
        steps = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        return np.sort(np.repeat(firsts, lengths) + steps * (columns + 1))

    def _add_to_operands(self, equation: Equation) -> None:
        if self._reads_all_in_place(equation):
            self.pairs |= dict.fromkeys(equation.operands, self.pairs[equation])
        elif not all(map(self._has_all, equation.operands)):
            kind = self._kind_of_reading(equation)
            if kind not in self._read_pairs:
                readings = self._reads(equation)[: len(equation.operands)]
                self._read_pairs[kind] = [np.unique(read[read != NOTHING]) for read, _ in readings]
            for operand, read in zip(equation.operands, self._read_pairs[kind], strict=True):
                before = self.pairs.get(operand)
                self.pairs[operand] = read if before is None else np.union1d(before, read)

    def _kind_of_reading(self, equation: Equation) -> Hashable:
        """All that its readings depend on."""
        shapes = [tuple(self._pixel_shapes(each)) for each in (equation, *equation.operands)]
        weights = tuple(equation.constants.get("coefficients", ()))
        return equation.reads, equation.source is None, weights, *shapes, self._held(equation)

    def _held(self, equation: Equation) -> bytes | None:
        return None if self._has_all(equation) else self.pairs[equation].tobytes()

    def _layout(self, equation: Equation) -> Layout:
        if self._has_all(equation):
            return Grid(self.sizes(equation), self._xp)
        return Listed(self.pairs[equation], self.sizes(equation), self._xp)

    def _matrices(self, equation: Equation) -> list[Any]:
        if self._reads_all_in_place(equation):
            return [None] * len(equation.operands)
        kind = self._kind_of_reading(equation), *map(self._held, equation.operands)
        if kind not in self._made:
            self._made[kind] = self._new_matrices(equation)
        return self._made[kind]

    def _new_matrices(self, equation: Equation) -> list[Any]:
        found: list[Any] = []
        for operand, reading in zip(equation.operands, self._reads(equation), strict=False):
            held = self.pairs[operand]
            is_plain = reading.sources.shape == (len(held), 1) and (reading.weights == 1).all()
            lie_alike = self.layouts[operand].rows == self.layouts[equation].rows
            if is_plain and lie_alike and np.array_equal(reading.sources[:, 0], held):
                found.append(None)
                continue
            slots = np.searchsorted(held, reading.sources)
            slots[reading.sources == NOTHING] = NOTHING
            found.append(for_arrays_of(self._xp, Reading(slots, reading.weights).matrix(len(held))))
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

        a, b = self._pixels(equation)
        if isinstance(equation.reads, Mixing):  # the two pixels move on their own
            maps = equation.reads
            assert not isinstance(maps.left, OwnMap)
            assert not isinstance(maps.right, OwnMap)
            first, second = map(Reading.of_map, (maps.left, maps.right), shapes)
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

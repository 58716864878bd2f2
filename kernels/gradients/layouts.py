"""Where an equation's slots lie in an array (rows, left inputs, columns, right inputs).

If each input meets itself `alone`, the last axis has length 1, and both sides' inputs lie along the
second. A side is 0 for the left and 1 for the right.
"""

import abc
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from widelimit.kernels.backends.cuda.sparse_matrix import for_arrays_of
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import array_code


class Front(NamedTuple):
    """The `rows` of one step of the left sequence.

    Their entries at `later` follow the whole array's at `earlier` by a step on both sides. The rest
    are at a first step.
    """

    rows: slice
    later: Any
    earlier: Any


class Layout(abc.ABC):
    """The slots are the rows and columns in C order. The two values have `sizes` pixels.

    The arrays that it takes and gives are those of `xp`. Inputs are `alone` only on the host.
    """

    rows: int
    columns: int
    sizes: tuple[int, int]
    xp: Any

    def by_slot(self, k: Array) -> Array:
        """As (slots, left inputs, right inputs)."""
        return k.swapaxes(1, 2).reshape(self.rows * self.columns, k.shape[1], k.shape[3])

    def laid_out(self, by_slot: Array) -> Array:
        """The inverse of `by_slot`."""
        k = by_slot.reshape(self.rows, self.columns, *by_slot.shape[1:])
        return contiguous(k.swapaxes(1, 2))

    @abc.abstractmethod
    def placed(self, table: Array, side: int, *, alone: bool) -> Array:
        """From (terms, pixels, inputs), to terms that each broadcast against a covariance."""

    @abc.abstractmethod
    def gathered(self, placed: Array, side: int, *, alone: bool) -> Array:
        """The adjoint of `placed`."""

    @abc.abstractmethod
    def inner_products(self, first: Array, second: Array, *, alone: bool) -> Array:
        """The input's rule, on two arrays (inputs, pixels, channels)."""

    @abc.abstractmethod
    def in_channels(self, gradient: Array, partner: Array, side: int, *, alone: bool) -> Array:
        """The sum of the gradient times the other side's channels, as (inputs, pixels, those)."""

    @abc.abstractmethod
    def fronts(self) -> Iterator[Front]:
        """In the order of time. With each pair of steps, the slots must hold the pair before."""


class Grid(Layout):
    """All pairs, with a row for each left pixel. No term is copied, and NumPy's loops are long."""

    def __init__(self, sizes: tuple[int, int], xp: Any) -> None:
        self.xp = xp
        self.rows, self.columns = self.sizes = sizes

    def placed(self, table: Array, side: int, *, alone: bool) -> Array:
        if side == 0:
            return table[:, :, :, None, None]
        if alone:
            return contiguous(table.swapaxes(1, 2))[:, None, :, :, None]
        return table[:, None, None]

    def gathered(self, placed: Array, side: int, *, alone: bool) -> Array:
        if side == 0:
            return placed[:, :, :, 0, 0]
        if alone:
            return placed[:, 0, :, :, 0].swapaxes(1, 2)
        return placed[:, 0, 0]

    def inner_products(self, first: Array, second: Array, *, alone: bool) -> Array:
        if alone:
            by_input = array_code.input_kernel(first, second)
            return contiguous(by_input.swapaxes(0, 1))[..., None]
        products: Array = array_code.input_kernel(_by_pixel(first), _by_pixel(second))
        return products.reshape(self.rows, len(first), self.columns, len(second))

    def in_channels(self, gradient: Array, partner: Array, side: int, *, alone: bool) -> Array:
        if alone:
            matrices = gradient[..., 0].swapaxes(0, 1)
            return np.asarray((matrices.swapaxes(1, 2) if side else matrices) @ partner)
        matrix = gradient.reshape(math.prod(gradient.shape[:2]), -1)
        found: Array = (matrix.T if side else matrix) @ _by_pixel(partner)
        return found.reshape(self.sizes[side], -1, partner.shape[-1]).swapaxes(0, 1)

    def fronts(self) -> Iterator[Front]:
        yield Front(slice(0, 1), slice(0), slice(0))
        for row in range(1, self.rows):
            yield Front(slice(row, row + 1), np.s_[:, :, 1:], np.s_[row - 1 : row, :, :-1])


class Listed(Layout):
    """Some pairs, with a row for each. They are numbered as in slots.py."""

    def __init__(self, pairs: Array, sizes: tuple[int, int], xp: Any) -> None:
        self.xp = xp
        self.rows, self.columns, self.sizes = len(pairs), 1, sizes
        self._pairs = pairs
        self._pixels = np.divmod(pairs, sizes[1])
        self._indices = [*map(xp.asarray, self._pixels)]
        self._sums: dict[int, Any] = {}  # for `_to_pixels`, by side

    def placed(self, table: Array, side: int, *, alone: bool) -> Array:
        at_slots: Array = table.take(self._indices[side], axis=1)
        return at_slots[:, :, None, None] if side and not alone else at_slots[..., None, None]

    def gathered(self, placed: Array, side: int, *, alone: bool) -> Array:
        at_slots = placed[:, :, 0, 0] if side and not alone else placed[..., 0, 0]
        return self._to_pixels(at_slots.swapaxes(0, 1), side).swapaxes(0, 1)

    def inner_products(self, first: Array, second: Array, *, alone: bool) -> Array:
        first, second = self._at_slots(first, 0), self._at_slots(second, 1)
        if alone:
            first, second = first[:, :, None], second[:, :, None]
        products: Array = array_code.input_kernel(first, second)
        return products if alone else products[:, :, None]

    def in_channels(self, gradient: Array, partner: Array, side: int, *, alone: bool) -> Array:
        matrices, channels = gradient[:, :, 0], self._at_slots(partner, 1 - side)
        if alone:
            found = matrices * channels
        else:
            found = (matrices.swapaxes(1, 2) if side else matrices) @ channels
        return self._to_pixels(found, side).swapaxes(0, 1)

    def fronts(self) -> Iterator[Front]:
        left, right = self._pixels
        follows = (left > 0) & (right > 0)
        before = np.searchsorted(self._pairs, self._pairs - self.sizes[1] - 1)
        starts = np.flatnonzero(np.diff(left, prepend=-1)).tolist()
        for start, stop in itertools.pairwise([*starts, self.rows]):
            later = np.flatnonzero(follows[start:stop])
            yield Front(slice(start, stop), *map(self.xp.asarray, (later, before[start + later])))

    def _at_slots(self, x: Array, side: int) -> Array:
        """As (slots, inputs, channels)."""
        at_slots: Array = x.swapaxes(0, 1)[self._indices[side]]
        return at_slots

    def _to_pixels(self, at_slots: Array, side: int) -> Array:
        """The sum over the slots that hold each pixel on that side."""
        if side not in self._sums:
            entries = np.ones(self.rows), (self._pixels[side], np.arange(self.rows))
            matrix = sparse.csr_array(entries, shape=(self.sizes[side], self.rows))
            self._sums[side] = for_arrays_of(self.xp, matrix)
        return times(self._sums[side], at_slots)


def contiguous(array: Array) -> Array:
    """In C order, on the device where it lies."""
    found: Array = devices.of(array).ascontiguousarray(array)
    return found


def times(matrix: Any, array: Array) -> Array:
    """The matrix, along the first axis."""
    flat = array.reshape(len(array), math.prod(array.shape[1:]))
    product: Array = matrix @ flat
    return product.reshape(matrix.shape[0], *array.shape[1:])


def _by_pixel(x: Array) -> Array:
    """A row for each pixel of each input, in a grid's order."""
    return x.swapaxes(0, 1).reshape(-1, x.shape[-1])

"""Which pixel pairs a readout needs, and where each is stored.

A convolution shifts both pixels of a pair together (Eq. 7), so the pairs at one offset never mix
with the rest. They form a *plane* about as large as an image. A pooled kernel is a sum over
planes, in O(d) memory; a flatten kernel needs the plane at offset 0 alone.

A plane is a product over the pixel axes of *strands*. A strand lists its axis's pairs at every
*level*: the input, the output of each filtered layer, and last the readout. Copying the previous
level into place turns any stride and padding into a sum of shifted slices, which vectorises.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from widelimit.kernels.geometry import NOTHING, Window
from widelimit.kernels.inputs import Array

_LARGEST_GAP_TRIED = 8  # sharing more than this saves little, and costs span^2 to find


@dataclass(frozen=True)
class Level:
    """One axis of a plane at one level. Slot j holds the pair of pixels (left[j], right[j]).

    Slot j reads filter position beta from slot `source[j + shifts[beta]]` of the previous level.
    Slots from `used` on, and some before, hold NOTHING: they only keep windows apart.
    """

    used: int
    left: Array
    right: Array
    source: Array
    shifts: Array


@dataclass(frozen=True, eq=False)
class Strand:
    """One axis of a plane, from the input to the readout."""

    levels: tuple[Level, ...]


Plane: TypeAlias = tuple[Strand, ...]


def strand(windows: tuple[Window, ...], offset: int, only: int | None = None) -> Strand:
    """What the pairs (a, a + offset) need, for every output pixel a or for `only` that one.

    Offsets wrap around, so that circular padding stays inside a plane and planes are of one size.
    """
    size = windows[-1].outputs
    pixels = np.arange(size) if only is None else np.array([only])
    pairs = _pair(pixels, (pixels + offset) % size, size)

    layouts = []
    for window in reversed(windows):
        needs = _needs(pairs, window)
        layouts.append((window, pairs, needs))
        pairs = np.unique(needs[needs != NOTHING])

    slots = np.arange(len(pairs))
    levels = [Level(len(pairs), *_pixels(pairs, windows[0].size), slots, np.zeros(1, int))]
    for window, outputs, needs in reversed(layouts):
        sources = np.full(needs.shape, NOTHING)
        sources[needs != NOTHING] = slots[np.searchsorted(pairs, needs[needs != NOTHING])]
        pairs, slots = outputs, _slots(sources, window)
        levels.append(_level(window, pairs, slots, sources))
    return Strand(tuple(levels))


def _pair(left: Array, right: Array, size: int) -> Array:
    """One number for a pair, such that sorting puts neighbours at the same offset together."""
    return np.asarray((right - left) % size * size + left)


def _pixels(pairs: Array, size: int) -> tuple[Array, Array]:
    offset, left = np.divmod(pairs, size)
    return left, (left + offset) % size


def _needs(pairs: Array, window: Window) -> Array:
    """The input pair under each filter position of each output pair."""
    left, right = _pixels(pairs, window.outputs)
    under_left, under_right = window.sources(left), window.sources(right)
    needed = (under_left != NOTHING) & (under_right != NOTHING)
    if not window.shared:
        needed &= (left == right)[:, None]  # independent weights: the rest have covariance 0
    return np.where(needed, _pair(under_left, under_right, window.size), NOTHING)


def _slots(sources: Array, window: Window) -> Array:
    """Place each pair as near the one before as the overlap of their windows allows."""
    apart = -(-window.span // window.stride)
    gaps = np.full(len(sources), apart)
    for gap in range(min(apart - 1, _LARGEST_GAP_TRIED), 0, -1):
        shift = gap * window.stride
        gaps[1:][(sources[:-1, shift:] == sources[1:, :-shift]).all(axis=1)] = gap
    return np.asarray(np.cumsum(gaps) - apart)


def _level(window: Window, pairs: Array, slots: Array, sources: Array) -> Level:
    used = int(slots[-1]) + 1 if len(slots) else 0
    # A stride s deals the input into s runs, in each of which the step is 1.
    within, run = np.divmod(np.arange(window.span), window.stride)
    run_length = used + within[-1]
    shifts = run * run_length + within
    left, right, source = np.full((3, (run.max() + 1) * run_length), NOTHING)
    left[slots], right[slots] = _pixels(pairs, window.outputs)
    source[slots[:, None] + shifts] = sources
    return Level(used, left, right, source, shifts)

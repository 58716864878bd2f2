"""Which pixel pairs a readout needs, and where each is stored.

A convolution shifts both pixels of a pair together (Eq. 7), so the pairs at one offset never mix
with the rest. They form a *plane* about as large as an image. A pooled kernel is a sum over
planes, in O(d) memory; a flatten kernel needs the plane at offset 0 alone. Average
pooling does mix offsets, so before it a plane takes in its neighbours.

A plane is a product over the pixel axes of *strands*. A strand lists its axis's pairs at every
*level*: the input, the output of each layer with windows, and last the readout. Copying the
previous level into place turns any stride and padding into a sum of shifted slices, for SIMD.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from widelimit.kernels.recursion.geometry import NOTHING, Window
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array

_LARGEST_GAP_TRIED = 8  # sharing more than this saves little, and costs span^2 to find
_CACHED_SLOTS = 2**20


@dataclass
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
    source_length: int  # of that previous level
    _packed: bytes = field(default=b"", init=False)

    @property
    def packed(self) -> bytes:
        # Not a cached_property, whose lock in Python 3.11 a forked child can find held.
        if not self._packed:
            tables = np.hstack([self.left, self.right, self.source, self.shifts])
            self._packed = tables.astype("i4").tobytes()
        return self._packed


@dataclass(frozen=True, eq=False)
class Strand:
    """One axis of a plane, from the input to the readout."""

    levels: tuple[Level, ...]


Plane: TypeAlias = tuple[Strand, ...]


class Link(NamedTuple):
    """How a level follows from an earlier one, on one axis."""

    window: Window
    parent: int | None  # None where a stage starts: at the input, or at a pooled covariance
    twin: int | None = None  # a level that is added to this one, and so needs the same slots
    whole: bool = False  # it pairs every pixel with itself, needed or not


class Extent(NamedTuple):
    """The size of one axis of a plane, with an entry for each level."""

    used: list[int]
    lengths: list[int]

    @classmethod
    def of(cls, axis: Strand) -> "Extent":
        lengths = [max(len(level.source), 1) for level in axis.levels]
        return cls([level.used for level in axis.levels], lengths)

    def with_room_for(self, other: "Extent") -> "Extent":
        return Extent([*map(max, self.used, other.used)], [*map(max, self.lengths, other.lengths)])


class Planes:
    """Every plane of the given offsets. Each argument has an entry for each axis; see `strand`."""

    def __init__(
        self,
        links: Sequence[tuple[Link, ...]],
        offsets: Sequence[int],
        only: Sequence[int | None],
        pool: Sequence[Window | None],
    ) -> None:
        self._links = links
        self._offsets = offsets
        self._ends = only, pool
        self.count = math.prod(offsets)
        self.own: Plane = tuple(map(strand, links, [0] * len(links), only, pool))
        lengths = [[len(level.source) for level in axis.levels] for axis in self.own]
        self.slots = [math.prod(level) for level in zip(*lengths, strict=True)]
        self._room = _CACHED_SLOTS // (sum(map(sum, lengths)) + 64) + 8
        self._strand = functools.lru_cache(self._room)(strand)
        self._typical: list[Extent] = []
        self._extents: list[Extent] = []

    @property
    def typical(self) -> list[Extent]:
        """Each axis of the plane halfway through the offsets, which most planes are like."""
        if not self._typical:
            halfway = [count // 2 for count in self._offsets]
            axes = zip(self.own, self._links, halfway, *self._ends, strict=True)
            strands = [self._strand(*axis) if axis[1] else own for own, *axis in axes]
            self._typical = [*map(Extent.of, strands)]  # all at once, since jobs share a plan
        return self._typical

    @property
    def extents(self) -> list[Extent]:
        """The most on each axis. Offset 0 alone passes a local layer; the others leave gaps."""
        if not self._extents:
            self._extents = [*map(Extent.with_room_for, self.typical, map(Extent.of, self.own))]
        return self._extents

    @property
    def most_slots(self) -> list[int]:
        """At each level, of any plane."""
        lengths = (axis.lengths for axis in self.extents)
        return [math.prod(level) for level in zip(*lengths, strict=True)]

    def strands(self, planes: int) -> list[int]:
        """How many each axis has among that many planes in a row."""
        counts = []
        repeats = self.count
        for offsets in self._offsets:
            repeats //= offsets
            counts.append(min(offsets, -(-(planes - 1) // repeats) + 1))
        return counts

    def table_slots(self, planes: int) -> int:
        """The slots in those strands."""
        axes = zip(self.extents, self.strands(planes), strict=True)
        return sum(sum(axis.lengths) * count for axis, count in axes)

    @property
    def cached_slots(self) -> int:
        """The most that the strands kept for later planes come to."""
        longest = max(sum(axis.lengths) for axis in self.extents)
        return min(self.table_slots(self.count), self._room * longest)

    @property
    def built_slots(self) -> int:
        """The slots in all the strands that one pass over the planes has to make."""
        if sum(self._offsets) <= self._room:
            return self.table_slots(self.count)
        times = itertools.accumulate(self._offsets, operator.mul)
        axes = zip(self.typical, self._offsets, times, strict=True)
        return sum(sum(axis.lengths) * made for axis, offsets, made in axes if offsets > 1)

    def __iter__(self) -> Iterator[Plane]:
        for offset in itertools.product(*map(range, self._offsets)):
            yield tuple(map(self._strand, self._links, offset, *self._ends))


def strand(links: tuple[Link, ...], offset: int, only: int | None, pool: Window | None) -> Strand:
    """What the pairs (a, a + offset) need, for every output pixel a or for `only` that one.

    Link n makes level n. Offsets wrap around, so that circular padding stays inside a plane and
    planes are of one size. The sources of a level with no parent are the pairs' numbers, by which a
    pooled covariance is kept (see stages.py). With `pool`, the strand ends in an outlet to one.
    """
    size = links[-1].window.outputs
    pixels = np.arange(size) if only is None else np.array([only])
    pairs, needs = _needed_pairs(links, _pair(pixels, (pixels + offset) % size, size))

    slots: list[Array] = []  # of each level's pairs
    levels: list[Level] = []
    for level, (window, parent, _, _) in enumerate(links):
        at = _pixels(pairs[level], window.outputs)
        if parent is None:
            slots.append(np.arange(len(pairs[level])))
            levels.append(
                Level(len(pairs[level]), *at, pairs[level], np.zeros(1, int), window.size**2)
            )
            continue
        wanted = needs[level]
        sources = np.full(needs[level].shape, NOTHING)
        found = np.searchsorted(pairs[parent], wanted[wanted != NOTHING])
        sources[wanted != NOTHING] = slots[parent][found]
        # Pooling shares nothing between pairs. Dilated windows overlap `dilation` pixels apart.
        layout = Window(0, window.positions, window.positions) if window.crossed else window
        order = np.argsort(pairs[level] % window.outputs % window.dilation, kind="stable")
        slots.append(np.empty_like(order))
        slots[level][order] = _slots(sources[order], layout)
        levels.append(_level(layout, at, slots[level], sources, levels[parent]))
    if pool:
        levels.append(_outlet(pool, offset))
    return Strand(tuple(levels))


def _needed_pairs(
    links: tuple[Link, ...], last: Array
) -> tuple[dict[int, Array], dict[int, Array]]:
    """Back from the `last` level's pairs: those of each level, and the pairs that each reads."""
    pairs = {len(links) - 1: last}
    needs = {}
    positions = [link.window.positions for link in links]
    # For each pair, the bytes that a level and those before it keep, and that they pass through.
    kept = list(itertools.accumulate(8 * count + 64 for count in positions))
    passing = [48 * count + 64 for count in itertools.accumulate(positions, max)]
    for level, (window, parent, twin, whole) in reversed(list(enumerate(links))):
        pairs.setdefault(level, last[:0])
        if whole:  # the pairs at offset 0 have the first numbers
            pairs[level] = _union(pairs[level], np.arange(window.outputs))
        if parent is None:
            continue
        _require_room(len(pairs[level]) * (kept[level] + passing[level]), links)
        needs[level] = wanted = _needs(pairs[level], window)
        pairs[parent] = _union(pairs.get(parent, wanted[:0, 0]), wanted[wanted != NOTHING])
        if twin is not None:
            pairs[twin] = pairs[level]
    return pairs, needs


def _union(first: Array, second: Array) -> Array:
    """As `np.union1d`, whose hashing is far slower on numbers that are nearly in order."""
    both = np.sort(np.concatenate([first, second]), kind="stable")
    is_new = np.ones(len(both), bool)
    is_new[1:] = both[1:] != both[:-1]
    return np.asarray(both[is_new])


def _require_room(size: int, links: tuple[Link, ...]) -> None:
    """A plan is made of strands, so they cannot wait for memory.py's estimate of it."""
    if size > hardware.FEW_BYTES:
        longest = max(link.window.span for link in links)
        hardware.require_memory(
            size,
            f"laying out windows of {longest:,} along {links[0].window.size:,} pixels",
            "Use smaller inputs, filters or pooling windows",
        )


def _outlet(pool: Window, offset: int) -> Level:
    """Slot `source[j]` is added to the pooled pair `left[j]`. A window's slots are together."""
    members = pool.sources(np.arange(pool.outputs)).ravel()
    owners = np.full(pool.size + 1, NOTHING)
    owners[members] = np.arange(len(members)) // pool.span
    left, right = owners[members], owners[(members + offset) % pool.size]
    pooled = (members != NOTHING) & (right != NOTHING)
    places = np.where(pooled, _pair(left, right, pool.outputs), NOTHING)
    return Level(len(members), places, places, members, np.arange(pool.span), pool.size)


def pair_numbers(shape: tuple[int, ...]) -> Array:
    """Where a kept covariance has each pair of pixels, as a matrix with the pixels in C order."""
    numbers = np.zeros((1, 1), int)
    for size in shape:
        pixels = np.arange(size)
        along = _pair(pixels[:, None], pixels, size)
        numbers = numbers[:, None, :, None] * size**2 + along[:, None]
        numbers = numbers.reshape(len(numbers) * size, -1)
    return numbers


def _pair(left: Array, right: Array, size: int) -> Array:
    """One number for a pair, such that sorting puts neighbours at the same offset together."""
    return np.asarray((right - left) % size * size + left)


def _pixels(pairs: Array, size: int) -> tuple[Array, Array]:
    offset, left = np.divmod(pairs, size)
    return left, (left + offset) % size


def _needs(pairs: Array, window: Window) -> Array:
    """The input pair under each filter position of each output pair."""
    left, right = _pixels(pairs, window.outputs)
    under_left, under_right = window.pairs(left, right)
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


def _level(
    window: Window, pixels: tuple[Array, Array], slots: Array, sources: Array, parent: Level
) -> Level:
    used = int(slots.max(initial=-1)) + 1
    # A stride s deals the input into s runs, in each of which the step is 1.
    within, run = np.divmod(np.arange(window.span), window.stride)
    run_length = used + within[-1]
    shifts = run * run_length + within
    left, right, source = np.full((3, (run.max() + 1) * run_length), NOTHING)
    left[slots], right[slots] = pixels
    source[slots[:, None] + shifts] = sources
    return Level(used, left, right, source, shifts, len(parent.source))

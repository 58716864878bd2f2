"""The Gram matrix where planes cannot serve, from the covariances of all pairs of pixels.

That is for inputs whose shapes differ, and for the recursions that graph.py names. Each batch of
inputs of one shape first meets itself on the dense executor. The pairs then run on sheets or, for
the back end "numpy", on that executor too.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.compiler.sheets import SheetProgram
from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.model.inputs import InputsLike, adjacencies, by_shape
from widelimit.kernels.model.network import Network
from widelimit.kernels.recursion import conditioning, dense
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import Equation, are_aligned
from widelimit.kernels.recursion.moment_values import MomentValues
from widelimit.kernels.recursion.parameterization import NominalWidth, fan_ins
from widelimit.kernels.recursion.shapes import pixel_shapes, require_same_pixels
from widelimit.kernels.recursion.tangent import with_tangents
from widelimit.kernels.runtime import dense_pairs, equal_inputs, invariants, memory
from widelimit.kernels.runtime.dense_pairs import Pairs, Side
from widelimit.kernels.runtime.dense_variances import DenseVariances, Prepared, chosen_maps
from widelimit.kernels.runtime.sides import Inputs, sides_of
from widelimit.kernels.runtime.strips import LEFT, RIGHT
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import AccuracyWarning, InputError, by
from widelimit.kernels.support.progress import Progress, Report

_DOUBLE = np.dtype(np.float64)
_ENTRIES_IN_A_BATCH = 2**17  # of its covariances with itself, which should stay in the cache
_LARGEST_BATCH = 4096
_BYTES_IN_A_BLOCK = 2**29  # of moments and terms. Two blocks are held, and the first batches
_SHARE_OF_MEMORY = 8  # a block takes at most 1 / this of what is free
SLOWER_THAN_PLANES = 2  # roughly, for each value
_SMALLER = (
    "Attention, graphs, recurrence, inputs whose sizes differ and some correlated branches need "
    "every pair of pixels at once. Use fewer or smaller inputs, or widelimit.monte_carlo"
)


class _Part(NamedTuple):
    """Some inputs of one shape: their places on their side, and their rows of the kernel."""

    side: int
    start: int  # tells it from the side's other parts
    indices: Array
    x: Array
    rows: Array


def kernel(
    net: Network,
    x1: InputsLike,
    x2: InputsLike | None = None,
    tangent: bool = False,
    standard_width: NominalWidth | None = None,
) -> Array:
    """The NNGP kernel or the NTK by the dense executor alone, as a reference for the compiler."""
    with hardware.using(None):
        job = DenseJob(
            net,
            sides_of(net, x1, x2),
            "numpy",
            _DOUBLE,
            tangent=tangent,
            standard_width=standard_width,
        )
        return job.matrix(np, progress=False)


class DenseJob:
    """The kernel of the first side with the last. It runs in float64 whatever its `dtype`."""

    def __init__(
        self,
        net: Network,
        sides: Sequence[Inputs],
        backend: str,
        dtype: np.dtype,
        *,
        tangent: bool,
        standard_width: NominalWidth | None = None,
    ) -> None:
        self._recursion = recursion = Recursion(net)
        self._backend = backend
        self._dtype = dtype
        self._tangent = tangent
        self._sides = equal_inputs.with_duplicates_joined(recursion, sides)
        self._groups = [by_shape(side.x) for side in self._sides]
        inputs = {x.shape[1:]: None for groups in self._groups for _, x in groups}
        self._shapes = {shape: pixel_shapes(recursion, shape[:-1]) for shape in inputs}
        require_same_pixels(recursion, self._shapes)

        shape, shapes = next(iter(self._shapes.items()))
        self._channels = shape[-1]
        self._equations = recursion.equations
        if tangent and standard_width is None:
            self._equations = with_tangents(recursion.equations)
        elif tangent and standard_width is not None:
            fans = fan_ins(recursion.program, shapes, self._channels, standard_width)
            self._equations = with_tangents(recursion.equations, fans)
        self._most_pixels = {
            shape: max(map(math.prod, shapes.values())) for shape, shapes in self._shapes.items()
        }

        self._stepwise = are_aligned(self._equations)
        self._variances = DenseVariances(recursion, self._equations, dtype, self._promise)
        self._block_bytes = min(_BYTES_IN_A_BLOCK, hardware.free_memory() // _SHARE_OF_MEMORY)
        self._kept: dict[tuple[int, int], Prepared] = {}

    def matrix(self, home: Any, *, progress: bool, report: Report | None = None) -> Array:
        """The whole kernel, as an array of the module `home`."""
        height, width = (sum(self._row_counts(side).tolist()) for side in (0, -1))
        memory.require_matrix(height, width, self._dtype, home)
        self._require_end()
        threads = self._threads()
        parts = [self._parts(side) for side in range(len(self._sides))]
        pairs = self._pairs(progress=progress)
        symmetric = len(parts) == 1
        whole: Array = home.empty((height, width), self._dtype)
        worst = 0.0

        one_tile = functools.partial(self._tile, pairs)
        first, last = (sum(map(self._size, parts[side])) for side in (0, -1))
        with Progress("kernel", first * last, show=progress, report=report) as bar:
            for meetings in self._meetings(pairs, parts, threads):
                sharers = min(threads, devices.threads(pairs.xp))
                for left, right, tile, error in hardware.in_parallel(one_tile, meetings, sharers):
                    rows, columns = home.asarray(left.rows), home.asarray(right.rows)
                    whole[rows[:, None], columns] = tile = home.asarray(tile)
                    mirrored = symmetric and left is not right
                    if mirrored:
                        whole[columns[:, None], rows] = tile.T
                    worst = max(worst, error)
                    bar.advance(left.size * right.size * (2 if mirrored else 1))
        self._warn_if_off(worst)
        return whole

    def program(self, *, progress: bool) -> SheetProgram:
        """What a back end that compiles would run."""
        return SheetProgram(self._equations, self._pixel_shapes, self._ranges(progress=progress))

    @property
    def _pixel_shapes(self) -> dense_pairs.PixelShapes:
        shapes = self._shapes.values()
        return {value: tuple(each[value] for each in shapes) for value in next(iter(shapes))}

    def _pairs(self, *, progress: bool) -> Pairs:
        """What computes tiles, once every input has met itself and the maps have been chosen."""
        ranges = self._ranges(progress=progress)
        doubtful = self._is_doubtful(ranges)
        return dense_pairs.for_backend(
            self._backend, self._equations, self._pixel_shapes, ranges, doubtful=doubtful
        )

    def _ranges(self, *, progress: bool) -> dict[Equation, Range]:
        """The variances that reach each activation. The first batches are kept, within a limit."""
        ranges: dict[Equation, Range] = {}
        room = self._block_bytes
        parts = [part for side in range(len(self._sides)) for part in self._parts(side)]
        for part, prepared in zip(parts, self._all_prepared(parts, progress), strict=True):
            ranges |= {key: ranges.get(key, seen) | seen for key, seen in prepared.ranges.items()}
            room -= prepared.batch.moments.nbytes
            if room >= 0 or len(parts) == 1:
                self._kept[part.side, part.start] = prepared
        return ranges

    def warn_of_errors(self) -> None:
        """Nearly equal inputs are where errors are largest, so each batch is run with itself."""
        pairs = self._pairs(progress=False)
        if not pairs.doubtful:
            return
        worst = 0.0
        for side in range(len(self._sides)):
            for part in self._parts(side):
                for each in self._sides_of(pairs, [part], (LEFT, RIGHT), 1):
                    worst = max(worst, self._tile(pairs, (each, each))[-1])
        self._warn_if_off(worst)

    def diagonal(self, *, progress: bool) -> Array:
        """Of the first side with itself, on the host."""
        found = np.empty(self._row_counts(0).sum())
        for each in self._all_prepared(self._parts(0), progress):
            found[each.rows] = each.diagonal
        return found

    @property
    def bytes_in_a_thread(self) -> int:
        pixels = max(self._most_pixels.values())
        entries = max(_ENTRIES_IN_A_BATCH, pixels if self._is_stepwise else pixels**2)
        return 8 * dense.entries_held(self._equations, entries)

    @property
    def _is_stepwise(self) -> bool:
        return self._stepwise and self._backend != "numpy"

    def _threads(self) -> int:
        size = self.bytes_in_a_thread
        largest = max(self._most_pixels, key=self._most_pixels.__getitem__)
        if size <= hardware.FEW_BYTES:
            return hardware.cores()
        for xp in {np, devices.for_backend(self._backend)}:
            devices.require_memory(xp, size, f"one pair of inputs of {by(largest)}", _SMALLER)
        return max(min(hardware.cores(), hardware.free_memory() // size), 1)

    def _require_end(self) -> None:
        first, last = (
            sum(len(x) * self._most_pixels[x.shape[1:]] for _, x in self._groups[side])
            for side in (0, -1)
        )
        work = first * last * len(self._equations)
        if self._is_stepwise:
            work //= max(self._most_pixels.values())
        if work > hardware.MAX_WORK / SLOWER_THAN_PLANES:
            raise InputError(
                f"the kernel takes {work:.2e} operations or more; the limit is "
                f"{hardware.MAX_WORK / SLOWER_THAN_PLANES:.2e}. {_SMALLER}"
            )

    def _row_counts(self, side: int) -> Array:
        counts = np.empty(len(self._sides[side].x), int)
        for indices, x in self._groups[side]:
            counts[indices] = math.prod(self._shapes[x.shape[1:]][self._recursion.program.output])
        return counts

    def _parts(self, side: int) -> list[_Part]:
        """The smallest inputs come first, so that those in a strip are alike."""
        counts = self._row_counts(side)
        starts = np.cumsum(counts) - counts
        parts = []
        for indices, x in sorted(self._groups[side], key=lambda group: group[1].shape[1:]):
            pixels = self._most_pixels[x.shape[1:]]
            if self._backend == "numpy":
                size = dense_pairs.PIXELS_IN_A_BATCH // pixels
            elif self._stepwise:
                size = _ENTRIES_IN_A_BATCH // pixels
            else:
                size = _ENTRIES_IN_A_BATCH // pixels**2
            for some in slices(0, len(x), min(max(size, 1), _LARGEST_BATCH)):
                chosen = np.asarray(indices[some])
                rows = (starts[chosen, None] + np.arange(counts[chosen[0]])).ravel()
                parts.append(_Part(side, int(chosen[0]), chosen, x[some], rows))
        return parts

    def _size(self, part: _Part) -> int:
        """Its share of the work, as a `Side` counts it."""
        return int(part.x.size // part.x.shape[-1])

    def _prepared(self, part: _Part) -> Prepared:
        if (part.side, part.start) in self._kept:
            return self._kept[part.side, part.start]
        inputs, numbers = self._sides[part.side]
        with np.errstate(over="ignore"):
            x = np.asarray(devices.on_host(part.x), np.float64)
        moments = MomentValues(adjacencies(inputs, part.indices))
        batch = dense.Batch(x, numbers[part.indices], self._shapes[x.shape[1:]], moments)
        return self._variances.prepared(batch, part.rows)

    def _all_prepared(self, parts: Sequence[_Part], progress: bool) -> Iterator[Prepared]:
        with Progress("variances", len(parts), show=progress) as bar:
            for each in hardware.in_parallel(self._prepared, parts, self._threads()):
                yield each
                bar.advance(1)

    def _meetings(
        self, pairs: Pairs, parts: Sequence[Sequence[_Part]], threads: int
    ) -> Iterator[Iterator[tuple[Side, ...]]]:
        """The tiles of each pair of blocks. A block is made again for each block that it meets."""
        symmetric = len(parts) == 1
        rows, columns = (self._blocks(pairs, parts[side]) for side in (0, -1))
        for number, block in enumerate(rows):
            left = self._sides_of(pairs, block, (LEFT, RIGHT) if symmetric else (LEFT,), threads)
            if symmetric:
                yield itertools.combinations_with_replacement(left, 2)
            for other in columns[number + 1 :] if symmetric else columns:
                yield itertools.product(left, self._sides_of(pairs, other, (RIGHT,), threads))

    def _blocks(self, pairs: Pairs, parts: Sequence[_Part]) -> list[list[_Part]]:
        blocks: list[list[_Part]] = []
        room = 0
        for part in parts:
            size = len(part.x) * pairs.bytes_of_an_input(self._shapes[part.x.shape[1:]])
            if size > room or not blocks:
                blocks.append([])
                room = self._block_bytes
            blocks[-1].append(part)
            room -= size
        return blocks

    def _sides_of(
        self, pairs: Pairs, block: Sequence[_Part], sides: Sequence[int], threads: int
    ) -> Sequence[Side]:
        prepared = [*hardware.in_parallel(self._prepared, block, threads)]
        return pairs.sides(prepared, sides, threads)

    def _tile(self, pairs: Pairs, meeting: tuple[Side, ...]) -> tuple[Side, Side, Array, float]:
        """The tile on the host and, if the job is doubtful, its relative error."""
        left, right = meeting
        tile = pairs.covariance(left, right, doubted=False)
        error = 0.0
        if pairs.doubtful:
            moved = np.abs(pairs.covariance(left, right, doubted=True) - tile)
            scales = np.sqrt(left.diagonal)[:, None] * np.sqrt(right.diagonal)
            relative = moved[scales > 0] / scales[scales > 0]
            error = float(np.nan_to_num(relative, nan=2).max(initial=0))
        if left is right:
            tile = np.where(np.tri(len(tile), dtype=bool), tile.T, tile)
        tolerance = self._promise * len(self._equations)
        invariants.check_entries(tile, left.diagonal, right.diagonal, tolerance)
        with np.errstate(over="ignore"):
            tile = tile.astype(self._dtype, copy=False)
        invariants.require_finite(tile)
        return left, right, tile, error

    @property
    def _promise(self) -> float:
        return activation_maps.promise(self._dtype, tangent=self._tangent)

    def _is_doubtful(self, ranges: Mapping[Equation, Range]) -> bool:
        """Whether some inputs with these variances could have errors above the promise."""
        maps = {equation: [chosen] for equation, chosen in chosen_maps(ranges).items()}
        bound = conditioning.bound(
            self._recursion.equations,
            ranges,
            maps,
            _DOUBLE,
            self._channels,
            tangent=self._tangent,
            length=max(self._most_pixels.values()),
        )
        guarded = any(chosen.guarded for (chosen,) in maps.values())
        return guarded or max(bound.kernel, bound.tangent) > self._promise

    def _warn_if_off(self, error: float) -> None:
        if error > self._promise:
            warnings.warn(
                f"some entries may be off by {min(error, 2):.0e} of the diagonal, where "
                f"{self._promise:.0e} is promised: an activation loses digits at these variances, "
                "or the network magnifies rounding between nearly equal inputs. Use fewer layers, "
                "variances nearer to 1 or a smoother activation",
                AccuracyWarning,
                stacklevel=6,
            )

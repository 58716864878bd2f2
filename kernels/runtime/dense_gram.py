"""The Gram matrix by the dense executor, a batch of inputs against a batch.

It serves what planes cannot: inputs whose shapes differ, and the recursions that graph.py names.
"""

import collections
import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.model.inputs import adjacencies, by_shape
from widelimit.kernels.model.network import Network
from widelimit.kernels.recursion import conditioning, dense
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.recursion.expectation_steps import chosen_map, steps_before
from widelimit.kernels.recursion.moment_values import MomentValues
from widelimit.kernels.recursion.parameterization import NominalWidth, fan_ins
from widelimit.kernels.recursion.shapes import pixel_shapes, require_same_pixels
from widelimit.kernels.recursion.tangent import with_tangents
from widelimit.kernels.runtime import equal_inputs, invariants, memory, probe
from widelimit.kernels.runtime.dense_variances import DenseVariances, Prepared, chosen_maps
from widelimit.kernels.runtime.sides import Inputs, sides_of
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import AccuracyWarning, InputError, by
from widelimit.kernels.support.formulas.steps import KERNEL, Step
from widelimit.kernels.support.progress import Progress, Report

_DOUBLE = np.dtype(np.float64)
_PIXELS_IN_A_BATCH = 256  # so that a covariance stays in the cache
_TEMPORARIES = 14  # covariances that one equation has alive at once, at most
SLOWER_THAN_PLANES = 16  # roughly, for each value
_SMALLER = (
    "Inputs whose sizes differ, and some correlated branches, need every pair of pixels at once. "
    "Use fewer or smaller inputs, or widelimit.monte_carlo"
)


def kernel(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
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
        self._xp = np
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

    def matrix(self, home: Any, *, progress: bool, report: Report | None = None) -> Array:
        """The whole kernel, as an array of the module `home`."""
        height, width = (sum(self._row_counts(side).tolist()) for side in (0, -1))
        memory.require_matrix(height, width, self._dtype, home)
        self._require_end()
        threads = self._threads()
        prepared = [self._prepared(side, threads, progress) for side in range(len(self._sides))]
        ranges = _all_ranges(prepared)

        symmetric = len(prepared) == 1
        count = len(prepared[0])
        pairs: Iterable[tuple[Prepared, ...]]
        if symmetric:
            pairs = itertools.combinations_with_replacement(prepared[0], 2)
            tasks = count * (count + 1) // 2
        else:
            pairs = itertools.product(*prepared)
            tasks = count * len(prepared[1])
        one_tile = functools.partial(self._tile, ranges, self._is_doubtful(ranges))
        whole: Array = home.empty((height, width), self._dtype)
        worst = 0.0
        with Progress("kernel", tasks, show=progress, report=report) as bar:
            for left, right, tile, error in hardware.in_parallel(one_tile, pairs, threads):
                rows, columns = home.asarray(left.rows), home.asarray(right.rows)
                whole[rows[:, None], columns] = tile = home.asarray(tile)
                if symmetric:
                    whole[columns[:, None], rows] = tile.T
                worst = max(worst, error)
                bar.advance(1)
        self._warn_if_off(worst)
        return whole

    def warn_of_errors(self) -> None:
        """Nearly equal inputs are where errors are largest, so each batch is run with itself."""
        prepared = [
            self._prepared(side, self._threads(), False) for side in range(len(self._sides))
        ]
        ranges = _all_ranges(prepared)
        if self._is_doubtful(ranges):
            tiles = (self._tile(ranges, True, (each, each)) for each in itertools.chain(*prepared))
            self._warn_if_off(max(error for *_, error in tiles))

    def diagonal(self, *, progress: bool) -> Array:
        """Of the first side with itself, on the host."""
        found = np.empty(self._row_counts(0).sum())
        for each in self._prepared(0, self._threads(), progress):
            found[each.rows] = each.diagonal
        return found

    @property
    def bytes_in_a_thread(self) -> int:
        pixels = max(_PIXELS_IN_A_BATCH, *self._most_pixels.values())
        return 8 * pixels**2 * (dense.most_held(self._equations) + _TEMPORARIES)

    def _threads(self) -> int:
        size = self.bytes_in_a_thread
        largest = max(self._most_pixels, key=self._most_pixels.__getitem__)
        if size <= hardware.FEW_BYTES:
            return devices.threads(self._xp)
        devices.require_memory(self._xp, size, f"one pair of inputs of {by(largest)}", _SMALLER)
        return max(min(devices.threads(self._xp), devices.free_memory(self._xp) // size), 1)

    def _require_end(self) -> None:
        first, last = (
            sum(len(x) * self._most_pixels[x.shape[1:]] for _, x in self._groups[side])
            for side in (0, -1)
        )
        work = first * last * len(self._equations)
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

    def _prepared(self, side: int, threads: int, progress: bool) -> list[Prepared]:
        counts = self._row_counts(side)
        numbers = self._sides[side].numbers
        starts = np.cumsum(counts) - counts
        batches = []
        for indices, x in self._groups[side]:
            size = max(_PIXELS_IN_A_BATCH // self._most_pixels[x.shape[1:]], 1)
            for part in slices(0, len(x), size):
                chosen = np.asarray(indices[part])
                rows = (starts[chosen, None] + np.arange(counts[chosen[0]])).ravel()
                moments = MomentValues(adjacencies(self._sides[side].x, chosen))
                with np.errstate(over="ignore"):
                    inputs = np.asarray(devices.on_host(x[part]), np.float64)
                shapes = self._shapes[x.shape[1:]]
                batches.append((dense.Batch(inputs, numbers[chosen], shapes, moments), rows))

        variances = DenseVariances(self._recursion, self._equations, self._dtype, self._promise)
        found = []
        with Progress("variances", len(batches), show=progress) as bar:
            for each in hardware.in_parallel(lambda b: variances.prepared(*b), batches, threads):
                found.append(each)
                bar.advance(1)
        return found

    def _tile(
        self, ranges: Mapping[Equation, Range], doubtful: bool, pair: tuple[Prepared, ...]
    ) -> tuple[Prepared, Prepared, Array, float]:
        """The tile on the host and, if the job is `doubtful`, its relative error."""
        left, right = pair
        tile = self._covariance(left, right, ranges, jitter=0)
        if left is right:
            tile = np.triu(tile) + np.triu(tile, 1).T
        error = 0.0
        if doubtful:
            moved = np.abs(self._covariance(left, right, ranges, probe.JITTER) - tile)
            scales = np.sqrt(left.diagonal)[:, None] * np.sqrt(right.diagonal)
            relative = moved[scales > 0] / scales[scales > 0]
            error = float(np.nan_to_num(relative, nan=2).max(initial=0))
        tolerance = self._promise * len(self._equations)
        invariants.check_entries(tile, left.diagonal, right.diagonal, tolerance)
        with np.errstate(over="ignore"):
            tile = tile.astype(self._dtype)
        invariants.require_finite(tile)
        return left, right, tile, error

    def _covariance(
        self, left: Prepared, right: Prepared, ranges: Mapping[Equation, Range], jitter: float
    ) -> Array:
        def steps_of(equation: Equation) -> Sequence[Step]:
            chosen = chosen_map(equation, ranges[equation], _DOUBLE)
            steps = chosen.doubted().steps if jitter else chosen.steps
            return [*steps_before(KERNEL, pinned=True, jitter=jitter), *steps]

        results = dense.run(self._equations, left.batch, right.batch, steps_of)
        ((_, k),) = collections.deque(results, maxlen=1)  # only the last is held
        by_rows: Array = devices.on_host(k).swapaxes(1, 2)
        return by_rows.reshape(len(left.rows), len(right.rows))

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


def _all_ranges(prepared: Sequence[Sequence[Prepared]]) -> dict[Equation, Range]:
    ranges: dict[Equation, Range] = {}
    for each in itertools.chain(*prepared):
        ranges |= {key: ranges.get(key, seen) | seen for key, seen in each.ranges.items()}
    return ranges

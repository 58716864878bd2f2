"""Each input against itself on the dense executor: its variances, and the moments from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.expectations.activation_maps import Map, Range
from widelimit.kernels.model.primitives import Sizes, Value
from widelimit.kernels.recursion import cancellation, conditioning, dense, equations
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.recursion.expectation_steps import chosen_map
from widelimit.kernels.recursion.moment_values import MomentValues
from widelimit.kernels.runtime import invariants
from widelimit.kernels.runtime.float_range import FloatRange
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas.steps import Step

_DOUBLE = np.dtype(np.float64)


class Prepared(NamedTuple):
    """A batch that has met itself."""

    batch: dense.Batch
    rows: Array  # of the kernel
    diagonal: Array  # at those rows
    ranges: dict[Equation, Range]


class DenseVariances:
    """Runs `all_equations`, which are the recursion's and perhaps its NTK's, on `xp`.

    The kernel will be stored in `dtype`, and be good to `promise`.
    """

    def __init__(
        self,
        recursion: Recursion,
        all_equations: Sequence[Equation],
        xp: Any,
        dtype: np.dtype,
        promise: float,
    ) -> None:
        self._differences = cancellation.differences(recursion)
        self._equations = all_equations
        self._xp = xp
        self._dtype = dtype
        self._promise = promise
        self._readers = _readers_of_variances(self._differences, all_equations)
        self._magnified = conditioning.magnified(recursion.equations)

    def prepared(
        self, x: Array, numbers: Array, shapes: Mapping[Value, Sizes], rows: Array
    ) -> Prepared:
        """The batch of the inputs `x`, whose values have those `shapes`."""
        xp = self._xp
        with np.errstate(over="ignore"):
            batch = dense.Batch(xp.asarray(x, np.float64), numbers, shapes, MomentValues())
        limits = FloatRange(batch.x, _DOUBLE, self._dtype, longest_sum=1)
        ranges: dict[Equation, Range] = {}

        def steps_of(equation: Equation) -> Sequence[Step]:
            return chosen_map(equation, ranges[equation], _DOUBLE).steps

        def watching(equation: Equation) -> np.errstate:
            return limits.watching(not any(equation.moments))  # tables underflow harmlessly

        for equation, k in dense.run(self._equations, batch, None, steps_of, watching):
            variance, _ = equation.moments
            if variance and equation.functions and equation.is_own and equation in self._magnified:
                before = batch.moments[variance]
                limits.note_silent_units(before.reshape(len(x), -1), _diagonal(k))
            limits.check(equation, k)
            if equation in self._readers:
                variances = _diagonal(k).reshape(-1, *shapes[equation.values[0]])
                batch.moments.variances[equation] = variances
                for reader in self._readers[equation]:
                    seen = Range.of(variances)
                    ranges[reader] = ranges.get(reader, seen) | seen
        limits.check_result(equation, k)
        self._check_cancellation(batch, ranges)
        return Prepared(batch, rows, devices.on_host(_diagonal(k)).ravel(), ranges)

    def _check_cancellation(self, batch: dense.Batch, ranges: Mapping[Equation, Range]) -> None:
        if not self._differences:
            return
        error = conditioning.error_of_terms(self._equations, chosen_maps(ranges).values())
        for difference in self._differences:
            invariants.check_cancellation(difference, batch.moments.variances, error, self._promise)


def _diagonal(k: Array) -> Any:
    """Each pixel's variance, as (inputs, pixels), from each input's covariance with itself."""
    return devices.of(k).maximum(k[:, 0].diagonal(axis1=1, axis2=2), 0)


def _readers_of_variances(
    differences: Sequence[cancellation.Difference], all_equations: Sequence[Equation]
) -> dict[Equation, list[Equation]]:
    """The equations whose variances are needed, each with the expectations that read them."""
    found: dict[Equation, list[Equation]] = {}
    for difference in differences:
        found |= {equation: [] for equation in difference.equations}
    for moment in equations.moments_in(all_equations):
        if isinstance(moment, equations.Variance):
            found[moment.equation] = []
    for reader in all_equations:
        for variance in reader.moments if reader.functions else ():
            assert isinstance(variance, equations.Variance)
            found[variance.equation].append(reader)
    return found


def chosen_maps(ranges: Mapping[Equation, Range]) -> dict[Equation, Map]:
    """Of the expectations whose two functions are the same."""
    maps = {}
    for equation, seen in ranges.items():
        if equation.functions and equation.functions[0] == equation.functions[1]:
            with blamed_on(equation.label):
                maps[equation] = chosen_map(equation, seen, _DOUBLE)
    return maps

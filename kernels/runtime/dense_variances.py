"""Each input against itself on the dense executor: its variances, and the moments from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.expectations.activation_maps import Map, Range
from widelimit.kernels.recursion import cancellation, conditioning, dense, equations
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import AttentionWeights, Equation
from widelimit.kernels.recursion.expectation_steps import chosen_map, steps_before
from widelimit.kernels.runtime import invariants
from widelimit.kernels.runtime.float_range import FloatRange
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas.steps import KERNEL, Step

_DOUBLE = np.dtype(np.float64)


class Prepared(NamedTuple):
    """A batch that has met itself."""

    batch: dense.Batch
    rows: Array  # of the kernel
    diagonal: Array  # at those rows
    ranges: dict[Equation, Range]

    @property
    def size(self) -> int:
        """The pixels of all its inputs."""
        return int(self.batch.x.size // self.batch.x.shape[-1])


class DenseVariances:
    """Runs `all_equations`, which are the recursion's and perhaps its NTK's, on the host.

    The kernel will be stored in `dtype`, and be good to `promise`.
    """

    def __init__(
        self,
        recursion: Recursion,
        all_equations: Sequence[Equation],
        dtype: np.dtype,
        promise: float,
    ) -> None:
        self._differences = cancellation.differences(recursion)
        self._equations = all_equations
        self._aligned = equations.are_aligned(all_equations)
        self._dtype = dtype
        self._promise = promise
        self._magnified = conditioning.magnified(recursion.equations)
        self._with_variances = {each for d in self._differences for each in d.equations}
        for moment in equations.moments_in(all_equations):
            if isinstance(moment, equations.Variance):
                self._with_variances.add(moment.equation)
        self._attentions = {
            moment: reader.label
            for reader in reversed(all_equations)
            for moment in reader.moments
            if isinstance(moment, AttentionWeights)
        }

    def prepared(self, batch: dense.Batch, rows: Array) -> Prepared:
        """Fill in the batch's moments."""
        limits = FloatRange(batch.x, _DOUBLE, self._dtype, longest_sum=1)
        ranges: dict[Equation, Range] = {}
        largest_scores: dict[AttentionWeights, float] = {}

        def range_of(equation: Equation) -> Range:
            if equation not in ranges:
                left, right = (Range.of(batch.moments[each]) for each in equation.moments if each)
                ranges[equation] = left | right
            return ranges[equation]

        def steps_of(equation: Equation) -> Sequence[Step]:
            # A state's variance is known apart. Unless it is pinned to that, chaos leads it away.
            before = steps_before(KERNEL, pinned=equation.feedback is not None, jitter=0)
            return [*before, *chosen_map(equation, range_of(equation), _DOUBLE).steps]

        def watching(equation: Equation) -> np.errstate:
            return limits.watching(not any(equation.moments))  # tables underflow harmlessly

        results = dense.run(self._equations, batch, None, steps_of, watching, aligned=self._aligned)
        for equation, k in results:
            variance, _ = equation.moments
            if equation.functions:
                range_of(equation)
            if variance and equation.functions and equation.is_own and equation in self._magnified:
                before = batch.moments[variance]
                limits.note_silent_units(before.reshape(len(batch.x), -1), _diagonal(k))
            limits.check(equation, k)
            if equation in self._with_variances:
                shape = batch.shapes[equation.values[0]]
                batch.moments.variances[equation] = _diagonal(k).reshape(-1, *shape)
            for moment in self._attentions:
                if moment.equation is equation:
                    largest_scores[moment] = float(moment.pixel_map.score_var) * float(k.max())
                    batch.moments.note_scores(moment, k[:, 0])
        limits.check_result(equation, k)
        self._check_rounding(batch, ranges, largest_scores)
        return Prepared(batch, rows, _diagonal(k).ravel(), ranges)

    def _check_rounding(
        self,
        batch: dense.Batch,
        ranges: Mapping[Equation, Range],
        largest_scores: Mapping[AttentionWeights, float],
    ) -> None:
        if not self._differences and not largest_scores:
            return
        error = conditioning.error_of_terms(self._equations, chosen_maps(ranges).values())
        for difference in self._differences:
            invariants.check_cancellation(difference, batch.moments, error, self._promise)
        for moment, score in largest_scores.items():
            label = self._attentions[moment]
            invariants.check_scores(label, batch.moments[moment], error * score, self._promise)


def _diagonal(k: Array) -> Any:
    """Each pixel's variance, as (inputs, pixels), from each input's covariance with itself."""
    if k.shape[3] == 1:  # that is all there is
        return np.maximum(k[:, 0, :, 0], 0)
    return np.maximum(k[:, 0].diagonal(axis1=1, axis2=2), 0)


def chosen_maps(ranges: Mapping[Equation, Range]) -> dict[Equation, Map]:
    """Of the expectations whose two functions are the same."""
    maps = {}
    for equation, seen in ranges.items():
        if equation.functions and equation.functions[0] == equation.functions[1]:
            with blamed_on(equation.label):
                maps[equation] = chosen_map(equation, seen, _DOUBLE)
    return maps

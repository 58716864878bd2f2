"""Each input on its own: its variance at every layer, and the one-sided terms that follow.

Every covariance is bounded by two variances, so this is also where range is checked. The work is
linear in the number of inputs, and is done in float64 whatever the kernel's dtype.
"""

import math
from collections.abc import Sequence

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels import rules
from widelimit.kernels.backends import numpy as arrays
from widelimit.kernels.backends.lowering import Formula, lower, on_diagonal
from widelimit.kernels.errors import InputError
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan, Step
from widelimit.kernels.planes import Level


class Variances:
    """Carries a few inputs through the steps, first `body` and then `head`."""

    def __init__(self, plan: Plan, x: Array, dtype: np.dtype) -> None:
        self._plan, self._dtype = plan, dtype
        with np.errstate(over="ignore"):
            self._x = np.ascontiguousarray(x, np.float64).reshape(len(x), *plan.input_shape)
        self._blank = ~self._x.reshape(len(x), -1).any(axis=1)
        self._underflowed = False
        self._last = plan.input
        self.k: Array = np.empty(0)

    def body(self) -> Array:
        """A row of terms for each input. Afterwards `k` is the readout of the plane at offset 0."""
        plan, x = self._plan, self._x
        if not plan.body:
            with self._watch():
                self.k = np.square(x).mean(axis=1)
            self._check(plan.input)
            return x.astype(self._dtype)

        plane = plan.plane((0,) * len(plan.input.shape))
        starts = arrays.term_starts(plan.body)
        rows = np.zeros((len(x), starts[-1]), self._dtype)
        for step, start, end in zip(plan.body, starts, starts[1:], strict=False):
            if step.windows or step is plan.input:
                levels = [strand.levels[step.level] for strand in plane]
                numbers = arrays.pixel_numbers(levels, "left", step.shape)
            terms = self._terms(step, numbers)
            self._advance(step, terms, levels, numbers > 0)
            table = rows[:, start:end].reshape(len(x), len(terms), math.prod(step.shape) + 1)
            with np.errstate(over="ignore"):  # only in slots that are not in use
                for number, term in enumerate(terms):
                    table[:, number, numbers] = term
            table[:, :, 0] = 0
        self.k = self.k.reshape(len(x), -1).sum(axis=1)
        return rows

    def head(self) -> Array:
        """A row of terms for each input, given its variance `k` after the readout."""
        columns: list[Array] = []
        for step in self._plan.head:
            terms = self._terms(step, np.ones((), int))
            self._advance(step, terms, (), True)
            columns += terms
        self._check_floor(self._last, np.abs(self.k), 1)
        return np.ascontiguousarray(np.reshape(columns, (-1, len(self._x))).T, self._dtype)

    def _terms(self, step: Step, numbers: Array) -> list[Array]:
        if step.layer is None:
            pixels = self._x.reshape(len(self._x), -1, self._x.shape[-1])
            return list(np.moveaxis(pixels[:, numbers - 1], -1, 0))
        weights = None
        if isinstance(step.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project):
            weights = rules.projection(step.layer, step.shape).ravel()[numbers - 1]
        terms = []
        for term in lower(step.rule).terms:
            function = arrays.function(Formula((), term), ("k11", "h1", "alpha1"))
            with np.errstate(all="ignore"):
                value = function(self.k, weights, numbers)
                # 1/0 at zero variance. The covariance is 0 there too, so any finite value serves.
                terms.append(np.where(np.isfinite(value.astype(self._dtype)), value, 0))
        return terms

    def _advance(
        self, step: Step, terms: list[Array], levels: Sequence[Level], in_use: Array | bool
    ) -> None:
        with self._watch():
            if isinstance(step.layer, nn.Activation):
                self.k = arrays.function(on_diagonal(step.rule), ("k12",))(self.k)
            else:
                self.k = arrays.apply(step, self.k, terms, terms, levels) * in_use
        self._check(step)

    def _watch(self) -> np.errstate:
        def note(kind: str, flag: int) -> None:
            self._underflowed = True

        return np.errstate(all="ignore", under="call", call=note)

    def _check(self, step: Step) -> None:
        self._last = step
        limits = np.finfo(self._dtype)
        peaks = self.k.reshape(len(self.k), -1).max(axis=1, initial=0)
        # The input's channels are summed before they are divided, and a map may double a variance.
        headroom = max(4, self._x.shape[-1] if step.layer is None else 0)
        if not peaks.max() <= float(limits.max) / headroom:
            raise self._out_of_range(step, "a variance is too large")
        if isinstance(step.layer, nn.Affine):
            scale = step.layer.weight_var
            if scale and not float(limits.tiny) <= scale <= float(limits.max):
                raise self._out_of_range(step, f"weight_var {scale:g} is out of range")
            # What the layers before lost to underflow comes out of this one multiplied.
            self._check_floor(step, peaks, max(scale, 1))

    def _check_floor(self, step: Step, peaks: Array, gain: float) -> None:
        not_truly_zero = (peaks > 0) | (self._underflowed & ~self._blank)
        if (not_truly_zero & (peaks < float(np.finfo(self._dtype).tiny) * gain)).any():
            raise self._out_of_range(step, "a variance is too small")

    def _out_of_range(self, step: Step, what: str) -> InputError:
        wider = ", or use float64" * (self._dtype != np.float64)
        return InputError(
            f"{step.label}: {what} for {self._dtype}. Bring the inputs and variances nearer to "
            f"1{wider}"
        )

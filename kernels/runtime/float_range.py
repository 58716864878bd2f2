"""Refuse inputs whose variances leave the range of floats. Every covariance is bounded by two."""

from typing import Any

import numpy as np

from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.runtime import invariants
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError

_HARMLESS_DENORMAL = 64  # times less than the least normal float, it still has 17 bits
_FACTORS = {"weight_var": "weight_var", "share": "the factor", "other_share": "the factor"}


class FloatRange:
    """Follows the inputs `x` through the equations, which run in `dtype`.

    Up to `longest_sum` values are added before their sum is divided.
    """

    def __init__(self, x: Array, dtype: np.dtype, result_dtype: np.dtype, longest_sum: int) -> None:
        self._xp = devices.of(x)
        self._dtype = dtype
        self._result_dtype = result_dtype
        self._channels = x.shape[-1]
        self._longest_sum = longest_sum
        self._blank = ~x.reshape(len(x), -1).any(axis=1)
        self._underflowed = False
        self.vanished = self._xp.zeros(len(x), bool)  # inputs, not blank, with a variance of 0

    def watching(self, underflow: bool = True) -> np.errstate:
        """A context in which NumPy warns of nothing, and an `underflow` is noted."""

        def note(kind: str, flag: int) -> None:
            self._underflowed |= underflow

        return np.errstate(all="ignore", under="call", call=note)

    def note_silent_units(self, variances: Array, after: Array) -> None:
        """Far from where it fires, an activation's map gives 0 and NumPy reports nothing."""
        self._underflowed |= bool(((after == 0) & (variances > 0)).any())

    def check(self, equation: Equation, k: Array) -> None:
        """`k` is the equation's covariance for each input with itself."""
        limits = np.finfo(self._dtype)
        peaks = self._peaks(k if equation.is_own else abs(k))
        # A map may double a variance.
        headroom = max(4, self._longest_sum, self._channels if equation.source is None else 0)
        if not peaks.max() <= float(limits.max) / headroom:
            raise self._refusal(equation, "a variance is too large")
        if equation.functions and equation.is_own and not equation.is_slope:
            invariants.check_bound(equation.label, equation.functions[0], peaks)

        factors = {
            key: abs(float(equation.constants[key]))
            for key in _FACTORS
            if key in equation.constants
        }
        # A loop divides a filter's variance among its positions, which may leave a denormal.
        least = float(limits.tiny) * max(self._longest_sum / _HARMLESS_DENORMAL, 1)
        for key, factor in factors.items():
            if factor and not least <= factor <= float(limits.max):
                raise self._refusal(equation, f"{_FACTORS[key]} {factor:g} is out of range")
        if factors:  # what the layers before lost to underflow comes out of this one multiplied
            self._check_floor(equation, peaks, max(*factors.values(), 1), self._dtype)

    def check_result(self, equation: Equation, k: Array) -> None:
        if equation.rule == 0:  # the NTK of a network that trains nothing, whatever underflowed
            return
        self._check_floor(equation, self._peaks(abs(k)), 1, self._result_dtype)

    def _peaks(self, k: Array) -> Any:
        if not k.size:
            return self._xp.zeros(len(k))
        return k.reshape(len(k), -1).max(axis=1)

    def _check_floor(self, equation: Equation, peaks: Array, gain: float, dtype: np.dtype) -> None:
        self.vanished |= (peaks <= 0) & ~self._blank
        not_truly_zero = (peaks > 0) | (~self._blank & self._underflowed)
        if (not_truly_zero & (peaks < float(np.finfo(dtype).tiny) * gain)).any():
            raise self._refusal(equation, "a variance is too small")
        devices.require_no_flushing(self._xp, self._dtype, peaks, gain)

    def _refusal(self, equation: Equation, what: str) -> InputError:
        advice = "Bring the inputs and variances nearer to 1"
        if self._result_dtype != np.float64:
            advice += ", or use float64"
        return InputError(f"{equation.label}: {what} for {self._result_dtype}. {advice}")

"""What a dense layer does to a variance, q -> bias_var + weight_var V(q), and where that leads.

V(q) = E[phi(u)^2] changes little within an octave, unless it is in a tail that falls steadily.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.expectations import mesh, moments
from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.expectations.quadrature import Integral
from widelimit.kernels.support.errors import InputError

SMALLEST, LARGEST = 1e-30, 1e30  # variances beyond these count as 0 and as infinite
ROUNDING = 1e-13  # a relative drift that counts as none
_STEP, _LONG_STEP = 2**0.5, 2**6  # the second is for variances beyond 1e-12 and 1e12
_NEUTRAL = 1e-6  # a slope this near 1 does not decide stability
_MOST_STEPS = 10_000


class Settled(NamedTuple):
    last: float  # the fixed point, or else the variance at which the search gave up
    variance: float
    error: float = 0  # relative


@dataclass(frozen=True)
class VarianceMap:
    function: sp.Expr
    weight_var: float
    bias_var: float

    @functools.lru_cache(1024)  # noqa: B019
    def next(self, q: float) -> Integral:
        value, error = moments.mean_square(self.function, q) if self.weight_var else (0, 0)
        return Integral(self.bias_var + self.weight_var * value, self.weight_var * error)

    def slope(self, q: float) -> float:
        """By V'(q) = E[phi(u)^2 (u^2/q - 1)] / (2 q), which holds across kinks too."""
        if not self.weight_var:
            return 0
        fitted = mesh.fitted(self.function, math.sqrt(q))
        if fitted.error > 100 * ROUNDING and (form := closed_form(self.function)) is not None:
            return self.weight_var * moments.slope_on_diagonal(form, q)
        return self.weight_var * fitted.norm * fitted.norm * (fitted.spread - 1) / (2 * q)

    def attracts(self, q: float) -> bool:
        """Whether no variance near the fixed point q is driven away from it."""
        slope = abs(self.slope(q or SMALLEST))
        if abs(slope - 1) > _NEUTRAL:
            return slope < 1
        if not q:
            return self._first_direction(np.geomspace(1e-16, 1, 17)) <= 0
        factors = np.array([1.001, 1.01, 1.1, 2])
        return self._first_direction(q * factors) <= 0 <= self._first_direction(q / factors)

    def settle(self, start: float) -> Settled:
        """Follow the layers from `start`. Where they move slowly, take longer steps than they."""
        floor = min(SMALLEST, self.bias_var / 2 or SMALLEST)
        ceiling = min(LARGEST * max(self.weight_var, self.bias_var, 1), 1e300)
        q = min(max(start, 1e-12 if not start else floor), ceiling)
        if self.next(q).value == math.inf:
            return Settled(q, math.inf)
        if not (direction := self._direction(q)):
            return Settled(q, q, self._error(q) if abs(self.slope(q) - 1) > _NEUTRAL else 0)
        for _ in range(_MOST_STEPS):
            reached = min(max(self.next(q).value, floor), ceiling)
            step = _STEP if 1e-12 < q < 1e12 else _LONG_STEP
            leaps = not 1 / step < reached / q < step
            after = reached if leaps else min(max(q * step**direction, floor), ceiling)
            if after == q or self.next(after).value == math.inf:
                return Settled(q, math.inf if direction > 0 else 0.0)
            if leaps and not (direction := self._direction(after)):
                return Settled(after, after, self._error(after))
            if not leaps and (found := self._between(q, after, direction)):
                return found
            q = after
        raise InputError(f"the variance of {self.function} does not settle. Try other variances")

    def _between(self, q: float, after: float, direction: int) -> Settled | None:
        """The first fixed point on the way. There may be a close pair, or one that touches."""
        if self._direction(after) != -direction:
            # The move, next(q) - q, is nearest 0 where the slope passes 1 from below.
            before, later = (self.slope(end) - 1 for end in (q, after))
            if not (before < -ROUNDING and later > -ROUNDING):
                return None
            if later > 0:
                after = scipy.optimize.brentq(lambda v: self.slope(v) - 1, q, after, xtol=1e-300)
            if self._direction(after) == direction:
                return None
            if not self._direction(after):
                return Settled(after, after) if later > ROUNDING else None
        root = q
        if self._drift(q) * self._drift(after) < 0:
            root = scipy.optimize.brentq(self._drift, q, after, xtol=1e-300)
        return Settled(root, root, self._error(root))

    def _drift(self, q: float) -> float:
        return self.next(q).value / q - 1

    def _direction(self, q: float) -> int:
        """1 if the variance rises from q, -1 if it falls, and 0 if that is too close to tell."""
        drift = self._drift(q)
        if drift < math.inf and abs(drift) <= ROUNDING + self.next(q).error / q:
            return 0
        return 1 if drift > 0 else -1

    def _first_direction(self, variances: Iterable[float]) -> int:
        return next(filter(None, (self._direction(float(q)) for q in variances)), 0)

    def _error(self, root: float) -> float:
        return self.next(root).error / root / max(abs(1 - self.slope(root)), ROUNDING)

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

SMALLEST = 1e-30  # a variance below it counts as 0
LARGEST = 1e30  # and one above it as infinite
ROUNDING = 1e-13  # a relative drift that counts as none
_STEP = 2**0.5
_LONG_STEP = 2**6  # for variances beyond _MODERATE and its reciprocal
_MODERATE = 1e-12
_NEUTRAL = 1e-6  # a slope this near 1 does not decide stability
_MOST_STEPS = 10_000


class Settled(NamedTuple):
    """Where depth takes a variance: to a fixed point, to 0 or to infinity."""

    last: float  # the fixed point, or else the variance at which the search gave up
    variance: float
    error: float = 0  # relative


@dataclass(frozen=True)
class VarianceMap:
    """q -> bias_var + weight_var E[phi(u)^2], for u ~ N(0, q) and the `function` phi."""

    function: sp.Expr
    weight_var: float
    bias_var: float

    @functools.lru_cache(1024)  # noqa: B019
    def next(self, q: float) -> Integral:
        """The variance one layer after q."""
        if not self.weight_var:
            return Integral(self.bias_var, 0)
        value, error = moments.mean_square(self.function, q)
        return Integral(self.bias_var + self.weight_var * value, self.weight_var * error)

    def slope(self, q: float) -> float:
        """The map's derivative, by V'(q) = E[phi(u)^2 (u^2/q - 1)] / (2 q), even across kinks."""
        if not self.weight_var:
            return 0
        fitted = mesh.fitted(self.function, math.sqrt(q))
        if fitted.error > 100 * ROUNDING:
            form = closed_form(self.function)
            if form is not None:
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
        q = self._in_range(start or _MODERATE)
        if self._overflows(q):
            return Settled(q, math.inf)
        direction = self._direction(q)
        if direction == 0:
            is_neutral = not abs(self.slope(q) - 1) > _NEUTRAL
            return Settled(q, q) if is_neutral else self._fixed_at(q)

        for _ in range(_MOST_STEPS):
            after, by_layer = self._step(q, direction)
            if after == q or self._overflows(after):
                return Settled(q, math.inf if direction > 0 else 0.0)
            if by_layer:  # it may leap over a fixed point, as the network would
                direction = self._direction(after)
                found = self._fixed_at(after) if direction == 0 else None
            else:
                found = self._between(q, after, direction)
            if found is not None:
                return found
            q = after
        raise InputError(f"the variance of {self.function} does not settle. Try other variances")

    def _step(self, q: float, direction: int) -> tuple[float, bool]:
        """The next variance to visit, and whether it is the layer's own move that leads there."""
        reached = self._in_range(self.next(q).value)
        step = _STEP if _MODERATE < q < 1 / _MODERATE else _LONG_STEP
        if 1 / step < reached / q < step:
            return self._in_range(q * step**direction), False
        return reached, True

    def _in_range(self, q: float) -> float:
        """Held between the variances that count as 0 and as infinite."""
        floor = min(SMALLEST, self.bias_var / 2 or SMALLEST)
        ceiling = min(LARGEST * max(self.weight_var, self.bias_var, 1), 1e300)
        return min(max(q, floor), ceiling)

    def _overflows(self, q: float) -> bool:
        return self.next(q).value == math.inf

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
            if self._direction(after) == 0:
                return Settled(after, after) if later > ROUNDING else None
        root = q
        if self._drift(q) * self._drift(after) < 0:
            root = scipy.optimize.brentq(self._drift, q, after, xtol=1e-300)
        return self._fixed_at(root)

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

    def _fixed_at(self, root: float) -> Settled:
        """The nearer the slope is to 1, the further an error in the map moves its fixed point."""
        error = self.next(root).error / root / max(abs(1 - self.slope(root)), ROUNDING)
        return Settled(root, root, error)

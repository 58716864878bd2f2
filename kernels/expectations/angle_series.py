"""The fits of angle_fit.py as steps, for jobs that are long enough to repay fitting them.

Mehler's series has dozens or hundreds of one-sided terms at each pixel, and a loop on planes spends
its time loading them. This has about ten, and spends it multiplying.

A fit grows with the largest variance, which in real data few pixels come near. So the bulk of the
variances may have a shorter fit of their own, and the long one runs only where it is needed.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import angle_fit, moments, series
from widelimit.kernels.expectations.angle_fit import AngleFit
from widelimit.kernels.expectations.uncertainty import Uncertainty, spread_over
from widelimit.kernels.model.functions.pieces import pieces
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.kernels.support.formulas import bilinear_forms, rules
from widelimit.kernels.support.formulas.bilinear_forms import bilinear
from widelimit.kernels.support.formulas.lowering import Formula, left, right
from widelimit.kernels.support.formulas.rules import k12, other
from widelimit.kernels.support.formulas.steps import CHAIN, CORRELATION, TANGENT, Step

_LEAST_TOP = -3  # an octave. Below it, fits are hardly shorter
_ROOM = 1.01  # above the top octave, since the first pass finds the variances only roughly
_NORMS_TO = 1e-13  # a relative error that is nothing beside the fit's
_SAMPLED_OCTAVES, _CHECKED_OCTAVES = 16, 16  # below the top, and of those that lie further down
_RESULT = TANGENT  # see activation_maps.Map

_squeeze, _stretch = sp.symbols("squeeze stretch", cls=rules.Constant, positive=True)


def steps(
    function: sp.Expr, reached: Sequence[int], bulk: int, aim: float, eps: float, *, has_zero: bool
) -> tuple[tuple[Step, ...], Uncertainty] | None:
    """Steps from the register KERNEL to TANGENT and their error, or None if phi has no short fit.

    Args:
        function: phi, an expression in x.
        reached: The octaves of the variance that occur, lowest first.
        bulk: The octave that few variances exceed.
        aim: The error aimed at, relative to the diagonal.
        eps: The spacing of the floats that will run the steps.
        has_zero: Whether some variance is 0.
    """
    if any(edge != 0 for edge in pieces(function).edges):
        return None
    high, bulk = max(reached[-1], _LEAST_TOP), max(bulk, _LEAST_TOP)
    fits = []
    for octave in [high, bulk] if bulk < high - 1 else [high]:
        fit = angle_fit.fitted(function, _ROOM * 2.0 ** (octave + 1), aim)
        if fit is None:
            return None
        fit = _checked_near_zero(function, fit, reached, has_zero=has_zero)
        if fit is None:
            return None
        fits.append(fit)
    fits.reverse()

    noise = eps * max(sum(part.size for part in fit.parts) for fit in fits)
    error = noise + max(fit.error for fit in fits)
    return _steps(function, fits), Uncertainty(*np.array([[high], [error], [0], [noise]]))


def _checked_near_zero(
    function: sp.Expr, fit: AngleFit, reached: Sequence[int], *, has_zero: bool
) -> AngleFit | None:
    """The fit has no samples there, and phi may have a scale of its own or a jump."""
    below = [octave for octave in reached if octave < math.log2(fit.top) - _SAMPLED_OCTAVES]
    variances = [2.0**octave for octave in spread_over(below, _CHECKED_OCTAVES)]
    if has_zero:
        variances.append(0)
    if not variances:
        return fit
    error = angle_fit.error_at(function, fit, np.array([*variances, fit.top / 256, fit.top]))
    return fit._replace(error=max(fit.error, error)) if error <= 2 * fit.error else None


@dataclass(frozen=True, eq=False)
class _Terms:
    """The table of each part's b_i times sqrt(E phi^2), as (terms, *variances.shape).

    Of two fits, the first has zeros beyond its top. Each part of the second starts with a row that
    is 1 there.
    """

    function: sp.Expr
    fits: Sequence[AngleFit]

    def __call__(self, variances: Array) -> Any:
        xp = devices.of(variances)
        first, *longer = self.fits
        if float(variances.max()) > self.fits[-1].top * (1 + 1e-6):
            warnings.warn(
                "a variance lies above those that an activation's series was fitted to, because "
                "pixels or branches cancel before it. The kernel may be far off. Add a bias there",
                AccuracyWarning,
                stacklevel=1,
            )
        norms = moments.norm_table(self.function, variances, _NORMS_TO)
        beyond = variances > (first.top if longer else math.inf)
        within = first.vectors(xp.where(beyond, 0, variances))
        rows = [vectors * xp.where(beyond, 0, norms) for vectors in within]
        for fit in longer:
            for vectors in filter(len, fit.vectors(variances)):
                rows += [beyond[None].astype(float), vectors * norms]
        return xp.concatenate(rows)


def _steps(function: sp.Expr, fits: Sequence[AngleFit]) -> tuple[Step, ...]:
    table = _Terms(function, fits)
    found = [series.correlation_step()]
    rows = range(0)
    for fit in fits:
        of_angle = {"squeeze": fit.squeeze, "stretch": 1 / math.asin(fit.squeeze)}
        if fit is fits[0]:
            found.append(Step(Formula((), _angle(k12)), CORRELATION, CHAIN, constants=of_angle))
            flags, wanted, read, angle = 0, sp.S.One, CHAIN, other
        else:  # it finds its own angle, and only where it is wanted
            flags, wanted, read, angle = 1, left[0] + right[0], CORRELATION, _angle(other)
        for part, factor in zip(fit.parts, (sp.S.One, angle), strict=True):
            if not len(part.vectors):
                continue
            form = bilinear(wanted, factor, 2 * angle**2 - 1, rules.coefficients[0])
            source, result = (_RESULT, k12 + form) if rows else (CHAIN, form)
            rows = range(rows.stop, rows.stop + flags + len(part.vectors))
            coefficients = bilinear_forms.packed(part.polynomials, flags)
            constants: dict[str, Any] = {**of_angle, "coefficients": coefficients}
            found.append(Step(Formula((), result), source, _RESULT, read, constants, table, rows))
    return tuple(found)


def _angle(correlation: sp.Expr) -> sp.Expr:
    return _stretch * sp.asin(_squeeze * correlation)

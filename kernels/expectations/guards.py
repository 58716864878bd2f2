"""Steps that follow a map which may be inaccurate: to hold it in bounds, and to show its error.

Both act on the map's result, in the register TANGENT (see activation_maps.Map).
"""

import functools
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import moments, series
from widelimit.kernels.expectations.uncertainty import SQUARINGS, Uncertainty
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import Formula, left, lower, right
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import CHAIN, CORRELATION, TANGENT, Step

_signed, _moved = sp.symbols("signed_other moved", real=True)
_SIGNED = _signed, sp.Piecewise((-rules.other, k12 < 0), (rules.other, True))


def steps(function: sp.Expr) -> tuple[Step, ...]:
    """Steps that hold a map's result within what any covariance obeys.

    A unit's covariance with itself becomes E phi^2, which is known to all its digits. Any other
    is held within the Cauchy-Schwarz bound, sqrt(E phi(u)^2 E phi(v)^2).
    """
    table = functools.partial(moments.norm_table, function)
    bound = Step(Formula((), left[0] * right[0]), TANGENT, CHAIN, table=table, rows=range(1))
    held = sp.Piecewise((k12, sp.Abs(k12) < rules.other), (_signed, True))
    return bound, _unless_same_unit(held, same=rules.other)


def doubt(function: sp.Expr, uncertainty: Uncertainty, *, in_full: bool) -> tuple[Step, ...]:
    """Move every other covariance toward 0 by its error, or by only the rounding in that.

    They need the correlation, in its register.
    """
    if in_full:
        anywhere, near = uncertainty.anywhere, uncertainty.near
    else:
        anywhere, near = uncertainty.noise, np.zeros_like(uncertainty.near)

    def table(variances: Array) -> Any:
        norm = moments.norm_table(function, variances)[0]
        sizes = [norm * uncertainty.at(errors, variances) ** 0.5 for errors in (anywhere, near)]
        return devices.of(variances).stack([norm, *sizes])

    error = Step(_error(), TANGENT, CHAIN, CORRELATION, table=table, rows=range(3))
    return error, _unless_same_unit(k12 - _signed, same=k12)


@functools.cache
def _error() -> Formula:
    lines, power = series.squared(SQUARINGS)
    error, most = sp.symbols("error most", real=True)
    lines.append((error, left[1] * right[1] + power * left[2] * right[2]))
    # More than a guarded map can be off, so that no other rounding undoes the move.
    lines.append((most, 3 * left[0] * right[0]))
    return Formula(tuple(lines), sp.Piecewise((error, error < most), (most, True)))


@functools.cache
def _unless_same_unit(moved: sp.Expr, same: sp.Expr) -> Step:
    chosen = lower(_moved * (1 - rules.SAME_UNIT) + same * rules.SAME_UNIT)
    formula = Formula((_SIGNED, (_moved, moved)), chosen.result, chosen.terms)
    return Step(formula, TANGENT, TANGENT, CHAIN)

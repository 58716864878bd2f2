"""The variances that reach a recurrent layer's activation, a step at a time."""

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.formulas.steps import KERNEL, TANGENT

_DOUBLE = np.dtype(np.float64)
_LARGEST = float(np.finfo(float).max) / 4  # a map may double a variance


def of(function: sp.Expr, state_var: float, driven: Array) -> Array:
    """q[t] = driven[t] + state_var E phi(u)^2, for u of variance q[t - 1], as (inputs, steps)."""
    variances = np.array(driven)
    for step in range(1, variances.shape[1]):
        with np.errstate(over="ignore"):
            variances[:, step] += state_var * _mean_square(function, variances[:, step - 1])
        if not variances[:, step].max() <= _LARGEST:
            raise InputError(
                f"its variance is too large for float64 after {step + 1} steps. Use a smaller "
                "state_var, or a bounded activation"
            )
    return variances


def _mean_square(function: sp.Expr, variances: Array) -> Array:
    """By the map that pairs go through, so that two sequences that start alike stay alike."""
    held = {KERNEL: variances}
    unit = np.zeros(variances.shape)  # both sides are the same pixel of the same input
    for step in activation_maps.choose(function, Range.of(variances), _DOUBLE).steps:
        terms = array_code.terms_of(step, variances, unit, unit)
        other = None if step.other is None else held[step.other]
        with np.errstate(all="ignore"):
            held[step.target] = array_code.apply(step, [held[step.source]], other, terms, terms)
    return np.asarray(np.maximum(held[TANGENT], 0))

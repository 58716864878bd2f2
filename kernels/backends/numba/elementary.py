"""exp, erf and asin in arithmetic and selection, since a call to libm takes one lane at a time.

Each is a formula in `argument`, with a polynomial fitted to the rounding error of the dtype.
"""

import functools
import math

import mpmath
import numpy as np
import sympy as sp

from widelimit.kernels.backends.polynomials import fit
from widelimit.kernels.support.formulas.lowering import Formula

argument = sp.Symbol("argument", real=True)
rint, power_of_two = sp.Function("rint"), sp.Function("power_of_two")
_size, _square, _value = sp.symbols("size square value", real=True)


def _choose(value: sp.Expr, condition: sp.Basic, otherwise: sp.Expr) -> sp.Expr:
    return sp.Piecewise((value, condition), (otherwise, True))


_signed = _choose(-_value, argument < 0, _value)


def _exp(limits: np.finfo) -> Formula:
    """2^n exp(rest), where n log 2 is taken off in two parts, the first of them exact."""
    held, n, half, coarse, rest = sp.symbols("held n half coarse rest", real=True)
    least = math.log(limits.smallest_subnormal) - 1
    most = math.log(limits.max) + 1
    high = sp.Rational(round(math.log(2) * 2**15), 2**15)
    lines, value = fit(mpmath.exp, rest, -0.35, 0.35, float(limits.eps))
    return Formula(
        (
            (held, _choose(most, argument > most, _choose(0, argument < least, argument))),
            (n, rint(held / sp.log(2))),
            (coarse, held - high * n),
            (rest, coarse - (sp.log(2) - high).evalf(30) * n),
            *lines,
            (half, rint(n / 2)),  # 2^n itself may be out of range
            (_value, value * power_of_two(half)),
        ),
        _choose(0, argument < least, _value * power_of_two(n - half)),
    )


def _erf(limits: np.finfo) -> Formula:
    """a P(a^2) up to a = 1, and 1 - exp(-a^2) Q(1 / (1 + a)) from there until that rounds to 1."""
    eps = float(limits.eps)
    inverse = sp.Symbol("inverse")
    near = sp.Symbol("near")
    end = math.sqrt(-math.log(eps / 4))

    def tail(shifted: mpmath.mpf) -> mpmath.mpf:
        size = 1 / (shifted + 0.3125) - 1
        return mpmath.erfc(size) * mpmath.exp(size**2)

    first, small = fit(lambda z: mpmath.erf(z**0.5) / z**0.5, _square, 0, 1, eps)
    second, large = fit(tail, inverse, 1 / (1 + end) - 0.3125, 0.1875, 4 * eps)
    return Formula(
        (
            (_size, _choose(end, sp.Abs(argument) > end, sp.Abs(argument))),
            (_square, _size**2),
            *first,
            (near, _size * small),
            (inverse, 1 / (1 + _size) - 0.3125),  # centred, so that the terms do not cancel
            *second,
            # Of the argument itself, so that the compiler can share it with a normal density.
            (_value, _choose(near, _size < 1, 1 - sp.exp(-(argument**2)) * large)),
        ),
        _signed,
    )


def _asin(limits: np.finfo) -> Formula:
    """a P(a^2) up to a = 1/2, and pi/2 - 2 asin(sqrt((1 - a)/2)) beyond.

    The factor a keeps small correlations accurate relative to their size.
    """
    near = _size < sp.S.Half
    small = sp.Symbol("small")
    lines, value = fit(lambda z: mpmath.asin(z**0.5) / z**0.5, _square, 0, 0.25, float(limits.eps))
    return Formula(
        (
            (_size, sp.Abs(argument)),
            (_square, _choose(_size**2, near, (1 - _size) / 2)),
            *lines,
            (small, _choose(_size, near, sp.sqrt(_square)) * value),
            (_value, _choose(small, near, sp.pi / 2 - 2 * small)),
        ),
        _signed,
    )


def _acos(limits: np.finfo) -> Formula:
    return Formula((), sp.pi / 2 - sp.asin(argument))


_FUNCTIONS = {sp.exp: _exp, sp.erf: _erf, sp.asin: _asin, sp.acos: _acos}


@functools.cache
def _formula(function: sp.FunctionClass, dtype: np.dtype) -> Formula:
    return _FUNCTIONS[function](np.finfo(dtype))


def needed_by(formula: Formula, dtype: np.dtype) -> dict[str, Formula]:
    """By name, the functions that the formula calls, and those that they call."""
    found: dict[str, Formula] = {}
    for function in filter(formula.expressions.has, _FUNCTIONS):
        own = _formula(function, dtype)
        found |= needed_by(own, dtype) | {function.__name__: own}
    return found

"""A closed form as a module of NumPy code that stands alone."""

import itertools

import numpy as np
import sympy as sp

from widelimit.kernels import maps, rounding
from widelimit.kernels.backends import arrays
from widelimit.kernels.backends.lowering import Formula, lower
from widelimit.kernels.errors import InputError

_MODULE = """\
import warnings

import numpy as xp
from scipy import special

# The variances at which floats keep the form to {promise:.0e} of the diagonal.
LOWEST, HIGHEST = {lowest!r}, {highest!r}


class AccuracyWarning(UserWarning):
    pass


{helpers}def one_sided(k11):
    return [{terms}]


def expectation(k11, k12, k22):
    k11, k12, k22 = xp.broadcast_arrays(*(xp.asarray(k, float) for k in (k11, k12, k22)))
    if not all(((LOWEST <= k) & (k <= HIGHEST)).all() for k in (k11, k22)):
        message = f"the form may lose digits outside variances of {{LOWEST:.0e}} to {{HIGHEST:.0e}}"
        warnings.warn(message + "; widelimit.nngp serves there", AccuracyWarning, stacklevel=2)
    left, right = one_sided(k11), one_sided(k22)
    {body}
    return xp.zeros_like(k12) + result
"""
_OCTAVES = (0, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 100)  # from 0, in both directions


def module(function: sp.Expr, form: sp.Expr) -> str:
    *_, spelling = rounding.spellings(form)
    formula, (low, high) = lower(spelling), _sound_octaves(function, spelling)
    body = arrays.ARRAYS.body(Formula(formula.lines, formula.result), "result =")
    return _MODULE.format(
        promise=maps.PROMISE[8],
        lowest=2.0**low,
        highest=2.0**high,
        helpers=f"{arrays.SATURATE}\n\n" if any("saturate" in line for line in body) else "",
        terms=", ".join(map(arrays.ARRAYS.code, formula.terms)),
        body="\n    ".join(body),
    )


def _sound_octaves(function: sp.Expr, form: sp.Expr) -> tuple[int, int]:
    """The longest run of those examined."""

    def is_sound(octave: int) -> bool:
        try:
            found = rounding.uncertainty(function, form, [octave], np.dtype(float))
        except InputError:  # it overflows
            return False
        return found.worst <= maps.PROMISE[8]

    octaves = sorted({*_OCTAVES, *(-octave for octave in _OCTAVES)})
    runs = (list(run) for sound, run in itertools.groupby(octaves, is_sound) if sound)
    longest = max(runs, key=len, default=[0])
    return longest[0], longest[-1]

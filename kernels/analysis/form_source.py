"""A closed form as a module of NumPy code that stands alone."""

import itertools

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import activation_maps, rounding
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.formulas.lowering import Formula, lower

_MODULE = """\
import warnings

import numpy as xp
from scipy import special

try:
    from widelimit import AccuracyWarning
except ImportError:
    AccuracyWarning = UserWarning

# The variances at which floats keep the form to {promise:.0e} of the diagonal.
SOUND = {apart!r}
SOUND_IF_PARALLEL = {near!r}  # for correlations beyond +-0.999


{helpers}def one_sided(k11):
    return [{terms}]


def expectation(k11, k12, k22):
    k11, k12, k22 = xp.broadcast_arrays(*(xp.asarray(k, float) for k in (k11, k12, k22)))
    parallel = xp.abs(k12) > 0.999 * xp.sqrt(k11) * xp.sqrt(k22)
    low, high = (xp.where(parallel, a, b) for a, b in zip(SOUND_IF_PARALLEL, SOUND))
    if ((xp.minimum(k11, k22) < low) | (xp.maximum(k11, k22) > high)).any():
        message = "the form may lose digits at these covariances; widelimit.nngp serves there"
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    left, right = one_sided(k11), one_sided(k22)
    {body}
    return xp.zeros_like(k12) + result
"""
_OCTAVES = (0, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 100)  # from 0, in both directions


def module(function: sp.Expr, form: sp.Expr) -> str:
    """The source that `Derivation.code` returns, for phi and its closed form."""
    *_, spelling = rounding.spellings(form)
    formula = lower(spelling)
    body = array_code.ARRAYS.body(Formula(formula.lines, formula.result), "result =")
    helpers = ""
    if any("saturate" in line for line in body):
        helpers = f"{array_code.SATURATE}\n\n"
    return _MODULE.format(
        promise=activation_maps.PROMISE[8],
        apart=_sound_variances(function, spelling, near=False),
        near=_sound_variances(function, spelling, near=True),
        helpers=helpers,
        terms=", ".join(map(array_code.ARRAYS.code, formula.terms)),
        body="\n    ".join(body),
    )


def _sound_variances(function: sp.Expr, form: sp.Expr, *, near: bool) -> tuple[float, float]:
    """The longest run of the octaves examined. With `near`, at correlations near +-1 too."""

    def is_sound(octave: int) -> bool:
        try:
            found = rounding.uncertainty(function, form, [octave], np.dtype(float))
        except InputError:  # it overflows
            return False
        error = found.worst if near else found.anywhere.max()
        return bool(error <= activation_maps.PROMISE[8])

    octaves = sorted({*_OCTAVES, *(-octave for octave in _OCTAVES)})
    runs = [list(run) for sound, run in itertools.groupby(octaves, is_sound) if sound]
    longest = max(runs, key=len, default=[])
    return (2.0 ** longest[0], 2.0 ** longest[-1]) if longest else (0.0, 0.0)

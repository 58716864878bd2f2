"""Single Gaussian expectations by the surest route, and E phi^2 as a function of the variance.

These are what the fast routes are held to. A closed form is evaluated in arbitrary precision.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, mesh, octaves, panels, quadrature
from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.expectations.quadrature import Integral
from widelimit.kernels.model.functions import precise
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas.rules import k11, k12, k22

_GOOD_ENOUGH = 1e-13


class Norms(NamedTuple):
    """A function's norm over one octave of the variance."""

    values: Array  # sqrt(E phi^2) at the octave's points; all 0 where it underflows
    error: float  # relative, of E phi^2 anywhere in the octave


def expectation(function: sp.Expr, first: float, between: float, second: float) -> Integral:
    """E[phi(u) phi(v)] at k11, k12 and k22."""
    form = closed_form(function)
    if form is None or not (first and second):
        return quadrature.expectation(function, first, between, second)
    return Integral(float(exactly(form, first, between, second)), 0)


def mean_square(function: sp.Expr, variance: float) -> Integral:
    """E phi(u)^2, which is infinite where it overflows. A form is derived only if it is needed."""
    found = quadrature.expectation(function, variance, variance, variance)
    if found.error <= _GOOD_ENOUGH * found.value < math.inf:
        return found
    return expectation(function, variance, variance, variance)


def exactly(form: sp.Expr, first: Any, between: Any, second: Any) -> Any:
    """A closed form in arbitrary precision, at floats or at SymPy's numbers."""
    if first == second == abs(between):
        return precise.value(_on_diagonal(form, 1 if between > 0 else -1), {k11: first})
    return precise.value(form, {k11: first, k12: between, k22: second})


def slope_on_diagonal(form: sp.Expr, variance: float) -> float:
    """The derivative of E phi(u)^2 in the variance."""
    return float(precise.value(_on_diagonal(form, 1).diff(k11), {k11: variance}))


@functools.lru_cache(256)
def _on_diagonal(form: sp.Expr, sign: int) -> sp.Expr:
    return form.xreplace({k12: sign * k11, k22: k11})


@functools.lru_cache(4096)
def over_octave(function: sp.Expr, octave: int, resolution: mesh.Resolution) -> mesh.Mesh:
    """A mesh that serves every variance in the octave."""
    low, high = (
        mesh.fitted(function, 2.0 ** (end / 2), resolution) for end in (octave, octave + 1)
    )
    if high.norm == math.inf:
        raise _out_of_range(octave)
    error = max(low.error, high.error) if low.norm > mesh.VANISHING else high.error
    cuts = np.union1d(low.cuts, high.cuts)
    reach = max(low.reach, high.reach)
    return high._replace(cuts=cuts, reach=reach, error=error)


@functools.lru_cache(4096)
def norms(function: sp.Expr, octave: int) -> Norms:
    """sqrt(E phi^2) at `octaves.points(octave)`.

    Raises:
        InputError: If it overflows there.
    """
    form = closed_form(function)
    if form is None:
        values, error = _by_quadrature(function, octave)
    else:
        squares = (exactly(form, q, q, q) for q in octaves.points(octave).tolist())
        values = np.array([float(abs(square) ** 0.5) for square in squares])
        error = 0
    if not np.isfinite(values).all():
        raise _out_of_range(octave)
    if values.min() < mesh.VANISHING**2:
        return Norms(np.zeros_like(values), 0 if values.max() < mesh.VANISHING else 1)
    return Norms(values, error + 2 * float(octaves.error(np.log(values / values.max()))))


def norm_table(function: sp.Expr, variances: Array, tolerance: float = 0) -> Any:
    """sqrt(E phi^2) at each variance, to a relative `tolerance`, as (1, *variances.shape)."""
    blank = abs(faithful.against_blank(function))
    return octaves.factor(lambda n: norms(function, n).values, variances, blank, tolerance)[None]


def _by_quadrature(function: sp.Expr, octave: int) -> tuple[Array, float]:
    fitted = over_octave(function, octave, mesh.FINE)
    values = []
    sds = np.sqrt(octaves.points(octave))[:, None]
    for sd in np.array_split(sds, 1 + min(len(fitted.cuts) // 1024, len(sds) - 1)):
        z, roots = panels.root_rule(fitted.cuts / sd, fitted.reach, mesh.FINE.width)
        amplitudes = panels.weighted(faithful.values(function, sd * z, float(sds[0, 0])), roots)
        peaks = np.abs(amplitudes).max(axis=1, initial=np.finfo(float).tiny)
        with np.errstate(all="ignore"):
            values.append(peaks * np.linalg.norm(amplitudes / peaks[:, None], axis=1))
    return np.concatenate(values), fitted.error


def _out_of_range(octave: int) -> InputError:
    return InputError(
        f"at variances near {2.0**octave:.3g} it overflows float64, or has no real value. Bring "
        "the inputs and variances nearer to 1"
    )

"""An activation's map C(k11, k12, k22) on arrays, with its gradient and Hessian.

SymPy differentiates the closed form. Where there is none, or where the correlation is +-1 and the
form's derivatives diverge, the Gaussian density is differentiated under the integral.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels import maps
from widelimit.kernels.activations import k11, k12, k22, on_arrays
from widelimit.kernels.backends import arrays
from widelimit.kernels.backends.lowering import can_lower, lower
from widelimit.kernels.expectations import quadrature
from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.expectations.pieces import pieces
from widelimit.kernels.inputs import Array
from widelimit.kernels.steps import KERNEL, Step

NODES = 25_000  # about as many as a bivariate rule has
_AT_ONCE, _SUMMED_AT_ONCE = 16, 2**13
_PARALLEL = 1e-10  # 1 - correlation^2 below which two units are multiples of each other
_REACH, _PANEL = 9.0, 4.5
_FEATURES = np.array([-8.0, -2, 0, 2, 8])  # smooth activations bend within these
_ORDERS = np.array([[2, 0], [1, 1], [0, 2]])  # d/dk11 is half of d^2/du^2, and so on (Price)
_HALVES = np.array([0.5, 1, 0.5])


@functools.lru_cache(64)
def usable_form(function: sp.Expr) -> sp.Expr | None:
    form = closed_form(function)
    return form if form is not None and can_lower(form) else None


def value(function: sp.Expr, covariances: Array) -> Array:
    """C for each row (k11, k12, k22)."""
    form, (first, between, second) = usable_form(function), covariances.T
    if form is None:
        parts = np.array_split(covariances, len(covariances) // _SUMMED_AT_ONCE + 1)
        return np.concatenate([_summed(function, part) for part in parts])
    step = Step(lower(form), KERNEL, KERNEL)
    terms = (arrays.terms(step.formula, between.dtype, side) for side in (first, second))
    found: Array = arrays.apply(step, [between], None, *terms)
    blank = first * second == 0  # a closed form cannot know phi(0) at a jump
    if blank.any():
        rows, inverse = np.unique(covariances[blank], axis=0, return_inverse=True)
        found[blank] = _hermite_moments(function, rows, degree=0)[inverse.ravel(), 0, 0]
    return found


def derivatives(function: sp.Expr, covariances: Array) -> tuple[Array, Array]:
    """The gradient (rows, 3) and the Hessian (rows, 3, 3) in (k11, k12, k22)."""
    form = usable_form(function)
    closed = (_polar(covariances)[3] > 0) & (form is not None)
    gradient, hessian = np.empty((len(covariances), 3)), np.empty((len(covariances), 3, 3))
    if closed.any():
        found = np.broadcast_arrays(*_differentiated(form)(*covariances[closed].T), closed[closed])
        table = np.stack(found[:-1], axis=1).real.reshape(-1, 4, 3)
        gradient[closed], hessian[closed] = table[:, 0], table[:, 1:]
    if not closed.all():
        rows, inverse = np.unique(covariances[~closed], axis=0, return_inverse=True)
        found = _under_the_integral(function, rows)
        gradient[~closed], hessian[~closed] = (part[inverse.ravel()] for part in found)
    return gradient, hessian


def bivariate_rule(function: sp.Expr, covariances: Array) -> tuple[Array, Array, Array]:
    """phi(u), phi(v) and the weight at each node, each (rows, nodes)."""
    _, _, *values = _on_nodes(function, covariances)
    first, second, weights = (a.reshape(len(a), -1) for a in np.broadcast_arrays(*values))
    swapped = covariances[:, 2:] > covariances[:, :1]
    return np.where(swapped, second, first), np.where(swapped, first, second), weights


def _summed(function: sp.Expr, covariances: Array) -> Array:
    """C by the series that the kernels use, which costs far less than a quadrature for each row."""
    if not np.isfinite(covariances).all():
        return np.full(len(covariances), np.nan)
    variances, at = np.unique(np.maximum(covariances[:, ::2], 0), return_inverse=True)
    dtype = covariances.dtype
    held: dict[int | None, Any] = {KERNEL: covariances[:, 1]}
    for step in maps.choose(function, maps.Range.of(variances), dtype).on(KERNEL, KERNEL):
        if step.table:
            table = step.table(variances)[step.rows.start : step.rows.stop]
        else:
            table = arrays.terms(step.formula, dtype, variances)
        sides = (table[:, side] for side in at.reshape(-1, 2).T)
        held[step.target] = arrays.apply(step, [held[step.source]], held.get(step.other), *sides)
    return np.asarray(held[KERNEL])


@functools.lru_cache(64)
def _differentiated(form: sp.Expr) -> Callable[..., Any]:
    variables = (k11, k12, k22)
    gradient = [form.diff(variable) for variable in variables]
    hessian = [part.diff(variable) for part in gradient for variable in variables]
    compiled: Callable[..., Any] = sp.lambdify(variables, gradient + hessian, "scipy", cse=True)
    return compiled


def _polar(covariances: Array) -> tuple[Array, Array, Array, Array]:
    """The larger and the smaller standard deviation, and the cosine and sine of the angle."""
    first, second = np.sqrt(np.maximum(covariances[:, ::2], 0)).T
    cosine = np.divide(
        covariances[:, 1], first * second, out=np.ones_like(first), where=first * second > 0
    )
    apart = (1 - cosine) * (1 + cosine) > _PARALLEL
    cosine = np.where(apart, cosine, np.sign(cosine))
    return np.maximum(first, second), np.minimum(first, second), cosine, np.sqrt(1 - cosine**2)


def _on_nodes(function: sp.Expr, covariances: Array) -> tuple[Array, ...]:
    """Standard normals z and w, phi(larger z), phi(smaller (cosine z + sine w)), and weights."""
    larger, smaller, cosine, sine = (part[:, None] for part in _polar(covariances))
    phi, kinks = on_arrays(function), np.array(pieces(function).edges, float)[:8]
    features = np.union1d(kinks, _FEATURES)
    with np.errstate(all="ignore"):
        # Averaged over w, a kink is a bend of width `sine`.
        bends = [(np.append(kinks, 0) / smaller + side * sine) / cosine for side in (-3, 3)]
        outer = np.hstack([features / larger, kinks / smaller / cosine, *bends])
        z, weights = quadrature.normal_rule(np.nan_to_num(outer), _REACH, _PANEL)
        z, weights = z[..., None], weights[..., None]
        larger, smaller, cosine, sine = (a[..., None] for a in (larger, smaller, cosine, sine))
        w, inner_weights = np.zeros_like(z), np.ones_like(z)
        if sine.any():
            inner = np.nan_to_num((features / smaller - cosine * z) / sine)
            w, inner_weights = quadrature.normal_rule(inner, _REACH, _PANEL)
    return z, w, phi(larger * z), phi(smaller * (cosine * z + sine * w)), weights * inner_weights


def _hermite_moments(function: sp.Expr, covariances: Array, degree: int) -> Array:
    """E[phi(u) phi(v) He_j(z) He_k(w)] for j and k up to `degree`."""
    moments = np.empty((len(covariances), degree + 1, degree + 1))
    order = np.argsort(_polar(covariances)[3] > 0)  # parallel units need only one axis
    for start in range(0, len(order), _AT_ONCE):
        rows = order[start : start + _AT_ONCE]
        z, w, first, second, weights = _on_nodes(function, covariances[rows])
        along_z, along_w = (np.polynomial.hermite_e.hermevander(a, degree) for a in (z, w))
        given_z = (quadrature.weighted(first * second, weights)[:, :, None] @ along_w)[:, :, 0]
        moments[rows] = along_z[:, :, 0].swapaxes(1, 2) @ given_z
    return moments


def _under_the_integral(function: sp.Expr, covariances: Array) -> tuple[Array, Array]:
    """A change of the covariance of (z, w) multiplies the density by Hermite polynomials."""
    moments, orders = _hermite_moments(function, covariances, 4), _ORDERS[:, None] + _ORDERS
    gradient = moments[:, _ORDERS[:, 0], _ORDERS[:, 1]] * _HALVES
    hessian = moments[:, orders[..., 0], orders[..., 1]] * np.outer(_HALVES, _HALVES)

    # z = a u and w = b u + c v. Parallel units stay so at every width, and then w plays no part.
    larger, smaller, cosine, sine = _polar(covariances)
    a, c = (np.divide(1, sd, np.zeros_like(sd), where=sd > 0) for sd in (larger, smaller * sine))
    b, zero = -cosine * smaller * a * c, np.zeros_like(a)
    whiten = np.array([[a * a, zero, zero], [a * b, a * c, zero], [b * b, 2 * b * c, c * c]])
    whiten = np.where(covariances[:, 2] > covariances[:, 0], whiten[:, ::-1], whiten)
    whiten = whiten.transpose(2, 0, 1)
    return (gradient[:, None] @ whiten)[:, 0], whiten.swapaxes(1, 2) @ hessian @ whiten

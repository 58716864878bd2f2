"""The phase diagram of signal propagation, over the plane of weight and bias variance."""

import functools
import io
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.analysis import propagation
from widelimit.kernels.analysis.derive import function_of
from widelimit.kernels.expectations import moments
from widelimit.kernels.expectations.quadrature import Integral
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, variance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID = 241
_COARSE = np.geomspace(1e-8, 1e6, 169)  # 12 to a decade
_FINE = np.geomspace(1e-8, 1e6, 4201)


@functools.lru_cache(8)
def _moments(function: sp.Expr) -> tuple[Array, Array]:
    """E phi^2 and E phi'^2 on the fine grid of variances."""
    value, slope = (
        _tabulated([_if_resolved(measure(function, q)) for q in _COARSE])
        for measure in (moments.mean_square, propagation.mean_square_slope)
    )
    return value, slope


def _if_resolved(found: Integral) -> float:
    return found.value if found.error <= 1e-3 * found.value else np.inf


def critical_line(function: sp.Expr) -> tuple[Array, Array, Array]:
    """For each q* in turn: the critical weight and bias variance, and whether q* is stable."""
    value, slope = _moments(function)
    with np.errstate(all="ignore"):
        steepness = np.gradient(np.log(value), np.log(_FINE)) * value / _FINE / slope
        bias_vars = _FINE - value / slope
        exists = bias_vars > -1e-4 * _FINE
        return 1 / slope, np.where(exists, np.maximum(bias_vars, 0), np.nan), steepness < 1.001


def phases(function: sp.Expr, weight_vars: Array, bias_vars: Array) -> tuple[Array, Array]:
    """q* and chi, from variance 1, with a row for each bias variance. Good to about 1%."""
    value, slope = _moments(function)
    start, columns = int(np.searchsorted(_FINE, 1)), np.arange(len(weight_vars))
    fixed = np.empty((len(bias_vars), len(weight_vars)))
    for row, bias_var in zip(fixed, bias_vars, strict=True):
        with np.errstate(all="ignore"):
            drift = (bias_var + weight_vars[:, None] * value) / _FINE - 1
            falls = drift <= 0
            above = start + falls[:, start:].argmax(axis=1)
            below = start + 1 - (~falls[:, start::-1]).argmax(axis=1)
            at = np.minimum(np.where(falls[:, start], below, above), len(_FINE) - 1)
            share = drift[columns, at - 1] / (drift[columns, at - 1] - drift[columns, at])
            row[:] = _FINE[at - 1] + share * (_FINE[at] - _FINE[at - 1])
        row[~falls[:, start:].any(axis=1)] = np.inf
        row[falls[:, : start + 1].all(axis=1)] = 0
    known = np.isfinite(slope)
    if not known.any():
        return fixed, np.full_like(fixed, np.inf)
    return fixed, weight_vars * np.interp(fixed, _FINE[known], slope[known])


def _tabulated(values: list[float]) -> Array:
    known = np.isfinite(values)
    if known.sum() < 2:
        return np.full(len(_FINE), np.inf)
    logs = np.log(np.maximum(np.array(values)[known], 1e-300))
    curve = scipy.interpolate.PchipInterpolator(np.log(_COARSE[known]), logs, extrapolate=False)
    fine = np.exp(curve(np.log(_FINE)))
    # Beyond what quadrature resolves, a bounded function has levelled off and any other diverges.
    level = abs(logs[-1] - logs[-2]) < 1e-3
    return np.asarray(np.nan_to_num(fine, nan=np.exp(logs[-1]) if level else np.inf))


def phase_diagram(
    activation: Any, *, max_weight_var: float | None = None, max_bias_var: float = 1.0
) -> "Figure":
    """A Matplotlib figure of chi and of q*, with the critical line chi = 1.

    By default the weight variance runs to three times the critical one at q* = 1.
    """
    from matplotlib import colors
    from matplotlib.figure import Figure

    class Diagram(Figure):
        def _repr_png_(self) -> bytes:
            """Notebooks show a plain figure only once pyplot has been used."""
            self.savefig(image := io.BytesIO(), format="png")
            return image.getvalue()

    function = function_of(activation)
    slope = propagation.mean_square_slope(function, 1).value
    if not 0 < slope < np.inf:
        raise InputError(f"{function} has no critical line: E[phi'(u)^2] is {slope:g}")
    widest = 3 / slope if max_weight_var is None else variance("max_weight_var", max_weight_var)
    if not (widest and variance("max_bias_var", max_bias_var)):
        raise InputError("max_weight_var and max_bias_var must be above 0")
    weights, biases = np.linspace(0, widest, _GRID + 1)[1:], np.linspace(0, max_bias_var, _GRID)
    fixed, chi = phases(function, weights, biases)
    bounded = np.isfinite(fixed)
    shown = fixed[bounded & (fixed > 0)]
    low, high = np.quantile(shown, [0.01, 0.99]) if shown.size else (0.1, 10)

    line_weights, line_biases, stable = critical_line(function)
    line_biases[line_biases > 2 * max_bias_var] = np.nan

    figure = Diagram(figsize=(10, 4.2), layout="constrained")
    panels = (
        (chi, r"$\chi$: ordered below 1, chaotic above", "RdBu_r", colors.Normalize(0, 2)),
        (
            np.maximum(fixed, low),
            "Fixed-point variance $q^*$",
            "viridis",
            colors.LogNorm(low, high),
        ),
    )
    for axes, (values, title, shades, norm) in zip(figure.subplots(1, 2), panels, strict=True):
        mesh = axes.pcolormesh(
            weights,
            biases,
            np.ma.array(values, mask=~bounded),
            cmap=shades,
            norm=norm,
            rasterized=True,
        )
        figure.colorbar(mesh, ax=axes, extend="both" if shades == "viridis" else "max")
        axes.set(title=title, xlabel=r"weight variance $\sigma_\omega^2$", facecolor="0.85")
        axes.set(ylabel=r"bias variance $\sigma_b^2$")
        axes.set(xlim=(0, widest), ylim=(0, max_bias_var))
        axes.plot(line_weights, np.where(stable, line_biases, np.nan), "k-")
        axes.plot(line_weights, np.where(stable, np.nan, line_biases), "k--")
        if np.isfinite(line_biases[0]) and line_weights[0] <= widest:  # for ReLU, the whole line
            axes.plot(line_weights[0], line_biases[0], "ko", clip_on=False)
    name = str(function) if len(str(function)) < 70 else f"{str(function)[:67]}..."
    notes = "; black: critical" + ", dashed if unstable" * bool(np.any(~stable & (line_biases > 0)))
    notes += "; grey: the variance diverges" * (not bounded.all())
    figure.suptitle(f"phi(x) = {name}{notes}", parse_math=False)
    return figure

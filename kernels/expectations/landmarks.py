"""Where a function may have detail too narrow for a grid to see, found from its expression.

exp(g), tanh(g), 1/g and their kin do all that they do near the zeros and the extrema of g.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.model.functions.activations import on_arrays, x
from widelimit.kernels.model.functions.pieces import derivative, pieces, zeros
from widelimit.kernels.support.arrays import Array

_BENDING = (sp.exp, sp.sinh, sp.cosh, sp.tanh, sp.erf, sp.erfc, sp.atan, sp.asinh)
_STEPS = np.append(0, 4.0 ** np.arange(-250, 250))
_MOST = 256
_GRADING = 8.0  # each panel is this many times wider than the one before
_SINGULAR = 1e-7  # in standard deviations; from there, halving closes in on a singularity


class Landmark(NamedTuple):
    """A point near which the function changes over about that width."""

    centre: float
    width: float  # 0 where the function is singular


def cuts(function: sp.Expr, sd: float) -> Array:
    """The function's edges, and ends of panels that widen from each landmark up to `sd`."""
    found = [np.array(pieces(function).edges, float)]
    for centre, width in _landmarks(function):
        width = width or _SINGULAR * sd
        if width < sd:
            count = math.ceil((math.log(sd) - math.log(width)) / math.log(_GRADING))
            steps = np.exp(math.log(width) + math.log(_GRADING) * np.arange(count + 1))
            found.append(centre + np.concatenate([-steps, [0], steps]))
    return np.unique(np.concatenate(found))


def is_centred(function: sp.Expr) -> bool:
    """Whether all its detail is at 0, so that panels may grow in step with the variance."""
    at_zero = (abs(centre) <= width for centre, width in _landmarks(function))
    return all(at_zero) and not any(pieces(function).edges)


@functools.lru_cache(256)
def _landmarks(function: sp.Expr) -> tuple[Landmark, ...]:
    found = {
        Landmark(centre, _width(argument, centre, relative=relative))
        for argument, relative in set(_arguments(function))
        for centre in _turning_points(argument)
    }
    return tuple(sorted(found, key=lambda mark: (abs(mark.centre), mark))[:_MOST])


def _arguments(function: sp.Expr) -> Iterator[tuple[sp.Expr, bool]]:
    """Each g, and whether it is its change relative to its own size that matters."""
    for part in sp.preorder_traversal(function):
        is_root_or_inverse = part.is_Pow and not (part.exp.is_Integer and part.exp > 0)
        relative = bool(is_root_or_inverse or isinstance(part, sp.log))
        if (relative or isinstance(part, _BENDING)) and part.has(x):
            yield part.args[0], relative


def _turning_points(argument: sp.Expr) -> Iterator[float]:
    crossings = (zeros(each, touching=False) for each in (argument, derivative(argument)))
    return map(float, itertools.chain(*crossings, pieces(argument).edges))


def _width(argument: sp.Expr, centre: float, *, relative: bool) -> float:
    """How far g stays within 1 of its value at the centre, or within its own size of it."""
    sides = on_arrays(argument)(centre + np.outer([-1, 1], _STEPS))
    middle = sides[0, 0]
    with np.errstate(all="ignore"):
        close = (np.abs(sides - middle) < (abs(middle) if relative else 1)).all(axis=0)
    first_far = int(np.argmin(np.append(close, False)))
    return float(_STEPS[max(first_far - 1, 0)])

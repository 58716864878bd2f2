"""An equation that is affine in the covariance, as sparse matrices on all pairs of pixels.

Of d pixels, the pair (a, b) has the index a d + b.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.model.primitives import (
    Filter,
    Interpolation,
    Pooling,
    Projection,
    Sizes,
    Value,
)
from widelimit.kernels.recursion import geometry
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing
from widelimit.kernels.recursion.geometry import NOTHING, AxisMap, Window
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.rules import k12

_coefficient, _same_pixel = sp.symbols("coefficient same_pixel")


class AffineMap(NamedTuple):
    """K -> matrix K + offset."""

    matrix: Any
    offset: Array


@dataclass(frozen=True, eq=False)
class PairStep:
    """An equation, or one axis of it, from the pixels `before` to those `after`.

    It has the sizes that say what its matrix would cost, without that matrix.
    """

    equation: Equation
    before: Sizes
    after: Sizes
    windows: tuple[Window, ...] = ()  # one for each axis, if it slides over the pixels
    along: tuple[int, AxisMap] | None = None  # the axis that it pools or resizes, and how

    @property
    def pixels(self) -> int:
        return math.prod(self.after)

    @property
    def projection(self) -> Projection | None:
        """The readout that it is, if that is a sum over pixels."""
        reads = self.equation.reads
        if isinstance(reads, Mixing) and isinstance(reads.left, Projection):
            return reads.left
        return None

    @property
    def most_entries(self) -> int:
        """A bound on the entries of its matrix."""
        positions = math.prod(window.positions for window in self.windows)
        return positions * max(math.prod(self.before), self.pixels) ** 2


def steps_of(equation: Equation, shapes: Mapping[Value, Sizes]) -> list[PairStep]:
    """Pooling and resizing go an axis at a time, which takes far fewer entries."""
    assert equation.source is not None
    before, after = shapes[equation.source.values[0]], shapes[equation.values[0]]
    reads = equation.reads
    if isinstance(reads, Filter):
        return [PairStep(equation, before, after, geometry.windows(reads, before))]
    if not isinstance(reads, Mixing) or isinstance(reads.left, Projection):
        return [PairStep(equation, before, after)]

    assert isinstance(reads.left, Pooling | Interpolation)
    steps = []
    for axis, axis_map in enumerate(geometry.axis_maps(reads.left, before)):
        windows = list(geometry.in_place(before))
        windows[axis] = axis_map.window
        after = tuple(window.outputs for window in windows)
        steps.append(PairStep(equation, before, after, tuple(windows), (axis, axis_map)))
        before = after
    return steps


def affine_map(step: PairStep) -> AffineMap:
    """The step's matrix, whose entries are the derivatives of its equation's rule."""
    size, count = step.pixels, math.prod(step.before)
    sources, values = _what_it_reads(step)
    values |= step.equation.numbers()
    names, coefficients = _slope_and_offset(step.equation.rule)
    slope, offset = coefficients(*(values[name] for name in names))

    slope = np.broadcast_to(np.asarray(slope, float), sources.shape).reshape(size**2, -1)
    sources = sources.reshape(size**2, -1)
    used = (sources != NOTHING) & (slope != 0)
    entries = slope[used], (np.nonzero(used)[0], sources[used])
    matrix = scipy.sparse.csr_array(entries, shape=(size**2, count**2))
    return AffineMap(matrix, np.broadcast_to(offset, (size**2, 1))[:, 0])


def _what_it_reads(step: PairStep) -> tuple[Array, dict[str, Any]]:
    """The input pairs of each output pair, and arrays for the rule's symbols to match."""
    size, count = step.pixels, math.prod(step.before)
    if step.along:
        axis, axis_map = step.along
        h = axis_map.weights[np.indices(step.after)[axis].ravel()]  # (output pixels, span)
        span = axis_map.window.span
        sources = _under_windows(step.windows).reshape(size, size, span, span)
        return sources, {"h1": h[:, None, :, None], "h2": h[None, :, None, :]}
    if step.windows:
        return _under_windows(step.windows), {
            _coefficient.name: np.array(step.equation.constants["coefficients"]),
            _same_pixel.name: np.eye(size).reshape(-1, 1),
        }
    if step.projection:
        h = geometry.projection(step.projection, step.before).ravel()
        return np.arange(count**2).reshape(count, count), {"h1": h[:, None], "h2": h}
    if step.equation.reads is Contraction.TRACE:
        return np.arange(count) * (count + 1), {"pixels": count}
    return np.arange(count**2).reshape(-1, 1), {_same_pixel.name: np.eye(size).reshape(-1, 1)}


@functools.cache
def _slope_and_offset(rule: sp.Expr) -> tuple[list[str], Callable[..., Any]]:
    """The rule's derivative in one covariance that it reads, and its value when all are 0."""
    term = rule.replace(sp.Sum, lambda summand, *_: summand)
    term = term.replace(sp.KroneckerDelta, lambda *_: _same_pixel)
    term = term.xreplace(
        {rules.window[rules.beta]: k12, rules.coefficients[rules.beta]: _coefficient}
    )
    symbols = sorted(term.free_symbols - {k12}, key=str)
    return [*map(str, symbols)], sp.lambdify(symbols, [term.diff(k12), term.subs(k12, 0)])


def _under_windows(windows: Sequence[Window]) -> Array:
    """For each output pair and filter position, the input pair, or NOTHING over padding."""
    count = math.prod(window.size for window in windows)
    # Over the axes so far, the pixel that each side reads: (left output, right output, position).
    sides = [np.zeros((1, 1, 1), int)] * 2
    for window in windows:
        size = window.outputs
        for side, read in enumerate(window.pairs(*np.divmod(np.arange(size**2), size))):
            # So low an index stays negative, whatever the other axes add to it.
            read = np.where(read == NOTHING, -count, read).reshape(size, size, -1)
            joined = sides[side][:, None, :, None, :, None] * window.size + read[:, None, :, None]
            outputs = len(joined) * size
            sides[side] = joined.reshape(outputs, outputs, -1)
    left, right = (side.reshape(-1, side.shape[2]) for side in sides)
    return np.where((left < 0) | (right < 0), NOTHING, left * count + right)

"""How one entry of a covariance, or of a moment, follows from entries of earlier ones.

Weights are exact: a float counts as the decimal that it was written as.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import sympy as sp

from widelimit.kernels.model.parameters import exactly
from widelimit.kernels.model.primitives import Filter, FixedMap, Projection, Sizes
from widelimit.kernels.recursion import geometry
from widelimit.kernels.support.formulas import rules

MAX_ENTRIES = 30_000


class TooLargeError(Exception):
    """The symbolic kernel would have more than MAX_ENTRIES steps."""


class InputPixel(NamedTuple):
    """A pixel of x if `which` is 0, and of y if it is 1."""

    which: int
    pixel: Sizes


Place: TypeAlias = tuple[InputPixel, ...]  # two for a covariance, and one for a moment


@dataclass(frozen=True, eq=False)
class Quantity:
    """A covariance or a moment. Its entries are named by `letter`, `number` and their place."""

    letter: str
    number: int
    recipe: "Callable[[Place], EntryRecipe]"


class Entry(NamedTuple):
    quantity: Quantity
    place: Place


class EntryRecipe(NamedTuple):
    """The entries that one entry `reads`, and its `formula` given theirs."""

    reads: Sequence[Entry]
    formula: Callable[[Sequence[sp.Expr]], sp.Expr]
    divides_by_variances: bool = False


# A linear map over pixels. For a pixel that it writes, it gives the weight of each that it reads.
Row: TypeAlias = Callable[[Sizes], Mapping[Sizes, sp.Expr]]


def require_room(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise TooLargeError


def substituted(expr: sp.Expr, values: Mapping[sp.Expr, sp.Expr]) -> sp.Expr:
    """Where a variance is 0 the covariance is too. Putting that in first avoids 0/0."""
    zeros = [symbol for symbol, value in values.items() if value.is_Number and value.is_zero]
    if zeros:
        rooted = {p.base for p in expr.atoms(sp.Pow) if p.exp.is_negative or not p.exp.is_Integer}
        expr = expr.xreplace({symbol: sp.S.Zero for symbol in zeros if symbol not in rooted})
    return expr.xreplace(values)


def by_rule(
    rule: sp.Expr, reads: Mapping[sp.Expr, Entry], fixed: Mapping[sp.Expr, sp.Expr] | None = None
) -> EntryRecipe:
    """The rule, where each symbol is an entry that it `reads`, or is `fixed`."""
    if fixed:
        rule = rule.xreplace(fixed)
    symbols = list(reads)

    def formula(values: Sequence[sp.Expr]) -> sp.Expr:
        return substituted(rule, dict(zip(symbols, values, strict=True)))

    return EntryRecipe(list(reads.values()), formula)


def weighted_sum(terms: Iterable[tuple[sp.Expr, Entry]]) -> EntryRecipe:
    """The sum of entries, each times its weight."""
    terms = list(terms)

    def formula(values: Sequence[sp.Expr]) -> sp.Expr:
        return sp.Add(*(weight * value for (weight, _), value in zip(terms, values, strict=True)))

    return EntryRecipe([entry for _, entry in terms], formula)


def under_filter(filter: Filter, shapes: Sequence[Sizes], place: Place) -> list[Place | None]:
    """The pair of pixels under each position of the filter, in C order. None is zero padding.

    Each side reads pixels of its own shape, since a tied filter may meet two.
    """

    def under(shape: Sizes, pixel: Sizes) -> Iterable[Sizes]:
        axes = zip(geometry.windows(filter, shape), pixel, strict=True)
        return itertools.product(*(window.sources(np.array([a]))[0].tolist() for window, a in axes))

    left, right = place
    found: list[Place | None] = []
    for first, second in zip(
        under(shapes[0], left.pixel), under(shapes[1], right.pixel), strict=True
    ):
        if geometry.NOTHING in first + second:
            found.append(None)
        else:
            found.append((InputPixel(left.which, first), InputPixel(right.which, second)))
    return found


def every_pixel(shape: Sizes) -> list[Sizes]:
    require_room(math.prod(shape))
    return list(np.ndindex(shape))


def mixed(rule: sp.Expr, source: Quantity, rows: Sequence[Row], place: Place) -> EntryRecipe:
    """The sum of a rule in h1, h2 and k12 over the source's entries, with a map for each side."""
    sides = [row(side.pixel).items() for row, side in zip(rows, place, strict=True)]
    require_room(math.prod(map(len, sides)))
    terms = []
    for read in itertools.product(*sides):
        pixels, weights = zip(*read, strict=True)
        at = tuple(InputPixel(side.which, pixel) for side, pixel in zip(place, pixels, strict=True))
        terms.append((_coefficient(rule, weights), Entry(source, at)))
    return weighted_sum(terms)


def softmax(
    scores: Quantity, score_var: sp.Expr, attended: Sequence[Sizes], place: Place
) -> EntryRecipe:
    """The weight that one pixel of an input gives another, among the `attended`."""
    query, key = place
    reads = [Entry(scores, (query, InputPixel(query.which, pixel))) for pixel in attended]

    def formula(values: Sequence[sp.Expr]) -> sp.Expr:
        powers = [sp.exp(score_var * value) for value in values]
        return powers[attended.index(key.pixel)] / sp.Add(*powers)

    return EntryRecipe(reads, formula)


def matrix_times(
    matrix: Quantity, source: Quantity, attended: Sequence[Sizes], side: int, place: Place
) -> EntryRecipe:
    """The source after an input's own matrix, on one side. The row has only the `attended`."""
    at = place[side]
    reads = []
    for pixel in attended:
        read = InputPixel(at.which, pixel)
        reads.append(Entry(matrix, (at, read)))
        reads.append(Entry(source, (*place[:side], read, *place[side + 1 :])))
    return EntryRecipe(reads, lambda values: sp.Add(*map(sp.Mul, values[::2], values[1::2])))


def plus_earlier(term: Entry, state: Quantity, state_var: sp.Expr, place: Place) -> EntryRecipe:
    """rules.FED_BACK, of a term and the state a step before the place, which is 0 at first."""
    if any(side.pixel == (0,) for side in place):
        return weighted_sum([(sp.S.One, term)])
    earlier = tuple(InputPixel(which, (step - 1,)) for which, (step,) in place)
    reads = {rules.k12: term, rules.other: Entry(state, earlier)}
    return by_rule(rules.FED_BACK, reads, {rules.state_var: state_var})


@functools.lru_cache(1024)
def _coefficient(rule: sp.Expr, weights: tuple[sp.Expr, ...]) -> sp.Expr:
    return rule.xreplace(dict(zip((rules.h1, rules.h2), weights, strict=False))).diff(rules.k12)


def in_place(pixel: Sizes) -> Mapping[Sizes, sp.Expr]:
    """The row of the map that changes nothing."""
    return {pixel: sp.S.One}


def rows_in_turn(pixel_map: FixedMap | None, shape: Sizes) -> list[Row]:
    """Maps that come to this one. Pooling and resizing go an axis at a time, in fewer terms."""
    if pixel_map is None:
        return []
    if isinstance(pixel_map, Projection):
        weights = _projection(pixel_map, shape)
        return [lambda _: weights]
    return [
        functools.partial(_along_axis, axis, axis_map)
        for axis, axis_map in enumerate(geometry.axis_maps(pixel_map, shape))
    ]


def pixels_after(pixel_map: FixedMap, shape: Sizes) -> Sizes:
    if isinstance(pixel_map, Projection):
        return ()
    return tuple(axis_map.window.outputs for axis_map in geometry.axis_maps(pixel_map, shape))


def _projection(pixel_map: Projection, shape: Sizes) -> dict[Sizes, sp.Expr]:
    """The readout's weights that are not 0."""
    h = geometry.projection(pixel_map, shape)
    require_room(int(np.count_nonzero(h)))
    pixels = [tuple(pixel) for pixel in np.argwhere(h).tolist()]
    if pixel_map.mean:
        return dict.fromkeys(pixels, sp.Rational(1, h.size))
    return {pixel: exactly(float(h[pixel])) for pixel in pixels}


def _along_axis(axis: int, axis_map: geometry.AxisMap, pixel: Sizes) -> dict[Sizes, sp.Expr]:
    window, output = axis_map.window, pixel[axis]
    sources = window.sources(np.array([output]))[0].tolist()
    denominator = int(np.broadcast_to(axis_map.denominators, window.outputs)[output])
    numerators = [1] * len(sources)
    if axis_map.numerators is not None:
        numerators = axis_map.numerators[output].tolist()

    row: dict[Sizes, sp.Expr] = {}
    for source, numerator in zip(sources, numerators, strict=True):
        if source != geometry.NOTHING and numerator:
            read = (*pixel[:axis], source, *pixel[axis + 1 :])
            row[read] = row.get(read, sp.S.Zero) + sp.Rational(numerator, denominator)
    return row

"""The part of a function that holds its kinks, and that part's expectation in closed form.

A kink makes a Hermite series converge as a power of its length, and at correlation 1 that is far
too slow. So the jumps of the first few derivatives are taken out, as a sum S of one-sided powers
w (x - t)_+^k / k!, each facing away from 0. What is left is smooth enough for the series.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy.special import ndtr

from widelimit.kernels.model.functions.conditions import SECONDS
from widelimit.kernels.model.functions.pieces import pieces
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import adjoints, rules
from widelimit.kernels.support.formulas.adjoints import Adjoint, seed
from widelimit.kernels.support.formulas.lowering import (
    Formula,
    left,
    nonnegative,
    orientation,
    right,
)
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.time_limit import within

HIGHEST_ORDER = 6
_MOST_KINKS = 6  # every pair of them is a step
_OUT_OF_REACH = 12  # standard deviations
_LAGUERRE_TERMS = 29  # each gains a factor of 3, and these reach the rounding of float64


@dataclass(frozen=True)
class Kink:
    """S(x), the sum over k of weights[k] (facing x - distance)_+^k / k!."""

    distance: float  # from 0
    facing: int  # 1 or -1
    weights: tuple[float, ...]  # by order

    def times(self, factor: float, facing: int) -> "Kink":
        """factor S(facing x)."""
        weights = tuple(factor * weight for weight in self.weights)
        return Kink(self.distance, facing * self.facing, weights)

    def at(self, x: Array) -> Array:
        """S at those points."""
        beyond = self.facing * x - self.distance
        powers = [weight / math.factorial(k) for k, weight in enumerate(self.weights)]
        return np.where(beyond > 0, np.polynomial.polynomial.polyval(beyond, powers), 0)

    def is_felt(self, sd: Array) -> Array:
        """Whether it is within reach at each standard deviation. Elsewhere it is left out."""
        return self.distance < _OUT_OF_REACH * sd

    def magnitude(self, sd: Array) -> Array:
        """How large the terms of its closed form are, which cancel to leave the expectation."""
        found = np.zeros_like(sd)
        for k, weight in enumerate(self.weights):
            spread = (math.prod(range(1, 2 * k, 2)) / 2) ** (0.5 / k) if k else 0  # of z_+^k
            found += abs(weight) * (self.distance + spread * sd) ** k / math.factorial(k)
        return np.where(self.is_felt(sd), found, 0)

    def terms(self, variances: Array) -> Array:
        """In units of the standard deviation: the distance, and then the weights."""
        xp = devices.of(variances)
        sd = xp.sqrt(variances)
        felt = self.is_felt(sd)
        distance = self.distance / xp.where(felt, sd, 1)
        weights = [weight * sd**k for k, weight in enumerate(self.weights)]
        terms: Array = xp.where(felt, xp.stack([distance, *weights]), 0)
        return terms

    def at_edge(self, variances: Array) -> Array:
        """The normal density at h standard deviations, where the kink is, and P(0 < z < h)."""
        xp = devices.of(variances)
        h = self.terms(variances)[0]
        density = xp.exp(-h * h / 2) / math.sqrt(2 * math.pi)
        found: Array = xp.stack([density, devices.special(xp).erf(h / math.sqrt(2)) / 2])
        return found

    def slopes(self, variances: Array) -> Array:
        """The derivatives of the `terms` in the variance, and 0 where that is 0."""
        powers = np.array([-1, *range(len(self.weights))]) / 2
        rates = np.multiply.outer(powers, 1 / np.where(variances > 0, variances, np.inf))
        return np.asarray(self.terms(variances) * rates)

    def hermite(self, variances: Array, count: int) -> Array:
        """E[S(sd z) h_n(z)] for n < count, with h_n orthonormal. Exact, by parts."""
        h, *weights = self.terms(variances)
        waves = np.empty((count, len(h)))  # the density times h_n, at the kink
        waves[0] = np.exp(-h * h / 2) / math.sqrt(2 * math.pi)
        for n in range(1, count):
            two_before = waves[n - 2] if n > 1 else 0
            waves[n] = (h * waves[n - 1] - math.sqrt(n - 1) * two_before) / math.sqrt(n)
        tails = [waves[0], ndtr(-h)]  # E (z - h)_+^k / k!, from k = -1
        for k in range(1, len(weights)):
            tails.append((tails[-2] - h * tails[-1]) / k)
        result = np.zeros_like(waves)
        orders = np.arange(count, dtype=float)[:, None]
        for k, weight in enumerate(weights):
            for n in range(k + 1):
                result[n] += weight * tails[k - n + 1] / math.sqrt(math.factorial(n))
            falling = math.prod(orders[k + 1 :] - j for j in range(k + 1))
            result[k + 1 :] += weight * waves[: -k - 1] / np.sqrt(falling)
        return np.asarray(result * self.facing**orders)


@functools.lru_cache(256)
def find(function: sp.Expr, order: int) -> tuple[Kink, ...]:
    """The kinks of the function's derivatives up to `order`."""
    split = pieces(function)
    if len(split.edges) > _MOST_KINKS:
        return ()
    found = []
    for number, edge in enumerate(split.edges):
        facing = -1 if edge < 0 else 1
        weights = []
        for k in range(order + 1):
            if k > 1 and split.is_too_long(number, k):
                break
            with within(SECONDS, "differentiate the activation"):
                jump = split.jump(number, k)
            if jump is None:
                break
            weights.append(jump * facing ** (k + 1))
        if any(weights):
            found.append(Kink(abs(float(edge)), facing, tuple(np.trim_zeros(weights, "b"))))
    return tuple(found)


def term_count(first: Kink, second: Kink) -> int:
    """How many rows `terms_of_both` has."""
    return sum(1 + len(kink.weights) + (2 if kink.distance else 0) for kink in (first, second))


def terms_of_both(first: Kink, second: Kink, variances: Array) -> Array:
    """The rows that `formula` reads on either side."""
    rows = [first.terms(variances), second.terms(variances)]
    rows += [kink.at_edge(variances) for kink in (first, second) if kink.distance]
    both: Array = devices.of(variances).concatenate(rows)
    return both


def slopes_of_both(first: Kink, second: Kink, variances: Array) -> Array:
    """Their derivatives in the variance. Those of `at_edge` are 0, as `adjoint` covers them."""
    found = np.zeros((term_count(first, second), *variances.shape))
    rows = np.concatenate([first.slopes(variances), second.slopes(variances)])
    found[: len(rows)] = rows
    return found


class Pair(NamedTuple):
    """E[S1(u) S2(v)], and if it is taken `both_ways`, E[S2(u) S1(v)] too."""

    first: Kink
    second: Kink
    both_ways: bool = False


def distinct_pairs(found: Sequence[Kink]) -> list[Pair]:
    """Pairs whose expectations add up to that of all the kinks with each other.

    Negating both units changes no expectation, so the kinks of an odd or an even function need
    only half of their pairs.
    """
    pairs: list[Pair] = []
    for first, second in itertools.product(found, repeat=2):
        negated = [Pair(first.times(sign, -1), second.times(sign, -1)) for sign in (1, -1)]
        twins = [pair for pair in negated if pair in pairs]
        if twins:
            pairs[pairs.index(twins[0])] = Pair(first.times(2, 1), second)
        elif Pair(second, first) in pairs:
            pairs[pairs.index(Pair(second, first))] = Pair(second, first, both_ways=True)
        else:
            pairs.append(Pair(first, second))
    return pairs


def formula(first: Kink, second: Kink, *, both_ways: bool = False) -> Formula:
    """k12 plus the expectation of such a `Pair`, from `terms_of_both` on each side.

    `other` is the correlation, and `orientation` is the product of the two facings.
    """
    found = _formula(_kind(first), _kind(second))
    return _both_ways(found) if both_ways else found


def adjoint(first: Kink, second: Kink) -> Adjoint:
    """Of `formula`, in all that it reads.

    Its lines have slopes that are infinite at correlation +-1 and cancel. So the derivatives come
    from the table of moments itself, in which each lowers an order (Price's theorem).
    """
    return _adjoint(_kind(first), _kind(second))


class _Kind(NamedTuple):
    """What a kink's code depends on."""

    weights: int  # how many
    at_zero: bool


def _kind(kink: Kink) -> _Kind:
    return _Kind(len(kink.weights), kink.distance == 0)


class _Moments(NamedTuple):
    """F[k, l] is E[(z - h)_+^k (z' - g)_+^l] / (k! l!), in terms of the lines.

    Order -1 is a delta function. `weights` are the two terms that multiply each F[k, l].
    """

    lines: list[tuple[sp.Symbol, sp.Expr]]
    F: dict[tuple[int, int], sp.Expr]
    weights: dict[tuple[int, int], tuple[sp.Expr, sp.Expr]]

    def weighted(self, down_left: int, down_right: int) -> sp.Expr:
        """The expectation, with each side's orders lowered by so many."""
        terms = self.weights.items()
        return sp.Add(*(a * b * self.F[m - down_left, n - down_right] for (m, n), (a, b) in terms))


class _Point(NamedTuple):
    """A number of standard deviations, with the normal density there and P(0 < z < it)."""

    at: sp.Expr
    density: sp.Expr
    centre: sp.Expr


@functools.cache
def _formula(first: _Kind, second: _Kind) -> Formula:
    moments = _moments(first, second)
    return Formula.of_needed(moments.lines, k12 + moments.weighted(0, 0))


@functools.cache
def _both_ways(one_way: Formula) -> Formula:
    """It adds the same with the sides exchanged. Lines of the correlation alone serve both."""
    exchanged: dict[sp.Expr, sp.Expr] = {
        term: (right if term.base == left else left)[term.indices]
        for term in one_way.expressions.atoms(sp.Indexed)
    }
    lines = list(one_way.lines)
    for name, value in one_way.lines:
        if value.xreplace(exchanged) != value:
            exchanged[name] = sp.Symbol(f"{name}_exchanged")
            lines.append((exchanged[name], value.xreplace(exchanged)))
    return Formula(tuple(lines), one_way.result + (one_way.result - k12).xreplace(exchanged))


@functools.cache
def _adjoint(first: _Kind, second: _Kind) -> Adjoint:
    moments = _moments(first, second)
    slopes = {k12: sp.S.One, rules.other: orientation * moments.weighted(1, 1)}
    if not first.at_zero:
        slopes[left[0]] = -moments.weighted(1, 0)
    if not second.at_zero:
        slopes[right[first.weights + 1]] = -moments.weighted(0, 1)
    for orders, (a, b) in moments.weights.items():
        slopes[a] = slopes.get(a, 0) + b * moments.F[orders]
        slopes[b] = slopes.get(b, 0) + a * moments.F[orders]
    return adjoints.of_lines(moments.lines, {each: seed * slopes[each] for each in slopes})


def _edges(first: _Kind, second: _Kind) -> tuple[_Point, _Point]:
    """The two kinks' places, in the rows of `terms_of_both`."""
    h = g = _Point(sp.S.Zero, 1 / sp.sqrt(2 * sp.pi), sp.S.Zero)
    row = 2 + first.weights + second.weights
    if not first.at_zero:
        h = _Point(left[0], left[row], left[row + 1])
        row += 2
    if not second.at_zero:
        g = _Point(right[first.weights + 1], right[row], right[row + 1])
    return h, g


@functools.cache
def _arctangent_series() -> list[sp.Expr]:
    """The series of atan(r) / r in r^2, with weights that make it converge for any |r| <= 1.

    They are those that turn Taylor's series of exp(-y) into the first terms of its Laguerre series,
    (2/3) sum of L_n(2 y) / 3^n, which is off by less than exp(y) / 3^terms.
    """
    weights = [
        sum(sp.Rational(2 * 2**k * math.comb(n, k), 3 * 3**n) for n in range(k, _LAGUERRE_TERMS))
        for k in range(_LAGUERRE_TERMS)
    ]
    return [weight * (-1) ** k / (2 * k + 1) for k, weight in enumerate(weights)]


def _moments(first: _Kind, second: _Kind) -> _Moments:
    """By Stein's lemma. The terms are those of the first kink and then of the second."""
    lines: list[tuple[sp.Symbol, sp.Expr]] = []

    def name(value: sp.Expr) -> sp.Expr:
        if sp.S(value).is_number:
            return sp.S(value)
        lines.append((sp.Symbol(f"part{len(lines)}"), value))
        return lines[-1][0]

    def point(z: sp.Expr) -> _Point:
        scaled = name(z / sp.sqrt(2))
        density = name(sp.exp(-(scaled**2)) / sp.sqrt(2 * sp.pi))
        return _Point(z, density, name(sp.erf(scaled) / 2))

    def triangle(a: _Point, b: _Point) -> sp.Expr:
        """Nicholson's V: the normal measure of the triangle (0, 0), (a, 0), (a, b).

        With r = b / a, it is the sum over k of (-1)^k r^(2k + 1) / (2k + 1) / (2 pi), each term
        times the chance that a Poisson count of mean a^2 / 2 exceeds k (Owen 1956).
        """
        if a.at == 0:
            return sp.S.Zero
        # Against a kink at 0, the triangle's shape depends on the correlation alone.
        base, height = (s, c) if first.at_zero or second.at_zero else (a.at, b.at)
        flat = sp.Abs(height) < sp.Abs(base)

        def chosen(if_flat: sp.Expr, otherwise: sp.Expr) -> sp.Expr:
            return name(sp.Piecewise((if_flat, flat), (otherwise, True)))

        long = chosen(base, height)
        ratio = name(chosen(height, base) / name(sp.Piecewise((long, sp.Abs(long) > 0), (1, True))))
        square, mean = name(ratio**2), name(chosen(b.at, a.at) ** 2 / 2)
        *coefficients, whole = _arctangent_series()
        below = whole  # the same sum, with the chances of a count up to k, over that of 0
        for k, coefficient in reversed(list(enumerate(coefficients))):
            whole = name(coefficient + square * whole)
            below = name(whole + name(mean / (k + 1)) * below)
        none = sp.sqrt(2 * sp.pi) * chosen(a.density, b.density)
        area = name(ratio * (whole - none * below) / (2 * sp.pi))
        return chosen(area, a.centre * b.centre - area)

    h, g = _edges(first, second)
    c = name(orientation * rules.other)
    s = name(sp.sqrt(nonnegative((1 - c) * (1 + c))) + sp.Float(1e-17))

    def given(edge: _Point, beyond: _Point, count: int) -> tuple[_Point, list[sp.Expr]]:
        """F with a delta function at `edge`, for each order of the other factor."""
        mean = name(c * edge.at - beyond.at)
        score = point(name(mean / s))
        moments = [name(sp.S.Half + score.centre)]
        for k in range(1, count):
            before = s**2 * moments[-2] if k > 1 else s * score.density
            moments.append(name((mean * moments[-1] + before) / k))
        return score, [edge.density * moment for moment in moments]

    score_h, at_h = given(h, g, second.weights)
    score_g, at_g = given(g, h, first.weights)
    orthant = -triangle(h, score_h) - triangle(g, score_g) - (h.centre + g.centre) / 2
    F = {(0, 0): name(orthant + sp.S.Half - sp.acos(c) / (2 * sp.pi))}  # Nicholson (1943)
    F |= {(-1, n): value for n, value in enumerate(at_h)}
    F |= {(m, -1): value for m, value in enumerate(at_g)}
    orders = list(np.ndindex(first.weights, second.weights))
    for m, n in orders:
        if m:
            F[m, n] = name((F[m - 2, n] + c * F[m - 1, n - 1] - h.at * F[m - 1, n]) / m)
        elif n:
            F[0, n] = name((F[0, n - 2] + c * F[-1, n - 1] - g.at * F[0, n - 1]) / n)
    # The density itself is infinite at correlation +-1, at the cusp of two jumps.
    F[-1, -1] = name(sp.Piecewise((h.density * score_h.density / s, sp.Abs(c) < 1), (0, True)))
    weights = {(m, n): (left[1 + m], right[first.weights + 2 + n]) for m, n in orders}
    return _Moments(lines, F, weights)

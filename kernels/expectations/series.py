"""E[phi(u) phi(v)] by Mehler's formula, as steps that any back end runs, with an error estimate.

With c the correlation, and a_n the Hermite coefficients of phi at each side's variance, it is the
sum of a_n a'_n c^n. Where phi has kinks S, with coefficients s_n, it is the sum of
(a_n a'_n - s_n s'_n) c^n, which converges fast, plus E[S(u) S(v)], which kinks.py has exactly.
Coefficients are one-sided, so they are found once for each pixel and not for each pair.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, hermite, kinks, moments, octaves, thinning
from widelimit.kernels.expectations.thinning import GROUP
from widelimit.kernels.expectations.uncertainty import Uncertainty, spread_over
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import Formula, left, lower, right, saturate
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import CHAIN, CORRELATION, KERNEL, TANGENT, Step

_RESULT = TANGENT  # see maps.Map
_CHEAP, _MOST_OCTAVES = 8, 64  # up to that octave series are short, and so many are examined
_CANCELLED = 1e-3  # a rounding error at which a longer series would gain nothing


@functools.cache
def correlation_step() -> Step:
    """From the register KERNEL to CORRELATION."""
    ratio = lower(rules.LAYER_NORM)
    lines = ((sp.Symbol("ratio"), ratio.result),)
    return Step(Formula(lines, saturate(lines[0][0]), ratio.terms), KERNEL, CORRELATION)


def steps(
    function: sp.Expr, reached: Sequence[int], aim: float, eps: float, *, thin: bool
) -> tuple[tuple[Step, ...], Uncertainty]:
    """Steps for variances in the octaves that are `reached`, lowest first, and their error."""
    series = _Series(function, reached, aim, eps)
    found, target = [correlation_step()], _RESULT
    error = series.uncertainty
    # Thinning may add as much error as the series has anyway, within reason.
    allowed = np.clip(error.anywhere.max(), aim, 8 * aim), error.near.max()
    for parity, count in enumerate(series.counts):
        tables = [(sign, table[parity::2]) for sign, table in series.samples]
        rule = thinning.thinned(tables, count, *allowed) if thin else thinning.whole(count)
        error = replace(error, anywhere=error.anywhere + rule.error * allowed[0])
        error = replace(error, near=error.near + rule.error * allowed[1])
        for sign, _ in tables if count else ():
            found += _chain(series, parity, sign, rule, target)
            if parity:
                found.append(Step(lower(k12 * rules.other), target, target, CORRELATION))
            if target == CHAIN:
                found.append(Step(lower(k12 + rules.other), _RESULT, _RESULT, CHAIN))
            target = CHAIN
    if target == _RESULT:
        found.append(Step(lower(sp.S.Zero), CORRELATION, _RESULT))
    for a, b in itertools.product(series.kinks, repeat=2):
        formula = kinks.formula(
            len(a.weights), len(b.weights), at_zero=a.distance == b.distance == 0
        )
        rows = range(2 + len(a.weights) + len(b.weights))
        constants, table = {"orientation": a.facing * b.facing}, functools.partial(_both, a, b)
        found.append(Step(formula, _RESULT, _RESULT, CORRELATION, constants, table, rows))
    return tuple(found), error


def _both(a: kinks.Kink, b: kinks.Kink, variances: Array) -> Any:
    return devices.of(variances).concatenate([a.terms(variances), b.terms(variances)])


def _chain(
    series: "_Series", parity: int, sign: int, rule: thinning.Rule, target: int
) -> Iterator[Step]:
    """Horner's rule in c^2, a group of terms at a time, from the highest order down."""
    starts = range(0, len(rule.indices), GROUP)
    for start in reversed(starts):
        indices = rule.indices[start : start + GROUP]
        gap = int(indices[1] - indices[0]) if len(indices) > 1 else 1
        size = GROUP if len(indices) > 1 else 1  # few sizes, so that few formulas are compiled
        weights = np.pad(sign * rule.weights[start : start + GROUP], (0, size - len(indices)))
        rows = series.add_rows(sign, 2 * np.resize(indices, size) + parity)
        formula = _group(size, gap.bit_length(), first=start == starts[-1])
        constants = {"filter_var": weights.tolist()}
        source = CORRELATION if start == starts[-1] else target  # the first reads no sum
        yield Step(formula, source, target, CORRELATION, constants, series, rows)


def squared(times: int) -> tuple[list[tuple[sp.Symbol, sp.Expr]], sp.Expr]:
    """Lines that square the correlation, `other`, so many times, and the name of the result."""
    lines, power = [], rules.other
    for number in range(times):
        lines.append((sp.Symbol(f"power{number}"), power**2))
        power = lines[-1][0]
    return lines, power


@functools.cache
def _group(size: int, squarings: int, *, first: bool) -> Formula:
    lines, power = squared(squarings)
    total = sp.S.Zero if first else k12
    for n in reversed(range(size)):
        lines.append(
            (sp.Symbol(f"sum{n}"), total * power + rules.filter_var[n] * left[n] * right[n])
        )
        total = lines[-1][0]
    return Formula.of_needed(lines, total)


class _Series:
    """Finds how many coefficients are needed. Called, it gives those that the steps asked for."""

    def __init__(self, function: sp.Expr, reached: Sequence[int], aim: float, eps: float) -> None:
        self._function, self._high, self._aim = function, reached[-1], aim
        self._rows: list[tuple[int, int]] = []
        self._tables: dict[int, Array] = {}
        self._found: dict[int, hermite.Octave] = {}
        self._eps = eps
        # More orders make the rest smoother, but at large variance both parts grow and cancel.
        for order in range(kinks.HIGHEST_ORDER, 0, -1):
            self.kinks = kinks.find(function, order)
            if eps * self._integrated(self._high, hermite.FEWEST).cancellation <= 5 * aim:
                break

        # The error is largest near the top of the range, where phi varies fastest.
        spread = {*reached[-14:], *spread_over(reached, 6)}
        cheap = spread_over([n for n in reached if n <= _CHEAP], _MOST_OCTAVES)
        examined = {n: self._converged(n) for n in sorted({*spread, *cheap})}
        length = max(len(octave.smooth) for octave in examined.values())
        sound = [n for n, octave in examined.items() if self._is_sound(octave)] or reached[-1:]
        largest = np.max([np.abs(self._both(n, length)).max(axis=2) for n in sound], axis=0)
        bounds = largest[0] * (largest[0] + 2 * largest[1])  # on the terms, at any correlation
        tails = [np.cumsum(bounds[parity::2][::-1])[::-1] for parity in (0, 1)]
        self.counts = [int(np.sum(tail > aim / 2)) for tail in tails]
        dropped = sum(
            tail[count:].max(initial=0) for tail, count in zip(tails, self.counts, strict=True)
        )
        if faithful.at_zero(function) != 0:  # the first term carries phi(0) for a blank input
            self.counts[0] = max(self.counts[0], 1)

        anywhere, near, noise = np.transpose([self._errors(n, length) for n in examined])
        self.uncertainty = Uncertainty(np.array(list(examined)), anywhere + dropped, near, noise)

        long = (n for n in sound if len(examined[n].smooth) > 2 * hermite.FEWEST)
        shown = {*spread, *long}.intersection(sound) or sound
        stride = max(len(shown) * len(octaves.POINTS) // 64, 1)
        both = np.concatenate([self._both(n, length) for n in sorted(shown)], axis=2)
        rest, sharp = both[..., ::-1][..., ::stride]
        self.samples = [(1, rest + sharp)]
        if self.kinks:
            self.samples.append((-1, sharp))

    def _integrated(self, octave: int, count: int) -> hermite.Octave:
        return hermite.integrate(self._function, self.kinks, octave, count)

    def _is_sound(self, octave: hermite.Octave) -> bool:
        return self._eps * octave.cancellation < _CANCELLED and octave.error < _CANCELLED

    def _both(self, octave: int, length: int) -> Array:
        """The coefficients of the rest and of the kinks, as (2, length, points)."""
        sharp = hermite.of_kinks(self._function, self.kinks, octave, length)
        return np.stack([_resized(self._converged(octave).smooth, length), sharp])

    def _errors(self, octave: int, length: int) -> tuple[float, float, float]:
        """Those of `Uncertainty`."""
        found = self._converged(octave)
        count, both = len(found.smooth), self._both(octave, length)
        rest, sharp = np.abs(both).max(axis=2)
        between_rest, between_sharp = octaves.error(both)
        between = between_rest @ (rest + 2 * sharp) + between_sharp @ rest
        noise, tail = self._eps * found.cancellation, self._tail(found)
        anywhere = noise + found.error + between
        if count == hermite.MOST:  # each term that is left out has a higher power of c than that
            return anywhere, tail, noise
        return anywhere + tail, 0, noise

    def _converged(self, octave: int) -> hermite.Octave:
        if octave not in self._found:
            count, last = hermite.FEWEST, np.inf
            while True:
                found = self._integrated(octave, count)
                tail = self._tail(found)
                # A tail that is small and has stopped falling is rounding in phi itself.
                stalled = 0.9 * last < tail < 5 * self._aim
                drowned = tail <= self._eps * found.cancellation / 100
                if tail <= self._aim or count == hermite.MOST or stalled or drowned:
                    break
                count, last = 2 * count, tail
            self._found[octave] = found
        return self._found[octave]

    def _tail(self, octave: hermite.Octave) -> float:
        """An estimate of the terms not computed: the last quarter of those that were, or by
        Parseval's identity what the coefficients leave of the mean square."""
        count = len(octave.smooth)
        # Its terms are largest against the other side's slowest coefficients.
        sharp = hermite.of_kinks(self._function, self.kinks, self._high, count)
        slowest = np.abs(self._integrated(self._high, count).smooth) + 2 * np.abs(sharp)
        rest = np.abs(octave.smooth).max(axis=1)
        last = (rest * np.maximum(rest, slowest.max(axis=1)))[3 * count // 4 :].sum()
        return float(max(last, octave.missing))

    def add_rows(self, sign: int, orders: Array) -> range:
        """Where those orders of a, or for sign -1 of s, will be in the table."""
        self._rows += [(sign, order) for order in orders.tolist()]
        return range(len(self._rows) - len(orders), len(self._rows))

    def __call__(self, variances: Array) -> Any:
        blank = np.nan_to_num(faithful.at_zero(self._function), posinf=0, neginf=0)
        at_zero = np.array([blank if row == (1, 0) else 0.0 for row in self._rows])
        return octaves.interpolate(self._table, self._norms, variances, at_zero)

    def _norms(self, octave: int) -> Array:
        return moments.norms(self._function, octave).values

    def _table(self, octave: int) -> Array:
        if octave not in self._tables:
            signs, orders = np.array(self._rows).T
            rest, sharp = self._both(octave, max(orders.max() + 1, hermite.FEWEST))[:, orders]
            self._tables[octave] = octaves.series(np.where(signs[:, None] > 0, sharp + rest, sharp))
        return self._tables[octave]


def _resized(coefficients: Array, length: int) -> Array:
    return np.pad(coefficients[:length], ((0, max(length - len(coefficients), 0)), (0, 0)))

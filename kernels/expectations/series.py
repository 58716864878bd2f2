"""E[phi(u) phi(v)] by Mehler's formula, as steps that any back end runs, with an error estimate.

With c the correlation, and a_n the Hermite coefficients of phi at each side's variance, it is the
sum of a_n a'_n c^n. Where phi has kinks S, with coefficients s_n, it is the sum of
(a_n a'_n - s_n s'_n) c^n, which converges fast, plus E[S(u) S(v)], which kinks.py has exactly.
Coefficients are one-sided, so they are found once for each pixel and not for each pair.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels import devices, rules
from widelimit.kernels.activations import k12
from widelimit.kernels.backends.lowering import Formula, left, lower, right, saturate
from widelimit.kernels.expectations import hermite, kinks, thinning
from widelimit.kernels.expectations.thinning import GROUP
from widelimit.kernels.inputs import Array
from widelimit.kernels.steps import CHAIN, CORRELATION, KERNEL, TANGENT, Step

_RESULT = TANGENT  # see maps.Map
_ROUNDINGS = 4  # units of eps that a sum of large terms loses


def steps(
    function: sp.Expr, low: int, high: int, aim: float, eps: float, *, thin: bool
) -> tuple[tuple[Step, ...], float]:
    """Steps for variances in the octaves `low` to `high`, and their error."""
    series = _Series(function, low, high, aim, eps)
    ratio = lower(rules.LAYER_NORM)
    lines = ((sp.Symbol("ratio"), ratio.result),)
    found = [Step(Formula(lines, saturate(lines[0][0]), ratio.terms), KERNEL, CORRELATION)]
    error, target = series.error, _RESULT
    for parity, count in enumerate(series.counts):
        tables = [(sign, table[parity::2]) for sign, table in series.samples]
        rule = (
            thinning.thinned(tables, count, max(aim, series.error))
            if thin
            else thinning.whole(count)
        )
        error += rule.error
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
    return tuple(found), float(error)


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


@functools.cache
def _group(size: int, squarings: int, *, first: bool) -> Formula:
    lines, power = [], rules.other
    for number in range(squarings):
        lines.append((sp.Symbol(f"power{number}"), power**2))
        power = lines[-1][0]
    total = sp.S.Zero if first else k12
    for n in reversed(range(size)):
        lines.append(
            (sp.Symbol(f"sum{n}"), total * power + rules.filter_var[n] * left[n] * right[n])
        )
        total = lines[-1][0]
    return Formula.of_needed(lines, total)


class _Series:
    """Finds how many coefficients are needed. Called, it gives those that the steps asked for."""

    def __init__(self, function: sp.Expr, low: int, high: int, aim: float, eps: float) -> None:
        self._function, self._high, self._aim = function, high, aim
        self._rows: list[tuple[int, int]] = []
        self._tables: dict[int, Array] = {}
        # More orders make the rest smoother, but at large variance both parts grow and cancel.
        for order in range(kinks.HIGHEST_ORDER, 0, -1):
            self.kinks = kinks.find(function, order)
            top = hermite.integrate(function, self.kinks, high, hermite.FEWEST)
            rounding = _ROUNDINGS * eps * (top.size / top.norm**2).max()
            if rounding <= 5 * aim:
                break

        # The error is largest near the top of the range, where phi varies fastest.
        sampled = {
            *range(max(low, high - 13), high + 1),
            *np.linspace(low, high, 6).round().astype(int).tolist(),
        }
        octaves = {octave: self._converged(octave) for octave in sorted(sampled)}
        length = max(len(octave.smooth) for octave in octaves.values())
        rest = np.hstack([_resized(o.smooth / o.norm, length) for o in octaves.values()])
        sharp = np.hstack(
            [hermite.of_kinks(self.kinks, n, length) / o.norm for n, o in octaves.items()]
        )
        envelope = np.abs(rest).max(axis=1) + 2 * np.abs(sharp).max(axis=1)
        bounds = np.abs(rest).max(axis=1) * envelope  # on the terms, at any correlation

        tails = [np.cumsum(bounds[parity::2][::-1])[::-1] for parity in (0, 1)]
        self.counts = [int(np.sum(tail > aim / 2)) for tail in tails]
        dropped = sum(
            tail[count:].max(initial=0) for tail, count in zip(tails, self.counts, strict=True)
        )
        beyond = max(self._tail(octave) for octave in octaves.values())
        blur = _interpolation_error(rest) @ envelope + _interpolation_error(sharp) @ np.abs(
            rest
        ).max(axis=1)
        self.error = rounding + dropped + beyond + 2 * blur
        columns = slice(None, None, max(rest.shape[1] // 64, 1))
        self.samples = [(1, (rest + sharp)[:, ::-1][:, columns])]
        self.samples += [(-1, sharp[:, ::-1][:, columns])] * bool(self.kinks)

    def _converged(self, octave: int) -> hermite.Octave:
        count, last = hermite.FEWEST, np.inf
        while True:
            found = hermite.integrate(self._function, self.kinks, octave, count)
            tail = self._tail(found)
            # A tail that is small and has stopped falling is rounding in phi itself.
            if tail <= self._aim or count == hermite.MOST or 0.9 * last < tail < 1e-7:
                return found
            count, last = 2 * count, tail

    def _tail(self, octave: hermite.Octave) -> float:
        """An estimate of the terms not computed: the last quarter of those that were, or by
        Parseval's identity what the coefficients leave of the mean square."""
        count = len(octave.smooth)
        # Its terms are largest against the other side's slowest coefficients.
        top = hermite.integrate(self._function, self.kinks, self._high, count)
        slowest = np.abs(top.smooth) + 2 * np.abs(hermite.of_kinks(self.kinks, self._high, count))
        rest = np.abs(octave.smooth / octave.norm).max(axis=1)
        last = (rest * np.maximum(rest, (slowest / top.norm).max(axis=1)))[3 * count // 4 :].sum()
        return float(max(last, (octave.missing / octave.norm**2).max()))

    def add_rows(self, sign: int, orders: Array) -> range:
        """Where those orders of a, or for sign -1 of s, will be in the table."""
        self._rows += [(sign, order) for order in orders.tolist()]
        return range(len(self._rows) - len(orders), len(self._rows))

    def __call__(self, variances: Array) -> Any:
        at_zero = np.array([row == (1, 0) for row in self._rows]) * hermite.at_zero(self._function)
        return hermite.interpolate(self._table, variances, at_zero)

    def _table(self, octave: int) -> Array:
        if octave not in self._tables:
            signs, orders = np.array(self._rows).T
            length = max(orders.max() + 1, hermite.FEWEST)
            rest = _resized(self._converged(octave).smooth, length)[orders]
            sharp = hermite.of_kinks(self.kinks, octave, length)[orders]
            self._tables[octave] = (sharp + rest * (signs > 0)[:, None]) @ hermite.TO_CHEBYSHEV.T
        return self._tables[octave]


def _resized(coefficients: Array, length: int) -> Array:
    return np.pad(coefficients[:length], ((0, max(length - len(coefficients), 0)), (0, 0)))


def _interpolation_error(coefficients: Array) -> Array:
    """For each order, the last Chebyshev coefficients in any octave."""
    by_octave = coefficients.reshape(len(coefficients), -1, len(hermite.POINTS))
    return np.asarray(np.abs(by_octave @ hermite.TO_CHEBYSHEV[-2:].T).max(axis=(1, 2)))

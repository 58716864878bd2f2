"""E[phi(u) psi(v)] by Mehler's formula, as operations that can be run backward.

It is the series of expectations/series.py, with the kinks taken out. Here the two functions may
differ, and no terms stand in for others, since a derivative weighs the tail more than a value does.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import activation_maps, hermite, kinks, series
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.expectations.coefficients import Coefficients
from widelimit.kernels.expectations.kinks import Kink
from widelimit.kernels.expectations.thinning import GROUP
from widelimit.kernels.gradients.one_sided import per_variance
from widelimit.kernels.gradients.operations import Operations
from widelimit.kernels.gradients.tables import OfFormula, OfVariance, Table
from widelimit.kernels.recursion.equations import Moment
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, shown
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.rules import k12

_WARNED_OF = 1e-7  # a series' error, relative to the diagonal
_EPS = float(np.finfo(float).eps)


class _Chain(NamedTuple):
    """The terms of one parity, of phi itself or, with the sign -1, of its kinks."""

    sign: int
    parity: int
    rows: range  # of the tables


class _Series(NamedTuple):
    sides: tuple[Coefficients, Coefficients]
    chains: list[_Chain]
    orders: Array  # of the tables' rows

    def slopes(self, variances: Array, terms: Array) -> Array:
        """See one_sided.py. Each chain has a row to spare, for its last term's."""
        n = self.orders[:, None, None]
        later = np.roll(terms, -1, axis=0)
        rates = (n * terms + np.sqrt((n + 1) * (n + 2)) * later) / 2
        return np.asarray(rates * per_variance(variances))


def add_series(
    operations: Operations,
    covariance: int,
    functions: tuple[sp.Expr, sp.Expr],
    moments: tuple[Moment, Moment],
    variances: Range,
    prepared: Callable[[Table], Table],
) -> int:
    """Append the series of a value `covariance`, and give the number of its sum.

    Each table goes through `prepared` first.
    """
    fitted = _fitted(*functions, variances.filled().octaves)
    _warn_if_off(fitted, functions, variances)

    ratio = series.correlation_step().formula
    scales = tuple(prepared(OfFormula(moment, ratio.terms)) for moment in moments)
    correlation = operations.add(ratio, covariance, tables=scales)
    tables = tuple(
        prepared(OfVariance(moment, len(fitted.orders), side, fitted.slopes))
        for moment, side in zip(moments, fitted.sides, strict=True)
    )
    sums = [_add_chain(operations, chain, correlation, tables) for chain in fitted.chains]
    total = functools.reduce(functools.partial(operations.add, lower(rules.SUM)), sums)

    for first, second in itertools.product(*(side.kinks for side in fitted.sides)):
        total = operations.add(
            kinks.formula(first, second),
            total,
            correlation,
            constants={"orientation": first.facing * second.facing},
            tables=tuple(prepared(_of_kinks(moment, first, second)) for moment in moments),
            adjoint=kinks.adjoint(first, second),
        )
    return total


def _add_chain(
    operations: Operations, chain: _Chain, correlation: int, tables: tuple[Table, ...]
) -> int:
    """Horner's rule in c^2, a group of terms at a time, from the highest order down."""
    starts = chain.rows[:-1:GROUP]
    total = correlation  # the first group reads no sum
    for start in reversed(starts):
        total = operations.add(
            series.consecutive_group(first=start == starts[-1]),
            total,
            correlation,
            constants={"coefficients": [float(chain.sign)] * GROUP},
            tables=tables,
            first_term=start,
        )
    if chain.parity:
        return operations.add(lower(k12 * rules.other), total, correlation)
    return total


def _of_kinks(moment: Moment, first: Kink, second: Kink) -> Table:
    return OfVariance(
        moment,
        kinks.term_count(first, second),
        functools.partial(kinks.terms_of_both, first, second),
        lambda variances, _: kinks.slopes_of_both(first, second, variances),
    )


@functools.lru_cache(256)
def _fitted(first: sp.Expr, second: sp.Expr, octaves: frozenset[int]) -> _Series:
    found = {
        function: Coefficients(function, sorted(octaves), activation_maps.AIM[8], _EPS)
        for function in (first, second)
    }
    sides = found[first], found[second]
    signs = (1, -1) if all(side.kinks for side in sides) else (1,)
    chains = []
    orders: list[int] = []
    for parity, sign in itertools.product((0, 1), signs):
        count = max(side.counts[parity] for side in sides) + 1
        if first != second:  # one's tail meets the other's coefficients, and not just its own
            count *= 2
        count = min(-(-count // GROUP) * GROUP, hermite.MOST // 2 - GROUP)
        own = 2 * np.arange(count + 1) + parity
        for side in found.values():
            rows = side.add_rows(sign, own)
        chains.append(_Chain(sign, parity, rows))
        orders += own.tolist()
    return _Series(sides, chains, np.array(orders))


def _warn_if_off(fitted: _Series, functions: tuple[sp.Expr, sp.Expr], variances: Range) -> None:
    for side, function in zip(fitted.sides, functions, strict=True):
        if side.uncertainty.worst > _WARNED_OF:
            warnings.warn(
                f"the gradient needs the series of {shown(str(function))}, which at {variances} "
                f"may be off by {min(side.uncertainty.worst, 1):.0e} of the diagonal. Variances "
                "nearer to 1, or a smoother activation, do better",
                AccuracyWarning,
                stacklevel=2,
            )

"""E[phi(u) phi(v)] by Mehler's formula, as steps that any back end runs, with an error estimate.

With c the correlation, and a_n the Hermite coefficients of phi at each side's variance, it is the
sum of a_n a'_n c^n. Where phi has kinks S, with coefficients s_n, it is the sum of
(a_n a'_n - s_n s'_n) c^n, which converges fast, plus E[S(u) S(v)], which kinks.py has exactly.
Coefficients are one-sided, so they are found once for each pixel and not for each pair.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import kinks, thinning
from widelimit.kernels.expectations.coefficients import Coefficients
from widelimit.kernels.expectations.thinning import GROUP
from widelimit.kernels.expectations.uncertainty import Uncertainty
from widelimit.kernels.support.formulas import lowering, rules
from widelimit.kernels.support.formulas.lowering import Formula, left, lower, right, saturate
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import CHAIN, CORRELATION, KERNEL, TANGENT, Step

_RESULT = TANGENT  # see activation_maps.Map


@functools.cache
def correlation_step() -> Step:
    """From the register KERNEL to CORRELATION."""
    ratio = lower(rules.LAYER_NORM)
    lines = ((sp.Symbol("ratio"), ratio.result),)
    return Step(Formula(lines, saturate(lines[0][0]), ratio.terms), KERNEL, CORRELATION)


def steps(
    function: sp.Expr, reached: Sequence[int], aim: float, eps: float, *, thin: bool
) -> tuple[tuple[Step, ...], Uncertainty]:
    """Steps from the register KERNEL to TANGENT that sum the series, and their error.

    Args:
        function: phi, an expression in x.
        reached: The octaves of the variance that occur, lowest first.
        aim: The error aimed at, relative to the diagonal.
        eps: The spacing of the floats that will run the steps.
        thin: Whether to spend time on standing a few terms for a long tail.
    """
    series = Coefficients(function, reached, aim, eps)
    error = series.uncertainty
    # Thinning may add as much error as the series has anyway, within reason.
    allowed_anywhere = np.clip(error.anywhere.max(), aim, 8 * aim)
    allowed_near = error.near.max()

    found = [correlation_step()]
    target = _RESULT  # the first sum is made there, and later ones are added to it
    for parity, count in enumerate(series.counts):
        if not count:
            continue
        tables = [(sign, table[parity::2]) for sign, table in series.samples]
        if thin:
            rule = thinning.thinned(tables, count, allowed_anywhere, allowed_near)
        else:
            rule = thinning.whole(count)
        error = replace(
            error,
            anywhere=error.anywhere + rule.error * allowed_anywhere,
            near=error.near + rule.error * allowed_near,
        )
        for sign, _ in tables:
            found += _chain(series, parity, sign, rule, target)
            if parity == 1:
                found.append(Step(lower(k12 * rules.other), target, target, CORRELATION))
            if target == CHAIN:
                found.append(Step(lower(k12 + rules.other), _RESULT, _RESULT, CHAIN))
            target = CHAIN
    if target == _RESULT:
        found.append(Step(lower(sp.S.Zero), CORRELATION, _RESULT))
    found += map(_adding_kinks, kinks.distinct_pairs(series.kinks))
    return tuple(found), error


def _adding_kinks(pair: kinks.Pair) -> Step:
    """The step that adds the pair's expectation to the result."""
    first, second, both_ways = pair
    constants = {"orientation": first.facing * second.facing}
    table = functools.partial(kinks.terms_of_both, first, second)
    rows = range(kinks.term_count(first, second))
    formula = kinks.formula(first, second, both_ways=both_ways)
    return Step(formula, _RESULT, _RESULT, CORRELATION, constants, table, rows)


def _chain(
    series: Coefficients, parity: int, sign: int, rule: thinning.ChosenTerms, target: int
) -> Iterator[Step]:
    """Horner's rule in c^2, a group of terms at a time, from the highest order down."""
    starts = range(0, len(rule.indices), GROUP)
    size = GROUP if len(rule.indices) > 1 else 1
    for start in reversed(starts):
        indices = rule.indices[start : start + GROUP]
        gap = int(indices[1] - indices[0]) if len(indices) > 1 else 1
        weights = np.pad(sign * rule.weights[start : start + GROUP], (0, size - len(indices)))
        rows = series.add_rows(sign, 2 * np.resize(indices, size) + parity)
        formula = _spaced_group(size, first=start == starts[-1])
        constants = {"coefficients": weights.tolist(), "doublings": gap.bit_length() - 1}
        source = CORRELATION if start == starts[-1] else target  # the first reads no sum
        yield Step(formula, source, target, CORRELATION, constants, series, rows)


def squared(times: int) -> tuple[list[tuple[sp.Symbol, sp.Expr]], sp.Expr]:
    """Lines that square the correlation, `other`, so many times, and the name of the result."""
    lines = []
    power = rules.other
    for number in range(times):
        lines.append((sp.Symbol(f"power{number}"), power**2))
        power = lines[-1][0]
    return lines, power


@functools.cache
def consecutive_group(*, first: bool) -> Formula:
    """Of terms with none left out between them, as a gradient takes them."""
    return _horner(GROUP, *squared(1), first=first)


@functools.cache
def _spaced_group(size: int, *, first: bool) -> Formula:
    """Of terms that lie 2^doublings apart. That is a constant, so all series share this code."""
    lines, square = squared(1)
    lines.append((sp.Symbol("power"), lowering.squared(square, rules.Constant("doublings"))))
    return _horner(size, lines, lines[-1][0], first=first)


def _horner(
    size: int, lines: list[tuple[sp.Symbol, sp.Expr]], power: sp.Expr, *, first: bool
) -> Formula:
    total = sp.S.Zero if first else k12
    for n in reversed(range(size)):
        lines.append(
            (sp.Symbol(f"sum{n}"), total * power + rules.coefficients[n] * left[n] * right[n])
        )
        total = lines[-1][0]
    return Formula.of_needed(lines, total)

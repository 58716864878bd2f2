"""Rearrange a rule for floating point. Nothing here knows any particular layer or activation."""

import functools
from dataclasses import dataclass

import sympy as sp

from widelimit.kernels import rules
from widelimit.kernels.activations import k11, k12, k22

left, right = sp.IndexedBase("left"), sp.IndexedBase("right")
correlation = sp.Symbol("correlation", real=True)
clip = sp.Function("clip")  # to [-1, 1]
saturate = sp.Function("saturate")  # the same, and +-1 when within rounding of it

_MIRROR = {k22: k11, rules.h2: rules.h1, rules.alpha2: rules.alpha1}
_LEFT, _RIGHT = set(_MIRROR.values()), set(_MIRROR)


@dataclass(frozen=True)
class Formula:
    """Assignments in order, and then a result.

    left[t] and right[t] are `terms[t]` at the first and at the second pixel. They are computed
    once for each input rather than once for each pair.
    """

    lines: tuple[tuple[sp.Symbol, sp.Expr], ...]
    result: sp.Expr
    terms: tuple[sp.Expr, ...] = ()


@functools.cache
def lower(rule: sp.Expr) -> Formula:
    """The rule with its one-sided parts hoisted and its correlation kept in range."""
    terms: list[sp.Expr] = []

    def hoist(expr: sp.Expr) -> sp.Expr:
        for symbols, side in ((_LEFT, left), (_RIGHT, right)):
            if expr.free_symbols and expr.free_symbols <= symbols:
                term = expr.xreplace(_MIRROR)
                if term not in terms:
                    terms.append(term)
                return side[terms.index(term)]
        return expr.func(*map(hoist, expr.args)) if expr.has(*_LEFT, *_RIGHT) else expr

    rule = rule.xreplace({rules.x1: left, rules.x2: right})
    lines = []
    if arcs := rule.atoms(sp.acos, sp.asin):
        (argument,) = {arc.args[0] for arc in arcs}
        # In terms of the correlation, no two variances are ever multiplied.
        rule = rule.subs(k12, correlation * k12 / argument)
        # An infinite slope at 1 would turn an error of eps into one of sqrt(eps).
        steep = rule.diff(correlation).expand().subs(correlation, 1).has(sp.zoo, sp.nan)
        ratio = sp.Symbol("ratio")
        lines += [(ratio, hoist(argument)), (correlation, (saturate if steep else clip)(ratio))]
        rule = rule.subs(1 - correlation**2, (1 - correlation) * (1 + correlation))  # no cancelling
    result = hoist(rule)
    return Formula(tuple(lines), result, tuple(terms))


@functools.cache
def on_diagonal(rule: sp.Expr) -> Formula:
    """An activation's rule for a pixel with itself, where k12 is the variance."""
    return Formula((), rule.subs({k12: k11, k22: k11}).xreplace({k11: k12}))


def constants(formula: Formula) -> list[str]:
    """The names of the layer constants that the formula uses. `filter_var`, a list, comes last."""
    named = (rules.bias_var, rules.weight_var, rules.channels, rules.pixels, rules.filter_size)
    return [str(symbol) for symbol in (*named, rules.filter_var) if formula.result.has(symbol)]

"""The adjoint of a formula: from the gradient in its result to the gradients in what it reads.

Each line is differentiated by SymPy, and the lines are undone from last to first. Nothing here
knows any particular layer or activation.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from widelimit.kernels.support.formulas.lowering import (
    Formula,
    clip,
    correlation,
    nonnegative,
    saturate,
)

seed = sp.Symbol("seed", real=True)  # the gradient in the formula's result
NO_SEED = sp.Eq(seed, 0)
_sine, _cosecant = sp.symbols("sine cosecant", real=True)  # of the correlation's angle
_GUARDS = (clip, saturate, nonnegative)  # they mend rounding, so their slope is 1
_Lines = list[tuple[sp.Symbol, sp.Expr]]


class Adjoint(NamedTuple):
    """The formula's result is a tuple, with the gradient in each of the `targets`.

    A target is k12, `other`, a constant, or a term such as left[0].
    """

    formula: Formula
    targets: tuple[sp.Expr, ...]


@functools.cache
def adjoint(formula: Formula, wanted: tuple[sp.Expr, ...]) -> Adjoint:
    """In those of the `wanted` that the formula reads.

    A slope that is infinite at correlation +-1 is a cusp, and its infinite part counts as 0 there.
    That is the mean of the slopes on the cusp's two sides.
    """
    terms = {term: sp.Dummy(real=True) for term in formula.expressions.atoms(sp.Indexed)}
    lines = [(name, value.xreplace(terms)) for name, value in formula.lines]
    result = formula.result.xreplace(terms)
    varying = {terms.get(each, each) for each in wanted}
    for name, value in lines:
        if value.free_symbols & varying:
            varying.add(name)

    undone: _Lines = []
    gradients: dict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)

    def undo(value: sp.Expr, gradient: sp.Symbol) -> None:
        for symbol in sorted(value.free_symbols & varying, key=sp.default_sort_key):
            gradients[symbol] += gradient * _slope(value, symbol)

    undo(result, seed)
    for name, value in reversed(lines):
        if gradients[name] != 0:
            undone.append((sp.Symbol(f"in_{name}"), gradients[name]))
            undo(value, undone[-1][0])

    if any(name == correlation for name, _ in lines):
        lines.append((_sine, sp.sqrt((1 - correlation) * (1 + correlation))))
        lines.append((_cosecant, sp.Piecewise((1 / _sine, _sine > 0), (0, True))))
    back = {dummy: term for term, dummy in terms.items()}
    return of_lines(
        [(name, value.xreplace(back)) for name, value in lines + undone],
        {each: gradients[terms.get(each, each)].xreplace(back) for each in wanted},
    )


def of_lines(
    lines: Sequence[tuple[sp.Symbol, sp.Expr]], gradients: Mapping[sp.Expr, sp.Expr]
) -> Adjoint:
    """From lines, and the gradient in each target in terms of them and of `seed`."""
    present = {target: value for target, value in gradients.items() if value != 0}
    # Where nothing depends on an entry, a slope that is not finite must not spread from it.
    results = (sp.Piecewise((0, NO_SEED), (value, True)) for value in present.values())
    return Adjoint(Formula.of_needed(list(lines), sp.Tuple(*results)), tuple(present))


def _slope(value: sp.Expr, symbol: sp.Symbol) -> sp.Expr:
    """The partial derivative, in which the singular parts at correlation +-1 have cancelled."""
    has_sine = value.has(sp.sqrt((1 - correlation) * (1 + correlation)))
    value = value.replace(_is_power_of_sine, lambda power: _sine ** (2 * power.exp))
    slope = _through_guards(value, symbol)
    if symbol != correlation:
        return slope
    slope = slope.replace(_is_power_of_sine, lambda power: _sine ** (2 * power.exp))
    slope -= _through_guards(value, _sine) * correlation / _sine
    if has_sine:
        slope = sp.factor_terms(sp.expand_mul(slope))
    return slope.replace(
        lambda part: part.is_Pow and part.base == _sine and part.exp < 0,
        lambda power: _cosecant**-power.exp,
    )


def _is_power_of_sine(part: sp.Expr) -> bool:
    if not part.is_Pow or not (2 * part.exp).is_odd or part.base.free_symbols != {correlation}:
        return False
    return bool(part.base.replace(nonnegative, sp.Id).expand() == 1 - correlation**2)


def _through_guards(value: sp.Expr, symbol: sp.Symbol) -> sp.Expr:
    guards = sorted(value.atoms(*_GUARDS), key=sp.default_sort_key)
    names = {guard: sp.Dummy(real=True) for guard in guards}
    plain = value.xreplace(names)
    slope = plain.diff(symbol)
    for guard, name in names.items():
        if plain.has(name):
            slope += plain.diff(name) * _through_guards(guard.args[0], symbol)
    return slope.xreplace({name: guard for guard, name in names.items()})

"""An equation as entrywise operations, each a formula together with its adjoint.

An equation's sum over pixels is left to whoever runs it, and arrives as the value SOURCE.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy as sp

from widelimit.kernels.gradients.tables import OfFormula, Table
from widelimit.kernels.gradients.values import constant_at, constant_slopes
from widelimit.kernels.model.parameters import Values
from widelimit.kernels.recursion.equations import Equation, Moment
from widelimit.kernels.support.formulas import adjoints, rules
from widelimit.kernels.support.formulas.adjoints import Adjoint
from widelimit.kernels.support.formulas.lowering import Formula, left, lower, right
from widelimit.kernels.support.formulas.rules import k12

SOURCE, OTHER = range(2)  # the values that an equation reads. Its operations' results follow


@dataclass(frozen=True, eq=False)
class Operation:
    """A formula, on the values that it reads as k12 and as `other`.

    Attributes:
        slopes: For each constant that depends on parameters, its derivative in each.
        tables: The left's and the right's terms, of which it reads those from `first_term` on.
        kept: If any, two formulas of k12 that are worked out first. The adjoint reads them in place
            of k12 and `other`, and the formula reads the second as `other`.
    """

    formula: Formula
    adjoint: Adjoint
    operands: tuple[int, ...]
    constants: Mapping[str, Any] = field(default_factory=dict)
    slopes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    tables: tuple[Table, ...] = ()
    first_term: int = 0
    kept: tuple[Formula, ...] = ()


class Operations(list[Operation]):
    """Those of one equation, in order. The last gives its covariance.

    If the equation has feedback, SOURCE is what `feeding` makes of its source and its earlier step.
    """

    feeding: "Operations | None" = None

    def add(
        self,
        formula: Formula,
        *operands: int,
        constants: Mapping[str, Any] | None = None,
        slopes: Mapping[str, Mapping[str, float]] | None = None,
        tables: tuple[Table, ...] = (),
        first_term: int = 0,
        adjoint: Adjoint | None = None,
        kept: tuple[Formula, ...] = (),
    ) -> int:
        """Append an operation, and give the number of its result."""
        slopes = slopes or {}
        if adjoint is None:
            wanted = [k12, rules.other][: len(operands)]
            wanted += [each for each in _constants_in(formula) if each.name in slopes]
            for side, table in zip((left, right), tables, strict=False):
                read = _terms_in(formula, side)
                wanted += [term for term in read if table.varies(first_term + int(term.indices[0]))]
            adjoint = adjoints.adjoint(formula, tuple(wanted))
        self.append(
            Operation(formula, adjoint, operands, constants or {}, slopes, tables, first_term, kept)
        )
        return OTHER + len(self)


@functools.cache
def _constants_in(formula: Formula) -> list[sp.Symbol]:
    return sorted(formula.expressions.atoms(rules.Constant), key=str)


@functools.cache
def _terms_in(formula: Formula, side: sp.IndexedBase) -> list[sp.Indexed]:
    terms = (term for term in formula.expressions.atoms(sp.Indexed) if term.base == side)
    return sorted(terms, key=lambda term: term.indices[0])


def own_tables(formula: Formula, moments: tuple[Moment | None, ...]) -> tuple[Table, ...]:
    """For a formula whose terms are its own."""
    if not formula.terms:
        return ()
    return tuple(OfFormula(moment, formula.terms) for moment in moments)


def of_rule(equation: Equation, rule: sp.Expr, operands: int, values: Values) -> Operations:
    """A rule on so many values, with the equation's constants and moments, and k12 for any sum."""
    operations = Operations()
    if rule == k12:
        return operations
    formula = lower(rule)
    slopes = {name: constant_slopes(each, values) for name, each in equation.constants.items()}
    operations.add(
        formula,
        *range(operands),
        constants={name: constant_at(each, values) for name, each in equation.constants.items()},
        slopes={name: found for name, found in slopes.items() if found},
        tables=own_tables(formula, equation.moments),
    )
    return operations


@functools.cache
def after_its_sum(rule: sp.Expr) -> sp.Expr:
    return rule.replace(sp.Sum, lambda *_: k12)

"""Write a function as a sum of atoms, whose Gaussian expectations the rules know."""

from collections import defaultdict
from typing import NamedTuple

import sympy as sp

from widelimit.kernels.model.functions.activations import x
from widelimit.kernels.model.functions.pieces import pieces

MOST_ATOMS = 24


class NoClosedFormError(Exception):
    """The rules do not reach this function. The message says why."""


class Atom(NamedTuple):
    """x^power exp(rate x - curvature x^2) erf(x / sqrt(2 blur)), where `rate` may be complex.

    A blur of 0 makes the last factor sign(x), and None leaves it out.
    """

    power: int = 0
    rate: sp.Expr = sp.S.Zero
    curvature: sp.Expr = sp.S.Zero
    blur: sp.Expr | None = None

    def at(self, point: sp.Expr) -> sp.Expr:
        """The atom as an expression in `point`."""
        smooth = point**self.power * sp.exp(self.rate * point - self.curvature * point**2)
        if self.blur is None:
            return smooth
        return smooth * (sp.erf(point / sp.sqrt(2 * self.blur)) if self.blur else sp.sign(point))

    @property
    def has_exponential(self) -> bool:
        """Whether its exponential factor is other than 1."""
        return bool(self.rate != 0 or self.curvature != 0)


def decompose(function: sp.Expr) -> dict[Atom, sp.Expr]:
    """The atoms that sum to the function, each with its coefficient.

    Raises:
        NoClosedFormError: If it is no sum of at most MOST_ATOMS atoms.
    """
    split = pieces(function)
    for number, edge in enumerate(split.edges):
        if edge != 0 and split.branches[number] != split.branches[number + 1]:
            raise NoClosedFormError(f"its pieces meet at x = {float(edge):.6g}, not only at 0")
    try:
        atoms = _atoms(split.branches[0], split.branches[-1])
    except NoClosedFormError:
        raise NoClosedFormError(f"no rule covers {_obstacle(function)}") from None
    if len(atoms) > MOST_ATOMS:
        raise NoClosedFormError(f"it has {len(atoms)} terms, and the rules take {MOST_ATOMS}")
    return atoms


def _atoms(left: sp.Expr, right: sp.Expr) -> dict[Atom, sp.Expr]:
    """Of the function that is `left` below 0 and `right` above."""
    total: dict[Atom, sp.Expr] = defaultdict(lambda: sp.S.Zero)
    for part, signed in (((right + left) / 2, False), ((right - left) / 2, True)):
        part = part.rewrite(sp.sin, sp.cos, sp.sinh, sp.cosh, sp.exp).rewrite(sp.erfc, sp.erf)
        for term in filter(None, sp.Add.make_args(part.expand(log=False))):
            coefficient, atom = _atom(term, signed)
            total[atom] += coefficient
    return {atom: c.expand() for atom, c in total.items() if c.expand() != 0}


def _obstacle(function: sp.Expr) -> sp.Expr:
    """The smallest part of the expression, as it was written, that is no sum of atoms."""
    for part in function.args:
        if isinstance(part, sp.Expr) and part.has(x):
            branches = pieces(part).branches
            try:
                _atoms(branches[0], branches[-1])
            except NoClosedFormError:
                return _obstacle(part)
    return function


def _atom(term: sp.Expr, signed: bool) -> tuple[sp.Expr, Atom]:
    """The coefficient and the atom of a term, which if `signed` is multiplied by sign(x)."""
    coefficient, rest = term.as_independent(x, as_Add=False)
    power = 0
    exponent = sp.S.Zero
    blurs = [sp.S.Zero] if signed else []
    for factor in sp.Mul.make_args(rest):
        base, times = factor.as_base_exp()
        if base == x and times.is_Integer and times > 0:
            power = int(times)
        elif base == sp.E and times.is_polynomial(x) and sp.degree(times, x) <= 2:
            exponent += times
        elif isinstance(factor, sp.erf) and not (factor.args[0] / x).has(x):
            slope = factor.args[0] / x
            coefficient *= sp.sign(slope)
            blurs.append(1 / (2 * slope**2))
        elif factor != 1:
            raise NoClosedFormError
    constant, rate, square = (exponent.expand().coeff(x, order) for order in range(3))
    if len(blurs) > 1 or not square.is_nonpositive:
        raise NoClosedFormError
    coefficient = sp.expand_complex(coefficient * sp.exp(constant))
    return coefficient, Atom(power, rate, -square, *blurs)

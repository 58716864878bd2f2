"""Apply the rules to every pair of atoms, and check the sum against quadrature."""

import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

import sympy as sp

from widelimit.kernels.expectations import mesh, polar, quadrature, stein
from widelimit.kernels.expectations.atoms import Atom, NoClosedFormError, decompose
from widelimit.kernels.expectations.terms import Terms, as_expression, combined
from widelimit.kernels.model.functions import precise
from widelimit.kernels.model.functions.activations import ACTIVATIONS, x
from widelimit.kernels.model.functions.expressions import parse
from widelimit.kernels.support.formulas.rules import k11, k12, k22
from widelimit.kernels.support.time_limit import OutOfTime, time_limit

SECONDS = 8
AGREEMENT = 1e-11  # with quadrature, relative to the diagonal
_FEW_CUTS = 100  # more would make the check slow
_CHECKED_AT = ((0.7, 0.6, 1.9), (2.3, -0.35, 0.4), (0.9, 0.98, 1.1))  # k11, correlation, k22

u, v = sp.symbols("u v", real=True)
phi = sp.Function("phi")
E = sp.Function("E")


@dataclass(frozen=True)
class Line:
    """One line of a derivation: a reason, and the equation that it gives, if any."""

    reason: str
    left: sp.Expr | None = None
    right: sp.Expr | None = None


@dataclass(frozen=True)
class Attempt:
    """The closed form, or None if the rules find none, with the lines that say why."""

    closed_form: sp.Expr | None
    lines: tuple[Line, ...]


def stored(function: sp.Expr) -> sp.Expr | None:
    """The catalogue's form for the function, if it keeps one."""
    entries = (entry for entry in ACTIVATIONS.values() if entry.expectation is not None)
    return next((e.expectation for e in entries if parse(e.expression) == function), None)


def closed_form(function: sp.Expr) -> sp.Expr | None:
    """E[phi(u) phi(v)] in k11, k12 and k22, stored or derived; None if there is none."""
    form = stored(function)
    return attempt(function).closed_form if form is None else form


@functools.lru_cache(256)
def attempt(function: sp.Expr) -> Attempt:
    """What the rules make of the function. They never look at the catalogue."""
    try:
        with time_limit(SECONDS):
            form, lines = _by_rules(function)
            difference = _against_quadrature(function, form)
    except NoClosedFormError as error:
        reason = str(error)
    except OutOfTime:
        reason = f"the rules reached their time limit of {SECONDS} s"
    else:
        check = f"At {len(_CHECKED_AT)} covariances this agrees with quadrature to {difference:.0e}"
        return Attempt(form, (*lines, Line(check)))
    return Attempt(None, (Line(f"No closed form: {reason}"),))


def _by_rules(function: sp.Expr) -> tuple[sp.Expr, list[Line]]:
    atoms = decompose(function)
    pairs: dict[str, list[tuple[Atom, Atom]]] = defaultdict(list)
    for f, g in itertools.product(atoms, repeat=2):
        pairs[_rule(f, g)].append((f, g))

    written = sp.Add(*(c * atom.at(x) for atom, c in atoms.items()))
    lines = [Line("Linearity: take the terms of phi in pairs", phi(x), written)]
    parts: list[tuple[sp.Expr, Terms]] = []
    for rule, group in pairs.items():
        terms = combined((atoms[f] * atoms[g], of_atoms(f, g)) for f, g in group)
        product = sp.Add(*((atoms[f] * atoms[g]).expand() * f.at(u) * g.at(v) for f, g in group))
        lines.append(Line(rule, E(product), as_expression(terms)))
        parts.append((sp.S.One, terms))
    form = as_expression(combined(parts))
    return form, [*lines, Line("Sum", E(phi(u) * phi(v)), form)]


def _is_polar(f: Atom, g: Atom) -> bool:
    return f.blur == g.blur == 0 and not (f.has_exponential or g.has_exponential)


def of_atoms(f: Atom, g: Atom) -> Terms:
    """E[f(u) g(v)]."""
    return polar.expectation(f.power, g.power) if _is_polar(f, g) else stein.expectation(f, g)


def _rule(f: Atom, g: Atom) -> str:
    if _is_polar(f, g):
        return "Polar integration"
    if f.blur is not None and g.blur is not None:
        return "Price's theorem and Stein's lemma" if f.power or g.power else "Price's theorem"
    if f.blur is not None or g.blur is not None:
        return "Stein's lemma"
    exponential = f.has_exponential or g.has_exponential
    return "Characteristic function" if exponential else "Gaussian moments"


def _against_quadrature(function: sp.Expr, form: sp.Expr) -> float:
    """The largest difference. Variances shrink until quadrature can resolve the function."""
    differences = []
    for first, correlation, second in _CHECKED_AT:
        for shrink in (16.0**-power for power in range(60)):
            a, b = first * shrink, second * shrink
            meshes = [mesh.fitted(function, math.sqrt(k)) for k in (a, b)]
            if all(m.error <= AGREEMENT / 10 and len(m.cuts) <= _FEW_CUTS for m in meshes):
                break
        point = a, correlation * math.sqrt(a * b), b
        exact = float(precise.value(form, dict(zip((k11, k12, k22), point, strict=True))))
        found = quadrature.expectation(function, *point).value
        differences.append(abs(exact - found) / (quadrature.diagonal(function, a, b) or 1))
    if not all(difference <= AGREEMENT for difference in differences):
        raise NoClosedFormError("the rules gave one, but quadrature could not confirm it")
    return max(*differences, 1e-16)

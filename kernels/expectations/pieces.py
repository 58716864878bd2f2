"""Where a function has kinks, jumps or poles, and the smooth expression between each two."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.activations import on_arrays, x

_MOST_EDGES = 64  # of a function like |sin x|; those nearest 0 are kept
_POSITIVE = np.concatenate(
    [np.geomspace(1e-12, 0.1, 200), np.arange(0.11, 100, 0.01), np.geomspace(100, 1e12, 200)]
)
GRID = np.concatenate([-_POSITIVE[::-1], _POSITIVE]) * (1 + 1e-4 * np.pi)  # off round numbers


@dataclass(frozen=True)
class Pieces:
    """`branches[i]` holds between `edges[i - 1]` and `edges[i]`."""

    edges: tuple[sp.Expr, ...]
    branches: tuple[sp.Expr, ...]

    @functools.lru_cache(1024)  # noqa: B019
    def jump(self, edge: int, order: int) -> float | None:
        """By how much the derivative of that order rises at an edge; None if it is infinite."""
        sides = (branch.diff(x, order) for branch in self.branches[edge : edge + 2])
        before, after = (side.subs(x, self.edges[edge]).evalf(30) for side in sides)
        if not (before.is_real and after.is_real):
            return None
        rise = float(after - before)
        # An edge that was found numerically is off by a rounding error.
        noise = 0 if self.edges[edge] == 0 else 1e-14 * (1 + abs(before) + abs(self.edges[edge]))
        return rise if abs(rise) > noise else 0.0

    @property
    def continuous(self) -> bool:
        return all(self.jump(edge, 0) == 0 for edge in range(len(self.edges)))


@functools.lru_cache(256)
def pieces(function: sp.Expr) -> Pieces:
    roots = {root for switch in set(_switches(function)) for root in _roots(switch)}
    edges = sorted(sorted(roots, key=abs)[:_MOST_EDGES])
    ends = [edges[0] - 1, *edges, edges[-1] + 1] if edges else [0, 1]
    inside = (a + (b - a) * sp.Rational(4139, 10007) for a, b in itertools.pairwise(ends))
    return Pieces(tuple(edges), tuple(_branch(function, point) for point in inside))


@functools.lru_cache(256)
def derivative(function: sp.Expr) -> sp.Expr:
    """The derivative, away from the edges."""
    split = pieces(function)
    conditions = [*(x < edge for edge in split.edges), True]
    return sp.Piecewise(*zip((b.diff(x) for b in split.branches), conditions, strict=True))


def _switches(function: sp.Expr) -> Iterator[sp.Expr]:
    """Expressions at whose zeros the function may fail to be smooth."""
    for part in sp.preorder_traversal(function):
        if isinstance(part, sp.Abs | sp.sign | sp.Heaviside | sp.log):
            yield part.args[0]
        elif isinstance(part, sp.Max | sp.Min):
            yield from (a - b for a, b in itertools.combinations(part.args, 2))
        elif part.is_Relational:
            yield part.lhs - part.rhs
        elif part.is_Pow and not (part.exp.is_Integer and part.exp > 0):
            yield part.base


def _roots(switch: sp.Expr) -> Iterator[sp.Expr]:
    if not switch.has(x):
        return
    if switch.is_polynomial(x) and sum(p.exp for p in switch.atoms(sp.Pow) if p.has(x)) <= 16:
        switch = sp.sqf_part(switch, x)  # a double root would change no sign
    function = on_arrays(switch)
    signs = np.sign(function(GRID))
    points, signs = GRID[np.abs(signs) == 1], signs[np.abs(signs) == 1]
    if function(np.zeros(())) == 0:
        yield sp.S.Zero
    changes = np.flatnonzero(signs[1:] != signs[:-1])
    for change in sorted(changes, key=lambda at: abs(points[at]))[:_MOST_EDGES]:
        low, high = points[change : change + 2]
        if low < 0 < high:
            yield sp.S.Zero
            continue
        root = scipy.optimize.bisect(
            lambda at: float(function(np.array(at))), low, high, xtol=1e-300
        )
        simple = Fraction(root).limit_denominator(10**6)
        yield sp.Rational(simple if abs(simple - root) < 4e-15 * abs(root) else root)


def _branch(expr: sp.Expr, point: sp.Expr) -> sp.Expr:
    """The smooth expression that `expr` equals near the point."""
    if not expr.has(x) or expr == x:
        return expr
    if isinstance(expr, sp.Piecewise):
        chosen = next((value for value, when in expr.args if when.subs(x, point)), sp.nan)
        return _branch(chosen, point)

    def value(part: sp.Expr) -> float:
        return float(on_arrays(part)(np.array(float(point))))

    parts = [_branch(part, point) for part in expr.args]
    if isinstance(expr, sp.Max | sp.Min):
        return (max if isinstance(expr, sp.Max) else min)(parts, key=value)
    if isinstance(expr, sp.sign | sp.Heaviside):
        return expr.func(int(np.sign(value(parts[0]))), *parts[1:])
    if isinstance(expr, sp.Abs):
        return parts[0] if value(parts[0]) >= 0 else -parts[0]
    return expr.func(*parts)

"""One function of x after another, for activations in a row."""

import functools

import sympy as sp

from widelimit.kernels.model.functions import precise
from widelimit.kernels.model.functions.activations import x
from widelimit.kernels.model.functions.conditions import SECONDS
from widelimit.kernels.model.functions.expressions import MAX_EXPONENT
from widelimit.kernels.model.functions.pieces import is_scale_free, pieces
from widelimit.kernels.support.time_limit import within

MAX_OPERATIONS = 200  # an expression that uses x twice doubles with each composition
MAX_DEPTH = 16  # of operations inside one another. SymPy's time grows steeply with it
LIMITS = (
    f"{MAX_OPERATIONS} operations, {MAX_DEPTH} inside one another, or a power of {MAX_EXPONENT}"
)


@functools.lru_cache(1024)
def composed(outer: sp.Expr, inner: sp.Expr) -> sp.Expr | None:
    """outer(inner(x)), or None if that would pass one of the LIMITS."""
    if _size(outer) + outer.count(x) * _size(inner) > MAX_OPERATIONS:
        return None
    if _depth(outer) + _depth(inner) > MAX_DEPTH:
        return None
    with within(SECONDS, "compose the activations"):
        function = outer.xreplace({x: inner})
        return _simplified(function) if is_within_limits(function) else None


def is_within_limits(function: sp.Expr) -> bool:
    exponents = (power.exp for power in function.atoms(sp.Pow))
    if any(exponent.is_number and abs(exponent) > MAX_EXPONENT for exponent in exponents):
        return False
    return _size(function) <= MAX_OPERATIONS and _depth(function) <= MAX_DEPTH


def _simplified(function: sp.Expr) -> sp.Expr:
    """A scale-free function by its two slopes, so that a run of leaky ReLUs does not grow."""
    if not is_scale_free(function) or precise.at(function, 0) != 0:
        return function
    branches = pieces(function).branches
    below, above = branches[0] / x, branches[-1] / x
    if below == above:
        return above * x
    return below * sp.Min(x, 0) + above * sp.Max(x, 0)


def _size(function: sp.Expr) -> int:
    return sum(not part.is_Atom for part in sp.preorder_traversal(function))


def _depth(function: sp.Expr) -> int:
    return max((1 + _depth(part) for part in function.args), default=0)

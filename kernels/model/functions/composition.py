"""One function of x after another, for activations in a row."""

import functools

import sympy as sp

from widelimit.kernels.model.functions.activations import x
from widelimit.kernels.model.functions.conditions import SECONDS
from widelimit.kernels.support.time_limit import within

MAX_OPERATIONS = 200  # an expression that uses x twice doubles with each composition


@functools.lru_cache(1024)
def composed(outer: sp.Expr, inner: sp.Expr) -> sp.Expr | None:
    """outer(inner(x)), or None if that would have more than MAX_OPERATIONS."""
    if _size(outer) + outer.count(x) * _size(inner) > MAX_OPERATIONS:
        return None
    with within(SECONDS, "compose the activations"):
        return outer.xreplace({x: inner})


def _size(function: sp.Expr) -> int:
    return sum(not part.is_Atom for part in sp.preorder_traversal(function))

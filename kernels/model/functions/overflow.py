"""Evaluate a function whose parts may overflow where it does not, as in exp(x) / (1 + exp(x)).

A part that holds an exponential is carried as mantissa * exp(exponent). Products add the
exponents, a logarithm brings them down, and a sum is scaled by its largest term.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy as sp
from sympy.codegen.cfunctions import expm1
from sympy.codegen.numpy_nodes import logaddexp

EXPONENTIALS = (sp.exp, expm1, sp.sinh, sp.cosh)
_SPELLINGS = {"atan": "arctan", "asinh": "arcsinh", "Max": "maximum", "Min": "minimum"}
CONDITIONS: dict[type, Callable[[Any, Any], Any]] = {
    sp.And: operator.and_,
    sp.Or: operator.or_,
    sp.Lt: operator.lt,
    sp.Le: operator.le,
    sp.Gt: operator.gt,
    sp.Ge: operator.ge,
    sp.Eq: operator.eq,
    sp.Ne: operator.ne,
}


@functools.lru_cache(1024)
def with_stable_idioms(function: sp.Expr) -> sp.Expr:
    """With log(1 + exp(a)) and exp(a) - 1 as the library functions that keep their digits."""
    if not function.has(sp.exp):
        return function
    a = sp.Wild("a")
    stable = function.replace(sp.log(1 + sp.exp(a)), logaddexp(0, a), exact=True)
    return stable.replace(lambda part: part.is_Add, _with_expm1)


def _with_expm1(total: sp.Add) -> sp.Expr:
    """SymPy's own rewriting factors the sum, which can take minutes."""
    constant, rest = total.as_coeff_Add()
    for term in sp.Add.make_args(rest):
        factor, growth = term.as_coeff_Mul()
        if isinstance(growth, sp.exp) and factor == -constant:
            return rest - term + factor * expm1(growth.exp)
    return total


class _Scaled(NamedTuple):
    mantissa: Any
    exponent: Any = None  # None for a plain value


class Evaluator:
    """Functions of x on the arrays of `xp`: NumPy, CuPy or PyTorch. `special` has its erf.

    `detached` hides a value from automatic differentiation.
    """

    def __init__(
        self, xp: Any, special: Any, detached: Callable[[Any], Any] = lambda value: value
    ) -> None:
        self._xp = xp
        self._special = special
        self._detached = detached

    def __call__(self, function: sp.Expr, x: Any) -> Any:
        """The function's values at the array `x`."""
        return self._plain(with_stable_idioms(function), x)

    def _plain(self, expr: sp.Expr, x: Any) -> Any:
        return self._multiplied_out(self._scaled(expr, x))

    def _multiplied_out(self, value: _Scaled) -> Any:
        """In two finite factors, so that neither 0 nor its gradient meets infinity."""
        if value.exponent is None:
            return value.mantissa
        ceiling = math.log(self._xp.finfo(value.exponent.dtype).max) - 1
        half = self._xp.exp(self._xp.clip(value.exponent / 2, None, ceiling))
        return value.mantissa * half * half

    def _scaled(self, expr: sp.Expr, x: Any) -> _Scaled:
        if expr.is_Symbol:
            return _Scaled(x)
        if expr.is_number:
            return _Scaled(self._xp.full_like(x, float(expr)))
        if isinstance(expr, sp.Piecewise):
            return _Scaled(self._by_cases(expr, x))
        if isinstance(expr, EXPONENTIALS):
            return self._exponential(expr, self._plain(expr.args[0], x))
        parts = [self._scaled(argument, x) for argument in expr.args]
        if expr.is_Add:
            return self._sum(parts)
        if expr.is_Mul:
            exponents = [part.exponent for part in parts if part.exponent is not None]
            product = functools.reduce(operator.mul, (part.mantissa for part in parts))
            return _Scaled(product, sum(exponents) if exponents else None)
        return self._call(expr, parts)

    def _call(self, expr: sp.Expr, parts: list[_Scaled]) -> _Scaled:
        xp = self._xp
        name = type(expr).__name__
        mantissa, exponent = parts[0]
        if expr.is_Pow:
            power = float(expr.exp)
            return _Scaled(mantissa**power, None if exponent is None else exponent * power)
        if name == "log":
            return _Scaled(xp.log(mantissa) + (0 if exponent is None else exponent))
        if name == "Abs":
            return _Scaled(xp.abs(mantissa), exponent)
        if name == "sign":
            return _Scaled(xp.sign(mantissa))
        if name == "Heaviside":
            return _Scaled(xp.where(mantissa == 0, parts[1].mantissa, (1 + xp.sign(mantissa)) / 2))
        library = self._special if name in ("erf", "erfc") else xp
        function = getattr(library, _SPELLINGS.get(name, name))
        arguments = [self._multiplied_out(part) for part in parts]
        if len(arguments) == 1:
            return _Scaled(function(*arguments))
        return _Scaled(functools.reduce(function, arguments))

    def _exponential(self, expr: sp.Expr, argument: Any) -> _Scaled:
        xp = self._xp
        if isinstance(expr, sp.exp):
            return _Scaled(xp.ones_like(argument), argument)
        if isinstance(expr, expm1):
            shift = self._detached(xp.clip(argument, 0, None))
            return _Scaled(xp.expm1(argument - shift) - xp.expm1(-shift), shift)
        shift = self._detached(xp.abs(argument))
        cosh = (xp.exp(argument - shift) + xp.exp(-argument - shift)) / 2
        return _Scaled(cosh if isinstance(expr, sp.cosh) else cosh * xp.tanh(argument), shift)

    def _sum(self, terms: list[_Scaled]) -> _Scaled:
        xp = self._xp
        if all(term.exponent is None for term in terms):
            return _Scaled(sum(term.mantissa for term in terms))
        terms = [_Scaled(m, xp.zeros_like(m) if e is None else e) for m, e in terms]
        sizes = (self._detached(e + xp.log(xp.abs(m))) for m, e in terms)
        largest = functools.reduce(xp.maximum, sizes)
        # The sum does not depend on the shift, and so neither does its gradient.
        shift = xp.where(xp.isfinite(largest), largest, xp.zeros_like(largest))
        return _Scaled(sum(self._multiplied_out(_Scaled(m, e - shift)) for m, e in terms), shift)

    def _by_cases(self, expr: sp.Piecewise, x: Any) -> Any:
        xp = self._xp
        result = xp.full_like(x, math.nan)
        for value, condition in reversed(expr.args):
            holds = self._holds(condition.to_nnf(), x)
            # Where a branch is not taken it may be NaN, which must not reach the gradient.
            taken = self._plain(value, xp.where(holds, x, self._detached(x)))
            result = xp.where(holds, taken, result)
        return result

    def _holds(self, condition: sp.Basic, x: Any) -> Any:
        if condition in (sp.true, sp.false):
            return self._xp.full_like(x, 1.0 if condition else 0.0) > 0
        side = self._plain if condition.is_Relational else self._holds
        return functools.reduce(CONDITIONS[condition.func], (side(a, x) for a in condition.args))

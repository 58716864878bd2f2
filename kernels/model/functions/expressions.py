"""Read an activation's expression from text. The text is parsed and walked, never evaluated."""

import ast
import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import sympy as sp

from widelimit.kernels.model.functions.activations import ACTIVATIONS, x
from widelimit.kernels.support.errors import InputError, one_of, shown
from widelimit.kernels.support.time_limit import within

MAX_LENGTH = 1000
MAX_NESTING = 64
MAX_OPERATIONS = 500  # with named activations written out
MAX_EXPONENT = 32
MAX_NUMBER = 1e30  # and its reciprocal is the smallest
_MAX_DIGITS = 200  # of an exact fraction
_SECONDS = 3

_ONE_ARGUMENT: dict[str, Callable[[Any], Any]] = {
    name.lower(): getattr(sp, name)
    for name in (
        *("Abs", "sign", "sqrt", "exp", "log", "erf", "erfc"),
        *("sin", "cos", "atan", "sinh", "cosh", "tanh", "asinh"),
    )
} | {"tan": lambda a: sp.sin(a) / sp.cos(a), "heaviside": sp.Heaviside}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_RELATIONS = {ast.Lt: sp.Lt, ast.LtE: sp.Le, ast.Gt: sp.Gt, ast.GtE: sp.Ge}
_CONSTANTS = {"pi": sp.pi, "e": sp.E}
_FUNCTIONS = sorted({*_ONE_ARGUMENT, *ACTIVATIONS, "max", "min", "piecewise"})

_Names = Mapping[str, sp.Expr]


def as_text(expr: object) -> str:
    """Text, or a SymPy expression in any one symbol, as text in x."""
    if isinstance(expr, sp.Expr):
        if len(expr.free_symbols) > 1:
            names = ", ".join(sorted(map(str, expr.free_symbols)))
            raise InputError(
                f"an activation has one variable, but this has {names}; put in numbers"
            )
        floats = {f: sp.Symbol(repr(float(f))) for f in expr.atoms(sp.Float)}  # all 17 digits
        return str(expr.xreplace(dict.fromkeys(expr.free_symbols, x) | floats))
    if not isinstance(expr, str):
        raise InputError(f"expr must be text or a SymPy expression, in x; got {shown(expr)}")
    if len(expr) > MAX_LENGTH:
        raise InputError(
            f"the expression has {len(expr):,} characters; the limit is {MAX_LENGTH:,}"
        )
    return " ".join(expr.split())


@functools.lru_cache(256)
def parse(text: str) -> sp.Expr:
    """The function of x that `text` states. A bare name such as "gelu" stands for gelu(x).

    >>> parse("relu(x) + 0.5*x^2")
    x**2/2 + Max(0, x)
    """
    text = as_text(text)
    if text.isidentifier() and text.lower() not in ("x", *_CONSTANTS):
        text = f"{one_of('activation', text, _FUNCTIONS)}(x)"
    try:
        with within(_SECONDS, "read it"):
            return _read(text, {"x": x})
    except InputError as error:
        reason = str(error)
    except (ValueError, TypeError, NotImplementedError):  # as when SymPy compares complex numbers
        reason = "it is not a real function of x"
    raise InputError(f"in the expression {shown(text)}: {reason}")


def _read(text: str, names: _Names) -> sp.Expr:
    text = text.replace("^", "**").replace("\N{MINUS SIGN}", "-")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f"{getattr(error, 'msg', 'cannot be parsed')}. Write a formula in x, with * for every "
            "product, such as 2*x*tanh(x)"
        ) from None
    return _TreeWalker(text, names).number(tree.body, 0)


class _TreeWalker:
    def __init__(self, text: str, names: _Names) -> None:
        self.text = text
        self.names = {**_CONSTANTS, **names}

    def number(self, node: ast.expr, depth: int) -> sp.Expr:
        if depth > MAX_NESTING:
            raise InputError(f"it is nested too deeply; the limit is {MAX_NESTING} levels")
        return _within_limits(self._build(node, depth + 1))

    def _build(self, node: ast.expr, depth: int) -> sp.Expr:
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                return _literal(value)
            case ast.Name(id=name):
                return self.names[one_of("name", name, self.names)]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.number(operand, depth))
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                return _power(self.number(left, depth), self.number(right, depth))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.number(left, depth), self.number(right, depth))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return self._piecewise([(body, test), (otherwise, ast.Constant(True))], depth)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self._call(one_of("function", name, _FUNCTIONS), arguments, depth)
        raise InputError(
            f"{self._quoted(node)} is not allowed. Use numbers, x, + - * / ** and functions by "
            "their plain names, such as exp(x)"
        )

    def _call(self, name: str, nodes: list[ast.expr], depth: int) -> sp.Expr:
        if name == "piecewise":
            cases = [node.elts if isinstance(node, ast.Tuple) else [] for node in nodes]
            if not cases or any(len(case) != 2 for case in cases):
                raise InputError("write Piecewise((value, condition), ..., (value, True))")
            return self._piecewise([(value, when) for value, when in cases], depth)
        arguments = [_tame(self.number(node, depth)) for node in nodes]
        if name in ("max", "min") and len(arguments) >= 2:
            return (sp.Max if name == "max" else sp.Min)(*arguments)
        if name == "heaviside" and len(arguments) == 2:  # the second is its value at 0
            return sp.Heaviside(*arguments)
        if name in _ONE_ARGUMENT and len(arguments) == 1:
            return _ONE_ARGUMENT[name](*arguments)
        if name in ACTIVATIONS and 1 <= len(arguments) <= 1 + len(ACTIVATIONS[name].defaults):
            entry = ACTIVATIONS[name]
            names = {key: _literal(value) for key, value in entry.defaults.items()}
            given = dict(zip(["x", *names], arguments, strict=False))
            return _read(entry.expression, names | given)
        raise InputError(f"{name} cannot take {len(arguments)} arguments")

    def _piecewise(self, cases: list[tuple[ast.expr, ast.expr]], depth: int) -> sp.Expr:
        pairs = [(self.number(value, depth), self._condition(when, depth)) for value, when in cases]
        return sp.Piecewise(*pairs)

    def _condition(self, node: ast.expr, depth: int) -> sp.Basic:
        match node:
            case ast.Constant(value=True):
                return sp.true
            case ast.Compare(ops=ops) if all(type(op) in _RELATIONS for op in ops):
                sides = [self.number(side, depth) for side in (node.left, *node.comparators)]
                return sp.And(
                    *(_RELATIONS[type(op)](*sides[n : n + 2]) for n, op in enumerate(ops))
                )
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                join = sp.And if isinstance(node.op, ast.BitAnd) else sp.Or
                return join(*(self._condition(side, depth + 1) for side in (node.left, node.right)))
        raise InputError(f"{self._quoted(node)} is not a condition, such as x > 0 or True")

    def _quoted(self, node: ast.expr) -> str:
        return shown(ast.get_source_segment(self.text, node))


def _literal(value: float) -> sp.Expr:
    """0.1 is one tenth, so that derived forms are exact."""
    if abs(value) > MAX_NUMBER:
        raise _too_large()
    return sp.Rational(*Decimal(repr(value)).as_integer_ratio())


def _power(base: sp.Expr, exponent: sp.Expr) -> sp.Expr:
    if base == sp.E:
        return sp.exp(_tame(exponent))
    if exponent.has(x):
        return sp.exp(_tame(exponent * sp.log(base)))
    if abs(exponent) > MAX_EXPONENT:
        raise _exponent_too_large()
    return base**exponent


def _tame(argument: sp.Expr) -> sp.Expr:
    """SymPy would work out exp(n log a) as the power a**n, however long that takes."""
    terms = (term for term in sp.Add.make_args(argument) if term.has(sp.log))
    if any(abs(term.as_coeff_Mul()[0]) > 100 * MAX_EXPONENT for term in terms):
        raise _exponent_too_large()
    return argument


def _within_limits(expr: sp.Expr) -> sp.Expr:
    for count, part in enumerate(sp.preorder_traversal(expr)):
        if count > MAX_OPERATIONS:
            raise InputError(f"written out it has over {MAX_OPERATIONS} operations, the limit")
        if part in (sp.nan, sp.zoo, sp.I):
            raise InputError("it is not a real function of x")
        if part.is_Rational and max(abs(part.p), part.q) > 10**_MAX_DIGITS:
            raise _too_large()
        if part.is_Pow and part.exp.is_number and abs(part.exp) > MAX_EXPONENT:
            raise _exponent_too_large()
    constant = expr.as_independent(x, as_Add=False)[0].evalf()
    if not constant.is_real:
        raise InputError("it is not a real function of x")
    if constant and not 0.5 / MAX_NUMBER < abs(constant) < 2 * MAX_NUMBER:
        raise _too_large()
    return expr


def _too_large() -> InputError:
    return InputError(
        f"a number is out of range; the limits are {1 / MAX_NUMBER:.0e} to {MAX_NUMBER:.0e} in "
        f"size, and {_MAX_DIGITS} digits"
    )


def _exponent_too_large() -> InputError:
    return InputError(f"an exponent is too large; the limit is {MAX_EXPONENT}")

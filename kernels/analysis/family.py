"""A user's activation, read as a family in its parameters, with what is assumed about them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy as sp

from widelimit.kernels.expectations import cases, closed_form
from widelimit.kernels.expectations.closed_form import Attempt
from widelimit.kernels.model.functions import conditions, formula_text
from widelimit.kernels.model.functions.activations import parameters_of
from widelimit.kernels.model.functions.expressions import as_text, parameter_names, parse
from widelimit.kernels.model.functions.pieces import derivative
from widelimit.kernels.model.layers import Layer, arguments
from widelimit.kernels.model.parameters import exactly, require_assumptions
from widelimit.kernels.support.errors import InputError, shown


class Family(NamedTuple):
    """An activation that may have parameters, with what is assumed about them.

    In `function` and `assume` each parameter is a plain real symbol. `own` maps it to the symbol
    that the user gave, which may have assumptions of its own.
    """

    function: sp.Expr
    assume: sp.Basic
    own: Mapping[sp.Symbol, sp.Symbol]

    def attempt(self, *, slope: bool = False) -> Attempt:
        """What the rules make of E[phi(u) phi(v)], or of E[phi'(u) phi'(v)]."""
        return closed_form.attempt(self.function, bivariate=True, slope=slope, assume=self.assume)

    def numbers(self, values: Mapping[Any, float] | None) -> dict[sp.Symbol, sp.Expr]:
        """An exact value for each parameter, from numbers under its symbol or its name."""
        given = {str(name): value for name, value in (values or {}).items()}
        names = [parameter.name for parameter in self.own]
        if set(given) != set(names):
            needed = f"an entry for each of {', '.join(names)}, and no other" if names else "none"
            raise InputError(f"values must have {needed}; got {shown(sorted(given))}")
        numbers = {name: arguments.number(name, given[name], -1e30, 1e30) for name in names}
        require_assumptions(self.own.values(), numbers)
        return {parameter: exactly(numbers[parameter.name]) for parameter in self.own}

    def at(self, numbers: cases.Witness, *, slope: bool = False) -> sp.Expr:
        """phi, or phi', at these values. It is refused if the expectation is not finite there."""
        for condition in cases.where_defined(self.function):
            if not cases.holds(condition, numbers):
                raise InputError(f"the activation {shown(str(self.function))} needs {condition}")
        function = self.function.xreplace(numbers)
        conditions.require_kernel(function)
        if slope and not conditions.has_tangent_kernel(function):
            raise InputError(
                f"the activation {shown(str(function))} jumps or is too steep, so E[phi'(u)^2] is "
                "infinite"
            )
        return derivative(function) if slope else function


def family_of(expr: Any, parameters: Any = (), assume: Any = None) -> Family:
    """From a name, text, SymPy or an `Activation`. One with no parameters must have a kernel."""
    names = set(parameter_names(parameters))
    given = [parameter for parameter in parameters if isinstance(parameter, sp.Symbol)]
    if isinstance(expr, Layer) and hasattr(expr, "function"):
        function: sp.Expr = expr.function
        given += expr.symbols
    elif isinstance(expr, Layer):
        raise InputError(f"this is about one activation, and was given a {expr.type_name} layer")
    else:
        if isinstance(expr, sp.Expr):
            given += expr.free_symbols
            if any(symbol.name == "x" for symbol in expr.free_symbols):
                names |= {symbol.name for symbol in expr.free_symbols} - {"x"}
        function = parse(as_text(expr, names), names)
    conditions.require_kernel(function)

    plain = {name: sp.Symbol(name, real=True) for name in sorted(names)}
    plain |= {parameter.name: parameter for parameter in parameters_of(function)}
    for name, parameter in plain.items():
        if not function.has(parameter):
            raise InputError(f"{shown(str(function))} does not use the parameter {name}")
    by_name = plain | {symbol.name: symbol for symbol in given}
    own = {plain[name]: by_name[name] for name in sorted(plain)}
    assumed = sp.And(formula_text.condition(assume, plain), *assumed_signs(own))
    if assumed == sp.false or next(cases.witnesses(tuple(own), assumed), None) is None:
        raise InputError(f"no values of the parameters were found that satisfy {shown(assume)}")
    return Family(function, assumed, own)


def function_of(expr: Any) -> sp.Expr:
    """phi from a name, text, SymPy or an `Activation`. It is refused if it has no kernel."""
    function, _, own = family_of(expr)
    if own:
        names = ", ".join(map(str, own))
        raise InputError(f"the activation has the parameters {names}; put in numbers")
    return function


def in_words(condition: sp.Basic) -> str:
    """As text that `assume` can read: a != 0, where SymPy writes Ne(a, 0)."""
    return f"{condition.lhs} != {condition.rhs}" if isinstance(condition, sp.Ne) else str(condition)


def assumed_signs(own: Mapping[sp.Symbol, sp.Symbol]) -> Iterator[sp.Basic]:
    """What the user's symbols assume, as conditions on the plain ones."""
    for plain, symbol in own.items():
        if symbol.is_nonnegative:
            yield plain > 0 if symbol.is_positive else plain >= 0
        elif symbol.is_nonpositive:
            yield plain < 0 if symbol.is_negative else plain <= 0

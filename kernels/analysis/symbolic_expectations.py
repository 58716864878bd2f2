"""Gaussian expectations as formulas: a closed form, or else a function that can be evaluated."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import cross, cross_forms, means, quadrature
from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.model.primitives import Pointwise
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.support.formulas.rules import k11, k12, k22


def of_equation(equation: Equation) -> sp.Expr:
    """E[phi(u) psi(v)] for the equation's two functions, in k11, k12 and k22."""
    assert equation.functions is not None
    first, second = equation.functions
    if first != second:
        return _of_two(first, second)

    activation = equation.values[0]
    assert isinstance(activation, Pointwise)
    if activation.name == "activation":  # an expression
        return _of_one(first, f"C[{first}]")
    if equation.is_slope:
        return _of_one(first, f"Cdot_{activation.name}")
    return _of_one(first, f"C_{activation.name}")


@functools.cache
def mean(function: sp.Expr) -> sp.Expr:
    """E phi(u), in the variance k11."""
    form = cross_forms.of_mean(function)
    if form is not None:
        return form
    return _numeric(f"mean[{function}]", lambda q: means.mean(function, np.array(q)), k11)


@functools.cache
def gain(function: sp.Expr) -> sp.Expr:
    """E[u phi(u)] / k11."""
    form = cross_forms.of_gain(function)
    if form is not None:
        return form
    return _numeric(f"gain[{function}]", lambda q: means.gain(function, np.array(q)), k11)


@functools.cache
def _of_one(function: sp.Expr, name: str) -> sp.Expr:
    form = closed_form(function)
    if form is not None:
        return form
    return _numeric(name, lambda *k: quadrature.checked(function, *k).value, k11, k12, k22)


@functools.cache
def _of_two(first: sp.Expr, second: sp.Expr) -> sp.Expr:
    form = cross_forms.of_product(first, second)
    if form is not None:
        return form

    def value(*covariance: float) -> Any:
        of_u, between, of_v = map(np.array, covariance)
        return cross.expectation(first, second, of_u, between, of_v)

    return _numeric(f"C[{first}, {second}]", value, k11, k12, k22)


def _numeric(name: str, value: Callable[..., Any], *arguments: sp.Symbol) -> sp.Expr:
    """A call of a new SymPy function, which `evalf` works out by `value`."""

    def evalf(call: sp.Expr, precision: int) -> sp.Expr | None:
        if not all(argument.is_number for argument in call.args):
            return None
        return sp.Float(float(value(*map(float, call.args))))

    members = {"_eval_evalf": evalf, "nargs": len(arguments)}
    return type(sp.Function)(name, (sp.Function,), members)(*arguments)

"""Gaussian expectations as formulas: a closed form, or else a function that can be evaluated."""

import functools

import sympy as sp

from widelimit.kernels.analysis import symbolic_calls, symbolic_quadrature
from widelimit.kernels.expectations import cross_forms
from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.model.functions.activations import has_parameters, parameters_of
from widelimit.kernels.model.primitives import Pointwise, Recurrence
from widelimit.kernels.recursion.equations import Equation


def of_equation(equation: Equation) -> sp.Expr:
    """E[phi(u) psi(v)] for the equation's two functions, in k11, k12 and k22."""
    assert equation.functions is not None
    first, second = equation.functions
    if first != second:
        return _of_product(first, second, f"C[{first}, {second}]")

    activation = equation.values[0]
    assert isinstance(activation, Pointwise | Recurrence)
    if equation.is_slope and has_parameters(activation.function):
        form = closed_form(activation.function, slope=True)  # its pieces move with the parameters
        if form is not None:
            return _as_call(form, first, first)
    if isinstance(activation, Recurrence) or activation.name == "activation":  # it has no name
        return _of_product(first, first, f"C[{first}]")
    if equation.is_slope:
        return _of_product(first, first, f"Cdot_{activation.name}")
    return _of_product(first, first, f"C_{activation.name}")


def of_states(function: sp.Expr) -> sp.Expr:
    """What `of_equation` gives for a recurrence with this activation."""
    return _of_product(function, function, f"C[{function}]")


@functools.cache
def mean(function: sp.Expr) -> sp.Expr:
    """E phi(u), in the variance k11."""
    form = cross_forms.of_mean(function)
    return symbolic_quadrature.mean(function) if form is None else form


@functools.cache
def gain(function: sp.Expr) -> sp.Expr:
    """E[u phi(u)] / k11."""
    form = cross_forms.of_gain(function)
    return symbolic_quadrature.gain(function) if form is None else form


@functools.cache
def _of_product(first: sp.Expr, second: sp.Expr, name: str) -> sp.Expr:
    form = closed_form(first) if first == second else cross_forms.of_product(first, second)
    if form is None:
        return symbolic_quadrature.of_product(name, first, second)
    return _as_call(form, first, second)


def _as_call(form: sp.Expr, first: sp.Expr, second: sp.Expr) -> sp.Expr:
    """The closed form, as a function with derivatives of its own if it is singular."""
    if all(map(symbolic_quadrature.has_kinks, (first, second))):  # one smooth side smooths the map
        return symbolic_calls.kinked(form, parameters_of(first, second))
    return form

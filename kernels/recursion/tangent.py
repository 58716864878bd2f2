"""The NTK, as one pass over the equations (Jacot et al. 2018; Yang, Tensor Programs II).

The NTK of two values is the covariance of their responses to a standard normal change of all the
trained weights. It passes through each equation by the derivative of its rule, with the moments
held fixed, and trained weights add a term of their own.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import sympy as sp

from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.model.functions.pieces import derivative
from widelimit.kernels.model.primitives import Delay
from widelimit.kernels.recursion.equations import Equation, Mixing
from widelimit.kernels.recursion.parameterization import FanIns
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import rules

Kind = TypeVar("Kind", bound=Equation)


def tangents(
    equations: Sequence[Kind], fan_ins: FanIns | None = None
) -> dict[Kind, tuple[Kind, ...]]:
    """For each equation, the few that give its NTK. The last of them is that NTK.

    With `fan_ins`, it is the NTK of the standard parameterisation.
    """
    found: dict[Any, tuple[Kind, ...]] = {}
    frozen: set[Equation] = set()  # no trained weights come before these
    for equation in equations:
        weights = equation.weights or equation.feedback
        is_trained = weights is not None and weights.trainable
        if not is_trained and frozen.issuperset(equation.operands):
            frozen.add(equation)
            found[equation] = (equation.entrywise(sp.S.Zero, equation),)
            continue
        before = [found[operand][-1] for operand in equation.operands]
        if equation.feedback:
            found[equation] = _through_states(equation, before[0], fan_ins)
        elif is_trained:
            found[equation] = _through_weights(equation, before[0], fan_ins)
        elif equation.functions:
            found[equation] = _through_expectation(equation, before[0])
        elif equation.other and equation.rule.diff(rules.k12).has(rules.other):
            found[equation] = _through_product(equation, *before)
        else:
            operands = dict(zip(("source", "other"), before, strict=False))
            found[equation] = (replace(equation, rule=_linear_part(equation.rule), **operands),)  # type: ignore[arg-type]
    return found


def with_tangents(equations: Sequence[Kind], fan_ins: FanIns | None = None) -> list[Kind]:
    """One list of the equations and of those for their NTK. The last is the network's NTK."""
    added = tangents(equations, fan_ins)
    return [each for equation in equations for each in (equation, *added[equation])]


@functools.cache
def _linear_part(rule: sp.Expr) -> sp.Expr:
    """Of a rule that is affine in the covariances that it reads."""
    size = sp.Dummy()
    read = (rules.k12, rules.other, rules.window[rules.beta])
    return rule.xreplace({covariance: size * covariance for covariance in read}).diff(size)


def _through_weights(equation: Kind, before: Kind, fan_ins: FanIns | None) -> tuple[Kind, ...]:
    """T = own + the same step on T. In the NTK parameterisation, own is the new covariance."""
    rule = _linear_part(equation.rule) + rules.other
    if fan_ins is None:
        return (replace(equation, rule=rule, source=before, other=equation),)

    assert equation.weights is not None
    constants: dict[str, Any] = {
        **equation.constants,
        "weight_var": float(fan_ins[equation.weights.identity]),
        "bias_var": 0.0 if equation.weights.bias_var == 0 else 1.0,
    }
    if size := constants.get("filter_size"):  # a weight's gradient does not depend on its variance
        whole = equation.weights.filter.positions if equation.weights.filter else 1
        constants["coefficients"] = [1 / whole] * size
    own = replace(equation, constants=constants)
    return own, replace(equation, rule=rule, source=before, other=own)


def _through_expectation(equation: Kind, before: Kind) -> tuple[Kind, ...]:
    """By Price's theorem, the expectation's derivative in k12 is that of the two slopes."""
    assert equation.functions is not None
    if not all(map(has_tangent_kernel, equation.functions)):
        raise InputError(
            f"{equation.label} jumps or is infinitely steep, so its NTK is infinite. Only the NNGP "
            "kernel exists"
        )
    first, second = map(derivative, equation.functions)
    slope = replace(equation, functions=(first, second), is_slope=True)
    return slope, equation.entrywise(rules.PRODUCT, before, slope)


def _through_states(equation: Kind, before: Kind, fan_ins: FanIns | None) -> tuple[Kind, ...]:
    """T = E[phi' phi'] (before + own + state_var T'), where ' is a step earlier on both sides.

    The state's weights add `own`, which is in proportion to the states' covariance there.
    """
    weights, source = equation.feedback, equation.source
    assert weights is not None
    assert source is not None
    delayed = replace(equation.entrywise(rules.PROJECT, equation), reads=Mixing(Delay(), Delay()))

    def plus_delayed(term: Any, factor: Any) -> Kind:
        total = equation.entrywise(rules.FED_BACK, term, delayed)
        return replace(total, constants={"state_var": factor})

    found = [delayed, plus_delayed(source, weights.weight_var)]
    slope, _ = _through_expectation(
        replace(equation, constants={}, source=found[-1], feedback=None), before
    )
    found.append(slope)
    if weights.trainable:
        own = weights.weight_var if fan_ins is None else float(fan_ins[weights.identity])
        before = plus_delayed(before, own)
        found.append(before)
    product = equation.entrywise(rules.PRODUCT, before, slope)
    return *found, replace(product, constants=equation.constants, feedback=weights)


def _through_product(equation: Kind, of_source: Kind, of_other: Kind) -> tuple[Kind, ...]:
    first = replace(equation, source=of_source)
    second = replace(equation, other=of_other)
    return first, second, equation.entrywise(rules.SUM, first, second)

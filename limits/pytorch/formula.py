"""A written-out activation as a PyTorch module."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy as sp
import torch

from widelimit.kernels import layers as nn
from widelimit.kernels.expressions import parse

_FOLDED: dict[type, Callable[[Any, Any], Any]] = {
    sp.Add: operator.add,
    sp.Mul: operator.mul,
    sp.Pow: operator.pow,
    sp.Max: torch.maximum,
    sp.Min: torch.minimum,
    sp.And: operator.and_,
    sp.Or: operator.or_,
    sp.Lt: operator.lt,
    sp.Le: operator.le,
    sp.Gt: operator.gt,
    sp.Ge: operator.ge,
    sp.Eq: operator.eq,
    sp.Ne: operator.ne,
    sp.Heaviside: lambda value, at_zero: torch.where(value == 0, at_zero, (value > 0).to(value)),
}


class Formula(torch.nn.Module):
    """An activation that PyTorch has no module for."""

    def __init__(self, layer: nn.Activation) -> None:
        super().__init__()
        self.text = layer.expr or layer.name

    def forward(self, values: Any) -> Any:
        return _evaluated(parse(self.text), values).expand_as(values)

    def extra_repr(self) -> str:
        return self.text


def _evaluated(expr: sp.Basic, x: Any) -> Any:
    if expr.is_Symbol:
        return x
    if expr in (sp.true, sp.false):
        return torch.tensor(bool(expr), device=x.device)
    if expr.is_number:
        return x.new_tensor(float(expr))
    if isinstance(expr, sp.Piecewise):
        result = x.new_tensor(torch.nan)
        for value, condition in reversed(expr.args):
            holds = _evaluated(condition.to_nnf(), x)
            # Where a branch is not taken it may be NaN, which must not reach the gradient.
            result = torch.where(holds, _evaluated(value, x.where(holds, x.detach())), result)
        return result
    arguments = [_evaluated(argument, x) for argument in expr.args]
    if expr.func in _FOLDED:
        return functools.reduce(_FOLDED[expr.func], arguments)
    return getattr(torch, expr.func.__name__.lower())(*arguments)

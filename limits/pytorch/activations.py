"""Activations as PyTorch modules, and back."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy as sp
import torch

from widelimit.kernels import layers as nn
from widelimit.kernels.expressions import parse

# PyTorch's own keep their gradients finite where the formula as written would overflow.
_NATIVE = {
    "relu": torch.nn.ReLU,
    "leaky_relu": torch.nn.LeakyReLU,
    "gelu": torch.nn.GELU,
    "tanh": torch.nn.Tanh,
    "sigmoid": torch.nn.Sigmoid,
    "softplus": torch.nn.Softplus,
    "silu": torch.nn.SiLU,
    "elu": torch.nn.ELU,
    "selu": torch.nn.SELU,
    "hard_tanh": torch.nn.Hardtanh,
    "mish": torch.nn.Mish,
}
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
_NAMES = {module: name for name, module in _NATIVE.items()}
READABLE = (*_NAMES, torch.nn.ReLU6)


class Formula(torch.nn.Module):
    """An activation that PyTorch has no module for."""

    def __init__(self, layer: nn.Activation) -> None:
        super().__init__()
        self.text = layer.expr or layer.name

    def forward(self, values: Any) -> Any:
        return _evaluated(parse(self.text), values).expand_as(values)

    def extra_repr(self) -> str:
        return self.text


def module_of(layer: nn.Activation) -> torch.nn.Module:
    if layer.name not in _NATIVE:
        return Formula(layer)
    return _NATIVE[layer.name](*[layer.slope] * (layer.slope is not None))


def layer_of(module: torch.nn.Module) -> nn.Activation:
    """For a module of one of the READABLE types."""
    match module:
        case torch.nn.LeakyReLU():
            return nn.Activation("leaky_relu", slope=module.negative_slope)
        case torch.nn.GELU(approximate="tanh"):
            return nn.Activation("x*(1 + tanh(sqrt(2/pi)*(x + 0.044715*x**3)))/2")
        case torch.nn.ELU(alpha=alpha) if alpha != 1:
            return nn.Activation(f"x if x > 0 else {alpha}*(exp(x) - 1)")
        case torch.nn.Softplus(beta=beta) if beta != 1:
            return nn.Activation(f"softplus({beta}*x)/{beta}")
        case torch.nn.Hardtanh(min_val=low, max_val=high) if (low, high) != (-1, 1):
            return nn.Activation(f"Max({low}, Min(x, {high}))")
    return nn.Activation(_NAMES[type(module)])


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

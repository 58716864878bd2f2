"""PyTorch's functions of one unit, as layers."""

import math

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading import arrangement
from widelimit.limits.pytorch.reading.calls import Call, common_value
from widelimit.limits.pytorch.reading.graph import Graph

_USUAL_THRESHOLD = 20  # from there on, a softplus is within 1e-10 of its argument, relatively
_IN_THE_CATALOGUE = (
    *("relu", "tanh", "sigmoid", "silu", "selu", "mish"),
    *("erf", "sin", "cos", "exp", "abs", "sign"),
)
_WITHOUT_SETTINGS = {
    **{name: name for name in _IN_THE_CATALOGUE},
    "hardsigmoid": "Min(Max(x + 3, 0), 6)/6",
    "hardswish": "x*Min(Max(x + 3, 0), 6)/6",
    "log_sigmoid": "-softplus(-x)",
    "atan": "atan(x)",
}
NAMES = (
    *_WITHOUT_SETTINGS,
    *["leaky_relu", "prelu", "gelu", "elu", "celu", "softplus", "hardtanh", "threshold", "pow"],
    *["clamp", "clamp_min", "clamp_max"],
)


def activation(graph: Graph, call: Call) -> Array:
    """Any operation in `NAMES`."""
    node, within = arrangement.units(graph, call.labels())
    return graph.starts[graph.after(node, _layer_of(call))] + within


def _layer_of(call: Call) -> nn.Activation:
    match call.name:
        case "leaky_relu":
            return nn.Activation("leaky_relu", slope=call["negative_slope"])
        case "prelu":
            return nn.Activation("leaky_relu", slope=_number(call, "weight"))
        case "gelu" if call["approximate"] == "tanh":
            return nn.Activation("x*(1 + tanh(sqrt(2/pi)*(x + 0.044715*x**3)))/2")
        case "elu" if (call["alpha"], call["scale"], call["input_scale"]) != (1, 1, 1):
            return _elu(call["alpha"], call["scale"], call["input_scale"])
        case "celu":
            return _elu(call["alpha"], 1, 1 / call["alpha"])
        case "softplus":
            return _softplus(call["beta"], call["threshold"])
        case "hardtanh" if (call["min_val"], call["max_val"]) == (-1, 1):
            return nn.Activation("hard_tanh")
        case "hardtanh":
            return _clamp(call["min_val"], call["max_val"])
        case "clamp" | "clamp_min" | "clamp_max":
            return _clamp(_number(call, "min", -math.inf), _number(call, "max", math.inf))
        case "threshold":
            return nn.Activation(f"x if x > {call['threshold']} else {call['value']}")
        case "pow":
            exponent = _number(call, "exponent")
            if exponent < 0 or not exponent.is_integer():
                raise InputError(f"its exponent of {exponent:g} is not a whole number from 0")
            return nn.Activation(f"x**{int(exponent)}")
    return nn.Activation(_WITHOUT_SETTINGS.get(call.name, call.name))


def _number(call: Call, name: str, default: float = math.nan) -> float:
    """A setting that may be given as a tensor."""
    values, labels = call.operand(name)
    if values is None:
        return default
    number = common_value(values)
    if number is None or (labels is not None and name != "weight"):
        raise InputError(f"its {name} is not one fixed number")
    return number


def _elu(alpha: float, scale: float, input_scale: float) -> nn.Activation:
    inner = "x" if input_scale == 1 else f"{input_scale}*x"
    unscaled = f"x if x > 0 else {alpha}*(exp({inner}) - 1)"
    return nn.Activation(unscaled if scale == 1 else f"{scale}*({unscaled})")


def _softplus(beta: float, threshold: float) -> nn.Activation:
    if threshold < _USUAL_THRESHOLD:
        return nn.Activation(f"x if {beta}*x > {threshold} else softplus({beta}*x)/{beta}")
    return nn.Activation("softplus" if beta == 1 else f"softplus({beta}*x)/{beta}")


def _clamp(low: float, high: float) -> nn.Activation:
    if low > high:
        raise InputError("its lower bound is above its upper one")
    capped = "x" if high == math.inf else f"Min(x, {high})"
    return nn.Activation(capped if low == -math.inf else f"Max({low}, {capped})")

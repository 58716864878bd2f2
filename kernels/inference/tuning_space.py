"""What `tune` varies: the parameters, their ranges, and the coordinates that it steps in."""

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import sympy as sp

from widelimit.kernels.model import parameters
from widelimit.kernels.model.network import (
    Network,
    every_layer,
    with_layers_changed,
    with_symbols,
    with_values,
)
from widelimit.kernels.support.errors import InputError, shown

MOST_PARAMETERS = 400  # each step of the optimiser costs their cube
AT_A_BOUND = 1e-12  # a coordinate so near it is there, but for the rounding of a step
_LARGEST = 1e100
_NEARLY_ZERO = 1e-12  # of its unit: where a parameter ends that may not be 0 itself
# Of a bias's start or its layer's weight_var. It is small because the loss has valleys along which
# a bias is a power of a weight_var, and they are straight only where both are logarithms.
_BIAS_UNIT = 1e-3
_FACTORS = ("weight_var", "input_var", "state_var", "score_var")  # variances that multiply a kernel
_OFFSETS = ("bias_var", "embedding_var")  # and those that are added to one
_RANGES = dict.fromkeys(_FACTORS + _OFFSETS, (0, _LARGEST)) | {"rate": (0, 0.999)}


class Axis(NamedTuple):
    """A value from `low` to `high`, as a function of the coordinate u.

    With a `unit`, the value is unit sinh(u). That is exponential far from 0, yet reaches 0, which
    is the best value of many a bias and noise. Without one, the value is exp(u / `stretch`).
    """

    low: float
    high: float
    unit: float | None
    stretch: float = 1

    def coordinate(self, value: float) -> float:
        if self.unit is None:
            return self.stretch * math.log(value)
        return math.asinh(value / self.unit)

    def value(self, coordinate: float) -> float:
        """A bound itself, if the coordinate is within rounding of that bound's."""
        if coordinate <= self.coordinate(self.low) + AT_A_BOUND:
            return self.low
        if coordinate >= self.coordinate(self.high) - AT_A_BOUND:
            return self.high
        if self.unit is None:
            return math.exp(coordinate / self.stretch)
        return self.unit * math.sinh(coordinate)

    def slope(self, value: float) -> float:
        """The derivative of the value in the coordinate."""
        if self.unit is None:
            return value / self.stretch
        return math.hypot(self.unit, value)

    def refined(self, value: float, times: float) -> "Axis":
        """With a unit up to so many times finer, where the loss is steep near 0."""
        if self.unit is None or times <= 1:
            return self
        return self._replace(unit=min(self.unit, max(abs(value), self.unit / times)))


class Space(NamedTuple):
    """A network with symbols, and how to search over them.

    Attributes:
        net: With a symbol for each parameter, held or not.
        start: A value for each.
        axes: Of those that are not held.
        gains: Those that together multiply the whole kernel: the last layer's variances, if nothing
            else uses or bounds them. The first is its weight_var.
    """

    net: Network
    start: dict[str, float]
    axes: dict[str, Axis]
    gains: tuple[str, ...]


def space_of(net: Network, start: object, bounds: object) -> Space:
    """From a user's arguments. If the network has no symbols, its variances become symbols."""
    general = with_symbols(net)
    values = dict(net.values)
    if not general.parameters:
        general, values = _with_free_variances(general)
    if len(general.parameters) > MOST_PARAMETERS:
        raise InputError(
            f"there are {len(general.parameters):,} parameters, and tune takes up to "
            f"{MOST_PARAMETERS}. Let layers share symbols, or write them as a repeat"
        )
    given = parameters.checked(_mapping("start", start, '{"w": 1.5}'), general.parameters)
    limits = _checked_bounds(bounds, general.parameters)
    for name, (low, high) in limits.items():
        if name in given and not low <= given[name] <= high:
            raise InputError(f"{name} starts at {given[name]:g}, outside its bounds")
        if name in values or low == high:
            values[name] = min(max(values.get(name, low), low), high)
    values |= given
    if missing := [name for name in general.parameters if name not in values]:
        raise InputError(
            f"no start is given for {parameters.listed(missing)}. Give each a value, as in "
            f'start={{"{missing[0]}": 1}}'
        )
    values = {name: values[name] for name in general.parameters}
    at_start = with_values(general, values)  # refuses a value that its layer cannot take

    uses = _uses(general, at_start)
    axes = {}
    for name, value in values.items():
        axis = _axis(name, value, uses[name], limits.get(name, (-_LARGEST, _LARGEST)))
        if axis.low < axis.high:
            axes[name] = axis
    unbounded = {name for name in axes if name not in limits and len(uses[name]) == 1}
    held_at_zero = {name for name, value in values.items() if name not in axes and value == 0}
    return Space(general, values, axes, _gains(general, unbounded, held_at_zero))


def _with_free_variances(net: Network) -> tuple[Network, dict[str, float]]:
    """Each layer with variances, as it is written, gets weight_var_n, bias_var_n and so on."""
    values: dict[str, float] = {}
    number_of: dict[object, int] = {}  # tied layers must stay equal, so they have one

    def freed(layer: Any) -> Any:
        keys = [key for key in layer.symbolic_keys if key in _FACTORS + _OFFSETS]
        if not keys:
            return layer
        number = number_of.setdefault(layer.tied_to or object(), len(number_of) + 1)
        symbols = {}
        for key in keys:
            if key in _FACTORS and getattr(layer, key) == 0:  # it switches a branch off
                continue
            values[f"{key}_{number}"] = getattr(layer, key)
            symbols[key] = sp.Symbol(f"{key}_{number}", real=True)
        return replace(layer, **symbols)

    return with_layers_changed(net, freed), values


def _mapping(name: str, given: object, example: str) -> Mapping[Any, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f"{name} must be a dict, such as {example}; got {shown(given)}")
    return given


def _checked_bounds(bounds: object, names: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    found = {}
    for key, pair in _mapping("bounds", bounds, '{"a": (0, 1)}').items():
        (name,) = parameters.checked({key: 0}, names)
        low = high = math.nan
        if isinstance(pair, tuple | list) and len(pair) == 2:
            low, high = _limit(pair[0], -_LARGEST), _limit(pair[1], _LARGEST)
        if not low <= high:
            raise InputError(
                f"the bounds of {name} must be (low, high), in that order, with None for no "
                f"limit; got {shown(pair)}"
            )
        found[name] = low, high
    return found


def _limit(given: Any, default: float) -> float:
    """NaN, if it is no number."""
    if given is None:
        return default
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        return math.nan
    within: Any = given
    return float(min(max(within, -_LARGEST), _LARGEST))


class _Use(NamedTuple):
    """A place where a parameter acts. `key` is that of the layer, if the symbol is all of it."""

    symbol: sp.Symbol
    key: str | None
    weight_var: float  # the layer's at the start, or 0


def _uses(general: Network, at_start: Network) -> dict[str, list[_Use]]:
    """Each pass of a repeat counts."""
    found = defaultdict(list)
    for layer, bound in zip(every_layer(general), every_layer(at_start), strict=True):
        weight_var = next(
            (getattr(bound, key) for key in _FACTORS if key in bound.symbolic_keys), 0
        )
        in_keys = set()
        for key in layer.symbolic_keys:
            value = getattr(layer, key)
            for symbol in getattr(value, "free_symbols", ()):
                found[symbol.name].append(
                    _Use(symbol, key if value == symbol else None, weight_var)
                )
                in_keys.add(symbol)
        for symbol in layer.symbols - in_keys:
            found[symbol.name].append(_Use(symbol, None, weight_var))
    return found


def _axis(name: str, start: float, uses: list[_Use], bounds: tuple[float, float]) -> Axis:
    """Within the user's bounds, the symbol's assumptions, and the range of each key that it is."""
    low, high = bounds
    if low == high:
        return Axis(low, high, unit=1)
    if any(use.symbol.is_integer for use in uses):
        raise InputError(
            f"{name} is declared an integer, and tune follows gradients. Bind it, or use select"
        )
    for use in uses:
        least, most = _RANGES.get(use.key or "", (-_LARGEST, _LARGEST))
        low = max(low, 0 if use.symbol.is_nonnegative else least)
        high = min(high, 0 if use.symbol.is_nonpositive else most)

    biases = [use for use in uses if use.key in _OFFSETS]
    weights = [use for use in uses if use.key in _FACTORS]
    is_nonzero = any(use.symbol.is_nonzero for use in uses)
    unit: float | None
    if low >= 0 and start > 0 and (weights or (is_nonzero and not biases)):
        unit = None
        low = max(low, 1 / _LARGEST)
    else:
        unit = abs(start) or 1
        if biases:
            unit = _BIAS_UNIT * (max(start, *(use.weight_var for use in biases)) or 1)
        if is_nonzero and low == 0:
            low = _NEARLY_ZERO * unit
        if is_nonzero and high == 0:
            high = -_NEARLY_ZERO * unit
    # A weight_var that L layers share can enter to the power L, so its steps must be shorter.
    return Axis(float(min(low, start)), float(max(high, start)), unit, math.sqrt(len(uses)))


def _gains(net: Network, unbounded: set[str], held_at_zero: set[str]) -> tuple[str, ...]:
    """K and the NTK are both linear in the last layer's two variances, and so are the readouts."""
    last = next((layer for layer in reversed(net.layers) if not layer.is_readout), None)
    if last is None or "weight_var" not in last.symbolic_keys:
        return ()
    weight_var, bias_var = (last.settings().get(key, 0) for key in ("weight_var", "bias_var"))
    weight, bias = (getattr(value, "name", None) for value in (weight_var, bias_var))
    if weight not in unbounded:
        return ()
    if bias_var == 0 or bias in held_at_zero:
        return (weight,)
    return (weight, bias) if bias in unbounded else ()

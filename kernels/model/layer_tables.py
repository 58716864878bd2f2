"""Layers to and from the tables of a model file."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import sympy as sp

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.layer_widths import refuse_widths
from widelimit.kernels.support.errors import InputError, one_of, shown, whole_number

LAYER_TYPES: dict[str, type[nn.Layer]] = {
    "dense": nn.Dense,
    "conv": nn.Conv,
    "local": nn.Local,
    **dict.fromkeys(ACTIVATIONS, nn.Activation),
    "activation": nn.Activation,
    "avg_pool": nn.AvgPool,
    "max_pool": nn.MaxPool,
    "layer_norm": nn.LayerNorm,
    "dropout": nn.Dropout,
    "flatten": nn.Flatten,
    "global_avg_pool": nn.GlobalAvgPool,
    "pixel": nn.Pixel,
    "project": nn.Project,
    "repeat": nn.Repeat,
    "residual": nn.Residual,
}
_TYPES = {kind: name for name, kind in LAYER_TYPES.items()}

# The nearest spelling would be bad advice for these.
_NO_KERNEL = {
    "softmax": "softmax mixes channels, so its output has no Gaussian limit; remove it and use "
    "the kernel of the logits",
}


def type_name(layer: nn.Layer) -> str:
    """The layer's `type` in a model file."""
    return layer.name if isinstance(layer, nn.Activation) else _TYPES[type(layer)]


def to_table(layer: nn.Layer) -> dict[str, Any]:
    """The layer as plain dicts, lists and numbers."""
    values = {key: getattr(layer, key) for key in keys_of(type_name(layer))}
    plain = {key: _plain(value) for key, value in values.items() if value is not None}
    return {"type": type_name(layer), **plain}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, sp.Expr):
        raise InputError(f"a model file holds numbers, but a variance is the symbol {value}")
    return to_table(value) if isinstance(value, nn.Layer) else value


def keys_of(name: str) -> dict[str, bool]:
    """The keys of a layer's table, each with whether it is required."""
    if name in ACTIVATIONS:
        return dict.fromkeys(ACTIVATIONS[name].defaults, False)
    if name == "activation":
        return {"expr": True}
    fields = dataclasses.fields(LAYER_TYPES[name])
    ordered = sorted(fields, key=lambda field: bool(field.kw_only))
    return {field.name: field.default is dataclasses.MISSING for field in ordered if field.repr}


def known_keys(table: Mapping[Any, Any], allowed: Sequence[str]) -> dict[str, Any]:
    """The table with its keys in lower case, if each is allowed and none comes twice."""
    known: dict[str, Any] = {}
    for key, value in table.items():
        name = one_of("key", key, allowed)
        if name in known:
            raise InputError(f"the key '{name}' is given twice; keep one")
        known[name] = value
    return known


def from_tables(tables: object, within: str = "") -> list[nn.Layer]:
    """The layers that a list of tables describes. `within` numbers the enclosing layers."""
    if not isinstance(tables, list | tuple):
        where = f"layer {within[:-1]}: " if within else ""
        raise InputError(
            f"{where}'layers' must be a list of tables ([[layers]] in TOML); got {shown(tables)}"
        )
    depth = within.count(".") - within.count("shortcut")
    whole_number("the nesting of repeats and residuals", depth, least=0, most=nn.MAX_NESTING)
    whole_number("the number of layers", len(tables), least=0, most=nn.MAX_LAYERS)
    layers, count = [], 0
    for number, table in enumerate(tables, 1):
        layers.append(_from_table(table, f"{within}{number}"))
        count = nn.within_layer_limit(count + nn.count_layers(layers[-1:]))  # before reading on
    return layers


def _from_table(table: Any, number: str) -> nn.Layer:
    label = f"layer {number}"
    try:
        name = _type_of(table)
        label += f" ({name})"
        kind: Any = LAYER_TYPES[name]
        if issubclass(kind, nn.Affine):
            refuse_widths(table)
        values = _arguments(table, keys_of(name))
        if kind not in (nn.Repeat, nn.Residual):
            layer: nn.Layer = kind(name, **values) if kind is nn.Activation else kind(**values)
            return layer
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    # Errors in these carry their own label.
    inner = from_tables(values["layers"], f"{number}.")
    shortcut = from_tables(values.get("shortcut", []), f"{number}.shortcut.")
    try:
        if kind is nn.Residual:
            return nn.Residual(*inner, shortcut=shortcut)
        return nn.Repeat(values["times"], *inner)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _type_of(table: object) -> str:
    items = table.items() if isinstance(table, Mapping) else ()
    names = [value for key, value in items if _as_name(key) == "type"]
    if not names:
        raise InputError(
            f"a layer must be a table with a 'type', such as 'dense'; got {shown(table)}"
        )
    if reason := _NO_KERNEL.get(_as_name(names[0])):
        raise InputError(reason)
    return one_of("type", names[0], LAYER_TYPES)


def _as_name(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) else ""


def _arguments(table: Any, keys: Mapping[str, bool]) -> dict[str, Any]:
    values = known_keys(table, ["type", *keys])
    del values["type"]
    for key, required in keys.items():
        if required and values.get(key) is None:
            raise InputError(f"the key '{key}' is missing")
    return values

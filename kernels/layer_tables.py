"""Layers to and from the tables of a model file."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from widelimit.kernels import layers as nn
from widelimit.kernels.activations import ACTIVATIONS
from widelimit.kernels.errors import InputError, one_of, shown, whole_number

_CLASSES: dict[str, type[nn.Layer]] = {
    "dense": nn.Dense,
    "conv": nn.Conv,
    "local": nn.Local,
    **dict.fromkeys(ACTIVATIONS, nn.Activation),
    "flatten": nn.Flatten,
    "global_avg_pool": nn.GlobalAvgPool,
    "pixel": nn.Pixel,
    "project": nn.Project,
    "repeat": nn.Repeat,
}
_TYPES = {kind: name for name, kind in _CLASSES.items()}

# The nearest spelling would be bad advice for these.
_NO_KERNEL = {
    "softmax": "softmax mixes channels, so its output has no Gaussian limit; remove it and use "
    "the kernel of the logits",
    "max_pool": "max pooling has no exact kernel; use global_avg_pool, or a conv with a stride",
    "avg_pool": "pooling over windows is not supported; use global_avg_pool, or a conv with a "
    "stride",
}


def type_name(layer: nn.Layer) -> str:
    """The layer's `type` in a model file."""
    return layer.name if isinstance(layer, nn.Activation) else _TYPES[type(layer)]


def to_table(layer: nn.Layer) -> dict[str, Any]:
    """The layer as plain dicts, lists and numbers."""
    values = {key: getattr(layer, key) for key in _keys(type(layer))}
    plain = {key: _plain(value) for key, value in values.items() if value is not None}
    return {"type": type_name(layer), **plain}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return to_table(value) if isinstance(value, nn.Layer) else value


def _keys(kind: type[nn.Layer]) -> dict[str, bool]:
    """The keys of a layer's table, each with whether it is required."""
    fields = () if kind is nn.Activation else dataclasses.fields(kind)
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
    """The layers that a list of tables describes. `within` numbers the enclosing repeats."""
    if not isinstance(tables, list | tuple):
        where = f"layer {within[:-1]} (repeat): " if within else ""
        raise InputError(
            f"{where}'layers' must be a list of tables ([[layers]] in TOML); got {shown(tables)}"
        )
    whole_number("the nesting of repeats", within.count("."), least=0, most=nn.MAX_NESTING)
    whole_number("the number of layers", len(tables), least=0, most=nn.MAX_LAYERS)
    return [_from_table(table, f"{within}{number}") for number, table in enumerate(tables, 1)]


def _from_table(table: object, number: str) -> nn.Layer:
    label = f"layer {number}"
    try:
        name = _type_of(table)
        label += f" ({name})"
        kind: Any = _CLASSES[name]
        values = _arguments(table, _keys(kind))
        if kind is not nn.Repeat:
            layer: nn.Layer = nn.Activation(name) if kind is nn.Activation else kind(**values)
            return layer
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    inner = from_tables(values["layers"], f"{number}.")  # its errors carry their own label
    try:
        return nn.Repeat(values["times"], *inner)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _type_of(table: object) -> str:
    items = table.items() if isinstance(table, Mapping) else ()
    names = [value for key, value in items if str(key).strip().lower() == "type"]
    if not names:
        raise InputError(
            f"a layer must be a table with a 'type', such as 'dense'; got {shown(table)}"
        )
    if reason := _NO_KERNEL.get(str(names[0]).strip().lower()):
        raise InputError(reason)
    return one_of("type", names[0], _CLASSES)


def _arguments(table: Any, keys: Mapping[str, bool]) -> dict[str, Any]:
    values = known_keys(table, ["type", *keys])
    del values["type"]
    for key, required in keys.items():
        if required and key not in values:
            raise InputError(f"the key '{key}' is missing")
    return values

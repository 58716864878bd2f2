"""Layers to and from the tables of a model file."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy as sp

from widelimit.kernels.model.layers import LAYER_TYPES, Layer
from widelimit.kernels.model.layers.arguments import MAX_LAYERS, MAX_NESTING
from widelimit.kernels.model.layers.declaration import within_layer_limit
from widelimit.kernels.model.layers.width_arguments import refuse_widths
from widelimit.kernels.support.errors import InputError, blamed_on, one_of, shown, whole_number

# The nearest spelling would be bad advice for these.
_NO_KERNEL = {
    "softmax": "softmax mixes channels, so its output has no Gaussian limit; remove it and use "
    "the kernel of the logits",
}


def to_table(layer: Layer) -> dict[str, Any]:
    """The layer as plain dicts, lists and numbers."""
    plain = {key: _plain(key, value) for key, value in layer.settings().items()}
    return {"type": layer.type_name, **plain}


def _plain(key: str, value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, sp.Expr):
        what = "a variance" if key.endswith("_var") else key
        raise InputError(f"a model file holds numbers, but {what} is the symbol {value}")
    if isinstance(value, Layer):
        return to_table(value)
    return value


def keys_of(type_name: str) -> dict[str, bool]:
    """The keys of a layer's table, each with whether it is required."""
    return LAYER_TYPES[type_name].keys(type_name)


def known_keys(table: Mapping[Any, Any], allowed: Sequence[str]) -> dict[str, Any]:
    """The table with its keys in lower case, if each is allowed and none comes twice."""
    known: dict[str, Any] = {}
    for key, value in table.items():
        name = one_of("key", key, allowed)
        if name in known:
            raise InputError(f"the key '{name}' is given twice; keep one")
        known[name] = value
    return known


def from_tables(tables: object, within: str = "", depth: int = 0) -> list[Layer]:
    """The layers that a list of tables describes. `within` numbers the `depth` layers around it."""
    if not isinstance(tables, list | tuple):
        where = f"layer {within[:-1]}: " if within else ""
        raise InputError(
            f"{where}'layers' must be a list of tables ([[layers]] in TOML); got {shown(tables)}"
        )
    whole_number("the nesting of repeats and branches", depth, least=0, most=MAX_NESTING)
    whole_number("the number of layers", len(tables), least=0, most=MAX_LAYERS)
    layers = []
    count = 0
    for number, table in enumerate(tables, 1):
        layers.append(_from_table(table, f"{within}{number}", depth))
        count = within_layer_limit(count + layers[-1].count)  # before reading on
    return layers


def _from_table(table: Any, number: str, depth: int) -> Layer:
    with blamed_on(f"layer {number}"):
        name = _type_of(table)
    kind = LAYER_TYPES[name]
    label = f"layer {number} ({name})"
    with blamed_on(label):
        if kind.has_weights:
            refuse_widths(table)
        values = _arguments(table, kind.keys(name))

    # Errors in the layers inside carry their own label.
    for key, levels in kind.nested_keys.items():
        if key in values and levels == 1:
            prefix = "" if key == "layers" else f"{key}."
            values[key] = from_tables(values[key], f"{number}.{prefix}", depth + 1)
        elif key in values:
            values[key] = _branches(values[key], label, number, depth + 1)
    with blamed_on(label):
        return kind.from_keys(name, values)


def _branches(lists: object, label: str, number: str, depth: int) -> list[list[Layer]]:
    if not isinstance(lists, list | tuple) or not all(isinstance(b, list | tuple) for b in lists):
        raise InputError(
            f"{label}: 'branches' must be a list of lists of layers, such as "
            f'[[], [{{type = "dense"}}]]; got {shown(lists)}'
        )
    branches = []
    count = 0
    for place, tables in enumerate(lists, 1):
        branches.append(from_tables(tables, f"{number}.branch{place}.", depth))
        count = within_layer_limit(count + max(sum(layer.count for layer in branches[-1]), 1))
    return branches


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

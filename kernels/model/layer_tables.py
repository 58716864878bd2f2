"""Layers to and from the tables of a model file."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy as sp

from widelimit.kernels.model.functions import expressions
from widelimit.kernels.model.layers import LAYER_TYPES, Layer
from widelimit.kernels.model.layers.arguments import MAX_LAYERS, MAX_NESTING
from widelimit.kernels.model.layers.declaration import within_layer_limit
from widelimit.kernels.model.layers.width_arguments import refuse_widths
from widelimit.kernels.model.parameters import MAX_PARAMETERS, by_name, finite
from widelimit.kernels.support.errors import InputError, blamed_on, one_of, shown, whole_number

# The nearest spelling would be bad advice for these.
_UNSUPPORTED_TYPES = {
    "softmax": "softmax mixes channels, so its output has no Gaussian limit; remove it and use "
    "the kernel of the logits",
    **dict.fromkeys(
        ("lstm", "gru"),
        "there are no gated recurrent layers. Use recurrent, or estimate the kernel of a PyTorch "
        "model with widelimit.torch.monte_carlo",
    ),
}
_UNSUPPORTED_KEYS = {
    "output_padding": "leave out 'output_padding': with same padding, conv_transpose multiplies "
    "the pixels by the stride. Follow it with resize for another size",
    "scale_factor": "leave out 'scale_factor': resize takes the 'shape' of its result, in pixels",
    "parameterization": "leave out 'parameterization': it is an argument of ntk, and holds for "
    "the whole network",
}
_FUNCTION_KEYS = ("expr", "activation")  # text in x, and perhaps in parameters
# What other libraries call a type, where its spelling does not lead to ours.
_OUR_TYPE = {
    "add": "sum",
    "multiply": "product",
    "upsample": "resize",
    "deconv": "conv_transpose",
    "linear": "dense",
    "rnn": "recurrent",
    "self_attention": "attention",
    "multihead_attention": "attention",
}


def to_table(layer: Layer) -> dict[str, Any]:
    """The layer as plain dicts, lists and numbers. An expression in parameters is text."""
    plain = {key: _plain(key, value) for key, value in layer.settings().items()}
    return {"type": layer.type_name, **plain}


def _plain(key: str, value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, sp.Expr):
        names = expressions.parameter_names(value.free_symbols)
        text = str(by_name(value))
        with blamed_on(f"a model file cannot hold this {key}"):
            expressions.parse_constant(text, names)
        return text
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


def parameter_values(table: object) -> dict[str, float]:
    """The names and values in a file's [parameters]."""
    if not isinstance(table, Mapping):
        raise InputError(
            "'parameters' must be a table of names with their values, such as [parameters] and "
            f"then w = 2 in TOML; got {shown(table)}"
        )
    whole_number("the number of parameters", len(table), least=0, most=MAX_PARAMETERS)
    names = map(expressions.parameter_name, table)
    return {name: finite(name, value) for name, value in zip(names, table.values(), strict=True)}


def from_tables(
    tables: object, parameters: Collection[str] = (), within: str = "", depth: int = 0
) -> list[Layer]:
    """The layers that a list of tables describes. `within` numbers the `depth` layers around it."""
    tables = _list_of_tables("layers", tables)
    whole_number("the nesting of repeats and branches", depth, least=0, most=MAX_NESTING)
    whole_number("the number of layers", len(tables), least=0, most=MAX_LAYERS)
    layers = []
    count = 0
    for number, table in enumerate(tables, 1):
        layers.append(_from_table(table, parameters, f"{within}{number}", depth))
        count = within_layer_limit(count + layers[-1].count)  # before reading on
    return layers


def _list_of_tables(key: str, value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise InputError(
            f"'{key}' must be a list of tables, even for one layer: [[layers]] in TOML, or "
            f'[{{type = "dense"}}]; got {shown(value)}'
        )
    return value


def _from_table(table: Any, parameters: Collection[str], number: str, depth: int) -> Layer:
    with blamed_on(f"layer {number}"):
        name = _type_of(table)
    kind = LAYER_TYPES[name]
    label = f"layer {number} ({name})"
    with blamed_on(label):
        if kind.has_weights:
            refuse_widths(table)
        values = _arguments(table, kind.keys(name))
        values |= _in_parameters(values, kind.symbolic_keys, parameters)

    # Errors in the layers inside carry their own label.
    for key, levels in kind.nested_keys.items():
        if key not in values:
            continue
        if levels == 1:
            with blamed_on(label):
                tables = _list_of_tables(key, values[key])
            prefix = "" if key == "layers" else f"{key}."
            values[key] = from_tables(tables, parameters, f"{number}.{prefix}", depth + 1)
        else:
            values[key] = _branches(values[key], parameters, label, number, depth + 1)
    with blamed_on(label):
        return kind.from_keys(name, values)


def _in_parameters(
    values: Mapping[str, Any], symbolic_keys: Sequence[str], parameters: Collection[str]
) -> dict[str, Any]:
    """The keys whose text uses parameters. Any other text is left for the layer to refuse."""
    found: dict[str, Any] = {}
    for key in (*symbolic_keys, *_FUNCTION_KEYS):
        text = values.get(key)
        if not isinstance(text, str) or not parameters:
            continue
        words = expressions.names_in(text[: expressions.MAX_LENGTH])
        used = [word for word in words if word in parameters]
        if key in _FUNCTION_KEYS:
            found["parameters"] = used
        elif used:
            with blamed_on(key):
                found[key] = expressions.parse_constant(text, used)
        elif words:
            raise InputError(f"{key} is the text {shown(text)}, which uses none of [parameters]")
    return found


def _branches(
    given: object, parameters: Collection[str], label: str, number: str, depth: int
) -> list[list[Layer]]:
    if not isinstance(given, list | tuple):
        raise InputError(
            f"{label}: 'branches' must be a list of lists of layers, such as "
            f'[[], [{{type = "dense"}}]]; got {shown(given)}'
        )
    branches = []
    count = 0
    for place, branch in enumerate(given, 1):
        with blamed_on(f"{label}, branch {place}"):
            tables = _tables_of_branch(branch)
        layers = from_tables(tables, parameters, f"{number}.branch{place}.", depth)
        branches.append(layers)
        size = sum(layer.count for layer in layers)
        count = within_layer_limit(count + max(size, 1))  # an empty branch counts too
    return branches


def _tables_of_branch(branch: object) -> Sequence[object]:
    """A branch is a list, or a table that has it as 'layers': TOML's headers make only tables."""
    if isinstance(branch, list | tuple):
        return branch
    if not isinstance(branch, Mapping):
        raise InputError(
            f"a branch must be a list of layers, or [] for the identity; got {shown(branch)}"
        )
    if "type" in map(_as_name, branch):
        # Two such tables could as well be meant as two layers of one branch.
        raise InputError(
            "it is a layer, but a branch is a list of layers. Put it in brackets, or under "
            "[[layers.branches]] start each layer with [[layers.branches.layers]]"
        )
    return _list_of_tables("layers", known_keys(branch, ["layers"]).get("layers", []))


def _type_of(table: object) -> str:
    items = table.items() if isinstance(table, Mapping) else ()
    names = [value for key, value in items if _as_name(key) == "type"]
    if not names:
        raise InputError(
            f"a layer must be a table with a 'type', such as 'dense'; got {shown(table)}"
        )
    name = _as_name(names[0])
    if name in _UNSUPPORTED_TYPES:
        raise InputError(_UNSUPPORTED_TYPES[name])
    if name in _OUR_TYPE:
        raise InputError(f"unknown type {shown(names[0])}. Did you mean '{_OUR_TYPE[name]}'?")
    return one_of("type", names[0], LAYER_TYPES)


def _as_name(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) else ""


def _arguments(table: Any, keys: Mapping[str, bool]) -> dict[str, Any]:
    for name in map(_as_name, table):
        if name in _UNSUPPORTED_KEYS:
            raise InputError(_UNSUPPORTED_KEYS[name])
    values = known_keys(table, ["type", *keys])
    del values["type"]
    for key, required in keys.items():
        if required and values.get(key) is None:
            raise InputError(f"the key '{key}' is missing")
    return values

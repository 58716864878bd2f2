"""Small networks around one layer, made from the `trials` that it declares.

A key with no trial value stops its layer's claim, so that no option can be added unchecked.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.inputs import as_object_array
from widelimit.kernels.model.layer_tables import from_tables, keys_of
from widelimit.kernels.model.layers import LAYER_TYPES, trials
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.verify.engine.fitting_layers import Pixels, pixels_after

Table: TypeAlias = dict[str, Any]  # a layer, as in a model file
Branches: TypeAlias = Sequence[Sequence[Table]]

AXES = (0, 1, 2)
READOUTS = ("flatten", "project")  # one needs the covariances of equal pixels, the other of all
_FINAL: Table = {"type": "dense", "weight_var": 1.3, "bias_var": 0.05}
_PER_BRANCH = (3, 1, 2)  # in proportions that networks of width 2 can have
_PER_PIXEL = "a number for each pixel"  # stands in a table until the pixels are known


@dataclass(frozen=True)
class Case:
    """The layer `table` between the layers `before` and `after`, and then a readout."""

    table: Table
    before: Sequence[Table]
    after: Sequence[Table]
    readout: str | None

    def __str__(self) -> str:
        names = [
            *map(_outline, self.before),
            _outline(self.table, with_keys=True),
            *map(_outline, self.after),
        ]
        if self.readout:
            names.append(self.readout)
        return ", ".join(names)

    def network(self, pixels: Pixels, *, written_out: bool = False) -> Network | None:
        """The whole network, or None if it does not fit inputs with these pixels.

        Kernels and finite networks share the code that writes out a repeated branch. With
        `written_out`, that is done again here.
        """
        own = _written_out(self.table) if written_out else [self.table]
        given = [*self.before, *own, *self.after]
        if self.readout:
            given.append(next(tables(self.readout, len(pixels))))

        layers = []
        for table in [*given, _FINAL]:
            layers += from_tables([_on_pixels(table, pixels)])
            after = pixels_after(layers[-1:], pixels)
            if after is None:
                return None
            pixels = after
        return Network(*layers)


def declared(name: str) -> dict[str, trials.Values]:
    """The values to try for each key of a type."""
    return LAYER_TYPES[name].trials_of(name)


def tried_keys(name: str) -> list[str]:
    """Those that its generated claim sets. The others have claims that are written by hand."""

    def is_tried(values: trials.Values | None) -> bool:
        if isinstance(values, trials.Switch):
            return not values.written_by_hand
        return not isinstance(values, trials.SharedName)

    return [key for key in keys_of(name) if is_tried(LAYER_TYPES[name].trials.keys.get(key))]


def axes_of(name: str) -> Sequence[int]:
    """The numbers of pixel axes that the type of layer can act on."""
    kind = LAYER_TYPES[name]
    needs_pixels = kind.trials.have_pixels
    if not needs_pixels and not kind.nested_keys and not kind.is_activation:
        required = [key for key, is_required in keys_of(name).items() if is_required]
        values = {key: _tried(kind.trials.keys[key], {}, axes=1) for key in required}
        layer = kind.from_keys(name, values)
        if layer.pixel_axes is not None:
            return [layer.pixel_axes]
        needs_pixels = layer.needs_pixels
    return AXES[1:] if needs_pixels else AXES


def readouts_after(name: str, axes: int) -> Sequence[str | None]:
    """The readouts to try after the layer. None is for a network that needs no other."""
    if axes and not LAYER_TYPES[name].is_readout:
        return READOUTS
    return [None]


def one_readout(name: str, axes: int) -> str | None:
    """For a case that needs only one. Each serves on some number of pixel axes."""
    readouts = readouts_after(name, axes)
    return readouts[axes % len(readouts)]


def tables(name: str, axes: int, branches: Branches = ()) -> Iterator[Table]:
    """For each padding or other choice: the layer with its required keys alone, and with all.

    Switches stay at their defaults. A layer that holds others is given these `branches`.
    """
    keys = declared(name)
    choices = {key: each.values for key, each in keys.items() if isinstance(each, trials.EachOf)}
    inner = _inner(name, branches)
    full = dict(inner)
    for key, values in keys.items():
        left_out = trials.EachOf | trials.Switch | trials.OneBranch | trials.ManyBranches
        if isinstance(values, trials.PerBranch):
            full[key] = list(_PER_BRANCH[: len(branches)])
        elif not isinstance(values, left_out | trials.SharedName):
            full[key] = _tried(values, full, axes)
    plain = {key: value for key, value in full.items() if keys_of(name)[key] or key in inner}

    for chosen in itertools.product(*choices.values()):
        named = dict(zip(choices, chosen, strict=True))
        yield {"type": name, **plain, **named}
        if full != plain:
            yield {"type": name, **full, **named}


def switched(name: str, axes: int, branches: Branches = ()) -> Iterator[tuple[str, Table]]:
    """Each switch, and the layer with it set: with all its other keys, and the first padding."""
    fullest = max(tables(name, axes, branches), key=len)
    for key, values in declared(name).items():
        if isinstance(values, trials.Switch) and not values.written_by_hand:
            yield key, fullest | {key: values.tried}


def mistakes(table: Table) -> Iterator[tuple[str, Table]]:
    """The table with each of its options ignored in turn."""
    for key, values in declared(table["type"]).items():
        if isinstance(values, trials.EachOf):
            for other in values.values:
                if other != table[key]:
                    yield f"{key} {other} for {table[key]}", table | {key: other}
        elif key in table and not keys_of(table["type"])[key]:
            yield f"{key} ignored", without(table, key)


def without(table: Table, key: str) -> Table:
    """The table with one key at its default."""
    return {each: value for each, value in table.items() if each != key}


def inputs_for(network: Network, x: Array) -> Array:
    """`x`, or graphs with those features if the network needs them."""
    if not any(layer.needs_graphs for layer in every_layer(network)):
        return x
    return as_object_array([Graph(one, _adjacency(len(one), n)) for n, one in enumerate(x)])


def _adjacency(nodes: int, number: int) -> Array:
    """Directed and weighted, with a loop, and a last node that is read but reads none."""
    weights = np.maximum(np.cos((number + np.arange(nodes**2)) ** 2), 0).reshape(nodes, nodes)
    weights[0, [0, -1]] = 0.5, 2
    weights[-1] = 0
    return np.asarray(weights)


def stem(axes: int) -> Table:
    """A first layer with weights, which mixes neighbouring pixels if there are any."""
    scales = {"weight_var": 0.8, "bias_var": 0.1}
    if not axes:
        return {"type": "dense", **scales}
    return {"type": "conv", "filter": [2, 1][:axes], **scales}


def _tried(values: trials.Values, earlier: Table, axes: int) -> Any:
    """The value for one key, given those of the `earlier` keys."""
    match values:
        case trials.Between() | trials.Among() | trials.Switch():
            return values.tried
        case trials.EachOf():
            return values.values[0]
        case trials.PerAxis():
            return values.tried[axes - 1]
        case trials.FractionsOf(key):
            shares = np.arange(1, math.prod(earlier[key]) + 1).reshape(earlier[key])
            return (shares / shares.sum()).tolist()
        case trials.PerPixel():
            return _PER_PIXEL
    raise AssertionError(f"{values} depends on the branches")


def _inner(name: str, branches: Branches) -> Table:
    """The keys that hold these branches."""
    inner: Table = {}
    remaining = iter(branches)
    for key, values in declared(name).items():
        if isinstance(values, trials.ManyBranches):
            inner[key] = list(remaining)
        elif isinstance(values, trials.OneBranch) and (branch := next(remaining)):
            inner[key] = branch
    return inner


def _on_pixels(table: Table, pixels: Pixels) -> Table:
    """Unequal numbers, one of them negative, so that no two pixels can change places unseen."""
    count = math.prod(pixels)
    numbers = (np.linspace(1, -0.2, count).reshape(pixels) / count).tolist()
    return {key: numbers if value is _PER_PIXEL else value for key, value in table.items()}


def _written_out(table: Table) -> list[Table]:
    for key, values in declared(table["type"]).items():
        if isinstance(values, trials.OneBranch) and values.repeated_by:
            return list(table[key]) * int(table[values.repeated_by])
    return [table]


def _outline(table: Table, *, with_keys: bool = False) -> str:
    """Such as conv(padding=same, filter), or sum([], [activation, dense])."""
    parts = []
    for key, values in declared(table["type"]).items():
        if key not in table:
            continue
        if isinstance(values, trials.OneBranch | trials.ManyBranches):
            branches = table[key] if isinstance(values, trials.ManyBranches) else [table[key]]
            parts += [f"[{', '.join(map(_outline, branch))}]" for branch in branches]
        elif with_keys and isinstance(values, trials.EachOf | trials.Switch):
            parts.append(f"{key}={table[key]}")
        elif with_keys:
            parts.append(key)
    return f"{table['type']}({', '.join(parts)})" if parts else str(table["type"])

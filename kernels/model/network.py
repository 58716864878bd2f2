"""A network: layers in an order that has a Gaussian limit, and the inputs that it accepts.

Sizes are compared here but never worked out. Kernels and finite networks each do their own
padding and stride arithmetic, so that they cannot share a mistake in it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.model import latex
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layer_order import Labelled, check_order, pixel_axes, walk
from widelimit.kernels.model.layer_tables import from_tables, known_keys, to_table, type_name
from widelimit.kernels.support.errors import InputError, by, shown, shown_for_a_number

FORMAT = 1


@dataclass(frozen=True, init=False)
class Network:
    """Layers applied in order to inputs of shape (count, *pixels, channels).

    >>> from widelimit import Activation, Dense
    >>> net = Network(Dense(weight_var=2), Activation("relu"), Dense())
    >>> Network.from_dict(net.to_dict()) == net
    True
    """

    layers: tuple[nn.Layer, ...]
    _unrolled: tuple[Labelled, ...] = field(repr=False, compare=False)

    def __init__(self, *layers: nn.Layer) -> None:
        nn.count_layers(layers)
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "_unrolled", tuple(_unroll(layers)))
        check_order(self._unrolled)

    def __repr__(self) -> str:
        return "Network(\n" + "".join(f"    {layer!r},\n" for layer in self.layers) + ")"

    def _repr_latex_(self) -> str:
        return latex.table(self.layers)

    @classmethod
    def from_dict(cls, model: Mapping[str, Any]) -> "Network":
        """The network that a parsed model file describes."""
        if not isinstance(model, Mapping):
            raise InputError(f"a model must be a table with the key 'layers'; got {shown(model)}")
        version = model.get("format", FORMAT)
        if version == FORMAT:  # a later format may have other keys: name the format, not a key
            model = known_keys(model, ["format", "layers"])
            version = model.get("format", FORMAT)
        if version != FORMAT or isinstance(version, bool):
            raise InputError(
                f"format is {shown_for_a_number(version)}; this release reads only "
                f"format = {FORMAT}"
            )
        if "layers" not in model:
            raise InputError("the key 'layers' is missing")
        return cls(*from_tables(model["layers"]))

    def to_dict(self) -> dict[str, Any]:
        """The model file's contents, ready for `json.dump`."""
        return {"format": FORMAT, "layers": [to_table(layer) for layer in self.layers]}


def unrolled(network: Network) -> tuple[Labelled, ...]:
    """The layers with every repeat written out."""
    if not isinstance(network, Network):
        raise InputError(
            f"net must be a Network, from Network(...) or load_model(path); got {shown(network)}"
        )
    return network._unrolled


def every_layer(network: Network) -> list[nn.Primitive]:
    """The layers in the order in which they run, those inside residuals too."""
    return [labelled.layer for labelled in walk(unrolled(network))]


def require_numbers(network: Network) -> None:
    for label, layer, _ in walk(unrolled(network)):
        for name, value in vars(layer).items():
            if isinstance(value, sp.Expr):
                raise InputError(
                    f"{label}: {name} is the symbol {value}. Only symbolic_kernel takes symbols"
                )


def check_input_shape(network: Network, shape: Sequence[int], name: str) -> None:
    """Refuse inputs that have the wrong number of axes for the network."""
    axes = len(shape) - 2
    given = f"{name} has shape {tuple(shape)}, which as (count, *pixels, channels) has {axes}"
    for label, layer, _ in walk(unrolled(network)):
        needed = pixel_axes(layer)
        if needed is not None and needed != axes:
            hint = f". If it has no channel axis, add one: {name}[..., None]"
            hint += f". If it is a single input: {name}[None]"
            raise InputError(
                f"{label} needs {needed} pixel axes, but {given}{hint * (axes == needed - 1)}"
            )
        if isinstance(layer, nn.GlobalAvgPool) and not axes:
            raise InputError(f"{label} needs pixel axes, but {given}")
        if isinstance(layer, nn.Readout):
            return
    if axes:
        raise InputError(
            f"the network has no readout, so it takes no pixel axes, but {given}. Add flatten, "
            "global_avg_pool, pixel or project, or reshape the input to (count, features)"
        )


def check_fits(label: str, layer: nn.Primitive, pixels: tuple[int, ...]) -> None:
    """Refuse a layer that cannot act on the `pixels` that reach it."""
    if isinstance(layer, nn.Filtered | nn.Pool):
        what = "window" if isinstance(layer, nn.Pool) else "filter"
        if layer.padding == "valid" and any(np.greater(layer.extent, pixels)):
            dilated = isinstance(layer, nn.Filtered) and layer.extent != layer.filter
            raise InputError(
                f"{label}: its {by(layer.extent)} {'dilated ' * dilated}{what} is larger than its "
                f"{by(pixels)} input, and valid padding adds nothing. Use a smaller {what}, same "
                "padding or larger inputs, and check that channels come last"
            )
    elif isinstance(layer, nn.Pixel):
        if any(np.greater_equal(layer.index, pixels)):
            raise InputError(
                f"{label}: index {list(layer.index)} lies outside its {by(pixels)} input; "
                "pixels are counted from 0"
            )
    elif isinstance(layer, nn.Project) and np.shape(layer.weights) != pixels:
        raise InputError(
            f"{label}: its weights are {by(np.shape(layer.weights))} but its input is "
            f"{by(pixels)}; give one weight for each pixel"
        )


def check_branches(label: str, pixels: tuple[int, ...], shortcut: tuple[int, ...]) -> None:
    if pixels != shortcut:
        raise InputError(
            f"{label}: its layers give {by(pixels)} pixels and its shortcut {by(shortcut)}. Use "
            "same padding, and give the shortcut the same stride"
        )


def _unroll(layers: Sequence[nn.Layer], within: str = "", passes: str = "") -> Iterator[Labelled]:
    for number, layer in enumerate(layers, 1):
        if isinstance(layer, nn.Repeat):
            for time in range(1, layer.times + 1):
                yield from _unroll(layer.layers, f"{within}{number}.", f"{passes}, pass {time}")
            continue
        inner = {}
        if isinstance(layer, nn.Residual):
            inner = {"": layer.layers, "shortcut.": layer.shortcut}
        branches = (tuple(_unroll(v, f"{within}{number}.{k}", passes)) for k, v in inner.items())
        yield Labelled(f"layer {within}{number} ({type_name(layer)}{passes})", layer, (*branches,))

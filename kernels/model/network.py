"""A network: layers in an order that has a limit, and the inputs that it accepts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy as sp

from widelimit.kernels.model import latex, validity
from widelimit.kernels.model.layer_tables import from_tables, known_keys, to_table
from widelimit.kernels.model.layers.declaration import (
    Labelled,
    Layer,
    count_layers,
    walk,
    written_out,
)
from widelimit.kernels.model.primitives import Rows
from widelimit.kernels.model.program import Program
from widelimit.kernels.model.widths import relative_widths
from widelimit.kernels.support.errors import InputError, shown, shown_for_a_number

FORMAT = 1


@dataclass(frozen=True, init=False)
class Network:
    """Layers applied in order to inputs of shape (count, *pixels, channels).

    An order that has no limit at infinite width is refused, with the layer at fault. One that has
    a limit but no formula is valid: `nngp` refuses it, and `monte_carlo` estimates it.

    Args:
        *layers: Each layer as an argument of its own. A network on pixels needs a readout.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(weight_var=2), Activation("relu"), Dense())
        >>> Network.from_dict(net.to_dict()) == net
        True
    """

    layers: tuple[Layer, ...]
    _unrolled: tuple[Labelled, ...] = field(repr=False, compare=False)
    _program: Program = field(repr=False, compare=False)

    def __init__(self, *layers: Layer) -> None:
        count_layers(layers)
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "_unrolled", tuple(written_out(layers)))
        object.__setattr__(self, "_program", Program(self._unrolled))
        validity.check(self._program)
        relative_widths(self._program)  # refuses branches whose channels cannot match

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the layers are pickled, since a deep program is too long a chain for pickle."""
        return type(self), self.layers

    def __repr__(self) -> str:
        return "Network(\n" + "".join(f"    {layer!r},\n" for layer in self.layers) + ")"

    def _repr_latex_(self) -> str:
        return latex.table(self.layers)

    @classmethod
    def from_dict(cls, model: Mapping[str, Any]) -> "Network":
        """The network that a parsed model file describes.

        Args:
            model: {"layers": [...]}, with a dict for each layer, as `to_dict` gives it.
        """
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


def program_of(network: Network) -> Program:
    """The primitives that the layers build. Finite networks never look at them."""
    unrolled(network)  # refuses what is no network
    return network._program


def keeps_pixels(network: Network) -> bool:
    """Whether its kernel has a row for each pixel of each input."""
    return any(isinstance(value, Rows) for value in program_of(network).values)


def with_layers_changed(network: Network, change: Callable[[Layer], Layer]) -> Network:
    """The network with `change` applied to every layer, after those inside that layer."""

    def changed(layer: Layer) -> Layer:
        inner = [[*map(changed, layers)] for layers in layer.inner.values()]
        return change(layer.with_inner(inner))

    return Network(*map(changed, network.layers))


def every_layer(network: Network) -> list[Layer]:
    """The layers in the order in which they run, those inside branches too."""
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
        needed = layer.pixel_axes
        if needed is not None and needed != axes:
            hint = ""
            if axes == needed - 1:
                hint = (
                    f". If it has no channel axis, add one: {name}[..., None]. If it is a single "
                    f"input: {name}[None]"
                )
            raise InputError(f"{label} needs {needed} pixel axes, but {given}{hint}")
        if layer.needs_pixels and not axes:
            raise InputError(f"{label} needs pixel axes, but {given}")
    if axes and not any(layer.is_readout for layer in every_layer(network)):
        raise InputError(
            f"the network has no readout, so it takes no pixel axes, but {given}. Add "
            f"{validity.READOUTS}, or reshape the input to (count, features)"
        )

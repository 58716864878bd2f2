"""A network: layers in an order that has a limit, and the inputs that it accepts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from widelimit.kernels.model import latex, parameters, validity
from widelimit.kernels.model.layer_tables import from_tables, known_keys, parameter_values, to_table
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
from widelimit.kernels.support.errors import InputError, blamed_on, shown, shown_for_a_number

FORMAT = 1


@dataclass(frozen=True, init=False)
class Network:
    """Layers applied in order to inputs of shape (count, *pixels, channels).

    An order that has no limit at infinite width is refused, with the layer at fault. One that has
    a limit but no formula is valid: `nngp` refuses it, and `monte_carlo` estimates it.

    Args:
        *layers: Each layer as an argument of its own. A network on pixels needs a readout.

    Attributes:
        layers: Those layers. If the network has `values`, they are in place of its symbols here.
        parameters: The names of its symbols, sorted.
        values: The value of each parameter, if a model file gave them. The network then serves
            as it is wherever numbers are needed. Otherwise this is empty.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(weight_var=2), Activation("relu"), Dense())
        >>> Network.from_dict(net.to_dict()) == net
        True
    """

    layers: tuple[Layer, ...]
    parameters: tuple[str, ...] = field(compare=False)
    values: Mapping[str, float]
    _with_symbols: "Network | None" = field(repr=False, compare=False)  # if it has values
    _by_name: tuple[Layer, ...] = field(repr=False)  # its layers, as a model file would give them
    _unrolled: tuple[Labelled, ...] = field(repr=False, compare=False)
    _program: Program = field(repr=False, compare=False)

    def __init__(self, *layers: Layer) -> None:
        count_layers(layers)
        self._store(layers=layers, _unrolled=tuple(written_out(layers)))
        self._store(parameters=_names(layers), _program=Program(self._unrolled))
        self._store(values=parameters.Values({}), _with_symbols=None, _by_name=())
        validity.check(self._program)
        relative_widths(self._program)  # refuses branches whose channels cannot match

    def _store(self, **fields: object) -> None:
        """Set fields of the frozen network, while it is being made."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the layers are pickled, since a deep program is too long a chain for pickle."""
        if self.values:
            return with_values, (self._with_symbols, dict(self.values))
        return type(self), self.layers

    def __repr__(self) -> str:
        lines = "".join(f"    {layer!r},\n" for layer in self.layers)
        at = f"  # at {parameters.stated(self.values)}" if self.values else ""
        return f"Network(\n{lines}){at}"

    def _repr_latex_(self) -> str:
        return latex.table(self.layers)

    def bind(self, /, **values: float) -> "Network":
        """The network with numbers in place of some of its parameters, or of them all.

        A new value compiles nothing again.

        Args:
            **values: A finite number for each name. The parameters that are left out remain,
                with their `values` if they have any.

        Raises:
            InputError: If a name is not a parameter, or a value is outside the range of a layer
                or against what was assumed of its symbol.

        Examples:
            >>> import sympy
            >>> from widelimit import Dense
            >>> w, b = sympy.symbols("w b", positive=True)
            >>> net = Network(Dense(weight_var=w**2, bias_var=b))
            >>> net.parameters, net.bind(w=3).parameters
            (('b', 'w'), ('b',))
            >>> net.bind(w=3, b=0.5).layers
            (Dense(weight_var=9.0, bias_var=0.5),)
        """
        given = parameters.checked(values, self.parameters)
        bound = _bound(with_symbols(self), given)
        if not self.values:
            return bound
        return with_values(bound, {name: self.values[name] for name in bound.parameters})

    @classmethod
    def from_dict(cls, model: Mapping[str, Any]) -> "Network":
        """The network that a parsed model file describes.

        Args:
            model: {"layers": [...]}, with a dict for each layer, as `to_dict` gives it. It may
                also have {"parameters": {name: value}}.
        """
        if not isinstance(model, Mapping):
            raise InputError(f"a model must be a table with the key 'layers'; got {shown(model)}")
        version = model.get("format", FORMAT)
        if version == FORMAT:  # a later format may have other keys: name the format, not a key
            model = known_keys(model, ["format", "parameters", "layers"])
            version = model.get("format", FORMAT)
        if version != FORMAT or isinstance(version, bool):
            raise InputError(
                f"format is {shown_for_a_number(version)}; this release reads only "
                f"format = {FORMAT}"
            )
        if "layers" not in model:
            raise InputError("the key 'layers' is missing")
        values = parameter_values(model.get("parameters", {}))
        network = cls(*from_tables(model["layers"], values))
        if unused := sorted(values.keys() - network.parameters):
            raise InputError(
                f"no layer depends on {parameters.listed(unused)}, of [parameters]. Remove it, or "
                f'use it as text, as in weight_var = "{unused[0]}"'
            )
        return with_values(network, values)

    def to_dict(self) -> dict[str, Any]:
        """The model file's contents, ready for `json.dump`."""
        require_numbers(self)
        tables = [to_table(layer) for layer in with_symbols(self).layers]
        if not self.values:
            return {"format": FORMAT, "layers": tables}
        parameter_values(self.values)  # refuses what a file could not hold
        return {"format": FORMAT, "parameters": dict(self.values), "layers": tables}


def with_symbols(network: Network) -> Network:
    """The form whose layers hold the symbols: the network itself, unless it has `values`."""
    unrolled(network)  # refuses what is no network
    return network._with_symbols or network


def with_values(network: Network, values: Mapping[Any, Any]) -> Network:
    """The network at these values, and with its parameters still, as a model file gives it.

    A parameter that is left out must have a value already.
    """
    general = with_symbols(network)
    values = {**network.values, **parameters.checked(values, network.parameters)}
    if missing := [name for name in network.parameters if name not in values]:
        raise InputError(f"no value is given for {parameters.listed(missing)}")
    if not values:
        return network
    found = _bound(general, values)
    by_name = _changed(general.layers, lambda layer, _: layer.with_expressions(parameters.by_name))
    found._store(parameters=general.parameters, values=parameters.Values(values))
    found._store(_with_symbols=general, _by_name=by_name)
    return found


def without_parameters(network: Network) -> Network:
    """The network at its `values`, as if it had been written with those numbers."""
    require_numbers(network)
    return Network(*network.layers) if network.values else network


def _bound(network: Network, values: Mapping[str, float]) -> Network:
    def bound(layer: Layer, label: str) -> Layer:
        own = {name: values[name] for name in _names([layer], inner=False) if name in values}
        if not own:
            return layer
        with blamed_on(f"{label}, at {parameters.stated(own)}"):
            return layer.bound(own)

    return Network(*_changed(network.layers, bound))


def _names(layers: Iterable[Layer], *, inner: bool = True) -> tuple[str, ...]:
    """Of the layers' parameters, sorted."""
    found: set[str] = set()
    for layer in layers:
        found.update(symbol.name for symbol in layer.symbols)
        if inner:
            found.update(*map(_names, layer.inner.values()))
    return tuple(sorted(found))


def _changed(
    layers: Sequence[Layer], change: Callable[[Layer, str], Layer], within: str = ""
) -> tuple[Layer, ...]:
    """`change` takes each layer, after those inside it, and what messages call it."""
    found = []
    for number, layer in enumerate(layers, 1):
        place = f"{within}{number}"
        inner = [_changed(held, change, f"{place}.{key}") for key, held in layer.inner.items()]
        found.append(change(layer.with_inner(inner), f"layer {place} ({layer.type_name})"))
    return tuple(found)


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
    return Network(*_changed(network.layers, lambda layer, _: change(layer)))


def every_layer(network: Network) -> list[Layer]:
    """The layers in the order in which they run, those inside branches too."""
    return [labelled.layer for labelled in walk(unrolled(network))]


def require_numbers(network: Network) -> None:
    """Refuse a network with a parameter that has no value."""
    layers = unrolled(network)
    if network.values or not network.parameters:
        return
    label, layer, _ = next(labelled for labelled in walk(layers) if labelled.layer.symbols)
    arguments = parameters.listed([f"{name}=..." for name in network.parameters])
    raise InputError(
        f"{label} has the symbol {_names([layer])[0]}, but numbers are needed here. Give them "
        f"with net.bind({arguments})"
    )


def refuse_if_for_graphs(network: Network, name: str) -> None:
    """For inputs that are no graphs."""
    for label, layer, _ in walk(unrolled(network)):
        if layer.needs_graphs:
            raise InputError(
                f"{label} needs graphs, but {name} has no adjacency. Give a list of "
                "widelimit.Graph(features, adjacency)"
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

"""What a layer must declare, and the register of those that have.

A layer is a frozen dataclass whose fields are its keys in a model file. Its `build` gives its
meaning at infinite width. Its meaning at finite width is stated apart, in `limits/`. Its
`trials` say how to test the one against the other.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import sympy as sp

from widelimit.kernels.model.layers.arguments import MAX_LAYERS
from widelimit.kernels.model.layers.latex_settings import shown_settings
from widelimit.kernels.model.layers.trials import Trials, Values
from widelimit.kernels.model.parameters import require_assumptions, substituted
from widelimit.kernels.model.primitives import Value
from widelimit.kernels.support.errors import InputError, shown, whole_number

# For a field's metadata. A store is keyed by a hash of its model file, so a key that a layer gains
# after its release is written only where it differs from its default.
OMITTED_AT_DEFAULT = {"omitted_at_default": True}

LAYER_TYPES: "dict[str, type[Layer]]" = {}  # by their `type` in a model file

_Declared = TypeVar("_Declared", bound="type[Layer]")


def register(*type_names: str) -> Callable[[_Declared], _Declared]:
    """Give a layer its `type` in model files. If it has several, the last is its usual one."""

    def registered(kind: _Declared) -> _Declared:
        LAYER_TYPES.update(dict.fromkeys(type_names, kind))
        kind._type_name = type_names[-1]
        return kind

    return registered


class Labelled(NamedTuple):
    """A layer, what messages call it, and its branches with repeats written out."""

    label: str
    layer: "Layer"
    branches: "tuple[tuple[Labelled, ...], ...]" = ()


class Site(NamedTuple):
    """Where a layer stands in a program: the value that reaches it, and what its branches give."""

    label: str
    source: Value
    ends: tuple[Value, ...] = ()


class StandIn(NamedTuple):
    """A layer to use in place of another, and a few `words` that report the swap."""

    layer: "Layer"
    words: str


class Layer(abc.ABC):
    """The base of every layer."""

    _type_name: ClassVar[str]
    has_weights: ClassVar[bool] = False
    is_activation: ClassVar[bool] = False
    is_readout: ClassVar[bool] = False  # it leaves no pixel axes for the layers after it
    # Keys that hold layers: a list of them at depth 1, and a list of such lists at depth 2.
    nested_keys: ClassVar[Mapping[str, int]] = {}
    symbolic_keys: ClassVar[tuple[str, ...]] = ()  # numbers that may be expressions in parameters
    trials: ClassVar[Trials] = Trials()  # for its Hypothesis strategy and its claim

    @abc.abstractmethod
    def build(self, site: Site) -> Value:
        """The layer's output, as primitives of the values at its site."""

    @property
    def type_name(self) -> str:
        """Its `type` in a model file."""
        return self._type_name

    @property
    def pixel_axes(self) -> int | None:
        """How many pixel axes it needs, or None if it does not say."""
        return None

    @property
    def needs_pixels(self) -> bool:
        return self.pixel_axes is not None

    @property
    def needs_graphs(self) -> bool:
        """Whether each input must be a `Graph`."""
        return False

    @property
    def couples_inputs(self) -> bool:
        """Whether its output for one input depends on the other inputs that are given with it."""
        return False

    @property
    def tied_to(self) -> str | None:
        """The name under which it shares its weights with other layers, if it does."""
        return None

    def with_tie(self, name: str) -> "Layer":
        """The layer with its weights shared under that name, if it has any of its own."""
        return self

    def check_fits(self, label: str, pixels: tuple[int, ...]) -> None:  # noqa: B027
        """Refuse the `pixels` that reach the layer, if it cannot act on them."""

    def check_branches(self, label: str, pixels: Sequence[tuple[int, ...]]) -> None:  # noqa: B027
        """Refuse the `pixels` that its branches give, if it cannot join them."""

    @property
    def inner(self) -> "Mapping[str, tuple[Layer, ...]]":
        """The lists of layers that it holds, each under the prefix of their numbers in messages."""
        return {}

    def with_inner(self, inner: "Sequence[Sequence[Layer]]") -> Self:
        """The layer with other lists of layers, in the order of `inner`."""
        return self

    @property
    def count(self) -> int:
        """How many layers it comes to, with repeats written out."""
        return 1

    @property
    def nesting(self) -> int:
        """How many layers deep it holds others."""
        return 0

    def written_out(self, number: str, passes: str) -> Iterator[Labelled]:
        """What runs in its place. `passes` names the passes of the repeats around it."""
        branches = tuple(
            tuple(written_out(layers, f"{number}.{prefix}", passes))
            for prefix, layers in self.inner.items()
        )
        yield Labelled(f"layer {number} ({self.type_name}{passes})", self, branches)

    @classmethod
    def keys(cls, type_name: str) -> dict[str, bool]:
        """The keys of its table in a model file, each with whether it is required."""
        fields = sorted(_fields(cls), key=lambda field: bool(field.kw_only))
        return {field.name: field.default is dataclasses.MISSING for field in fields}

    @classmethod
    def trials_of(cls, type_name: str) -> dict[str, Values]:
        """The values to try for each of its keys. None may lack them, and so go unchecked."""
        keys = cls.keys(type_name)
        for key in keys:
            if key not in cls.trials.keys:
                raise LookupError(f"the key '{key}' has no trial value in {cls.__name__}.trials")
        return {key: cls.trials.keys[key] for key in keys}

    @classmethod
    def from_keys(cls, type_name: str, values: dict[str, Any]) -> Self:
        """The layer that a table describes, once the layers in it have been read."""
        return cls(**values)

    def settings(self) -> dict[str, Any]:
        """The value of each key that a model file states."""
        values = {key: getattr(self, key) for key in self.keys(self.type_name)}
        return {
            key: value
            for key, value in values.items()
            if value is not None and key not in self._omitted_keys()
        }

    @property
    def symbols(self) -> frozenset[sp.Symbol]:
        """Its own parameters, without those of the layers that it holds."""
        return frozenset().union(*(expr.free_symbols for expr in self._expressions().values()))

    def with_expressions(self, change: Callable[[sp.Expr], Any]) -> Self:
        """The layer with `change` applied to each key that is an expression in symbols."""
        changed = {key: change(expr) for key, expr in self._expressions().items()}
        return self.from_keys(self.type_name, self.settings() | changed) if changed else self

    def bound(self, values: Mapping[str, float]) -> Self:
        """The layer with these values in place of its own parameters of those names."""
        require_assumptions(self.symbols, values)
        return self.with_expressions(lambda expr: substituted(expr, values))

    def _expressions(self) -> dict[str, sp.Expr]:
        values = {key: getattr(self, key) for key in self.symbolic_keys}
        return {key: value for key, value in values.items() if isinstance(value, sp.Expr)}

    def latex_settings(self) -> list[str]:
        """Its keys, as a notebook's table shows them."""
        own = {key: value for key, value in self.settings().items() if key not in self.nested_keys}
        return list(shown_settings(own))

    # Its relatives, which `verify` tries where a claim is about another kind of network. A layer
    # that names none is left as it is, and the claim does not apply if the layer is in its way.

    def with_padding(self, padding: str) -> "Layer":
        """The layer with that padding, if it has any."""
        return self

    def with_weight_sharing(self, shared: bool) -> "Layer":
        """The layer with one filter for all its pixels, or else with one for each pixel."""
        return self

    def as_filter(self, axes: int) -> "Layer":
        """The same map as a filter over so many pixel axes, if it acts on each pixel alone."""
        return self

    def resized(self, old: Sequence[int], new: Sequence[int]) -> "Layer":
        """The layer for an image of `new` pixels, if its keys suit only one of `old` pixels."""
        return self

    def unpooled(self) -> StandIn | None:
        """A layer that gives as many pixels, but never adds two pixels of one channel."""
        return None

    def equivariant(self) -> StandIn | None:
        """A layer that commutes with circular shifts, if padding alone cannot make this one."""
        return None

    def _omitted_keys(self) -> set[str]:
        return {
            field.name
            for field in _fields(self)
            if field.metadata.get("omitted_at_default")
            and getattr(self, field.name) == field.default
        }

    def _store(self, **values: object) -> None:
        """Set fields of the frozen layer, while it is being made."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        names = [field.name for field in _fields(self) if field.name not in self._omitted_keys()]
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__qualname__}({arguments})"


def _fields(layer: Any) -> list[dataclasses.Field[Any]]:
    """Those that are seldom set come last."""
    fields = [field for field in dataclasses.fields(layer) if field.repr]
    return sorted(fields, key=lambda field: "omitted_at_default" in field.metadata)


def written_out(layers: Sequence[Layer], within: str = "", passes: str = "") -> Iterator[Labelled]:
    """The layers with every repeat written out. `within` numbers the layers around them."""
    for number, layer in enumerate(layers, 1):
        yield from layer.written_out(f"{within}{number}", passes)


def walk(layers: Sequence[Labelled]) -> Iterator[Labelled]:
    """The layers in the order in which they run: a join comes after its branches."""
    for labelled in layers:
        for branch in labelled.branches:
            yield from walk(branch)
        yield labelled


def count_layers(layers: Sequence[object], times: int = 1) -> int:
    """The number of layers with repeats written out, refused past the limit before writing any."""
    if not layers:
        raise InputError("there are no layers; give at least one")
    count = 0
    for layer in layers:
        if not isinstance(layer, Layer):
            raise InputError(
                f"{shown(layer)} is not a layer; pass each layer as an argument of its own, "
                "as in Network(Flatten(), Dense())"
            )
        count += layer.count
    return within_layer_limit(times * count)


def within_layer_limit(count: int) -> int:
    return whole_number("the number of layers, with repeats written out,", count, most=MAX_LAYERS)

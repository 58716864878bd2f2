"""Layers that hold other layers: repeats, and joins of branches.

A *branch* is a list of layers that acts on the join's input. An empty one passes that input on.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from widelimit.kernels.model.layers import arguments
from widelimit.kernels.model.layers.declaration import (
    OMITTED_AT_DEFAULT,
    Labelled,
    Layer,
    Site,
    count_layers,
    register,
    within_layer_limit,
    written_out,
)
from widelimit.kernels.model.layers.trials import (
    Among,
    ManyBranches,
    OneBranch,
    PerBranch,
    Switch,
    Trials,
)
from widelimit.kernels.model.primitives import Blocks, Combination, Multiplied, Value
from widelimit.kernels.support.errors import InputError, by, shown, whole_number

__all__ = ["Concat", "Product", "Repeat", "Residual", "Sum"]

Branch: TypeAlias = Layer | Sequence[Layer]

_SHARES = 1e-6, 1e6


@dataclass(frozen=True, init=False, repr=False)
class Container(Layer):
    """Its size is stored, so that a huge network is refused before it is written out."""

    _count: int = field(init=False, repr=False, compare=False)
    _nesting: int = field(init=False, repr=False, compare=False)

    def _measure(self, count: int) -> None:
        within = (layer.nesting for layers in self.inner.values() for layer in layers)
        nesting = 1 + max(within, default=0)
        whole_number("the nesting of repeats and branches", nesting, most=arguments.MAX_NESTING)
        self._store(_count=within_layer_limit(count), _nesting=nesting)

    @property
    def count(self) -> int:
        return self._count

    @property
    def nesting(self) -> int:
        return self._nesting


@register("repeat")
@dataclass(frozen=True, init=False, repr=False)
class Repeat(Container):
    """The layers, several times over.

    Args:
        times: How many times.
        *layers: What is repeated.
        tied: Whether each pass uses the same weights. By default each has fresh ones.
    """

    nested_keys: ClassVar[Mapping[str, int]] = {"layers": 1}
    trials = Trials(
        {
            "times": Among((1, 2), tried=2),
            "layers": OneBranch(repeated_by="times"),
            "tied": Switch(True, only_by_name=True, written_by_hand=True),
        },
        exhaustive=True,
    )

    times: int
    layers: tuple[Layer, ...]
    tied: bool = field(default=False, metadata=OMITTED_AT_DEFAULT)

    def __init__(self, times: int, *layers: Layer, tied: bool = False) -> None:
        times = whole_number("times", times, most=arguments.MAX_LAYERS)
        count = count_layers(layers, times)
        self._store(times=times, layers=layers, tied=arguments.flag("tied", tied))
        self._measure(count)

    def written_out(self, number: str, passes: str) -> Iterator[Labelled]:
        first: Sequence[Labelled] = ()
        for time in range(1, self.times + 1):
            one_pass = tuple(written_out(self.layers, f"{number}.", f"{passes}, pass {time}"))
            if self.tied:
                first = first or _with_ties(one_pass)
                one_pass = _with_layers_of(first, one_pass)
            yield from one_pass

    def build(self, site: Site) -> Value:
        raise AssertionError("a repeat is written out before its layers are built")

    @property
    def inner(self) -> Mapping[str, tuple[Layer, ...]]:
        return {"": self.layers}

    def with_inner(self, inner: Sequence[Sequence[Layer]]) -> Self:
        return type(self)(self.times, *inner[0], tied=self.tied)

    @classmethod
    def from_keys(cls, type_name: str, values: dict[str, Any]) -> Self:
        return cls(values["times"], *values["layers"], tied=values.get("tied", False))

    def latex_settings(self) -> list[str]:
        times = rf"{self.times}\text{{ times}}"
        return [times, r"\text{tied}"] if self.tied else [times]

    def __repr__(self) -> str:
        tied = ", tied=True" if self.tied else ""
        return f"Repeat({self.times}, {', '.join(map(repr, self.layers))}{tied})"


def _with_ties(layers: Sequence[Labelled]) -> tuple[Labelled, ...]:
    """Each layer with weights is tied under its own label, unless it has a tie already."""
    return tuple(
        Labelled(label, layer.with_tie(layer.tied_to or label), tuple(map(_with_ties, branches)))
        for label, layer, branches in layers
    )


def _with_layers_of(first: Sequence[Labelled], later: Sequence[Labelled]) -> tuple[Labelled, ...]:
    """The layers of the first pass, under the labels of a later one."""
    return tuple(
        Labelled(own.label, layer, tuple(map(_with_layers_of, branches, own.branches)))
        for (_, layer, branches), own in zip(first, later, strict=True)
    )


@register("residual")
@dataclass(frozen=True, init=False, repr=False)
class Residual(Container):
    """z -> layers(z) + shortcut(z): a `Sum` of two branches.

    Args:
        *layers: The residual branch.
        shortcut: A layer or a list of them. By default it passes z on.
    """

    nested_keys: ClassVar[Mapping[str, int]] = {"layers": 1, "shortcut": 1}
    trials = Trials(
        {"layers": OneBranch(), "shortcut": OneBranch()}, follows="wide", exhaustive=True
    )

    layers: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = ()

    def __init__(self, *layers: Layer, shortcut: Branch = ()) -> None:
        other = tuple(shortcut) if isinstance(shortcut, Sequence) else (shortcut,)
        count_layers(layers)  # the shortcut may be empty, but they may not
        count = count_layers(layers + other)
        self._store(layers=layers, shortcut=other)
        self._measure(1 + count)

    def build(self, site: Site) -> Value:
        return Combination(site.label, site.ends, (1, 1))

    def check_branches(self, label: str, pixels: Sequence[tuple[int, ...]]) -> None:
        of_layers, of_shortcut = pixels
        if of_layers != of_shortcut:
            raise InputError(
                f"{label}: its layers give {by(of_layers)} pixels and its shortcut "
                f"{by(of_shortcut)}. Use same padding, and give the shortcut the same stride"
            )

    @property
    def inner(self) -> Mapping[str, tuple[Layer, ...]]:
        return {"": self.layers, "shortcut.": self.shortcut}

    def with_inner(self, inner: Sequence[Sequence[Layer]]) -> Self:
        layers, shortcut = inner
        return type(self)(*layers, shortcut=shortcut)

    @classmethod
    def from_keys(cls, type_name: str, values: dict[str, Any]) -> Self:
        return cls(*values["layers"], shortcut=values.get("shortcut", ()))

    def __repr__(self) -> str:
        shortcut = f", shortcut={list(self.shortcut)!r}" if self.shortcut else ""
        return f"Residual({', '.join(map(repr, self.layers))}{shortcut})"


@dataclass(frozen=True, init=False, repr=False)
class Join(Container):
    """What `Sum`, `Product` and `Concat` share."""

    nested_keys: ClassVar[Mapping[str, int]] = {"branches": 2}
    trials = Trials({"branches": ManyBranches()}, follows="wide")

    branches: tuple[tuple[Layer, ...], ...]

    def __init__(self, *branches: Branch) -> None:
        if len(branches) < 2:
            raise InputError(
                f"{self.type_name} needs two branches or more, each a list of layers, as in "
                f"{type(self).__name__}([], [Activation('relu'), Dense()]); got {len(branches)}"
            )
        whole_number("the number of branches", len(branches), most=arguments.MAX_LAYERS)
        self._store(branches=tuple(map(_branch, branches)))
        # Each identity counts too, so that the limit on layers also bounds the work.
        self._measure(1 + sum(count_layers(layers) if layers else 1 for layers in self.branches))

    def check_branches(self, label: str, pixels: Sequence[tuple[int, ...]]) -> None:
        for number, given in enumerate(pixels, 1):
            if given != pixels[0]:
                raise InputError(
                    f"{label}: branch {number} gives {by(given)} pixels and branch 1 gives "
                    f"{by(pixels[0])}. Use same padding and equal strides, or end a branch with "
                    "resize"
                )

    @property
    def inner(self) -> Mapping[str, tuple[Layer, ...]]:
        return {f"branch{number}.": layers for number, layers in enumerate(self.branches, 1)}

    def with_inner(self, inner: Sequence[Sequence[Layer]]) -> Self:
        return self.from_keys(self.type_name, self.settings() | {"branches": inner})

    @classmethod
    def from_keys(cls, type_name: str, values: dict[str, Any]) -> Self:
        others = {key: value for key, value in values.items() if key != "branches"}
        return cls(*values["branches"], **others)

    def __repr__(self) -> str:
        given = [repr(list(layers)) for layers in self.branches]
        given += [f"{key}={value!r}" for key, value in self.settings().items() if key != "branches"]
        return f"{type(self).__name__}({', '.join(given)})"


def _branch(layers: object) -> tuple[Layer, ...]:
    if isinstance(layers, Layer):
        return (layers,)
    if not isinstance(layers, list | tuple):
        raise InputError(f"a branch must be a list of layers, or []; got {shown(layers)}")
    return tuple(layers)


@register("sum")
@dataclass(frozen=True, init=False, repr=False)
class Sum(Join):
    """z -> the sum of the branches, so K -> the sum over all pairs of branches of their covariance.

    Branches that are correlated are summed as such: `Sum([], [])` multiplies K by 4.

    Args:
        *branches: Two or more lists of layers. `[]` passes z on.
    """

    def build(self, site: Site) -> Value:
        return Combination(site.label, site.ends, (1,) * len(site.ends))


@register("product")
@dataclass(frozen=True, init=False, repr=False)
class Product(Join):
    """z -> the product of the branches, unit by unit, so K -> the product of their kernels.

    That formula is for branches with weights of their own. Activations of one value, as in
    z sigmoid(z), are composed instead.

    Args:
        *branches: Two or more lists of layers. `[]` passes z on.
    """

    trials = Trials({"branches": ManyBranches(independent=True)}, keeps_gaussian=False)

    def build(self, site: Site) -> Value:
        return Multiplied(site.label, site.ends)


@register("concat")
@dataclass(frozen=True, init=False, repr=False)
class Concat(Join):
    """z -> the branches' channels, side by side, so K -> the mean of their kernels, by shares.

    Args:
        *branches: Two or more lists of layers. `[]` passes z on.
        shares: A positive number for each branch, in proportion to its channels. By default a
            layer with weights makes one width of channels, and `[]` keeps as many as came in.
    """

    trials = Join.trials.with_keys(shares=PerBranch())

    shares: tuple[float, ...] | None = None

    def __init__(self, *branches: Branch, shares: Sequence[float] | None = None) -> None:
        super().__init__(*branches)
        self._store(shares=None if shares is None else self._checked_shares(shares))

    def _checked_shares(self, shares: object) -> tuple[float, ...]:
        if isinstance(shares, np.ndarray):
            shares = shares.tolist()
        if not isinstance(shares, list | tuple) or len(shares) != len(self.branches):
            raise InputError(
                f"shares must be a list with a number for each of the {len(self.branches)} "
                f"branches; got {shown(shares)}"
            )
        return tuple(arguments.number("each of shares", share, *_SHARES) for share in shares)

    def build(self, site: Site) -> Value:
        return Blocks(site.label, site.ends, self.shares)

"""Draw the layers of a network, from what each registered type declares in its `trials`.

What is drawn has a formula, unless a layer without one is asked for: a layer is put only where its
`follows` allows.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from widelimit.kernels.model.layers import (
    LAYER_TYPES,
    Activation,
    Dense,
    Flatten,
    Layer,
    Repeat,
    Residual,
    Sum,
    trials,
)
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.errors import InputError
from widelimit.verify.engine.fitting_layers import Pixels, pixels_after

COMPOSITION = "composition"  # the extra that puts two activations in a row
TIES = ("tie", "tied")  # the keys that share weights: by name, and between a repeat's passes
LONGEST = (0, 9, 5, 3)  # side, by the number of pixel axes
_DEEPEST = 2  # layers inside layers

generators = st.integers(0, 2**32).map(np.random.default_rng)


@dataclass(frozen=True)
class Palette:
    """What may be drawn. All but `activations` and `narrowed` are types in a model file."""

    activations: Sequence[str]
    weighted: Sequence[str]
    readouts: Sequence[str]
    others: Sequence[str]
    switches: Sequence[str]  # the seldom keys that may be set, and COMPOSITION
    narrowed: Mapping[str, trials.Values]  # by key, in place of what the layers declare


class _Place(NamedTuple):
    """What reaches a layer, and how many layers hold it."""

    pixels: Pixels
    wide: bool = False
    gaussian: bool = False
    amplified: bool = False
    depth: int = 0


class _Chain:
    """Layers in a row, and the place that they lead to."""

    def __init__(self, place: _Place, *, keeps_pixels: bool = False) -> None:
        self.layers: list[Layer] = []
        self.place = place
        self.keeps_pixels = keeps_pixels

    def append(self, layer: Layer) -> None:
        self.layers.append(layer)
        self.place = _after(layer, self.place)


def _after(layer: Layer, place: _Place) -> _Place:
    pixels = pixels_after([layer], place.pixels)
    assert pixels is not None, "sizes are drawn to fit"
    if layer.has_weights:
        return place._replace(pixels=pixels, wide=True, gaussian=layer.trials.keeps_gaussian)
    ends = [
        functools.reduce(lambda at, each: _after(each, at), branch, place)
        for branch in layer.inner.values()
    ]
    ends = ends or [place]
    return place._replace(
        pixels=pixels,
        wide=all(end.wide for end in ends),
        amplified=layer.trials.amplifies or any(end.amplified for end in ends),
        gaussian=layer.trials.keeps_gaussian and all(end.gaussian for end in ends),
    )


class Drawer:
    """Draws one network for inputs with these `pixels`."""

    def __init__(self, draw: st.DrawFn, palette: Palette, pixels: Pixels) -> None:
        self._draw = draw
        self._palette = palette
        self._pixels = pixels
        # No layer makes an axis longer than this, so that kernels stay small.
        self._longest = max([*pixels, LONGEST[min(len(pixels), len(LONGEST) - 1)]])

    def network(self) -> Network:
        """One to three blocks, a readout, perhaps another block, and a dense layer."""
        chain = _Chain(_Place(self._pixels))
        for _ in range(self._draw(st.integers(1, 3))):
            self._block(chain)
        if self._pixels:
            self._add(chain, self._palette.readouts)
        if self._chance(1, 2):
            self._block(chain)
        self._add(chain, ["dense"])
        return Network(*chain.layers)

    def _chance(self, times: int, out_of: int) -> bool:
        """It shrinks to False."""
        return self._draw(st.integers(0, out_of - 1)) >= out_of - times

    def _block(self, chain: _Chain) -> None:
        self._weights(chain)
        self._perhaps_shared_weights(chain)
        self._perhaps_another(chain)
        self._perhaps_another(chain)
        if not self._chance(1, 5):
            self._activation(chain)
        self._perhaps_another(chain)

    def _weights(self, chain: _Chain) -> None:
        self._add(chain, self._palette.weighted if chain.place.pixels else ["dense"])

    def _activation(self, chain: _Chain) -> None:
        if not chain.place.gaussian:
            return
        names = self._palette.activations
        if chain.place.amplified:
            names = names[:1]
        follows_first_layer = len(chain.layers) == 1 and not chain.place.depth
        if COMPOSITION in self._palette.switches and follows_first_layer and self._chance(1, 3):
            # Always the same two, at small variances: a new function takes SymPy seconds.
            pair = [Activation(names[0]), Activation(names[-1])]
            if _is_valid([Dense(), *pair]):
                chain.append(pair[0])
                chain.append(pair[1])
                return
        chain.append(Activation(self._draw(st.sampled_from(names))))

    def _perhaps_shared_weights(self, chain: _Chain) -> None:
        """Weights that are used again, mostly where their uses meet, so that the tie matters."""
        keys = [key for key in TIES if key in self._palette.switches]
        if not (keys and chain.place.gaussian) or self._chance(1, 3):
            return
        block = _Chain(chain.place._replace(depth=_DEEPEST), keeps_pixels=True)
        self._activation(block)
        self._weights(block)
        if not block.place.gaussian:
            self._add(block, ["dense"])

        # They are named after their place, which no other layers have.
        named = [
            layer.with_tie(f"weights {len(chain.layers)}.{number}")
            for number, layer in enumerate(block.layers)
        ]
        ways: dict[str, list[list[Layer]]] = {
            "tie": [[Residual(*named), Residual(*named)], [Sum(named, named[1:])], named * 2],
            "tied": [[Repeat(times, Residual(*block.layers), tied=True)] for times in (2, 3)],
        }
        layers = self._draw(st.sampled_from([way for key in keys for way in ways[key]]))
        if _is_valid([*chain.layers, *layers]):
            for layer in layers:
                chain.append(layer)

    def _perhaps_another(self, chain: _Chain) -> None:
        if self._palette.others and self._chance(1, 3):
            self._another(chain)

    def _another(self, chain: _Chain) -> None:
        """A layer that has no weights of its own, and is no activation, if one may stand there."""
        names = [name for name in self._palette.others if _may_stand(name, chain.place)]
        if not names:
            return
        layer = self._layer(self._draw(st.sampled_from(names)), chain.place, self._sides(chain))
        if layer is None:
            return
        # Branches whose channels are fixed may not match, as [] does not match a concat. And
        # earlier layers may have moved a graph's nodes.
        may_be_invalid = layer.inner or layer.needs_graphs
        if chain.place.depth or not may_be_invalid or _is_valid([*chain.layers, layer]):
            chain.append(layer)

    def _add(self, chain: _Chain, names: Sequence[str]) -> None:
        layer = self._layer(self._draw(st.sampled_from(names)), chain.place, self._sides(chain))
        if layer is None:  # it is for another number of pixel axes
            layer = self._layer("dense", chain.place, self._sides(chain))
        assert layer is not None, "a dense layer fits anywhere"
        chain.append(layer)

    def _sides(self, chain: _Chain) -> Pixels | None:
        """The pixels that the chain's next layer must give, if it has no choice."""
        return chain.place.pixels if chain.keeps_pixels else None

    def _branches_from(self, place: _Place) -> Callable[..., list[Layer]]:
        """Draws the branches of one layer, of which one at most holds further branches.

        Two concats could bring different channels of one layer together, which has no formula.
        """
        inside = place._replace(depth=place.depth + 1)

        def branch(*, weights_first: bool) -> list[Layer]:
            nonlocal inside
            layers = self._branch(inside, weights_first=weights_first)
            if any(layer.inner for layer in layers):
                inside = inside._replace(depth=_DEEPEST)
            return layers

        return branch

    def _branch(self, place: _Place, *, weights_first: bool) -> list[Layer]:
        """Layers that give the pixels that they take. Without weights they leave it correlated."""
        chain = _Chain(place, keeps_pixels=True)
        weights, activation, another = self._weights, self._activation, self._another
        outlines: list[list[Callable[[_Chain], None]]] = [
            [],
            [activation],
            [another],
            [another, activation],
            [weights, activation],
            [activation, weights],
            [self._down_and_up],
            [activation, weights, another],
        ]
        if weights_first:
            weights(chain)
        for add_to in outlines[self._draw(st.integers(0, len(outlines) - 1))]:
            add_to(chain)
        return chain.layers

    def _down_and_up(self, chain: _Chain) -> None:
        """As in a U-Net: layers that change the pixels, and one that restores them, if any can."""
        names = [*self._palette.weighted, *self._palette.others]
        names = [name for name in dict.fromkeys(names) if LAYER_TYPES[name].trials.have_pixels]
        names = [name for name in names if LAYER_TYPES[name].trials.follows == "anything"]
        if not names or not chain.place.pixels:
            return
        detour = _Chain(chain.place)
        self._add(detour, names)
        if self._chance(1, 2):
            self._activation(detour)
        for name in self._draw(st.permutations(names)):
            if back := self._layer(name, detour.place, chain.place.pixels):
                for layer in [*detour.layers, back]:
                    chain.append(layer)
                return

    def _layer(self, name: str, place: _Place, sides: Pixels | None) -> Layer | None:
        """A layer of this type that gives `sides` pixels, or None if none fits and does that."""
        kind = LAYER_TYPES[name]
        narrowed = self._palette.narrowed
        declared = {key: narrowed.get(key, own) for key, own in kind.trials_of(name).items()}
        values: dict[str, Any] = {}
        ranges = []
        branch = self._branches_from(place)
        for key, trial in declared.items():
            match trial:
                case trials.Between(low, high):
                    values[key] = self._draw(st.floats(low, high))
                case trials.Among(choices) | trials.EachOf(choices):
                    values[key] = self._draw(st.sampled_from(choices))
                case trials.Switch(other) if key in self._palette.switches and self._chance(1, 3):
                    values[key] = other
                case trials.PerAxis(least, most):
                    ranges.append((key, range(least, most + 1)))
                case trials.PerPixel():
                    values[key] = self._draw(generators).uniform(-0.3, 1, place.pixels)
                case trials.OneBranch(repeated_by):
                    values[key] = branch(weights_first=repeated_by is not None)
                    if kind.keys(name)[key] and not values[key]:
                        values[key] = branch(weights_first=True)
                case trials.ManyBranches(independent):
                    count = 3 if self._chance(1, 4) else 2
                    values[key] = [branch(weights_first=independent) for _ in range(count)]

        if ranges:
            sizes = self._sizes(name, values, tuple(ranges), place.pixels, sides)
            if sizes is None:
                return None
            values |= sizes
        values |= self._shaped_by_others(declared, kind.from_keys(name, values))
        layer = kind.from_keys(name, values)
        return layer if _suits_axes(layer, len(place.pixels)) else None

    def _sizes(
        self,
        name: str,
        values: Mapping[str, Any],
        ranges: tuple[tuple[str, range], ...],
        pixels: Pixels,
        sides: Pixels | None,
    ) -> dict[str, list[int]] | None:
        """The keys that have a number for each axis. Axes do not constrain each other."""
        kind = LAYER_TYPES[name]
        # Of the other keys, only those with a few named values, such as padding, change a size.
        fixed = tuple(
            (key, value)
            for key, value in values.items()
            if isinstance(kind.trials.keys[key], trials.EachOf) or kind.keys(name)[key]
        )
        by_axis = []
        for axis, side in enumerate(pixels):
            fitting = _sizes_that_fit(kind, name, fixed, ranges, side)
            if sides is None:
                choices = [sizes for sizes, after in fitting.items() if after <= self._longest]
            else:
                choices = [sizes for sizes, after in fitting.items() if after == sides[axis]]
            if not choices:
                return None
            by_axis.append(self._draw(st.sampled_from(choices)))
        return {key: [sizes[at] for sizes in by_axis] for at, (key, _) in enumerate(ranges)}

    def _shaped_by_others(
        self, declared: Mapping[str, trials.Values], layer: Layer
    ) -> dict[str, Any]:
        """The optional keys whose shapes follow from the rest of the layer."""
        values: dict[str, Any] = {}
        for key, trial in declared.items():
            match trial:
                case trials.FractionsOf(shape_key) if self._chance(1, 2):
                    shares = self._draw(generators).uniform(0.1, 1, layer.settings()[shape_key])
                    values[key] = shares / shares.sum()
                case trials.PerBranch() if self._chance(1, 2):
                    values[key] = [self._draw(st.integers(1, 3)) for _ in layer.inner]
        return values


@functools.lru_cache(4096)
def _sizes_that_fit(
    kind: type[Layer],
    name: str,
    fixed: tuple[tuple[str, Any], ...],
    ranges: tuple[tuple[str, range], ...],
    side: int,
) -> dict[tuple[int, ...], int]:
    """Each choice from the ranges that fits an axis of `side` pixels, and the side it gives."""
    fitting = {}
    for sizes in itertools.product(*(choices for _, choices in ranges)):
        on_one_axis = {key: [size] for (key, _), size in zip(ranges, sizes, strict=True)}
        after = pixels_after([kind.from_keys(name, dict(fixed) | on_one_axis)], (side,))
        if after is not None:
            fitting[sizes] = after[0] if after else 0
    return fitting


def _may_stand(name: str, place: _Place) -> bool:
    kind = LAYER_TYPES[name]
    if kind.trials.have_pixels and not place.pixels:
        return False
    if kind.nested_keys and place.depth == _DEEPEST:
        return False
    return {"anything": True, "wide": place.wide, "gaussian": place.gaussian}[kind.trials.follows]


def _suits_axes(layer: Layer, axes: int) -> bool:
    if not axes:
        return not layer.needs_pixels
    return layer.pixel_axes in (None, axes)


def _is_valid(layers: Sequence[Layer]) -> bool:
    if not any(layer.is_readout for layer in layers):
        layers = [*layers, Flatten()]
    try:
        Network(*layers)
    except InputError:
        return False
    return True

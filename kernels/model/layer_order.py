"""Refuse an order of layers that has no Gaussian limit, or whose pixel axes do not match."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, assert_never

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.errors import InputError

_WEIGHTS = "a dense, conv or local layer"


class Labelled(NamedTuple):
    """A layer, what messages call it, and a residual's two branches with repeats written out."""

    label: str
    layer: nn.Primitive
    branches: "tuple[tuple[Labelled, ...], ...]" = ()


def walk(layers: Sequence[Labelled]) -> Iterator[Labelled]:
    for labelled in layers:
        for branch in labelled.branches:
            yield from walk(branch)
        yield labelled


def pixel_axes(layer: nn.Primitive) -> int | None:
    """How many pixel axes the layer needs, or None if it does not say."""
    if isinstance(layer, nn.Filtered | nn.Pool):
        return len(layer.extent)
    if isinstance(layer, nn.Pixel):
        return len(layer.index)
    return np.ndim(layer.weights) if isinstance(layer, nn.Project) else None


def check_order(layers: Sequence[Labelled]) -> None:
    _follow(layers, _Units())
    _check_pixel_axes(layers)


class _Cause(NamedTuple):
    """The layer at which units lost a property, and the last residual whose sum they came by."""

    label: str
    is_activation: bool = False
    residual: str | None = None

    def __str__(self) -> str:
        if self.residual:
            return f"{self.residual}, a skip connection that adds in the output of {self.label}"
        return self.label

    def advice(self, layer: nn.Activation | nn.LayerNorm) -> str:
        weights = f"Put {_WEIGHTS} before it"
        if self.residual:
            return (
                f"{weights}, or use pre-activation blocks: each activation inside a branch that "
                "ends with such a layer, and none between blocks"
            )
        if self.is_activation and isinstance(layer, nn.Activation):
            return (
                f"{weights}. Two activations in a row can be written as one expression, such as "
                "tanh(relu(x))"
            )
        return weights


def _through(residual: str, *causes: _Cause | None) -> _Cause | None:
    """The first of the branches' causes, as the layers after their sum meet it."""
    return next((cause._replace(residual=residual) for cause in causes if cause), None)


_INPUT = _Cause("the input")


@dataclass(frozen=True)
class _Units:
    """What is known of a layer's units. Where a property is lost, the field names the cause."""

    wide: bool = False  # their number grows with the width
    not_gaussian: _Cause | None = _INPUT
    not_centred: _Cause | None = _INPUT
    flattened: str | None = None  # they differ in variance, by the pixel that each came from
    fresh: bool = False  # every path from the start of the branch passes through weights


def _follow(layers: Sequence[Labelled], units: _Units) -> _Units:
    for label, layer, branches in layers:
        match layer:
            case nn.Dense() | nn.Conv() | nn.Local():
                units = _Units(wide=True, not_gaussian=None, not_centred=None, fresh=True)
            case nn.Activation():
                if units.not_gaussian:
                    raise InputError(
                        f"{label} needs Gaussian input (Eq. 10), but it follows "
                        f"{units.not_gaussian}. {units.not_gaussian.advice(layer)}"
                    )
                cause = _Cause(label, is_activation=True)
                units = replace(units, not_gaussian=cause, not_centred=cause)
            case nn.LayerNorm():
                if units.not_centred:
                    raise InputError(
                        f"{label} needs units of mean 0, but it follows {units.not_centred}. "
                        f"{units.not_centred.advice(layer)}"
                    )
                units = replace(units, not_gaussian=_Cause(label)) if units.flattened else units
            case nn.Dropout():
                if not units.wide:
                    raise InputError(
                        f"{label} acts on the input, whose channels do not grow, so the limit is "
                        f"not Gaussian. Put it after {_WEIGHTS}"
                    )
                units = replace(units, not_gaussian=_Cause(label))
            case nn.Flatten():
                units = replace(units, flattened=label) if units.wide else units
            case nn.Residual():
                units = _after_residual(label, branches, units)
            # Max pooling is for finite networks alone, which need none of these properties.
            case nn.AvgPool() | nn.MaxPool() | nn.GlobalAvgPool() | nn.Pixel() | nn.Project():
                pass
            case _:
                assert_never(layer)
    return units


def _after_residual(label: str, branches: Sequence[Sequence[Labelled]], before: _Units) -> _Units:
    for inner, layer, _ in (labelled for branch in branches for labelled in branch):
        if isinstance(layer, nn.Readout):
            raise InputError(f"{inner} is a readout inside a branch; put it after {label}")
    if before.flattened:
        raise InputError(f"{label} follows {before.flattened}. Put a dense layer between them")
    a, b = (_follow(branch, replace(before, fresh=False)) for branch in branches)
    if not (a.wide and b.wide):
        raise InputError(
            f"{label} adds the input itself, whose channels do not grow. Put {_WEIGHTS} before it, "
            "or in each branch"
        )
    # Fresh weights make a channel independent of the other branch's, so E[a b] = E[a] E[b].
    if not (a.fresh or b.fresh) or (a.not_centred and b.not_centred):
        raise InputError(
            f"{label}: the branches of this skip connection are correlated, so their kernels do "
            f"not add. End one of them with {_WEIGHTS}"
        )
    return _Units(
        wide=True,
        not_gaussian=_through(label, a.not_gaussian, b.not_gaussian),
        not_centred=_through(label, a.not_centred, b.not_centred),
        fresh=before.fresh or (a.fresh and b.fresh),
    )


def _check_pixel_axes(layers: Sequence[Labelled]) -> None:
    first: tuple[str, int] | None = None
    readout = None
    for label, layer, _ in walk(layers):
        axes = pixel_axes(layer)
        if readout and (axes or isinstance(layer, nn.GlobalAvgPool)):
            raise InputError(
                f"{label} needs pixel axes, but {readout} has removed them. Move it before that "
                "readout"
            )
        if axes:
            first = first or (label, axes)
            if axes != first[1]:
                raise InputError(f"{label} has {axes} pixel axes, but {first[0]} has {first[1]}")
        if isinstance(layer, nn.Readout):
            readout = readout or label
    if first and not readout:
        raise InputError(
            f"the network keeps the pixel axes of {first[0]} to the end. Add a readout: flatten, "
            "global_avg_pool, pixel or project"
        )

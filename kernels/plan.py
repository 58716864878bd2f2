"""A network on inputs of one shape, as the list of steps that a back end runs.

The *body* runs from the input to the readout, once for each plane of pixel pairs. The *head*
runs on the resulting matrix. A network on vectors has a head alone.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import sympy as sp

from widelimit.kernels import layers as nn
from widelimit.kernels import rules
from widelimit.kernels.geometry import Window, windows
from widelimit.kernels.network import Labelled, Network, check_fits, unrolled
from widelimit.kernels.planes import Plane, strand

_PLANES_IN_A_BATCH = 32
_CACHED_SLOTS = 2**20


@dataclass(frozen=True)
class Step:
    """One rule, with the values of its constants."""

    label: str
    layer: nn.Primitive | None  # None for the input
    rule: sp.Expr
    constants: Mapping[str, float | list[float]]
    shape: tuple[int, ...] = ()  # of the pixels that the result is indexed by
    level: int = 0  # of the strands
    windows: tuple[Window, ...] = ()  # one for each axis, if the step opens a new level


class Plan:
    """The steps of `network` on one input of shape (*pixels, channels)."""

    def __init__(self, network: Network, input_shape: tuple[int, ...]) -> None:
        layers = _normalised(unrolled(network), has_pixels=len(input_shape) > 1)
        if layers and isinstance(layers[0].layer, nn.Flatten):
            layers, input_shape = layers[1:], (math.prod(input_shape),)
        self.input_shape = input_shape
        self.input = Step(
            "the input", None, rules.INPUT, {"channels": input_shape[-1]}, input_shape[:-1]
        )
        self.body = [self.input] if self.input.shape else []
        self.head: list[Step] = []
        in_body = bool(self.body)
        for label, layer in layers:
            if in_body:
                self.body.append(_step_after(self.body[-1], label, layer))
                in_body = not isinstance(layer, nn.Readout)
            else:
                self.head.append(Step(label, layer, rules.rule(layer), rules.constants(layer, ())))

        readout = self.body[-1].layer if self.body else None
        shape = self.body[-1].shape if self.body else ()
        self.crosses_pixels = isinstance(readout, nn.GlobalAvgPool | nn.Project)
        self._offsets = shape if self.crosses_pixels else (1,) * len(shape)
        self.plane_count = math.prod(self._offsets)
        self.batch_size = min(self.plane_count, _PLANES_IN_A_BATCH)
        self._only = readout.index if isinstance(readout, nn.Pixel) else (None,) * len(shape)
        self._axes = list(zip(*(step.windows for step in self.body if step.windows), strict=True))
        slots = sum(window.size + window.span for axis in self._axes for window in axis)
        self._strand = functools.lru_cache(_CACHED_SLOTS // (slots + 64) + 8)(strand)

    def plane(self, offsets: tuple[int, ...]) -> Plane:
        """The pixel pairs that lie `offsets` apart at the readout, and all that they need."""
        return tuple(map(self._strand, self._axes, offsets, self._only))

    def batches(self) -> Iterator[list[Plane]]:
        """Every plane that the readout needs, a few at a time. The grouping fixes the rounding."""
        offsets = itertools.product(*map(range, self._offsets))
        while batch := list(itertools.islice(offsets, self.batch_size)):
            yield [self.plane(offset) for offset in batch]


def _normalised(layers: tuple[Labelled, ...], *, has_pixels: bool) -> list[Labelled]:
    """Drop a flatten of vectors, and move an activation in front of the flatten that it follows.

    Flattened units keep their own pixel's variance, so the activation must see each (Eq. 14).
    """
    kept: list[Labelled] = []
    for labelled in layers:
        if isinstance(labelled.layer, nn.Activation) and isinstance(kept[-1].layer, nn.Flatten):
            kept.insert(-1, labelled)
        elif has_pixels or not isinstance(labelled.layer, nn.Flatten):
            kept.append(labelled)
        has_pixels &= not isinstance(labelled.layer, nn.Readout)
    return kept


def _step_after(before: Step, label: str, layer: nn.Primitive) -> Step:
    check_fits(label, layer, before.shape)
    opened: tuple[Window, ...] = ()
    if isinstance(layer, nn.Conv | nn.Local):
        opened = windows(layer, before.shape)
    elif isinstance(layer, nn.Readout):
        opened = tuple(map(Window, before.shape))  # closes the gaps before the sum
    return Step(
        label,
        layer,
        rules.rule(layer),
        rules.constants(layer, before.shape),
        shape=tuple(window.outputs for window in opened) or before.shape,
        level=before.level + bool(opened),
        windows=opened,
    )

"""Whether layers fit inputs of some size, for the tests that make layers from their trials."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias

from widelimit.kernels.model.layers.declaration import Layer, written_out
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks import finite  # noqa: F401  (it enters every layer's meaning)
from widelimit.limits.networks.steps import Assembly, Shape

Pixels: TypeAlias = tuple[int, ...]


def pixels_after(layers: Sequence[Layer], pixels: Pixels) -> Pixels | None:
    """The pixel axes that the layers leave, or None if they do not fit an input with these.

    The layers are put together as in a finite network of width 1, but need not make a whole one.
    """
    labelled = list(written_out(layers))
    one_channel_each = itertools.repeat((1, Fraction(1)))
    assembly = Assembly(one_channel_each, span=None, final=None, rescale=None)
    try:
        _, shape = assembly.chain(labelled, Shape(pixels, channels=1))
    except InputError:
        return None
    return () if shape.kept else shape.pixels

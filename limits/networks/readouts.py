"""The finite layers that take a network from pixels to the rows of its kernel."""

import math
from dataclasses import replace

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks import operations
from widelimit.limits.networks.steps import Place, RunState, Shape, Step, meaning


@meaning(nn.Flatten)
def flatten(layer: nn.Flatten, place: Place) -> tuple[Step, Shape]:
    """Every pixel's channels, in one vector."""
    before = place.shape
    place.assembly.bound_to_pixels.append((place.labelled.label, before.pixels))
    multiple = math.prod(before.pixels) * before.multiple
    shape = Shape((), before.size, multiple, moves=before.moves)
    return lambda y, _: y.reshape(*y.shape[:2], 1, -1), shape


@meaning(nn.GlobalAvgPool, nn.Pixel, nn.Project)
def project(layer: nn.GlobalAvgPool | nn.Pixel | nn.Project, place: Place) -> tuple[Step, Shape]:
    """z -> the sum over pixels a of h[a] z[a]."""
    weights = operations.pixel_weights(layer, place.shape.pixels)

    def step(y: Array, _: RunState) -> Array:
        projected: Array = devices.of(y).asarray(weights, y.dtype) @ y
        return projected

    return step, place.shape.with_pixels(())


@meaning(nn.GlobalSumPool)
def global_sum_pool(layer: nn.GlobalSumPool, place: Place) -> tuple[Step, Shape]:
    """z -> the sum over pixels a of z[a]."""
    return lambda y, _: y.sum(axis=2, keepdims=True), place.shape.with_pixels(())


@meaning(nn.LastStep)
def last_step(layer: nn.LastStep, place: Place) -> tuple[Step, Shape]:
    """z -> z at the last pixel."""
    return lambda y, _: y[:, :, -1:], place.shape.with_pixels(())


@meaning(nn.KeepPixels)
def keep_pixels(layer: nn.KeepPixels, place: Place) -> tuple[Step, Shape]:
    """The values as they are. From here on each pixel is a row."""
    return lambda y, _: y, replace(place.shape, kept=True)

"""The width below which finite networks miss something that their limit has."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.verify.engine.preconditions import responses
from widelimit.verify.engine.preconditions.firing import (
    CAUTION,
    ORDINARY_RARITY,
    GaugedActivation,
    Need,
    rms,
)
from widelimit.verify.engine.preconditions.parting import (
    KERNEL_RESOLUTION,
    SPAN_RESOLUTION,
    DistanceGrowth,
)

_FIRST_LOOK = 2048  # units in the widest networks of a first look, for each of the narrowest one
_NEGLIGIBLE = 1 / 30  # of the tolerance
_SMALLEST_SD = 1e-153  # its square is the end of float64's full precision
_MIXING = (nn.AvgPool, nn.MaxPool, nn.GlobalAvgPool, nn.Project)
_SINGLING_OUT = (nn.LayerNorm, nn.Pixel, nn.Project)


class Needs(NamedTuple):
    firing: Need = Need()  # for each input's own variance
    parting: Need = Need()  # for the differences between inputs
    explicit: bool = False  # whether drawing within the span would wrongly part two inputs
    units: Need = Need()  # in all draws together, to show the fluctuation at any one width

    @property
    def greatest(self) -> Need:
        return max(self.firing, self.parting)


def needs(
    network: Network,
    finite: FiniteNetwork,
    x: Array,
    seed: int,
    *,
    fluctuation: float,
    tolerance: float,
    resolution: float,
) -> Needs:
    """What `network` needs on `x`, from the scales and distances in one draw of `finite`.

    The widths keep the rarities, over n, within `fluctuation`. A pair is passed over if it ends
    much nearer than `tolerance`, and no width will do for one that is nearer than `resolution`.
    """
    # Copies of an input are left out, so that rounding cannot pass for a distance between them.
    numbers = np.sort(np.unique(x.reshape(len(x), -1), axis=0, return_index=True)[1])
    kinds, generator = every_layer(network), np.random.default_rng(seed)
    across_pixels = any(isinstance(kind, _MIXING) for kind in kinds)
    draw = _Draw(finite, generator.standard_normal((1, finite.normals)), x[numbers], numbers)
    with np.errstate(all="ignore"):
        layers, output_sds = draw.run()
        if beyond := _beyond_float64([output_sds, *(layer.sds for layer in layers)], numbers):
            return Needs(beyond)
        noise = generator.standard_normal(draw.x.shape)
        cancels = across_pixels and draw.cancelling(noise * 10 * SPAN_RESOLUTION).size > 0
        # Finite networks can show a variance that is exactly 0, which a kernel may round.
        exact = numbers[output_sds == 0] if resolution < KERNEL_RESOLUTION else []
        if cancels:
            for number in np.setdiff1d(draw.cancelling(noise * resolution), exact)[:1]:
                cause = f"the pixels of input {number} cancel, and what is left is rounding"
                return Needs(Need(math.inf, cause, "Leave it out, or add a bias."), explicit=True)
        layers = [layer for layer in layers if layer.sds.any()]
        chain = DistanceGrowth(layers, _NEGLIGIBLE * tolerance)
        # A faint pixel counts for little, unless it is scaled up or is all that is read.
        singled_out = not output_sds.all() or any(isinstance(k, _SINGLING_OUT) for k in kinds)
        rarities = [_dropout(kind.rate, chain) for kind in kinds if isinstance(kind, nn.Dropout)]
        tails, units = [], []
        for layer in layers:
            each_pixel = singled_out or chain.is_steep_after(layer)
            rarities.append(layer.firing(each_pixel=each_pixel))
            for_mean, for_fluctuation = layer.tails(tolerance / 2, each_pixel=each_pixel)
            tails.append(for_mean.over(_FIRST_LOOK))
            units.append(for_fluctuation)
        parting = chain.parting(x[numbers], resolution, across_pixels)
        explicit = chain.needs_explicit_weights(across_pixels, copies=len(numbers) < len(x))
    firing = max([*(need.over(fluctuation) for need in rarities), *tails, Need()])
    return Needs(
        firing, parting.over(fluctuation), explicit or cancels, max([*units, *rarities, Need()])
    )


class _Draw(NamedTuple):
    """One network, on the inputs that `numbers` name."""

    finite: FiniteNetwork
    normals: Array
    x: Array
    numbers: Array

    def run(self, change: Array | float = 0) -> "tuple[list[GaugedActivation], Array]":
        """The activations and the outputs' standard deviations, after a relative change of x."""
        layers: list[GaugedActivation] = []

        def watch(function: responses.Function, values: Array) -> None:
            layers.append(GaugedActivation(len(layers) + 1, function, values[0], self.numbers))

        features = self.finite.forward(self.x * (1 + change), self.normals, watch=watch).features
        lengths = rms(features[0]) * math.sqrt(features.shape[-1])
        return layers, np.hypot(lengths, math.sqrt(self.finite.bias_var))

    def cancelling(self, change: Array) -> Array:
        """The inputs that have a scale, after pooling, which so small a change of x doubles."""
        before, after = (
            np.array([output_sds, *(rms(layer.sds) for layer in layers)])
            for layers, output_sds in (self.run(), self.run(change))
        )
        return np.asarray(self.numbers[(after > 2 * before).any(axis=0)])


def _dropout(rate: float, chain: DistanceGrowth) -> Need:
    """Few units may be kept. Or few are dropped, and they alone part equal inputs."""
    if chain.is_steep and 0 < rate < 0.5:
        rarity, fate = 1 / rate, "dropped, and later layers magnify that"
    else:
        rarity, fate = 1 / (1 - rate), "kept"
    return Need(
        CAUTION * max(rarity - ORDINARY_RARITY, 0),
        f"at a dropout rate of {rate:g}, one unit in {rarity:.2g} is {fate}",
        "Check the formula at a moderate rate.",
    )


def _beyond_float64(sds: Sequence[Array], numbers: Array) -> Need | None:
    """`sds` have a first axis for the inputs that `numbers` name."""
    for each in sds:
        if not (each < 1 / _SMALLEST_SD).all():
            return Need(math.inf, "the finite networks overflow float64", "Scale the inputs down.")
        if (tiny := (each > 0) & (each < _SMALLEST_SD)).any():
            cause = f"a variance of input {numbers[np.argwhere(tiny)[0, 0]]} underflows float64"
            return Need(math.inf, cause, "Scale it up, or leave it out.")
    return None

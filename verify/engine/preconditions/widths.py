"""The width below which finite networks miss something that their limit has."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model.inputs import by_shape, shapes_of
from widelimit.kernels.model.network import Network, program_of
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.networks.rounding import LostPixel, lost_batch, lost_pixel
from widelimit.limits.networks.steps import Probe
from widelimit.limits.sampling.ragged import network_on
from widelimit.verify.engine import copies, structure
from widelimit.verify.engine.preconditions import batches, responses, shares
from widelimit.verify.engine.preconditions.compounds import Compounds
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
_EXPLICIT_WIDTH = 64  # of a network that shows rounding, if the gauge is too wide to be explicit
_NEGLIGIBLE = 1 / 30  # of the tolerance
_SMALLEST_SD = 1e-153  # its square is the end of float64's full precision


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
    tangent: bool = False,
) -> Needs:
    """What `network` needs on `x`, from the scales and distances in one draw of `finite`.

    The widths keep the rarities, over n, within `fluctuation`. A pair is passed over if it ends
    much nearer than `tolerance`, and no width will do for one that is nearer than `resolution`.
    With `tangent`, they are for the NTK, in which the activations' slopes count too.
    """
    # Copies of an input are left out, so that rounding cannot pass for a distance between them.
    numbers = np.unique(copies.first_copies(x, network))
    generator = np.random.default_rng(seed)
    across_pixels = structure.mixes_pixels(network) or len(shapes_of(x)) > 1
    draw = _Draw(finite, generator.standard_normal((1, finite.normals)), x[numbers], numbers)
    with np.errstate(all="ignore"):
        activations, output_sds = draw.run(slopes=tangent)
        if beyond := _beyond_float64([output_sds, *(each.sds for each in activations)], numbers):
            return Needs(beyond)

        is_flat = bool(finite.batch_norms and _same_throughout(network, x, SPAN_RESOLUTION))
        if is_flat and (lost := _same_throughout(network, x, resolution)):
            return Needs(lost, explicit=True)

        noise = generator.standard_normal(copies.as_rows(draw.x).shape)
        cancels = across_pixels and draw.cancelling(noise * 10 * SPAN_RESOLUTION).size > 0
        if cancels and (lost := _lost_to_rounding(draw, noise, output_sds, resolution)):
            return Needs(lost, explicit=True)
        if tangent and across_pixels and not (finite.readout and finite.readout.trainable):
            if lost := _slopes_cancel(network, draw, noise * resolution, generator):
                return Needs(lost, explicit=True)
            if _slopes_cancel(network, draw, noise * 10 * SPAN_RESOLUTION, generator):
                cancels = True
        if _lost_pixel(network, finite, x, SPAN_RESOLUTION):
            cancels = True
            if lost := _magnified_rounding(network, finite, x, resolution):
                return Needs(lost, explicit=True)

        # A faint pixel counts for little, unless it is scaled up or is all that is read.
        singled_out = not output_sds.all() or structure.singles_out_pixels(network)
        reached = [each for each in activations if each.sds.any()]
        kinked = tangent and structure.has_opaque_layer(network)
        growth = DistanceGrowth(
            _step_by_step(finite, activations), _NEGLIGIBLE * tolerance, kinked=kinked
        )
        compounds = Compounds(program_of(network), activations, each_pixel=singled_out)
        rarities = [_dropout(rate, growth) for rate in structure.dropout_rates(network)]
        rarities += compounds.needs
        probe = Probe(0, generator, batches={})
        finite.forward(draw.x, draw.normals, probe=probe)
        rarities += _for_scores(probe)
        if tangent and probe.batches:
            rarities += [batches.for_slopes(*each) for each in probe.batches.items()]
        judged = [(each, singled_out or growth.is_steep_after(each)) for each in reached]
        judged += [(each, singled_out or growth.is_steep) for each in compounds.probes]
        judged += [(each.slope, each_pixel) for each, each_pixel in judged if each.slope]
        tails = []
        units = []
        for activation, each_pixel in judged:
            rarities.append(activation.firing(each_pixel=each_pixel))
            for_mean, for_fluctuation = activation.tails(tolerance / 2, each_pixel=each_pixel)
            tails.append(for_mean.over(_FIRST_LOOK))
            units.append(for_fluctuation)
        parting = growth.parting(copies.as_rows(draw.x), resolution, across_pixels)
        explicit = growth.needs_explicit_weights(across_pixels, copies=len(numbers) < len(x))

    firing = max([*(need.over(fluctuation) for need in rarities), *tails, Need()])
    narrowest = shares.narrowest(network)  # any of these units may be in that branch
    return Needs(
        firing.over(narrowest),
        parting.over(fluctuation * narrowest),
        explicit or cancels or is_flat,
        max([*units, *rarities, Need()]).over(narrowest),
    )


class _Draw(NamedTuple):
    """One network, on the inputs that `numbers` name."""

    finite: FiniteNetwork
    normals: Array
    x: Array
    numbers: Array

    def run(
        self, change: Array | float = 0, *, slopes: bool = False
    ) -> tuple[list[GaugedActivation], Array]:
        """After a relative change of x: the activations, and the outputs' sds as (inputs, rows)."""
        activations: list[GaugedActivation] = []

        def watch(function: responses.Differentiable, values: Array) -> None:
            at = len(activations)
            values = values[0].reshape(len(self.x), -1, values.shape[-1])
            gauged = GaugedActivation.of(f"activation {at + 1}", function, values, self.numbers)
            if slopes and self.finite.activations[at].moves:
                gauged = gauged.with_slope(function, values)
            activations.append(gauged)

        x = copies.changed(self.x, change)
        features = self.finite.forward(x, self.normals, watch=watch).features
        lengths = rms(features[0]) * math.sqrt(features.shape[-1])
        sds = np.hypot(lengths, math.sqrt(self.finite.bias_var))
        return activations, sds.reshape(len(self.x), -1)

    def cancelling(self, change: Array) -> Array:
        """The inputs that have a scale, after pooling, which so small a change of x doubles."""
        is_doubled = self._scales(change) > 2 * self._scales(0)
        return np.asarray(self.numbers[is_doubled.any(axis=1)])

    def _scales(self, change: Array | float) -> Array:
        activations, output_sds = self.run(change)
        return np.column_stack([output_sds, *(rms(each.sds) for each in activations)])


def _lost_to_rounding(
    draw: _Draw, noise: Array, output_sds: Array, resolution: float
) -> Need | None:
    """If an input's pixels cancel to below the resolution, no width will do."""
    lost = draw.cancelling(noise * resolution)
    if resolution < KERNEL_RESOLUTION:
        # Finite networks can show a variance that is exactly 0, which a kernel may round.
        lost = np.setdiff1d(lost, draw.numbers[~output_sds.any(axis=1)])
    if not lost.size:
        return None
    cause = f"the pixels of input {lost[0]} cancel, and what is left is rounding"
    return Need(math.inf, cause, "Leave it out, or add a bias.")


def _slopes_cancel(
    network: Network, draw: _Draw, change: Array, generator: np.random.Generator
) -> Need | None:
    """If so small a change of x doubles an output's slope.

    Without a trained final layer the NTK is made of slopes alone. They may cancel in a pool while a
    frozen bias keeps the output's variance up.
    """
    finite = draw.finite
    if not finite.explicit:  # the span would add more than the change does
        finite = network_on(network, draw.x, _EXPLICIT_WIDTH)
    normals, direction = generator.standard_normal((2, 1, finite.normals))
    before, after = (
        rms(finite.tangent_pass(x, normals, direction)[1].features[0]).reshape(len(x), -1)
        for x in (draw.x, copies.changed(draw.x, change))
    )
    lost = draw.numbers[(after > 2 * before).any(axis=1)]
    if not lost.size:
        return None
    cause = f"the slopes at the pixels of input {lost[0]} cancel, and what is left is rounding"
    return Need(math.inf, cause, "Leave it out, or train the final layer.")


def _magnified_rounding(
    network: Network, finite: FiniteNetwork, x: Array, resolution: float
) -> Need | None:
    """Nor will any, if one pixel does so and is then scaled up."""
    lost = _lost_pixel(network, finite, x, resolution)
    if lost is None:
        return None
    label, index = lost
    cause = f"a pixel of input {index} cancels, and {label} magnifies what rounding left"
    return Need(math.inf, cause, "Leave it out, or add a bias before that layer.")


def _lost_pixel(
    network: Network, finite: FiniteNetwork, x: Array, resolution: float
) -> LostPixel | None:
    for indices, _ in by_shape(x):
        if lost := lost_pixel(network, finite, x[indices], resolution):
            return lost._replace(input_index=int(indices[lost.input_index]))
    return None


def _same_throughout(network: Network, x: Array, resolution: float) -> Need | None:
    """No width will do if a batch norm scales up differences that are below the resolution."""
    label = lost_batch([(network_on(network, x, _EXPLICIT_WIDTH), x)], resolution, np)
    if label is None:
        return None
    cause = f"what reaches {label} hardly differs between inputs or pixels, but by rounding"
    return Need(math.inf, cause, "Give inputs that differ more.")


def _step_by_step(
    finite: FiniteNetwork, activations: Sequence[GaugedActivation]
) -> list[GaugedActivation]:
    """Those that anything reaches. A recurrent layer is as deep as its input is long."""
    found = []
    for gauged, placed in zip(activations, finite.activations, strict=True):
        if gauged.sds.any():
            found += [gauged, *(copy.copy(gauged) for _ in range(1, placed.steps))]
    return found


def _for_scores(probe: Probe) -> list[Need]:
    """A score s of attention has a variance of 2 s^2 over the size of a head.

    The softmax is not linear in that noise until it is small, however large or small s is.
    """
    return [
        Need(
            2 * heads * size * size,
            f"the scores of {label} are about {size:.2g}, and a narrow head changes their order",
            "Check the formula with a smaller score_var.",
        )
        for label, (heads, size) in probe.scores.items()
    ]


def _dropout(rate: float, growth: DistanceGrowth) -> Need:
    """Few units may be kept. Or few are dropped, and they alone part equal inputs."""
    if growth.is_steep and 0 < rate < 0.5:
        rarity = 1 / rate
        fate = "dropped, and later layers magnify that"
    else:
        rarity = 1 / (1 - rate)
        fate = "kept"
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
        tiny = (each > 0) & (each < _SMALLEST_SD)
        if tiny.any():
            cause = f"a variance of input {numbers[np.argwhere(tiny)[0, 0]]} underflows float64"
            return Need(math.inf, cause, "Scale it up, or leave it out.")
    return None

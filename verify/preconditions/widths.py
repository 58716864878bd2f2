"""The width below which finite networks miss something that their limit has.

A layer's kernel is a mean of one term c for each unit. It is as steady as a mean of n / kappa
equal terms, where kappa = E c^2 / (E c)^2 is the terms' *rarity*. Until n is several times kappa,
the mean kernel does not move as 1/n, and it may not move at all. Two kinds of term are gauged at
each activation: phi(u)^2 for each input, and (phi(u) - phi(v))^2 for each pair.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from widelimit.kernels import layers as nn
from widelimit.kernels.inputs import Array
from widelimit.kernels.network import Network, every_layer
from widelimit.limits.finite import FiniteNetwork
from widelimit.verify.preconditions import responses

# A distance is the rms difference of two inputs' units, relative to the rms of the units.
FLOAT64_RESOLUTION = 2.0**-42  # the least that finite networks keep
KERNEL_RESOLUTION = 1e-6  # the least that a kernel keeps, since it holds the square
_SPAN_RESOLUTION = 1e-4  # drawing within the span adds a distance of 1e-5
_LOG_DISTANCES = np.linspace(math.log(responses.SHIFTS[-1]), 0, 177)

_ORDINARY_RARITY = 12  # twice a ReLU's. Up to here, the fluctuation of the draws is a fair guide
_CAUTION = 2.5  # on rarity beyond that, which keeps the chance that no unit counts under 0.5%
_UNSEEN = 0.1  # the share of a unit's fourth moment that a sample may well have missed
_SIGHTINGS = 7  # expected, of the units that carry that share. There are none once in 1,000
_FIRST_LOOK = 2048  # units in the widest networks of a first look, for each of the narrowest one
_AMPLIFIED = 3  # times its square, by later layers, for a distance to need measuring well
_NEGLIGIBLE = 1 / 30  # of the tolerance
_SMALLEST_SD = 1e-153  # its square is the end of float64's full precision
_SKETCH = 32  # units from which distances are measured
_MOST_ROWS = 1024  # whose pairs are listed
_RESCALE = "Scale the inputs or the weights so that typical units make the activation's variance."
_MIXING = (nn.AvgPool, nn.MaxPool, nn.GlobalAvgPool, nn.Project)
_SINGLING_OUT = (nn.LayerNorm, nn.Pixel, nn.Project)


class Need(NamedTuple):
    """A least width, which is infinite if none will do, with its cause and what may remove that."""

    width: float = 0
    cause: str = ""
    advice: str = ""

    def over(self, divisor: float) -> "Need":
        return self._replace(width=self.width / divisor)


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
        cancels = across_pixels and draw.cancelling(noise * 10 * _SPAN_RESOLUTION).size > 0
        # Finite networks can show a variance that is exactly 0, which a kernel may round.
        exact = numbers[output_sds == 0] if resolution < KERNEL_RESOLUTION else []
        if cancels:
            for number in np.setdiff1d(draw.cancelling(noise * resolution), exact)[:1]:
                cause = f"the pixels of input {number} cancel, and what is left is rounding"
                return Needs(Need(math.inf, cause, "Leave it out, or add a bias."), explicit=True)
        layers = [layer for layer in layers if layer.sds.any()]
        chain = _Chain(layers, _NEGLIGIBLE * tolerance)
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

    def run(self, change: Array | float = 0) -> "tuple[list[_Layer], Array]":
        """The activations and the outputs' standard deviations, after a relative change of x."""
        layers: list[_Layer] = []

        def watch(function: responses.Function, values: Array) -> None:
            layers.append(_Layer(len(layers) + 1, function, values[0], self.numbers))

        features = self.finite.forward(self.x * (1 + change), self.normals, watch=watch).features
        lengths = _rms(features[0]) * math.sqrt(features.shape[-1])
        return layers, np.hypot(lengths, math.sqrt(self.finite.bias_var))

    def cancelling(self, change: Array) -> Array:
        """The inputs that have a scale, after pooling, which so small a change of x doubles."""
        before, after = (
            np.array([output_sds, *(_rms(layer.sds) for layer in layers)])
            for layers, output_sds in (self.run(), self.run(change))
        )
        return np.asarray(self.numbers[(after > 2 * before).any(axis=0)])


class _Layer:
    """An activation, and the values that reach it: (inputs, pixels, units)."""

    def __init__(
        self, number: int, function: responses.Function, values: Array, inputs: Array
    ) -> None:
        self.name, self.function, self.inputs = f"activation {number}", function, inputs
        self.sds = _rms(values)
        self.sketch = values[..., :_SKETCH].copy()

    @functools.cached_property
    def _scales(self) -> tuple[list[float], Array]:
        """The standard deviations to a quarter of an octave, and each input's pixels at each."""
        quarters = np.round(4 * np.log2(self.sds))
        present = np.unique(quarters[self.sds > 0])
        return (2 ** (present / 4)).tolist(), (quarters[..., None] == present).mean(axis=1)

    def _at_each_scale(self, moments: Callable[[responses.Function, float], Array]) -> Array:
        return np.array([moments(self.function, sd) for sd in self._scales[0]])

    def _for_each_input(self, log_moments: Array) -> Array:
        """The logarithm of their mean over each input's pixels."""
        log_shares = np.log(self._scales[1])
        log_shares = log_shares.reshape(*log_shares.shape, *[1] * (log_moments.ndim - 1))
        return np.asarray(logsumexp(log_shares + log_moments, axis=1))

    def _over_pixels(self, log_moments: Array) -> Array:
        """The moments of a channel's mean over pixels. The fourth is its bound, by Minkowski."""
        second = self._for_each_input(log_moments[:, 0])
        fourth = 2 * self._for_each_input(log_moments[:, 1] / 2)
        return np.stack([second, fourth], axis=1)

    def firing(self, *, each_pixel: bool) -> Need:
        """The width, at a fluctuation of 1, at which enough units carry each input's variance."""
        moments, shares = self._at_each_scale(responses.log_moments), self._scales[1]
        if each_pixel:
            rarities = np.where(shares > 0, _rarity(*moments.T), 0).max(axis=1)
        else:
            rarities = np.where(shares.any(axis=1), _rarity(*self._over_pixels(moments).T), 0)
        rarity, which = float(rarities.max()), self.inputs[rarities.argmax()]
        if rarity < math.inf:
            how = f"about one unit in {rarity:.2g} carries the variance of input {which}"
        else:
            how = f"no unit fires for input {which}, or the few that do overflow"
        return Need(
            _CAUTION * max(rarity - _ORDINARY_RARITY, 0),
            f"too few units fire, or their tails are too heavy: at {self.name}, {how}",
            _RESCALE,
        )

    def tails(self, share: float, *, each_pixel: bool) -> tuple[Need, Need]:
        """How many units a sample needs, for the variance of its mean and for its own.

        A rare part can have little of the mean, and so a modest rarity, but most of the variance.
        The mean can do without it if it has less than `share`.
        """
        sds, pixels = self._scales
        squares = self._at_each_scale(responses.log_moments)[:, 0]
        parts = pixels * np.exp(squares - self._for_each_input(squares)[:, None])
        counted = np.flatnonzero((pixels > 0 if each_pixel else parts > share).any(axis=0))
        for_mean = for_fluctuation = 1.0
        for sd in (sds[at] for at in counted):
            unseen = responses.tail_probability(self.function, sd, 4, _UNSEEN)
            negligible = responses.tail_probability(self.function, sd, 2, share)
            for_mean = min(for_mean, max(unseen, negligible))
            for_fluctuation = min(for_fluctuation, unseen)
        first, second = (
            Need(
                _SIGHTINGS / probability,
                f"too few units fire, or their tails are too heavy: at {self.name}, much of the "
                f"noise comes from one unit in {1 / probability:.2g}",
                _RESCALE,
            )
            for probability in (for_mean, for_fluctuation)
        )
        return first, second

    @functools.cached_property
    def response(self) -> tuple[Array, Array]:
        """For each of _LOG_DISTANCES before it: the log distance after it, and the rarity."""
        squares = self._for_each_input(self._at_each_scale(responses.log_moments))[:, :1]
        changes = self._over_pixels(self._at_each_scale(responses.log_change_moments))
        # Where nothing changes, nothing is missed. Where nothing fires, `firing` says so.
        changing = np.isfinite(changes[:, 0] - squares)
        after = np.where(changing, (changes[:, 0] - squares) / 2, 2 * _LOG_DISTANCES[0])
        log_rarity = np.where(changing, changes[:, 1] - 2 * changes[:, 0], 0)
        log_shifts = np.log(responses.SHIFTS[::-1])
        after, log_rarity = (
            np.interp(_LOG_DISTANCES, log_shifts, each.max(axis=0)[::-1])
            for each in (after, log_rarity)
        )
        return np.minimum(after, 0), np.exp(log_rarity)

    def pairs(self, across_pixels: bool) -> tuple[Array, Array]:
        """Distances between the pixels that the kernel compares, and their inputs: (pairs, 2)."""
        values = self.sketch.swapaxes(0, 1)
        owners = np.broadcast_to(self.inputs, values.shape[:2])
        if across_pixels:
            values, owners = values.reshape(1, -1, values.shape[2]), owners.reshape(1, -1)
        if values.shape[1] > _MOST_ROWS:  # so every distance is taken to occur
            distances = np.exp(_LOG_DISTANCES)
            return distances, np.full((len(distances), 2), -1)
        distances, inputs = zip(*map(_distances, values, owners), strict=True)
        return np.concatenate(distances), np.concatenate(inputs)


class _Chain:
    """How distances grow through the activations. Biases and skips only lessen that."""

    def __init__(self, layers: Sequence[_Layer], negligible: float) -> None:
        self._layers, self._negligible = layers, negligible
        # For each of _LOG_DISTANCES before a layer, the log distance at the end of the network.
        self._ends: dict[_Layer, Array] = {}
        self._amplifications: dict[_Layer, Array] = {}  # of its square, by the later layers
        later = _LOG_DISTANCES
        for layer in reversed(layers):
            after, _ = layer.response
            end = after + np.interp(after, _LOG_DISTANCES, later - _LOG_DISTANCES)
            self._amplifications[layer] = np.exp(2 * (end - after))
            self._ends[layer] = end
            later = np.maximum(later, end)

    def _matters(self, layer: _Layer, distance: Array | float) -> Array:
        end = np.interp(np.log(distance), _LOG_DISTANCES, self._ends[layer])
        return np.asarray(np.exp(2 * end) > self._negligible)

    def is_steep_after(self, layer: _Layer) -> bool:
        return bool(self._amplifications[layer].max() > _AMPLIFIED)

    @property
    def is_steep(self) -> bool:
        return any(map(self.is_steep_after, self._layers))

    def parting(self, x: Array, resolution: float, across_pixels: bool) -> Need:
        """The width, at a fluctuation of 1, at which enough units tell each pair apart."""
        # Inputs this near may come out of the first layer equal, and so are gauged as they are.
        if self._layers and self._matters(self._layers[0], FLOAT64_RESOLUTION):
            distances, inputs = _distances(x.reshape(len(x), -1), self._layers[0].inputs)
            if (lost := (distances > 0) & (distances < FLOAT64_RESOLUTION)).any():
                return _unresolved(inputs[lost][0], distances[lost][0])
        found = []
        for layer in filter(self.is_steep_after, self._layers):
            distances, inputs = layer.pairs(across_pixels)
            counted = (distances > 0) & self._matters(layer, np.maximum(distances, resolution / 30))
            distances, inputs = distances[counted], inputs[counted]
            if not distances.size:
                continue
            if distances.min() < resolution:
                return _unresolved(inputs[distances.argmin()], distances.min())
            amplified = self._amplifications[layer] > _AMPLIFIED
            rarities = np.interp(
                np.log(distances), _LOG_DISTANCES, np.where(amplified, layer.response[1], 1)
            )
            at = rarities.argmax()
            rarity = float(rarities[at])
            found.append(
                Need(
                    rarity - 1 + (_CAUTION - 1) * max(rarity - _ORDINARY_RARITY, 0),
                    f"narrow networks do not tell {_named(inputs[at])} apart: at {layer.name} they "
                    f"are within {distances[at]:.1g} of equal, opposite or in proportion, about "
                    f"one unit in {rarity:.2g} parts them, and later layers magnify that",
                    "Leave one of them out, or check a shallower or smoother network.",
                )
            )
        # The layers' fluctuations add up.
        return max(found, default=Need())._replace(width=sum(need.width for need in found))

    def needs_explicit_weights(self, across_pixels: bool, *, copies: bool) -> bool:
        for layer in self._layers:
            if self._matters(layer, _SPAN_RESOLUTION / 5):
                distances, _ = layer.pairs(across_pixels)
                if copies or (distances < _SPAN_RESOLUTION).any():
                    return True
        return False


def _distances(rows: Array, owners: Array) -> tuple[Array, Array]:
    """How far each pair of rows is from equal or opposite, as they are and at unit length."""
    sds = _rms(rows)
    rows, owners, sds = rows[sds > 0], owners[sds > 0], sds[sds > 0]
    i, j = np.triu_indices(len(rows), 1)
    largest, distances = sds.max(initial=0), []
    for scaled, sizes in (
        (rows / largest, np.maximum(sds[i], sds[j]) / largest),
        (rows / sds[:, None], 1),
    ):
        nearer = np.minimum(cdist(scaled, scaled), cdist(scaled, -scaled))
        distances.append(nearer[i, j] / sizes / math.sqrt(rows.shape[1]))
    return np.concatenate(distances), np.tile(np.stack([owners[i], owners[j]], axis=1), (2, 1))


def _dropout(rate: float, chain: _Chain) -> Need:
    """Few units may be kept. Or few are dropped, and they alone part equal inputs."""
    if chain.is_steep and 0 < rate < 0.5:
        rarity, fate = 1 / rate, "dropped, and later layers magnify that"
    else:
        rarity, fate = 1 / (1 - rate), "kept"
    return Need(
        _CAUTION * max(rarity - _ORDINARY_RARITY, 0),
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


def _unresolved(inputs: Array, distance: float) -> Need:
    return Need(
        math.inf,
        f"rounding does not tell {_named(inputs)} apart: they are within {distance:.1g} of equal, "
        "opposite or in proportion, and the network magnifies that",
        "Leave one of them out, or make them exactly equal.",
    )


def _named(inputs: Array) -> str:
    first, second = sorted(inputs)
    if first < 0:
        return f"any near pixels among these, which are too many to compare (over {_MOST_ROWS:,}),"
    if first == second:
        return f"two pixels of input {first}"
    return f"inputs {first} and {second}"


def _rarity(log_second: Array, log_fourth: Array) -> Array:
    """Infinite where the moments are 0 or overflow."""
    return np.nan_to_num(np.exp(log_fourth - 2 * log_second), nan=math.inf, posinf=math.inf)


def _rms(values: Array) -> Array:
    """Over the last axis, without squaring what would underflow."""
    largest = abs(values).max(axis=-1)
    scaled = values / np.where(largest > 0, largest, 1)[..., None]
    return np.asarray(largest * np.sqrt(np.square(scaled).mean(axis=-1)))

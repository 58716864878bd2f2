"""How many units an activation needs, before they show what it does to each input.

A layer's kernel is a mean of one term c for each unit. It is as steady as a mean of n / kappa
equal terms, where kappa = E c^2 / (E c)^2 is the terms' *rarity*. Until n is several times kappa,
the mean kernel does not move as 1/n, and it may not move at all. For an input, c is phi(u)^2.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from widelimit.kernels.support.arrays import Array
from widelimit.verify.engine.preconditions import responses

# A distance is the rms difference of two inputs' units, relative to the rms of the units.
LOG_DISTANCES = np.linspace(math.log(responses.SHIFTS[-1]), 0, 177)
ORDINARY_RARITY = 12  # twice a ReLU's. Up to here, the fluctuation of the draws is a fair guide
CAUTION = 2.5  # on rarity beyond that, which keeps the chance that no unit counts under 0.5%
_UNSEEN = 0.1  # the share of a unit's fourth moment that a sample may well have missed
_SIGHTINGS = 7  # expected, of the units that carry that share. There are none once in 1,000
_SKETCH = 32  # units from which distances are measured
_RESCALE = "Scale the inputs or the weights so that typical units make the activation's variance."


class Need(NamedTuple):
    """A least width, which is infinite if none will do, with its cause and what may remove that."""

    width: float = 0
    cause: str = ""
    advice: str = ""

    def over(self, divisor: float) -> "Need":
        return self._replace(width=self.width / divisor)


class GaugedActivation:
    """An activation, and the values that reach it: (inputs, pixels, units)."""

    def __init__(
        self, number: int, function: responses.Function, values: Array, inputs: Array
    ) -> None:
        self.name, self.function, self.inputs = f"activation {number}", function, inputs
        self.sds = rms(values)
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
            CAUTION * max(rarity - ORDINARY_RARITY, 0),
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
        """For each of LOG_DISTANCES before it: the log distance after it, and the rarity."""
        squares = self._for_each_input(self._at_each_scale(responses.log_moments))[:, :1]
        changes = self._over_pixels(self._at_each_scale(responses.log_change_moments))
        # Where nothing changes, nothing is missed. Where nothing fires, `firing` says so.
        changing = np.isfinite(changes[:, 0] - squares)
        after = np.where(changing, (changes[:, 0] - squares) / 2, 2 * LOG_DISTANCES[0])
        log_rarity = np.where(changing, changes[:, 1] - 2 * changes[:, 0], 0)
        log_shifts = np.log(responses.SHIFTS[::-1])
        after, log_rarity = (
            np.interp(LOG_DISTANCES, log_shifts, each.max(axis=0)[::-1])
            for each in (after, log_rarity)
        )
        return np.minimum(after, 0), np.exp(log_rarity)


def _rarity(log_second: Array, log_fourth: Array) -> Array:
    """Infinite where the moments are 0 or overflow."""
    rarity = np.exp(log_fourth - 2 * log_second)
    return np.where(np.isnan(rarity), math.inf, rarity)


def rms(values: Array) -> Array:
    """Over the last axis, without squaring what would underflow."""
    largest = abs(values).max(axis=-1)
    scaled = values / np.where(largest > 0, largest, 1)[..., None]
    return np.asarray(largest * np.sqrt(np.square(scaled).mean(axis=-1)))

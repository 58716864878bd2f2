"""A layer's weights and biases: their variances, and how far they are from a Gaussian draw."""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from widelimit.kernels.support.arrays import Array
from widelimit.limits.pytorch.reading.labels import Origin, block_of

_FALSE_ALARM = 1e-4  # of each test of a distribution's shape
_FALSE_ALARM_OF_A_MEAN = 1e-6
_FEWEST = 20  # values whose shape is tested
_MOST = 2**17
_NEGLIGIBLE = 0.02  # a unit's skewness or excess kurtosis. That moves a kernel by about 0.3%
_SMALLEST_GROUP = 64  # of weights, for it to be found to have another variance
_STANDARD_ERRORS = 8  # by which it must then differ


def on_host(tensor: Any) -> Array:
    """The tensor as a float64 array. Apple's MPS lacks that dtype, so it is moved first."""
    return np.asarray(tensor.detach().cpu().double().numpy())


class Entries:
    """The entries of a parameter that one layer uses in one role, with its channels first.

    Args:
        role: A key of `ROLES`.
        origin: The parameter.
        places: Where each entry lies in the parameter's memory.
        values: What the layer uses. The model may have scaled them.
        terms: How many of them a unit sums, if that is not all of a row.
    """

    def __init__(
        self, role: str, origin: Origin, places: Array, values: Any, terms: int | None = None
    ) -> None:
        self.role = role
        self.origin = origin
        self.values = values
        self.shape = places.shape
        self.fan_in = 1 if role == "positions" else math.prod(self.shape[1:])
        self.terms = terms or self.fan_in
        first = int(places.flat[0])
        self.places: slice | Array = places.ravel()
        if np.array_equal(self.places, np.arange(first, first + places.size)):
            self.places = slice(first, first + places.size)  # the usual case, which needs no memory

    def rows(self, channels: Array) -> "Entries":
        """Those that make some of the layer's channels."""
        places = np.r_[self.places].reshape(self.shape)[channels]
        values = self.values[channels.tolist()]
        return Entries(self.role, self.origin, places, values, self.terms)

    def in_role(self, role: str) -> "Entries":
        return Entries(role, self.origin, np.r_[self.places].reshape(self.shape), self.values)

    def unscaled(self, parameter: Any = None) -> Array:
        """The entries as the parameter holds them, or as its like in another model does."""
        block = block_of(self.origin.tensor if parameter is None else parameter)
        return on_host(block[self.places]).reshape(self.shape)

    @functools.cached_property
    def variance(self) -> float:
        """Their mean square times the fan-in."""
        return float(np.square(on_host(self.values).ravel()).mean()) * self.fan_in

    @functools.cached_property
    def factor(self) -> float:
        """What the model multiplies the parameter by, if it multiplies all entries alike."""
        own = self.unscaled().ravel()
        variance = float(np.square(own).mean()) * self.fan_in
        sign = np.sign(np.vdot(own, on_host(self.values)))
        return float(sign * math.sqrt(self.variance / variance)) if variance else 1.0

    def variance_in(self, parameters: Mapping[str, Any]) -> float:
        """`variance`, in another model of the same shape."""
        unscaled = self.unscaled(parameters[self.origin.name])
        return float(np.square(self.factor * unscaled).mean()) * self.fan_in

    @functools.cached_property
    def key(self) -> object:
        """It is equal for two uses of the same numbers in the same way."""
        places = self.places
        where = places.start if isinstance(places, slice) else digest(places)
        return self.role, self.origin, self.shape, where, self.factor


# The key of a layer that each role's variance adds to. Queries and keys multiply `score_var`.
ROLES = {
    "weights": "weight_var",
    "biases": "bias_var",
    "input weights": "input_var",
    "state weights": "state_var",
    "positions": "embedding_var",
    "queries' weights": "score_var",
    "keys' weights": "score_var",
}


def digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def departures(weights: Sequence[Entries], *, feeds_nonlinearity: bool) -> Iterator[str]:
    """What shows that a layer is not a draw of centred Gaussians, where the kernel depends on it.

    Through a linear map only means and variances reach the kernel. The shape of the distribution
    matters where a nonlinearity acts on the layer's units.
    """
    total = sum(entries.variance for entries in weights)
    for entries in weights:
        if not entries.variance:
            continue
        name = entries.role
        values = on_host(entries.values)
        share = entries.variance / total  # of a unit's variance, for inputs of size 1
        if _has_a_mean(values):
            yield f"its {name} have a mean of {values.mean():.3g}, not 0"
        elif feeds_nonlinearity and _cumulant_of_a_unit(values, share, entries.terms) > _NEGLIGIBLE:
            cause = "are too large"
            if name.endswith("weights"):
                cause = f"a fan-in of {entries.terms} is too small"
            yield f"its {name} are not Gaussian, and {cause} for its units to be"
        if _is_uneven(values):
            yield f"the variance of its {name} differs between its channels, or across its filter"
        if not np.allclose(values, entries.factor * entries.unscaled(), rtol=0.02, atol=1e-7):
            yield f"its {name} are masked or scaled one by one, as in pruning"


def _has_a_mean(values: Array) -> bool:
    """By Student's t-test."""
    if values.size < 2:
        return False
    limit = -scipy.special.stdtrit(values.size - 1, _FALSE_ALARM_OF_A_MEAN / 2)
    return bool(abs(values.mean()) > limit * values.std(ddof=1) / np.sqrt(values.size))


def _cumulant_of_a_unit(values: Array, share: float, terms: int) -> float:
    """The largest that `values` give to a unit of variance 1, as `terms` terms of its sum.

    One of order k is theirs times share^(k/2) / terms^(k/2 - 1). Only those that the values show
    beyond chance count, and any other departure counts as 1 at order 5.
    """
    if values.size < _FEWEST:
        return 0.0
    some = values.ravel()
    if some.size > _MOST:
        some = np.random.default_rng(0).choice(some, _MOST, replace=False)
    some = some / np.sqrt(np.square(values).mean())
    if not some.any():  # hardly any of them is not 0
        return np.inf
    stats = scipy.stats
    cumulants: dict[int, tuple[Any, Any]] = {
        3: (stats.skew(some), stats.skewtest(some)),
        4: (stats.kurtosis(some), stats.kurtosistest(some)),
        5: (1.0, stats.ks_1samp(some, scipy.special.ndtr, method="asymp")),
    }
    shown = (
        abs(float(size)) * share ** (order / 2) / terms ** (order / 2 - 1)
        for order, (size, test) in cumulants.items()
        if test.pvalue < _FALSE_ALARM
    )
    return float(max(shown, default=0.0))


def _is_uneven(weights: Array) -> bool:
    """Whether the weights at one place on an axis have a mean square that is far from the rest."""
    squares = np.square(weights)
    mean = squares.mean()
    spread = max(squares.std(), mean)  # weights of one size differ by rounding alone
    for axis, length in enumerate(weights.shape):
        count = weights.size // length
        means = squares.mean(axis=tuple(set(range(weights.ndim)) - {axis}))
        limit = _STANDARD_ERRORS * spread / np.sqrt(count)
        if count >= _SMALLEST_GROUP and np.abs(means - mean).max() > limit:
            return True
    return False

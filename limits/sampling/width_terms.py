"""The 1/n bias and variance of a kernel, measured on finite networks where there is no theory.

Networks of widths n and 2n give both without the limit, which need have no formula:
E K_n - E K_2n = bias / 2n, and 4 n Var K_2n - n Var K_n = variance, each to the next order.
"""

import functools
import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit.kernels.model.graphs import features_of
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError, shown, whole_number
from widelimit.limits.networks.channels import width_step
from widelimit.limits.networks.finite import conditional_kernels
from widelimit.limits.sampling.drawing import Drawing, batches
from widelimit.limits.sampling.monte_carlo import OTHER_STREAM

COVERAGE = 0.99  # of an upper bound
FALSE_BIAS = 1e-3  # the chance that noise in any entry is taken for a bias
MAX_SECONDS = 1800
_FIRST_WIDTH = 16
_PILOT_DRAWS, _FEWEST_DRAWS, _MOST_DRAWS = 64, 200, 50_000
_SMALL_PARAMETER = 0.1  # Var(K_n) / K^2, up to which the terms in 1/n^2 are left out
_ROUNDING = 1e-9  # relative to the diagonal


class Estimate(NamedTuple):
    """A mean and its standard error, entry by entry."""

    mean: Array
    stderr: Array


@dataclass(frozen=True, eq=False)
class MeasuredTerms:
    """E K_n = K + bias / n and Var K_n = variance / n, for K_n[i, j] / sqrt(K[i, i] K[j, j]).

    Attributes:
        width: n. As many networks were drawn at twice that width.
        draws: How many at each.
        bias: (rows, rows). It is 0 for a row whose kernel is 0.
        variance: The same.
    """

    width: int
    draws: int
    bias: Estimate
    variance: Estimate

    def is_biased(self) -> Array:
        """The entries whose bias is beyond what noise would give any of them."""
        entries = math.comb(len(self.bias.mean) + 1, 2)
        z = -special.stdtrit(self.draws - 1, FALSE_BIAS / 2 / entries)
        return np.asarray(abs(self.bias.mean) > z * self.bias.stderr + _ROUNDING)

    def upper_bounds(self) -> tuple[Array, Array]:
        """Of |bias| and the variance. The largest covers whenever that of the worst entry does."""
        z = special.stdtrit(self.draws - 1, COVERAGE)
        variance = np.maximum(self.variance.mean + z * self.variance.stderr, 0)
        return abs(self.bias.mean) + z * self.bias.stderr, variance


def measure_terms(
    net: Network,
    x: Array,
    *,
    seed: int,
    budget: float,
    progress: bool = True,
) -> MeasuredTerms:
    """Double the width until Var K_n is a tenth of K^2, and spend the budget there.

    Args:
        net: Any network.
        x: The inputs, (N, *pixels, channels).
        seed: It fixes the networks.
        budget: Nominal core-seconds. Whatever it is, each width gets 200 networks at least.
        progress: Whether a long job shows its progress.
    """
    seed = whole_number("seed", seed, least=0)
    if not 0 <= budget < math.inf:
        raise InputError(f"budget must be a finite number of seconds; got {shown(budget)}")

    def job(width: int, draws: int, stream: int) -> Drawing:
        weight_free = x.ndim == 2
        own_seed = seed + stream * OTHER_STREAM
        return Drawing(net, x, width, 1, draws, own_seed, weight_free, "numpy", "float64")

    def seconds(width: int) -> float:
        """For a network of this width, and one of twice that."""
        return sum(_seconds(job(each, 1, 0)) for each in (width, 2 * width))

    if label := job(_FIRST_WIDTH, 1, 0).network.stays_random:
        raise InputError(
            f"{label} keeps the kernel random at any width, so its variance has no term in 1/n. "
            "Use linear scaling, or monte_carlo and its standard error"
        )
    step = width_step(net)  # rounded channels would add a bias of their own
    width = step * math.ceil(_FIRST_WIDTH / step)
    least = _FEWEST_DRAWS * seconds(width)
    if least > max(budget, MAX_SECONDS):
        raise InputError(
            f"measuring the terms on {len(x):,} inputs takes {least:.0e} core-seconds or more; the "
            f"limit is {MAX_SECONDS:,}, or a larger budget. Use fewer inputs, or downsample them"
        )

    while True:
        pilot = _moments(job(width, _PILOT_DRAWS, 2), None, progress)
        is_wide = _relative(pilot, pilot)[1].mean.max() <= _SMALL_PARAMETER
        if is_wide or _FEWEST_DRAWS * seconds(2 * width) > budget:
            break
        width *= 2
    draws = int(min(max(budget / seconds(width), _FEWEST_DRAWS), _MOST_DRAWS))
    narrow = _moments(job(width, draws, 0), pilot, progress)
    wide = _moments(job(2 * width, draws, 1), pilot, progress)

    (narrow_mean, narrow_variance), (wide_mean, wide_variance) = (
        _relative(each, wide) for each in (narrow, wide)
    )
    _warn_if_unsure(job(width, 1, 0), 2 * width, wide.mean, wide_variance.mean)
    bias = _difference(2 * width, narrow_mean, 2 * width, wide_mean)
    variance = _difference(4 * width, wide_variance, width, narrow_variance)
    return MeasuredTerms(width, draws, bias, variance)


def _warn_if_unsure(job: Drawing, width: int, kernel: Array, relative_variance: Array) -> None:
    is_silent = ~np.logical_or.reduceat(np.diag(kernel) != 0, job.first_rows)
    is_silent &= np.array([features_of(one).any() for one in job.x])
    if is_silent.any():
        doubt = (
            f"every network gave 0 for input {is_silent.argmax()}, so units that seldom fire may "
            "have been missed"
        )
    elif relative_variance.max() > _SMALL_PARAMETER:
        doubt = (
            f"the kernel still varies by {math.sqrt(relative_variance.max()):.0%} of the diagonal, "
            "so terms in 1/n^2 may spoil the measurement"
        )
    else:
        return
    advice = "Raise the budget, or use fewer inputs"
    warnings.warn(f"at width {width:,} {doubt}. {advice}", AccuracyWarning, stacklevel=3)


def _seconds(job: Drawing) -> float:
    """For one network. A formula and not a clock, so that a seed fixes the result."""
    network = job.network
    each_input = 30 * network.values + network.products / 8
    each_entry = 20 + job.features / 8
    return 1e-9 * (15 * network.normals + len(job.x) * each_input + job.rows**2 * each_entry)


class _Moments(NamedTuple):
    """The means of the first four powers of (K_n - centre) / unit."""

    draws: int
    centre: Array
    unit: Array
    powers: Array

    @property
    def mean(self) -> Array:
        return np.asarray(self.centre + self.unit * self.powers[0])


def _moments(job: Drawing, pilot: _Moments | None, progress: bool) -> _Moments:
    """Powers about the pilot's mean and in its units neither cancel nor overflow."""

    def kernels(normals: Array) -> Array:
        return conditional_kernels(job.bias_var, job.forward(normals, "features"))

    with np.errstate(all="ignore"):
        centre = pilot.mean if pilot else kernels(job.draw(next(job.every_block()))[:1])[0]
    sds = np.sqrt(np.maximum(np.diag(job.at_home(centre)), 0))
    sds[sds == 0] = sds.max() or 1
    unit = np.outer(sds, sds)

    def sums(normals: Array) -> Array:
        total = np.zeros((4, *centre.shape))
        for batch in batches(normals, job.rows * max(job.rows, job.features)):
            errors = (kernels(batch) - centre) / unit
            squares = errors * errors
            total += [p.sum(axis=0) for p in (errors, squares, squares * errors, squares * squares)]
        return total

    blocks = job.blocks(sums, job.rows * (24 * job.rows + job.features), 32 * unit.size, progress)
    with np.errstate(all="ignore"):
        total = functools.reduce(np.add, blocks)
    return _Moments(job.draws, centre, unit, job.at_home(total / job.draws))


def _relative(moments: _Moments, reference: _Moments) -> tuple[Estimate, Estimate]:
    """The mean of K_n less its centre, and its variance, relative to the reference's diagonal."""
    sds = np.sqrt(np.maximum(np.diag(reference.mean), 0))
    inverse = np.divide(1, sds, np.zeros_like(sds), where=sds > 0)
    scale = moments.unit * np.outer(inverse, inverse)
    first, second, third, fourth = moments.powers
    central_second = np.maximum(second - first**2, 0)
    central_fourth = fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4
    draws = moments.draws
    variance = central_second * draws / (draws - 1)
    its_variance = np.maximum(central_fourth - central_second**2, 0) / (draws - 1)
    return (
        Estimate(scale * first, scale * np.sqrt(variance / draws)),
        Estimate(scale**2 * variance, scale**2 * np.sqrt(its_variance)),
    )


def _difference(factor: int, first: Estimate, other_factor: int, second: Estimate) -> Estimate:
    """Of multiples of two independent estimates."""
    return Estimate(
        factor * first.mean - other_factor * second.mean,
        np.hypot(factor * first.stderr, other_factor * second.stderr),
    )

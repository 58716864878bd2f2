"""`check_sampler`: someone's finite networks against the limit that they should have."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from widelimit.kernels.exact import nngp
from widelimit.kernels.model.inputs import InputsLike
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, fraction, shown, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import hidden_layers
from widelimit.limits.sampling import ragged
from widelimit.verify.checks.check_kernel import (
    effort_for,
    few_inputs,
    for_the_user,
    relative,
    row_counts,
)
from widelimit.verify.engine import decide, sequential
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.engine.ladders import Ladders
from widelimit.verify.engine.preconditions import samples
from widelimit.verify.engine.rungs import SECOND_LOOK
from widelimit.verify.engine.sequential import KernelCheck
from widelimit.verify.engine.undecidable import UndecidableError, blaming

Sampler = Callable[[Any, int, int], ArrayLike]

_SEEDS = 2**32  # as many as every library takes
_QUARTILE = float(special.ndtri(0.75))
# A variance that is off by e moves the mass between the quartiles by 0.21 e, so this keeps the
# test of the law a little more lenient than that of the covariance.
_LAW_SCALE = 3
_FEWEST = 8 * decide.FEWEST_DRAWS  # squares of outputs are skewed
_WIDTHS_BUDGET = 300
_MOST_WEIGHTS = 2**25  # in one of the sampler's networks, of which it must draw thousands
_ADVICE = "Return more outputs from each call, or use a wider tolerance or a larger max_draws."


def check_sampler(
    net: Network,
    x: InputsLike,
    sampler: Sampler,
    *,
    seed: int,
    tolerance: float = 0.05,
    error_rate: float = 1e-3,
    max_draws: int = 1_000_000,
    progress: bool = True,
) -> KernelCheck:
    """Whether the outputs of `sampler` tend to N(0, K) with the width, for the kernel K of `net`.

    Their covariance, their mean, and their mass between the GP's quartiles are tested, as
    `check_kernel` does it. An output whose variance is 0 in the GP must be 0.

    The chance of a wrong verdict is at most `error_rate`, on the conditions of `check_kernel`,
    which are tested in the same way. A difference that shrinks with the width refutes only if it
    would stay beyond the tolerance when falling as slowly as 1 / log n. No test can see what the
    sampler does only at greater widths, or too rarely to be drawn.

    Args:
        net: A network that has an exact kernel.
        x: N inputs, as (N, *pixels, channels), or a list of N graphs or of N inputs whose pixels
            differ. The sampler is given such inputs as a list.
        sampler: `sampler(x, width, seed)` returns one random network's outputs, as (N,) or
            (N, outputs). More outputs mean fewer calls. If `net` keeps pixels, there is a row
            for each, in C order. At each width that is asked for, a concat's shares are whole
            numbers of channels, or very nearly, and so are the heads of attention.
        seed: It fixes the seeds that the sampler is given.
        tolerance: For each entry of the covariance, relative to the diagonal, and for each mean,
            in standard deviations.
        error_rate: The chance of a wrong verdict, over all entries and all looks at the draws.
        max_draws: The most calls of the sampler.
        progress: Whether to show a bar on long work.

    Returns:
        The verdict, with the differences in the covariance. Its `detail` names a wrong mean or law.

    Raises:
        InputError: If `net` has no exact kernel on `x`, or the sampler's outputs have the wrong
            shape, are not finite or ignore the seed.
    """
    inputs = few_inputs(x, net, any_shapes=True)
    tolerance = fraction("tolerance", tolerance)
    error_rate = fraction("error_rate", error_rate)
    seed = whole_number("seed", seed, least=0)
    max_draws = whole_number("max_draws", max_draws)
    if not callable(sampler):
        raise InputError(f"sampler must be a function f(x, width, seed); got {shown(sampler)}")
    counts = row_counts(net, inputs)
    rows = int(counts.sum())
    limit = nngp(net, inputs, backend="numpy", progress=progress)
    # The differences are the covariance's rows, then a row of means, then one of central masses.
    differences = rows * (rows + 2)
    is_moment = np.arange(differences) < rows * (rows + 1)

    with Progress("calls of the sampler", max_draws, show=progress) as bar:
        ladders = Ladders(inputs, effort_for(tolerance, _WIDTHS_BUDGET), (seed,), "numpy", bar)
        seeds = (n % _SEEDS for n in itertools.count(ladders.seed_for("sampler")))

        def ladder(widening: int) -> sequential.Ladder:
            repeated = ragged.repeated_rows(counts)
            widths = _widths(ladders, net, limit[np.ix_(repeated, repeated)], widening)
            streams = [_Stream(sampler, inputs, width, seeds, limit, bar) for width in widths]

            def estimate(counts: list[int]) -> list[samples.Mean]:
                return [stream.first(n) for stream, n in zip(streams, counts, strict=True)]

            ones = np.ones(len(widths))
            return sequential.Ladder(widths, ones, ones, _FEWEST, estimate, foreign=is_moment)

        try:
            found = sequential.settle(ladder, tolerance, error_rate, max_draws)
        except UndecidableError as error:
            found = sequential.Decision.none(differences, error)

    difference = found.difference.reshape(-1, rows)
    radius = found.radius.reshape(-1, rows)
    notes = [found.explained(_ADVICE)]
    if found.verdict is Verdict.REFUTED:
        notes += _faults(difference, abs(difference) - radius > tolerance, limit)
    return KernelCheck(
        verdict=found.verdict.value,
        difference=difference[:rows],
        radius=radius[:rows],
        tolerance=tolerance,
        error_rate=error_rate,
        draws=found.draws,
        widths=found.widths,
        detail=" ".join(filter(None, notes)),
    )


def _faults(difference: Array, is_off: Array, limit: Array) -> Iterator[str]:
    """The first output with each fault that the covariance's entries do not show."""
    means, masses = -2, -1
    is_blank = limit.diagonal() == 0
    for i in np.flatnonzero(is_off.diagonal() & is_blank)[:1]:
        yield f"Output {i} is not 0, where the GP's always is."
    for i in np.flatnonzero(is_off[means])[:1]:
        yield f"Output {i} has mean {difference[means, i]:+.2f} sd, where the GP's is 0."
    for i in np.flatnonzero(is_off[masses] & ~is_blank)[:1]:
        share = np.clip(0.5 + difference[masses, i] / _LAW_SCALE, 0, 1)
        yield f"Output {i} lies between the GP's quartiles {share:.0%} of the time."


def _widths(ladders: Ladders, net: Network, limit: Array, widening: int) -> list[int]:
    """Two at first. A later look has a third, which shows how the differences fall."""
    if not hidden_layers(net):
        ladders.require_precision(net, has_limit=True)
        return [1]
    with hardware.using(None):
        narrowest = widening * ladders.ladder(net, limit)[0].width
    widths = [narrowest, SECOND_LOOK * narrowest]
    if widening > 1:
        widths.insert(0, narrowest // SECOND_LOOK)
    with blaming(ladders.need):
        if ragged.network_on(net, ladders.x, widths[-1]).normals > _MOST_WEIGHTS:
            raise UndecidableError(
                f"at width {widths[-1]:,} the sampler would draw over {_MOST_WEIGHTS:,} weights"
            )
    return widths


class _Stream:
    """The sampler's networks of one width, as running sums."""

    def __init__(
        self,
        sampler: Sampler,
        x: Array,
        width: int,
        seeds: Iterator[int],
        limit: Array,
        bar: Progress,
    ) -> None:
        self._sampler = sampler
        self._x = x
        self._width = width
        self._seeds = seeds
        self._bar = bar
        self._rows = len(limit)
        self._sd = np.sqrt(np.diag(limit))
        self._limit = relative(limit, limit)
        self._mass = np.where(np.diag(limit) > 0, 0.5, 1)
        self._sums = np.zeros((3, self._rows * (self._rows + 2)))  # of the first three powers
        self._count = 0

    def first(self, count: int) -> samples.Mean:
        """The mean differences over the first `count` calls."""
        size = max(min(256, 2**20 // self._sums.size), 2)
        while self._count < count:
            differences = self._differences(min(size, count - self._count))
            self._sums += [(differences**power).sum(axis=0) for power in (1, 2, 3)]
            self._count += len(differences)
        mean, square, cube = self._sums / count
        third = cube - 3 * mean * square + 2 * mean**3
        return samples.Mean(mean, np.maximum(square - mean**2, 0) / (count - 1), third / count**2)

    def _differences(self, calls: int) -> Array:
        """For each new call, its covariances, means and central masses, less the GP's."""
        outputs = [self._call() for _ in range(calls)]
        if len({each.shape for each in outputs}) > 1:
            raise InputError("the sampler's number of outputs changes from call to call")
        drawn = np.array(outputs, float)
        sd = self._sd[:, None]
        # A blank output has no scale, so any value but 0 counts as a standard deviation.
        f = np.divide(drawn, sd, out=np.sign(drawn), where=sd > 0)
        if not self._count and f.any() and (f == f[0]).all():
            raise InputError("the sampler gives the same outputs for every seed; use its seed")
        central = (abs(f) < _QUARTILE).mean(axis=2) - self._mass
        covariance = f @ f.swapaxes(1, 2) / f.shape[2] - self._limit
        return np.hstack([covariance.reshape(calls, -1), f.mean(axis=2), _LAW_SCALE * central])

    def _call(self) -> Array:
        seed = next(self._seeds)
        x = for_the_user(self._x)
        outputs = np.array(devices.on_host(self._sampler(x, self._width, seed)))
        self._bar.advance(1)
        is_shaped = outputs.ndim in (1, 2) and len(outputs) == self._rows and outputs.size > 0
        if not (is_shaped and outputs.dtype.kind in "biuf"):
            raise InputError(
                f"the sampler must return numbers of shape ({self._rows},) or ({self._rows}, "
                f"outputs); it returned {outputs.dtype} of shape {outputs.shape}"
            )
        if not np.isfinite(outputs).all():
            raise InputError(
                f"the sampler's outputs are not finite at width {self._width} and seed {seed}"
            )
        return outputs.reshape(len(outputs), -1)

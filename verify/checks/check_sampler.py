"""`check_sampler`: someone's finite networks against the limit that they should have."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from widelimit.kernels.exact import nngp
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, fraction, shown, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import FiniteNetwork, hidden_layers
from widelimit.verify.checks.check_kernel import effort_for, few_inputs, relative
from widelimit.verify.engine import decide, sequential
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.engine.network_draws import SECOND_LOOK, Ensembles, UndecidableError, blaming
from widelimit.verify.engine.preconditions import samples
from widelimit.verify.engine.sequential import KernelCheck

Sampler = Callable[[Array, int, int], ArrayLike]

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
    x: ArrayLike,
    sampler: Sampler,
    *,
    seed: int,
    tolerance: float = 0.05,
    error_rate: float = 1e-3,
    max_draws: int = 1_000_000,
    progress: bool = True,
) -> KernelCheck:
    """Whether the networks of `sampler` tend to the GP of `net`, to within `tolerance`.

    `sampler(x, width, seed)` returns one random network's outputs, as (N,) or (N, outputs). More
    outputs mean fewer calls. Their covariance, their mean, and their mass between the GP's
    quartiles are tested, as `check_kernel` does it, in at most `max_draws` calls. An output
    whose variance is 0 in the GP must be 0.

    The chance of a wrong verdict is at most `error_rate`, on the conditions of `check_kernel`,
    which are tested in the same way. A difference that shrinks with the width refutes only if it
    would stay beyond the tolerance when falling as slowly as 1 / log n. No test can see what the
    sampler does only at greater widths, or too rarely to be drawn.
    """
    inputs = few_inputs(x, net)
    tolerance, error_rate = fraction("tolerance", tolerance), fraction("error_rate", error_rate)
    seed, max_draws = whole_number("seed", seed, least=0), whole_number("max_draws", max_draws)
    if not callable(sampler):
        raise InputError(f"sampler must be a function f(x, width, seed); got {shown(sampler)}")
    limit, count = nngp(net, inputs, backend="numpy", progress=progress), len(inputs)

    with Progress("calls of the sampler", max_draws, show=progress) as bar:
        ensembles = Ensembles(inputs, effort_for(tolerance, _WIDTHS_BUDGET), (seed,), "numpy", bar)
        seeds = (n % _SEEDS for n in itertools.count(ensembles.seed_for("sampler")))

        def ladder(widening: int) -> sequential.Ladder:
            widths = _widths(ensembles, net, limit, widening)
            streams = [_Stream(sampler, inputs, width, seeds, limit, bar) for width in widths]
            ones = np.ones(len(widths))
            moments = np.arange(count * (count + 2)) < count * (count + 1)
            return sequential.Ladder(
                widths, ones, ones, _FEWEST, lambda n: list(map(_Stream.first, streams, n)), moments
            )

        try:
            found = sequential.settle(ladder, tolerance, error_rate, max_draws)
        except UndecidableError as error:
            found = sequential.Decision.none(count * (count + 2), error)

    difference, radius = (part.reshape(-1, count) for part in (found.difference, found.radius))
    off = (abs(difference) - radius > tolerance) & (found.verdict is Verdict.REFUTED)
    notes = [found.explained(_ADVICE)]
    for i in np.flatnonzero(off.diagonal() & (limit.diagonal() == 0))[:1]:
        notes.append(f"Output {i} is not 0, where the GP's always is.")
    for i in np.flatnonzero(off[count])[:1]:
        notes.append(f"Output {i} has mean {difference[count, i]:+.2f} sd, where the GP's is 0.")
    for i in np.flatnonzero(off[count + 1] & (limit.diagonal() > 0))[:1]:
        share = np.clip(0.5 + difference[count + 1, i] / _LAW_SCALE, 0, 1)
        notes.append(f"Output {i} lies between the GP's quartiles {share:.0%} of the time.")
    parts = difference[:count], radius[:count], tolerance, error_rate, found.draws, found.widths
    return KernelCheck(found.verdict.value, *parts, " ".join(filter(None, notes)))


def _widths(ensembles: Ensembles, net: Network, limit: Array, widening: int) -> list[int]:
    """Two at first. A later look has a third, which shows how the differences fall."""
    if not hidden_layers(net):
        ensembles.require_precision(net, has_limit=True)
        return [1]
    with hardware.using(None):
        narrowest = widening * ensembles.ladder(net, limit)[0].width
    widths = [narrowest, SECOND_LOOK * narrowest]
    if widening > 1:
        widths.insert(0, narrowest // SECOND_LOOK)
    with blaming(ensembles.need):
        if FiniteNetwork(net, ensembles.x.shape[1:], widths[-1]).normals > _MOST_WEIGHTS:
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
        self._sampler, self._x, self._width, self._seeds, self._bar = sampler, x, width, seeds, bar
        self._sd = np.sqrt(np.diag(limit))
        self._limit = relative(limit, limit)
        self._mass = np.where(np.diag(limit) > 0, 0.5, 1)
        self._sums = np.zeros((3, len(x) * (len(x) + 2)))  # of the first three powers
        self._count = 0

    def first(self, count: int) -> samples.Mean:
        size = max(min(256, 2**20 // self._sums.size), 2)
        while self._count < count:
            outputs = [self._call() for _ in range(min(size, count - self._count))]
            if len({each.shape for each in outputs}) > 1:
                raise InputError("the sampler's number of outputs changes from call to call")
            # A blank output has no scale, so any value but 0 counts as a standard deviation.
            drawn, sd = np.array(outputs, float), self._sd[:, None]
            f = np.divide(drawn, sd, out=np.sign(drawn), where=sd > 0)
            if not self._count and f.any() and (f == f[0]).all():
                raise InputError("the sampler gives the same outputs for every seed; use its seed")
            central = (abs(f) < _QUARTILE).mean(axis=2) - self._mass
            covariance = f @ f.swapaxes(1, 2) / f.shape[2] - self._limit
            rows = np.hstack([covariance.reshape(len(f), -1), f.mean(axis=2), _LAW_SCALE * central])
            self._sums += [(rows**power).sum(axis=0) for power in (1, 2, 3)]
            self._count += len(f)
        mean, square, cube = self._sums / count
        third = cube - 3 * mean * square + 2 * mean**3
        return samples.Mean(mean, np.maximum(square - mean**2, 0) / (count - 1), third / count**2)

    def _call(self) -> Array:
        seed = next(self._seeds)
        outputs = np.array(devices.on_host(self._sampler(self._x.copy(), self._width, seed)))
        self._bar.advance(1)
        shaped = outputs.ndim in (1, 2) and len(outputs) == len(self._x) and outputs.size
        if not (shaped and outputs.dtype.kind in "biuf"):
            raise InputError(
                f"the sampler must return numbers of shape ({len(self._x)},) or ({len(self._x)}, "
                f"outputs); it returned {outputs.dtype} of shape {outputs.shape}"
            )
        if not np.isfinite(outputs).all():
            raise InputError(
                f"the sampler's outputs are not finite at width {self._width} and seed {seed}"
            )
        return outputs.reshape(len(outputs), -1)

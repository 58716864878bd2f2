"""The variational posterior on M inducing points (Titsias 2009), in O(M^2) memory.

It replaces K by Q = K_nm K_mm^-1 K_mn = A^T A in the likelihood. So the N x N solve becomes one
with B = A A^T + noise I, and the data enter only through the sums of inducing_sums.py.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from widelimit.kernels.inference import forecast
from widelimit.kernels.inference.checkpoints import Checkpoint
from widelimit.kernels.inference.cholesky import Triangle
from widelimit.kernels.inference.conjugate_gradients import column_exponents
from widelimit.kernels.inference.fit import LEAST_NOISE, Noise, SolvedSystem, jitters, least_pivot
from widelimit.kernels.inference.given_kernels import GivenKernel, KernelMatrices
from widelimit.kernels.inference.inducing_sums import Projection, Sums, Whitening
from widelimit.kernels.inference.store import INDUCING, Store, fingerprint
from widelimit.kernels.inference.targets import Targets
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.inference.training_rows import TrainingRows
from widelimit.kernels.model.inputs import copy_of
from widelimit.kernels.runtime.covariance import Covariance, InputRange, TileSource
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress

SECONDS_BETWEEN_CHECKPOINTS = 20
_MOST_POINTS = math.isqrt(2**31 - 1)  # LAPACK may count a matrix's entries in 32 bits
_MOST_EXCESS = 1e-4  # of the trace


class InducingSystem(NamedTuple):
    """The two factors that give variances. That of B is for this `shift`, the noise."""

    whitening: Whitening
    factored: Triangle
    shift: float

    def explained(self, rows: Array, *, full: bool) -> Array:
        """A*^T (I - noise B^-1) A*, or its diagonal, for new rows against the pivots."""
        whitened = self.whitening.whitened(rows)
        seen = whitened @ whitened.T if full else np.einsum("ij,ij->i", whitened, whitened)
        return np.asarray(seen - self.shift * self.factored.explained(whitened, full=full))


class InducingFit(NamedTuple):
    """What `Posterior` predicts from, and what it reports.

    Attributes:
        tiles: The kernel of the pivots, against which new inputs are set.
        solved: The weights of those.
        rows: The inducing points, as rows of the training kernel.
        evidence_bound: F <= log p(y).
        missed_trace: tr(K - Q) / tr(K).
    """

    tiles: Tiles
    solved: SolvedSystem
    rows: Array
    evidence_bound: float
    missed_trace: float


def inducing_fit(
    covariance: TileSource,
    x: Array,
    targets: Targets,
    noise: Noise,
    count: int,
    resources: Resources,
    test_sets: Sequence[Array] = (),
    *,
    variance: bool = False,
) -> InducingFit:
    """On `count` random labelled rows, or all. `test_sets` and `variance` are for the forecast."""
    count = min(count, len(targets.values))
    _require_suitable(covariance, x, noise, count)
    exponents = column_exponents(targets.values)
    units = np.ldexp(targets.values, -exponents)  # the bound squares them
    data = TrainingRows.of(x, covariance.row_counts(x), targets.labelled, units)
    chosen = data.sample(count)
    is_own = np.isin(data.owners, data.owners[chosen])
    own = data.only(is_own).gathered()  # the inducing inputs, with all their labelled rows
    among_own = np.searchsorted(np.flatnonzero(is_own), chosen)

    storeless = replace(resources, store=None)  # K_nm is used once, and is as large as N M
    cross = Tiles.of(covariance, x, own.x, storeless)
    in_a_block = min(cross.size, cross.shape[0])
    memory = 8 * (len(own.y) ** 2 + 4 * (len(own.y) + in_a_block) * count)
    hardware.require_memory(memory, f"a posterior on {count:,} inducing points", "Use fewer")
    store = None if resources.store is None else Store.of(resources.store, covariance, x, None)
    checkpoint = Checkpoint(store, "sums", data.rows, chosen, units)
    saved = checkpoint.load()
    if resources.progress and isinstance(covariance, Covariance):
        done = int(Sums(*saved[2:]).rows) if saved else 0
        _forecast(cross.only(data.rows[done:], None), count, memory, test_sets, variance=variance)

    if saved:
        whitening = Whitening(saved[0], Triangle.unpacked(len(saved[0]), saved[1]))
        sums = Sums(*saved[2:])
    else:
        whitening, sums = _of_inducing_inputs(covariance, own, among_own, resources, store)
        _save(checkpoint, whitening, sums)
    del saved
    points = own.only(among_own[np.sort(whitening.pivots)]).gathered()
    rest = data.only(np.flatnonzero(~is_own)[int(sums.rows) - len(own.y) :])
    projection = Projection(covariance, points, whitening, cross.size)
    sums = _completed(sums, projection, rest, storeless, checkpoint)
    _require_no_excess(sums, covariance)

    with hardware.algebra(resources.threads):
        solved, bound = _solved(whitening, sums, units, exponents, noise, resources.progress)
    side = InputRange(copy_of(points.x, "the inducing inputs"))  # a list's are still the user's
    tiles = Tiles(covariance, side, side, storeless, None, size=cross.size)
    missed = float(sums.missed / sums.trace)
    return InducingFit(tiles.only(None, points.rows), solved, data.rows[chosen], bound, missed)


def _require_suitable(covariance: TileSource, x: Array, noise: Noise, count: int) -> None:
    if isinstance(covariance, KernelMatrices):
        raise InputError(
            "inducing points save computing the whole kernel, and a precomputed one is whole. "
            "Give the kernel as a function, or leave out inducing"
        )
    if noise.value == 0:
        raise InputError(
            "inducing points need a noise above 0: with none, they would have to explain every "
            "target exactly, and the bound on the evidence would be minus infinity"
        )
    if count > _MOST_POINTS:
        raise InputError(f"inducing is at most {_MOST_POINTS:,}, the most that LAPACK can factor")
    covariance.require_any_numbering(x[0].shape)


def _of_inducing_inputs(
    covariance: TileSource,
    own: TrainingRows,
    chosen: Array,
    resources: Resources,
    store: Store | None,
) -> tuple[Whitening, Sums]:
    """The factor, and the sums over `own`, from one symmetric kernel.

    So an inducing point is its row of the data itself, even to its mask under dropout.
    """
    side = InputRange(own.x)
    name = f"{INDUCING}{fingerprint(own.x)[:32]}"
    rows = own.rows
    tiles = Tiles(covariance, side, side, resources, store, name).only(rows, rows)
    kernel = tiles.assemble(np.empty(tiles.shape))
    with hardware.algebra(resources.threads):
        whitening = Whitening.of(kernel[np.ix_(chosen, chosen)], covariance.eps)
        variances = kernel.diagonal().copy()
        kernel = kernel.take(chosen[np.sort(whitening.pivots)], axis=1)
        return whitening, Sums.of(whitening.whitened(kernel), variances, own.y)


def _completed(
    sums: Sums,
    projection: Projection,
    rest: TrainingRows,
    resources: Resources,
    checkpoint: Checkpoint,
) -> Sums:
    """`sums` with those of the `rest`, added in the order of the data."""
    total = int(sums.rows) + len(rest.y)
    last_saved = time.monotonic()
    with Progress("inducing points", max(len(rest.y), 1), show=resources.progress) as bar:
        for more in projection.in_parts(rest, resources, bar):
            sums = sums.plus(more)
            if sums.rows == total or time.monotonic() >= last_saved + SECONDS_BETWEEN_CHECKPOINTS:
                _save(checkpoint, projection.whitening, sums)
                last_saved = time.monotonic()
    return sums


def _save(checkpoint: Checkpoint, whitening: Whitening, sums: Sums) -> None:
    """With their factor, since another machine's rounding could choose other pivots."""
    checkpoint.save([whitening.pivots, whitening.factor.packed(), *sums])


def _require_no_excess(sums: Sums, covariance: TileSource) -> None:
    """K - Q is a Schur complement, so it has no negative variance if K is a kernel."""
    if sums.excess <= _MOST_EXCESS * sums.trace:
        return
    if isinstance(covariance, GivenKernel):
        advice = "If it was computed in float32, give it in float32"
    else:
        advice = "Its rounding errors are too large for these points: use float64, or fewer points"
    raise InputError(
        "the kernel is not positive semidefinite: the inducing points explain more than the whole "
        f"variance of some rows, by {sums.excess:.3g} where its trace is {sums.trace:.3g}. {advice}"
    )


def _solved(
    whitening: Whitening, sums: Sums, units: Array, exponents: Array, noise: Noise, progress: bool
) -> tuple[SolvedSystem, float]:
    """The weights L^-T B^-1 A y and the bound, where y is `units` times 2 ** `exponents`."""
    count, outputs = units.shape
    rank = len(whitening.pivots)
    scale = float(sums.trace / count)
    noise_var = noise.absolute(scale)
    factored = Triangle.unpacked(rank, sums.products)
    for jitter in jitters(noise_var, scale):
        shift = noise_var + jitter
        # The bound divides differences of rounded sums by the shift.
        if shift >= LEAST_NOISE * scale and factored.factor(shift, least_pivot(rank, 0), progress):
            break
    else:
        raise InputError("the sums over the data overflow; bring the inputs nearer to 1")
    whitened = factored.solve(sums.projected)
    solution = np.empty(whitened.shape)
    solution[whitening.ranks] = whitening.factor.back_substitute(whitened.T.copy()).T

    # F = log N(y | 0, Q + noise I) - tr(K - Q) / (2 noise), by Woodbury's identity.
    unexplained = np.square(units).sum(axis=0) - (sums.projected * whitened).sum(axis=0)
    misfit = np.ldexp(np.maximum(unexplained, 0) / shift, 2 * exponents).sum()
    volume = factored.log_determinant() + (count - rank) * math.log(shift)
    volume += count * math.log(2 * math.pi)
    bound = -(misfit + outputs * (volume + sums.missed / shift)) / 2
    system = InducingSystem(whitening, factored, shift)
    return SolvedSystem(system, solution, exponents, scale, noise_var, jitter), float(bound)


def _forecast(
    cross: Tiles, count: int, memory: int, test_sets: Sequence[Array], *, variance: bool
) -> None:
    matrices = [cross]
    operations = count**2 * (2 * cross.shape[0] + count)
    for test in test_sets:
        matrices.append(cross.against(cross.covariance.new_inputs(test, "x", cross.left.x)))
        operations += count**2 * (2 * matrices[-1].shape[0] if variance else 0)
    if test_sets or forecast.is_long(matrices, operations):
        forecast.announce(matrices, memory, operations)

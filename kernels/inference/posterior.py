"""Exact Bayesian regression with the network's Gaussian process (Appendix E)."""

import itertools
import warnings
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.inference import cholesky, conjugate_gradients, forecast
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.fit import Fit, Noise, fit
from widelimit.kernels.inference.prediction import Prediction
from widelimit.kernels.inference.store import Folder
from widelimit.kernels.inference.targets import Targets, targets_of
from widelimit.kernels.inference.tiles import Resources, Tiles, length
from widelimit.kernels.model.inputs import as_inputs, like_training
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.covariance import Covariance
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import AccuracyWarning, InputError, one_of

SOLVERS = ("auto", "cholesky", "conjugate-gradients")
_VALUES_IN_A_SOLVE = 2**23  # of right-hand sides; conjugate gradients hold several such arrays


@dataclass(frozen=True, eq=False)
class Posterior:
    """A Gaussian process, given training data.

    `noise_var` is absolute, and `jitter` is what had to be added to it. `log_evidence` is log p(y),
    summed over outputs. Conjugate gradients cannot give it, and give instead `residual`, the
    largest |y - (K + noise) weights| / |y|.
    """

    noise_var: float
    jitter: float
    log_evidence: float | None
    residual: float | None
    classes: Array | None
    _tiles: Tiles = field(repr=False)
    _fit: Fit = field(repr=False)
    _flat: bool = field(repr=False)

    def predict(
        self, x: ArrayLike, *, variance: bool = True, covariance: bool = False
    ) -> Prediction:
        """The mean costs N operations for each input beyond the kernel, and the variance N^2."""
        cross = self._tiles.against(like_training(x, "x", self._tiles.right.x))
        count, solution = cross.shape[0], self._fit.solution
        resources, mean = cross.resources, np.zeros((count, solution.shape[1]))
        spread = joint = None
        if covariance:
            mean, joint = self._jointly(cross)
            spread = joint.diagonal().copy()
        elif variance:
            with hardware.using(resources.threads):
                spread = cross.covariance.diagonal(cross.left, resources.progress).astype(float)
        if joint is None:
            for rows, tiles in itertools.groupby(cross.each("prediction"), lambda tile: tile[0]):
                strip = np.empty((length(rows), cross.shape[1] if variance else 0))
                for _, columns, values in tiles:
                    with hardware.algebra(resources.threads):
                        mean[rows] += values @ solution[columns]
                    if variance:
                        strip[:, columns] = values
                if spread is not None:
                    spread[rows] = np.clip(spread[rows] - self._explained(strip), 0, spread[rows])
                del strip  # before the next is made
        mean = self._fit.rescaled(mean)
        if not np.isfinite(mean).all():
            raise InputError("the prediction overflows; bring the inputs and targets nearer to 1")
        labels = None if self.classes is None else self.classes[mean.argmax(axis=1)]
        return Prediction(mean[:, 0] if self._flat else mean, spread, joint, labels)

    def _explained(self, strip: Array) -> Array:
        parts = slices(0, len(strip), max(_VALUES_IN_A_SOLVE // strip.shape[1], 256))
        with hardware.algebra(self._tiles.resources.threads):
            return np.concatenate([self._fit.system.explained(strip[p], full=False) for p in parts])

    def _jointly(self, cross: Tiles) -> tuple[Array, Array]:
        """The mean, yet to be rescaled, and the covariance."""
        count, training = cross.shape
        copies = 1 if self.residual is None else 8
        hardware.require_memory(
            8 * count * (copies * training + 3 * count),
            f"the covariance of {count:,} predictions",
            "Ask for the variance alone, or for fewer inputs",
        )
        own = Tiles(cross.covariance, cross.left, cross.left, cross.resources, None)
        prior, rows = own.assemble(np.empty(own.shape)), cross.assemble(np.empty(cross.shape))
        with hardware.algebra(cross.resources.threads):
            mean = rows @ self._fit.solution
            joint = prior - self._fit.system.explained(rows, full=True)
        joint = (joint + joint.T) / 2
        np.fill_diagonal(joint, np.clip(joint.diagonal(), 0, prior.diagonal()))
        return mean, joint

    def __repr__(self) -> str:
        count, outputs = self._fit.solution.shape
        what = f"{outputs} output{'s' * (outputs > 1)}"
        found = (
            f"log evidence {self.log_evidence:.7g}"
            if self.residual is None
            else f"conjugate gradients, relative residual {self.residual:.1e}"
        )
        return (
            f"GP posterior of {what if self.classes is None else f'{outputs} classes'} on "
            f"{count:,} inputs: noise variance {self.noise_var:.4g}, jitter {self.jitter:.4g}, "
            f"{found}"
        )


def posterior(
    net: Network | Covariance,
    x: ArrayLike,
    y: ArrayLike,
    *,
    noise_var: float | None = None,
    relative_noise: float | None = None,
    classify: bool = False,
    solver: str = "auto",
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    store: Folder | None = None,
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> Posterior:
    """The infinitely wide network, given targets `y` at inputs `x` (Eq. 23 and 24).

    `y` is (N,) or (N, outputs), or with `classify` one label for each input. Give the noise as
    `noise_var`, or as `relative_noise` times the kernel's mean diagonal. `net` may be
    `RandomNetworks`, for a Monte Carlo kernel. `dtype` is the kernel's; the solve is in float64.

    `solver` is "cholesky", "conjugate-gradients" over the tiles in `store`, or "auto" for the
    first where it fits in memory. The other arguments are those of `nngp`.

    >>> from widelimit import Dense
    >>> found = posterior(Network(Dense()), [[1], [2]], [1, 2], noise_var=5).predict([[4]])
    >>> found.mean.round(4).tolist(), found.variance.round(4).tolist()
    ([2.0], [8.0])
    """
    covariance, noise = covariance_of(net, backend, dtype), Noise.of(noise_var, relative_noise)
    inputs = as_inputs(devices.on_host(x), "x", covariance.net)
    hardware.require_memory(inputs.nbytes, "a copy of x", "Use fewer or smaller inputs")
    inputs = inputs.copy()  # the user's may change
    targets = targets_of(y, len(inputs), classify=classify)
    resources = Resources(store, scheduler, threads, progress)
    return conditioned(covariance, inputs, targets, noise, solver, resources)


def conditioned(
    covariance: Covariance,
    x: Array,
    targets: Targets,
    noise: Noise,
    solver: str,
    resources: Resources,
    test: Array | None = None,
    *,
    variance: bool = False,
) -> Posterior:
    """With `test`, the forecast covers predictions there too, and is given for short jobs too."""
    count, iterative = len(x), _is_iterative(solver, len(x), resources)
    tiles = Tiles.of(covariance, x, None, resources)
    matrices = [tiles] if test is None else [tiles, tiles.against(like_training(test, "x", x))]
    tested = len(test) if test is not None and variance else 0
    memory = (conjugate_gradients if iterative else cholesky).bytes_needed(count)
    operations = 0 if iterative else count**2 * (count / 3 + tested)
    if resources.progress and (test is not None or forecast.is_long(matrices, operations)):
        note = " and then a pass over the store for each step of the solve" * iterative
        forecast.announce(matrices, memory + 8 * min(tested, tiles.size) * count, operations, note)

    system: cholesky.Triangle | conjugate_gradients.Stored
    with hardware.algebra(resources.threads):
        if iterative:
            system = conjugate_gradients.Stored(tiles)
        else:
            system = cholesky.Triangle(count)
            for tile in tiles.each("kernel"):
                system.put(*tile)
        found = fit(system, targets.values, noise, covariance.eps, progress=resources.progress)
    if found.jitter:
        warnings.warn(
            f"with a noise variance of {found.noise_var:.3g} the kernel is singular to rounding "
            f"error, so a jitter of {found.jitter:.3g} was added to its diagonal. "
            f"{_why_singular(covariance, x)}",
            AccuracyWarning,
            stacklevel=3,
        )
    reported = found.noise_var, found.jitter, found.log_evidence, found.residual
    return Posterior(*reported, targets.classes, tiles, found, targets.flat)


def _why_singular(covariance: Covariance, x: Array) -> str:
    """Only the causes that are present, and the ways round them."""
    causes, remedies = [], ["more noise"]
    if covariance.dtype == np.float32:
        causes.append("it is in float32, whose entries have only 7 digits")
        remedies.append("the dtype float64")
    if draws := covariance.settings().get("draws"):
        causes.append(f"its rank is limited by its Monte Carlo draws ({draws:,})")
        remedies.append("more draws")
    if repeats := len(x) - len({hash(row.tobytes()) for row in x}):
        causes.append(f"there are repeated inputs ({repeats:,} of {len(x):,})")
        remedies.append("each input once")
    cause = ", and ".join(causes) or "the network hardly tells some inputs from mixtures of others"
    return f"That is because {cause}. Use {', or '.join(remedies)}"


def _is_iterative(solver: str, count: int, resources: Resources) -> bool:
    solver, has_store = one_of("solver", solver, SOLVERS), resources.store is not None
    if solver == "conjugate-gradients" and not has_store:
        raise InputError("conjugate gradients read the kernel from a store; give one")
    needed = cholesky.bytes_needed(count)
    needed += needed // 8  # for tiles and predictions
    if solver == "auto" and has_store and needed > hardware.free_memory():
        return True
    if solver != "conjugate-gradients":
        hardware.require_memory(
            needed,
            f"the Cholesky factor of {count:,} inputs",
            "Use fewer, or give a store and solve by conjugate gradients",
        )
    return solver == "conjugate-gradients"

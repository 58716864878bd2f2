"""A Gaussian process that has been conditioned on its data, and how it predicts."""

import itertools
import warnings
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference.fit import SolvedSystem
from widelimit.kernels.inference.given_kernels import (
    GivenKernel,
    KernelMatrices,
)
from widelimit.kernels.inference.prediction import Prediction, as_prediction
from widelimit.kernels.inference.store import fingerprint
from widelimit.kernels.inference.strips import length
from widelimit.kernels.inference.targets import Targets
from widelimit.kernels.inference.tiles import Tiles
from widelimit.kernels.model.inputs import InputsLike
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import AccuracyWarning, InputError

_VALUES_IN_A_SOLVE = 2**23  # of right-hand sides; conjugate gradients hold several such arrays
_GROSS = 1e-3  # of the prior's variance


@dataclass(frozen=True, eq=False)
class Posterior:
    """The Gaussian process f ~ GP(0, K), given targets y = f(x) + noise. `posterior` makes it.

    Attributes:
        noise_var: The noise's variance. It is absolute, however it was given.
        jitter: What had to be added to `noise_var` for the solve to succeed.
        log_evidence: log p(y), summed over outputs. Conjugate gradients and inducing points
            cannot give it.
        residual: What conjugate gradients give instead: the largest
            |y - (K + noise I) weights| / |y|.
        classes: In classification, the labels in the order of the outputs.
        inducing_rows: The M rows of K that are inducing points, rising. If there are any, the
            posterior is approximate: it sees K through Q = K_nm K_mm^-1 K_mn.
        evidence_bound: With inducing points, log N(y | 0, Q + noise I) - tr(K - Q) / (2 noise),
            summed over outputs. It is at most log p(y) (Titsias 2009).
        missed_trace: With inducing points, tr(K - Q) / tr(K), from 0 to 1.
    """

    noise_var: float
    jitter: float
    log_evidence: float | None
    residual: float | None
    classes: Array | None
    _tiles: Tiles = field(repr=False)
    _fit: SolvedSystem = field(repr=False)
    _targets: Targets = field(repr=False)
    _x: Array = field(repr=False)
    _fingerprint: str | None = field(default=None, repr=False)  # if `_x` is the user's own array
    inducing_rows: Array | None = None
    evidence_bound: float | None = None
    missed_trace: float | None = None

    def predict(
        self,
        x: InputsLike | None = None,
        *,
        variance: bool = True,
        covariance: bool = False,
        prior: ArrayLike | None = None,
    ) -> Prediction:
        """The mean K* A^-1 y and the covariance K** - K* A^-1 K*^T, where A = K + noise I.

        With inducing points, Q stands for K in A and in K*.

        Args:
            x: The new inputs x*, as for `nngp`. Their pixels may differ from the training inputs'
                wherever that allows it. By default they are the training inputs, with their rows
                that have no label. With a precomputed kernel, K* itself, (M, N).
            variance: Whether to find it. Beyond the kernel, it costs N^2 operations for each new
                row, and the mean N. With inducing points, their number stands for N.
            covariance: Whether to find the whole matrix, which samples need.
            prior: With a precomputed kernel, K** as (M, M). The variance needs only its diagonal.

        Returns:
            The prediction, whose arrays are held as the targets were.
        """
        kernel = self._tiles.covariance
        training = self._x
        if x is None and isinstance(kernel, KernelMatrices):
            raise InputError("with a precomputed kernel, give that between new and training inputs")
        if x is None and self._fingerprint and self._fingerprint != fingerprint(training):
            raise InputError(
                "the training inputs have changed since the fit, and a posterior on inducing "
                "points keeps no copy of them. Give predict its inputs"
            )
        inputs = kernel.new_inputs(training if x is None else x, "x", training)
        cross = self._tiles.against(inputs)
        given = None
        if prior is not None and not isinstance(kernel, KernelMatrices):
            raise InputError("prior is only for a precomputed kernel; leave it out")
        if isinstance(kernel, KernelMatrices) and (variance or covariance):
            given = kernel.prior(prior, len(inputs), full=covariance)

        joint = None
        if covariance:
            mean, joint = self._jointly(cross, given)
            spread: Array | None = joint.diagonal().copy()
        else:
            mean, spread = self._marginally(cross, given, variance=variance)
        mean = self._fit.rescaled(mean)
        if not np.isfinite(mean).all():
            raise InputError("the prediction overflows; bring the inputs and targets nearer to 1")
        return as_prediction(mean, spread, joint, self._targets, kernel.kept_pixels(inputs))

    def _marginally(
        self, cross: Tiles, prior: Array | None, *, variance: bool
    ) -> tuple[Array, Array | None]:
        """The mean, yet to be rescaled, and the variance, from one row of tiles at a time."""
        count, training = cross.shape
        resources = cross.resources
        solution = self._fit.solution
        mean = np.zeros((count, solution.shape[1]))
        spread = None
        if variance:
            hardware.require_memory(
                8 * min(count, cross.size) * training,
                f"the variance of {count:,} predictions",
                "Pass variance=False, or use fewer or smaller inputs",
            )
            spread = cross.left_diagonal() if prior is None else prior
        for rows, tiles in itertools.groupby(cross.each("prediction"), lambda tile: tile[0]):
            strip = np.empty((length(rows), training if variance else 0))
            for _, columns, values in tiles:
                with hardware.algebra(resources.threads):
                    mean[rows] += values @ solution[columns]
                if variance:
                    strip[:, columns] = values
            if spread is not None:
                spread[rows] = self._clipped(spread[rows] - self._explained(strip), spread[rows])
            del strip  # before the next is made
        return mean, spread

    def _explained(self, strip: Array) -> Array:
        """The diagonal of K* A^-1 K*^T, for these rows of K*."""
        parts = slices(0, len(strip), max(_VALUES_IN_A_SOLVE // strip.shape[1], 256))
        system = self._fit.system
        with hardware.algebra(self._tiles.resources.threads):
            return np.concatenate([system.explained(strip[part], full=False) for part in parts])

    def _jointly(self, cross: Tiles, prior: Array | None) -> tuple[Array, Array]:
        """The mean, yet to be rescaled, and the covariance."""
        count, training = cross.shape
        copies = 1 if self.residual is None else 8
        hardware.require_memory(
            8 * count * (copies * training + 3 * count),
            f"the covariance of {count:,} predictions",
            "Ask for the variance alone, or for fewer inputs",
        )
        if prior is None:
            prior = cross.left_with_itself()
        rows = cross.assemble(np.empty(cross.shape))
        with hardware.algebra(cross.resources.threads):
            mean = rows @ self._fit.solution
            joint = prior - self._fit.system.explained(rows, full=True)
        joint = (joint + joint.T) / 2
        np.fill_diagonal(joint, self._clipped(joint.diagonal(), prior.diagonal()))
        return mean, joint

    def _clipped(self, variances: Array, prior: Array) -> Array:
        """Between 0 and the prior's. Only a user's kernel is beyond them by more than rounding."""
        is_given = isinstance(self._tiles.covariance, GivenKernel)
        if is_given and (variances < -_GROSS * prior).any():
            warnings.warn(
                f"a variance came out as {variances.min():.3g}, and was set to 0. The values for "
                "new inputs and for training inputs are not of one positive semidefinite kernel",
                AccuracyWarning,
                stacklevel=4,
            )
        return np.asarray(np.clip(variances, 0, prior))

    def __repr__(self) -> str:
        outputs = self._fit.solution.shape[1]
        if self.classes is not None:
            what = f"{outputs} classes"
        else:
            what = "1 output" if outputs == 1 else f"{outputs} outputs"
        kind = "GP posterior"
        if self.inducing_rows is not None:
            kind = "Approximate GP posterior"
            count = len(self.inducing_rows)
            points = "1 inducing point misses" if count == 1 else f"{count:,} inducing points miss"
            found = (
                f"log evidence at least {self.evidence_bound:.7g}; {points} "
                f"{100 * (self.missed_trace or 0):.3g}% of the kernel's trace"
            )
        elif self.residual is None:
            found = f"log evidence {self.log_evidence:.7g}"
        else:
            found = f"conjugate gradients, relative residual {self.residual:.1e}"
        data = self._targets.described(len(self._x))
        return (
            f"{kind} of {what} on {data}: noise variance {self.noise_var:.4g}, "
            f"jitter {self.jitter:.4g}, {found}"
        )

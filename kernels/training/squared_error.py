"""Training on (1/2N) sum |f - y|^2, in closed form."""

import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.kernels.training import gains
from widelimit.kernels.training.clock import Clock, Optimiser
from widelimit.kernels.training.training_kernel import TrainingKernel

_LOST = 4  # uncertainties, within which an eigenvalue cannot be told from 0


class SquaredError:
    """The outputs move by T(new, x) G (y - f_0(x)), where G = T^-1 (I - exp(-rate t T)) in a flow.

    Args:
        kernel: T.
        errors: y - f_0(x), as (rows, outputs).
        optimiser: The learning rate and the momentum.
        count: N.
    """

    curvature = 1.0  # the loss's largest second derivative in one input's outputs

    def __init__(
        self, kernel: TrainingKernel, errors: Array, optimiser: Optimiser, count: int
    ) -> None:
        self._kernel = kernel
        self._errors = errors
        self._rate = optimiser.learning_rate / count
        self._momentum = optimiser.momentum
        self._count = count

    def weights(self, clock: Clock) -> Iterator[Array]:
        """G (y - f_0(x)) at each time, as (rows, outputs)."""
        for rows in self.times_gain(self._errors.T, clock):
            yield rows.T

    def times_gain(self, rows: Array, clock: Clock) -> Iterator[Array]:
        """rows G, at each time."""
        kernel = self._kernel
        if np.isinf(clock.times).all() and kernel.factor:
            solved = kernel.factor.solve(rows.T).T
            yield from (solved for _ in clock.times)
            return
        _, eigenvectors = kernel.spectrum
        rotated = rows @ eigenvectors
        for gain in self._gains(clock):
            yield (rotated * gain) @ eigenvectors.T

    def losses(self, clock: Clock, prior: Callable[[], Array] | None) -> Iterator[float]:
        """At each time. With a `prior`, which gives K, it is the mean over f_0 ~ N(0, K)."""
        kernel = self._kernel
        if np.isinf(clock.times).all() and not kernel.noise_var and kernel.factor:
            yield from (0.0 for _ in clock.times)  # an invertible NTK fits any targets
            return
        eigenvalues, eigenvectors = kernel.spectrum
        squares = np.square(eigenvectors.T @ self._errors).sum(axis=1)
        if prior is not None:
            variances = np.einsum("ij,ij->j", eigenvectors, prior() @ eigenvectors)
            squares += self._errors.shape[1] * np.maximum(variances, 0)
        for gain in self._gains(clock):
            remaining = 1 - eigenvalues * gain
            remaining[np.abs(remaining) <= np.finfo(float).eps] = 0  # it is rounding
            yield float(np.square(remaining) @ squares) / (2 * self._count)

    def _gains(self, clock: Clock) -> Iterator[Array]:
        """G's eigenvalues. Late in training, those of T that rounding hides are taken to be 0."""
        kernel = self._kernel
        eigenvalues = kernel.spectrum[0] + kernel.noise_var
        is_lost = eigenvalues < _LOST * kernel.uncertainty
        gain_at = gains.of_steps if clock.discrete else gains.of_flow
        has_warned = False
        for time in clock.times:
            gain = gain_at(eigenvalues, self._rate, self._momentum, time)
            error = kernel.uncertainty * min(abs(gain[0]), _inverse(eigenvalues[0]))
            if error > kernel.accuracy:
                gain[is_lost] = 0  # no input's kernel has a part along a null vector
                if not has_warned:
                    _warn_of_rounding(time, error, int(is_lost.sum()), len(gain))
                has_warned = True
            yield gain


def _inverse(eigenvalue: float) -> float:
    return 1 / eigenvalue if eigenvalue else math.inf


def _warn_of_rounding(time: float, error: float, lost: int, count: int) -> None:
    if lost:
        effect = (
            f"{lost:,} of its {count:,} directions cannot be told from 0, and are left untrained. "
            "That is right if inputs repeat or the network is linear, and otherwise may be far off"
        )
    else:
        effect = f"the result may be off by {error:.0e} of its size"
    warnings.warn(
        f"by time {time:g}, training depends on eigenvalues of the NTK that are near its rounding "
        f"error: {effect}. Use some noise, an earlier time, or a kernel in float64",
        AccuracyWarning,
        stacklevel=1,
    )

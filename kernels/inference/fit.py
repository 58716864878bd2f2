"""Solve (K + noise I) weights = targets, with as much jitter as that takes (Appendix G.1)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit.kernels.errors import InputError, variance
from widelimit.kernels.inference.cholesky import Triangle
from widelimit.kernels.inference.conjugate_gradients import Stored
from widelimit.kernels.inputs import Array

_JITTERS = [10.0**power for power in range(-10, 6)]  # of the mean diagonal (G.4)


class Noise(NamedTuple):
    value: float
    relative: bool  # to the kernel's mean diagonal

    @classmethod
    def of(cls, noise_var: object, relative_noise: object) -> "Noise":
        if (noise_var is None) == (relative_noise is None):
            raise InputError(
                "give one of noise_var, the variance of the targets' noise, and relative_noise, "
                "that variance as a share of the kernel's mean diagonal"
            )
        if noise_var is None:
            return cls(variance("relative_noise", relative_noise), relative=True)
        return cls(variance("noise_var", noise_var), relative=False)


class Fit(NamedTuple):
    system: Triangle | Stored
    weights: Array
    noise_var: float
    jitter: float
    log_evidence: float | None = None
    residual: float | None = None


def fit(
    system: Triangle | Stored, targets: Array, noise: Noise, eps: float, *, progress: bool
) -> Fit:
    """`eps` is the rounding error of the kernel's entries."""
    count, diagonal = len(targets), system.diagonal()
    scale = float((diagonal / count).sum())
    noise_var = noise.value * scale if noise.relative else noise.value
    if not 1e-100 <= scale + noise_var <= 1e100:
        raise InputError(
            f"the kernel's mean diagonal is {scale:g} and the noise is {noise_var:g}, so the "
            "matrix is singular or out of range. Give a bias_var or a noise_var, and bring the "
            "inputs and variances nearer to 1"
        )
    for jitter in _jitters(noise_var, scale):
        if isinstance(system, Triangle):
            # A singular matrix often leaves a pivot of rounding errors that happens to be positive.
            if system.factor(noise_var + jitter, max(4 * eps, count * 2.0**-52), progress):
                weights = system.solve(targets)
                constant = system.log_determinant() + count * math.log(2 * math.pi)
                log_evidence = -(np.vdot(targets, weights) + targets.shape[1] * constant) / 2
                return Fit(system, weights, noise_var, jitter, float(log_evidence))
        elif noise_var + jitter >= _JITTERS[0] * scale:  # the steps cannot tell a singular matrix
            system.shift_by(noise_var + jitter)
            if (solution := system.attempt(targets)) is not None:
                return Fit(system, solution, noise_var, jitter, residual=system.residual)
    raise InputError(
        f"the kernel is not positive definite, even with a jitter of {_JITTERS[-1]:.0e} times its "
        "mean diagonal"
    )


def _jitters(noise_var: float, scale: float) -> Iterator[float]:
    """Those below the noise would change too little."""
    yield 0.0
    yield from (share * scale for share in _JITTERS if share * scale >= noise_var)

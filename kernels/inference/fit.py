"""Solve (K + noise I) weights = targets, with as much jitter as that takes (Appendix G.1)."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from widelimit.kernels.inference.cholesky import Triangle
from widelimit.kernels.inference.conjugate_gradients import Stored, column_exponents
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, variance

_JITTERS = [10.0**power for power in range(-10, 6)]  # of the mean diagonal (G.4)
LEAST_NOISE = _JITTERS[0]  # for a solve that has no pivots of K to watch
_ROUNDINGS = 16  # in an entry, with room for the tenfold steps of the jitter
_LEAST_DEFICIT = 1e-7  # of the mean diagonal. A series, or a file of 8 digits, may leave less


class Noise(NamedTuple):
    """The variance of the targets' noise."""

    value: float
    relative: bool  # to the kernel's mean diagonal

    @classmethod
    def of(cls, noise_var: object, relative_noise: object) -> "Noise":
        """From a user's two arguments, of which one must be None."""
        if (noise_var is None) == (relative_noise is None):
            raise InputError(
                "give one of noise_var, the variance of the targets' noise, and relative_noise, "
                "that variance as a share of the kernel's mean diagonal"
            )
        if noise_var is None:
            return cls(variance("relative_noise", relative_noise), relative=True)
        return cls(variance("noise_var", noise_var), relative=False)

    def absolute(self, scale: float) -> float:
        """The variance, beside a kernel of that mean diagonal. Together they must be in range."""
        noise_var = self.value * scale if self.relative else self.value
        if not 1e-100 <= scale + noise_var <= 1e100:
            raise InputError(
                f"the kernel's mean diagonal is {scale:g} and the noise is {noise_var:g}, so the "
                "matrix is singular or out of range. Give a bias_var or a noise_var, and bring the "
                "inputs and variances nearer to 1"
            )
        return noise_var


class System(Protocol):
    """What a solve leaves for the variances."""

    def explained(self, rows: Array, *, full: bool) -> Array:
        """What the data take from the prior covariance of these new rows, or its diagonal."""


class SolvedSystem(NamedTuple):
    """The weights are `solution` times 2 ** `exponents`, which has one for each output.

    They are kept apart because weights can underflow where the means that they give do not.
    """

    system: System
    solution: Array
    exponents: Array
    scale: float  # the kernel's mean diagonal
    noise_var: float
    jitter: float
    log_evidence: float | None = None
    residual: float | None = None

    def rescaled(self, values: Array) -> Array:
        """What is linear in `solution`, as it is with the weights."""
        with np.errstate(over="ignore"):
            return np.asarray(np.ldexp(values, self.exponents))

    @property
    def weights(self) -> Array:
        """(K + noise I)^-1 targets, with shape (rows, outputs)."""
        return self.rescaled(self.solution)


def fit(
    system: Triangle | Stored, targets: Array, noise: Noise, eps: float, *, progress: bool
) -> SolvedSystem:
    """Solve for targets (rows, outputs). `eps` is the rounding error of the kernel's entries."""
    count = len(targets)
    diagonal = system.diagonal()
    scale = float((diagonal / count).sum())
    noise_var = noise.absolute(scale)
    exponents = column_exponents(targets) - math.frexp(scale + noise_var)[1]
    scaled = np.ldexp(targets, -exponents)  # as large as the matrix
    for jitter in jitters(noise_var, scale):
        if isinstance(system, Triangle):
            if system.factor(noise_var + jitter, least_pivot(count, eps), progress):
                found = SolvedSystem(
                    system, system.solve(scaled), exponents, scale, noise_var, jitter
                )
                return found._replace(log_evidence=_log_evidence(system, targets, found.weights))
        elif noise_var + jitter >= LEAST_NOISE * scale:  # the steps cannot tell a singular matrix
            system.shift_by(noise_var + jitter)
            solution = system.attempt(scaled)
            if solution is not None:
                return SolvedSystem(
                    system, solution, exponents, scale, noise_var, jitter, residual=system.residual
                )
    raise InputError(
        f"the kernel is not positive definite, even with a jitter of {_JITTERS[-1]:.0e} times its "
        "mean diagonal"
    )


def least_pivot(count: int, eps: float) -> float:
    """A singular matrix often leaves a pivot of rounding errors that happens to be positive."""
    return max(4 * eps, count * 2.0**-52)


def require_rounding_only(deficit: float, scale: float, count: int, eps: float) -> None:
    """Refuse a user's kernel that is further from positive definite than rounding could take it.

    Args:
        deficit: What its diagonal lacks, roughly.
        scale: Its mean diagonal.
        count: Its rows.
        eps: The rounding error of its entries.
    """
    if deficit > max(_ROUNDINGS * count * eps, _LEAST_DEFICIT) * scale:
        raise InputError(
            f"the kernel is not positive semidefinite: it has an eigenvalue of about "
            f"-{deficit:.0e}, where its mean diagonal is {scale:.3g}. If it was computed in "
            "float32, give it in float32"
        )


def _log_evidence(factored: Triangle, targets: Array, weights: Array) -> float:
    """-(y^T A^-1 y + log det(2 pi A)) / 2, summed over outputs."""
    count, outputs = targets.shape
    log_determinant = factored.log_determinant() + count * math.log(2 * math.pi)
    return float(-(np.vdot(targets, weights) + outputs * log_determinant) / 2)


def jitters(noise_var: float, scale: float) -> Iterator[float]:
    """Those to try, in order. Those below the noise would change too little."""
    yield 0.0
    yield from (share * scale for share in _JITTERS if share * scale >= noise_var)

"""The 1/n terms of a kernel, and the widths that they call for."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import fraction

_SMALL_PARAMETER = 0.1  # Var(K_n) / K^2, up to which the terms in 1/n^2 are left out


@dataclass(frozen=True)
class WidthAdvice:
    """What it takes for |K_n - K| <= tolerance sqrt(K[i, i] K[j, j]) at every entry [i, j].

    Attributes:
        tolerance: The error allowed, relative to the diagonal.
        confidence: The probability that every entry is within it.
        single_width: The width of one network on its own.
        width: The width of each network of a Monte Carlo estimate.
        draws: How many networks that estimate needs.
    """

    tolerance: float
    confidence: float
    single_width: int
    width: int
    draws: int

    def __repr__(self) -> str:
        noun = "draws" if self.draws > 1 else "draw"
        return (
            f"For every entry to be within {self.tolerance:g} of the limit, relative to the "
            f"diagonal, with probability {self.confidence:g}:\n"
            f"  one network needs width {self.single_width:,};\n"
            f"  a Monte Carlo estimate needs width {self.width:,} and {self.draws:,} {noun}."
        )


@dataclass(frozen=True, eq=False)
class FiniteWidth:
    """E K_n = kernel + bias / n and Var K_n = variance / n, to leading order in the width n.

    Attributes:
        kernel: K, the limit, of shape (N, N).
        bias: The limit of n (E K_n - K), of shape (N, N).
        variance: The limit of n Var K_n, entry by entry, of shape (N, N).
    """

    kernel: Array
    bias: Array
    variance: Array

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=64, suppress=True):
            return (
                "E K_n = kernel + bias / n, Var K_n = variance / n\n"
                f"kernel:\n{self.kernel}\nbias:\n{self.bias}\nvariance:\n{self.variance}"
            )

    def relative(self) -> tuple[Array, Array]:
        """The bias and the variance of K_n[i, j] / sqrt(K[i, i] K[j, j]).

        Returns:
            Two arrays of shape (N, N). They are 0 for an input whose K[i, i] is 0.
        """
        sd = np.sqrt(np.diag(self.kernel))
        inverse = np.divide(1, sd, np.zeros_like(sd), where=sd > 0)
        scale = np.outer(inverse, inverse)
        return self.bias * scale, self.variance * scale * scale

    def advice(self, tolerance: float = 0.01, confidence: float = 0.95) -> WidthAdvice:
        """The least n with |bias| / n + z sqrt(variance / n) <= tolerance, at every entry.

        The terms are those of `relative`, and z is the normal quantile that shares 1 - confidence
        among the entries. A Monte Carlo estimate gives half of the tolerance to its bias. No width
        is below 10 times the relative variance, where the terms in 1/n^2 would matter.

        Args:
            tolerance: The error allowed, relative to the diagonal, between 0 and 1.
            confidence: The probability that every entry is within it.

        Returns:
            The width of one network, and the width and draws of an estimate.
        """
        tolerance = fraction("tolerance", tolerance)
        confidence = fraction("confidence", confidence)
        signed_bias, variance = self.relative()
        bias = abs(signed_bias)
        entries = len(bias) * (len(bias) + 1) / 2
        noise = -special.ndtri((1 - confidence) / 2 / entries) * np.sqrt(variance)
        least = max(variance.max() / _SMALL_PARAMETER, 1)

        # bias / n + noise / sqrt(n) = tolerance is a quadratic in sqrt(n).
        roots = (noise + np.sqrt(noise**2 + 4 * bias * tolerance)) / (2 * tolerance)
        single_width = math.ceil(max(roots.max() ** 2, least))

        width = math.ceil(max(2 * bias.max() / tolerance, least))
        left_for_noise = tolerance - bias / width
        draws = math.ceil(max((noise / left_for_noise).max() ** 2 / width, 1))
        return WidthAdvice(tolerance, confidence, single_width, width, draws)

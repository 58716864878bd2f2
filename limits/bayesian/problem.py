"""Regression with a finite network, whose last layer has a Gaussian posterior given the others.

Features are (draws, inputs, features): what the last layer's standard normals multiply, with a
constant for its bias. Their products are K_n (Eq. 15).
"""

import math
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks.finite import Width


class Problem(NamedTuple):
    """y = f(x) + noise, where f is `net` at `width`."""

    net: Network
    width: Width
    x: Array
    y: Array  # (inputs, outputs)
    noise_var: float

    def log_likelihood(self, features: Array) -> Array:
        """log N(y; 0, K_n + noise) for each draw."""
        factor = self._factor(features)
        count, outputs = self.y.shape
        determinant = 2 * np.log(factor.diagonal(axis1=1, axis2=2)).sum(axis=1)
        square = np.square(np.linalg.solve(factor, self.y)).sum(axis=(1, 2))
        return np.asarray(-(square + outputs * (determinant + count * math.log(2 * math.pi))) / 2)

    def conditional(self, features: Array) -> tuple[Array, Array]:
        """The posterior mean and variance under each K_n (Eq. 23 and 24).

        Args:
            features: Those of the training inputs, and then those of the new ones.

        Returns:
            The means (draws, new inputs, outputs), and the variances (draws, new inputs).
        """
        y = self.y
        old, new = features[:, : len(y)], features[:, len(y) :]
        if old.shape[1] > old.shape[2]:  # the part of y outside the features' span says nothing
            basis, old = np.linalg.qr(old)
            y = basis.swapaxes(1, 2) @ y
        whiten = np.linalg.inv(self._factor(old))
        cross = new @ (whiten @ old).swapaxes(1, 2)
        variance = np.square(new).sum(axis=2) - np.square(cross).sum(axis=2)
        return cross @ (whiten @ y), np.maximum(variance, 0)

    def _factor(self, features: Array) -> Array:
        noise = self.noise_var * np.eye(features.shape[1])
        try:
            return np.linalg.cholesky(features @ features.swapaxes(1, 2) + noise)
        except np.linalg.LinAlgError:
            raise InputError(
                f"noise_var is {self.noise_var:g}, which is lost in the rounding of a network's "
                "kernel; raise it"
            ) from None

"""A Gaussian process at new inputs."""

from dataclasses import dataclass

import numpy as np

from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, whole_number


@dataclass(frozen=True, eq=False)
class Prediction:
    """The posterior of the network's output, without the noise (Eq. 23 and 24).

    `mean` is (count,) or (count, outputs), as the targets were. The outputs are independent, and
    share one `variance` (count,) and one `covariance` (count, count). In classification, `labels`
    are the classes of the largest means. What was not asked for is None.
    """

    mean: Array
    variance: Array | None
    covariance: Array | None
    labels: Array | None

    def sample(self, draws: int, *, seed: int) -> Array:
        """Functions drawn from the posterior, with shape (draws, *mean.shape)."""
        draws, seed = whole_number("draws", draws), whole_number("seed", seed, least=0)
        if self.covariance is None:
            raise InputError("samples need the covariance: use predict(x, covariance=True)")
        needed = 8 * (2 * draws * self.mean.size + 3 * self.covariance.size)
        hardware.require_memory(needed, f"{draws:,} samples", "Draw fewer at a time")
        # Not Cholesky: at a training input with no noise, the covariance is singular.
        sizes, directions = np.linalg.eigh(self.covariance)
        shape = draws, len(self.mean), self.mean[0].size
        normals = np.random.default_rng(seed).standard_normal(shape)
        samples = (directions * np.sqrt(np.maximum(sizes, 0))) @ normals
        return np.asarray(self.mean + samples.reshape(draws, *self.mean.shape))

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=64):
            parts = (f"{name}:\n{value}" for name, value in vars(self).items() if value is not None)
            return "\n".join([f"GP prediction at {len(self.mean):,} inputs", *parts])

"""The maximum mean discrepancy between finite networks' outputs and a GP's."""

import numpy as np

from widelimit.kernels.support.arrays import Array

GROUP = 8  # networks that make one independent estimate


def squared(kernels: Array, limit: Array, length: float, noise_var: float) -> Array:
    """Unbiased estimates of MMD^2 under an RBF kernel, one for each GROUP of the kernels K_n.

    Given K_n the outputs are Gaussian, so the RBF kernel's mean over them is a determinant. That
    removes the noise of drawing outputs, which swamps a discrepancy of order 1/n^2.

    Args:
        kernels: K_n, (draws, N, N).
        limit: The GP's kernel, (N, N).
        length: The RBF kernel's length scale.
        noise_var: The variance of the noise that is added to both kinds of output.

    Returns:
        An array (draws // GROUP,).
    """

    def similarity(total: Array) -> Array:
        spread = np.eye(len(limit)) * (1 + 2 * noise_var / length**2) + total / length**2
        return np.asarray(np.linalg.det(spread) ** -0.5)

    groups = kernels[: len(kernels) // GROUP * GROUP].reshape(-1, GROUP, *limit.shape)
    within = [similarity(groups[:, :-step] + groups[:, step:]) for step in range(1, GROUP)]
    across = similarity(groups + limit).mean(axis=1)
    return np.asarray(np.hstack(within).mean(axis=1) - 2 * across + similarity(2 * limit))

"""The map C on whole covariance matrices."""

import numpy as np

from widelimit.kernels.corrections import derivatives
from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array


def activated(activation: nn.Activation, covariances: Array) -> Array:
    """The map C (Eq. 10) on each matrix of a stack."""
    variances = np.diagonal(covariances, axis1=-2, axis2=-1)
    rows = np.stack(
        np.broadcast_arrays(variances[..., None], covariances, variances[..., None, :]), -1
    )
    with np.errstate(all="ignore"):
        return derivatives.value(activation.function, rows.reshape(-1, 3)).reshape(
            covariances.shape
        )

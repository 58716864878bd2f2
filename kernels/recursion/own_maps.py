"""The linear maps over pixels that differ from input to input: a graph's, and attention's.

The matrices of some inputs are an array (inputs, pixels, pixels), or else one sparse matrix with a
block for each input on its diagonal.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, special

from widelimit.kernels.model.primitives import Neighbours
from widelimit.kernels.support.arrays import Array


def of_graphs(adjacencies: Sequence[Any], pixel_map: Neighbours) -> Any:
    """The sparse matrix that sums over each node's neighbours."""
    matrix = sparse.block_diag(adjacencies, format="csr")
    if pixel_map.self_loops:
        matrix = matrix + sparse.eye_array(matrix.shape[0])
    if pixel_map.normalize == "none":
        return sparse.csr_array(matrix)
    degrees = matrix.sum(axis=1)
    inverses = 1 / np.where(degrees > 0, degrees, np.inf)
    if pixel_map.normalize == "mean":
        return sparse.csr_array(sparse.diags_array(inverses) @ matrix)
    roots = sparse.diags_array(np.sqrt(inverses))
    return sparse.csr_array(roots @ matrix @ roots)


def of_attention(covariances: Array, score_var: float, *, causal: bool) -> Array:
    """softmax(score_var K), row by row, for each input's K with itself (Hron et al. 2020)."""
    scores = score_var * covariances
    if causal:
        scores = np.where(np.tri(scores.shape[-1], dtype=bool), scores, -np.inf)
    with np.errstate(under="ignore"):
        return np.asarray(special.softmax(scores, axis=-1))


def times(matrices: Any, array: Array) -> Array:
    """Each input's matrix times its part of the array, which is (inputs, pixels, ...)."""
    count, pixels = array.shape[:2]
    if matrices.ndim == 2:  # sparse
        product: Array = matrices @ array.reshape(count * pixels, -1)
    else:
        product = matrices @ array.reshape(count, pixels, -1)
    return product.reshape(array.shape)

"""Which of PyTorch's operations are read, by their names in ATen.

An operation that is not listed, but that PyTorch defines by others, is read through those.
"""

from collections.abc import Callable

from widelimit.kernels.support.arrays import Array
from widelimit.limits.pytorch.reading import (
    activations,
    arithmetic,
    attention,
    norms,
    weighted,
    windows,
)
from widelimit.limits.pytorch.reading.calls import Call
from widelimit.limits.pytorch.reading.graph import Graph

# A rule gives the labels of the operation's result, or of the first few of its results.
Rule = Callable[[Graph, Call], Array | tuple[Array, ...]]


def _by_axes(*patterns: str) -> list[str]:
    return [pattern.format(axes) for pattern in patterns for axes in (1, 2, 3)]


_POOLS = _by_axes("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices")
_ADAPTIVE = _by_axes("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d")
_UPSAMPLING = [
    *_by_axes("upsample_nearest{}d", "_upsample_nearest_exact{}d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
]

RULES: dict[str, Rule] = {
    "linear": weighted.linear,
    "addmm": weighted.addmm,
    **dict.fromkeys(["rnn_tanh", "rnn_relu"], weighted.recurrent),
    **dict.fromkeys(["lstm", "gru"], weighted.gated),
    **dict.fromkeys(["convolution", "_convolution"], windows.convolution),
    **dict.fromkeys(_POOLS, windows.pool),
    **dict.fromkeys(_ADAPTIVE, windows.adaptive_pool),
    **dict.fromkeys(_UPSAMPLING, windows.upsampling),
    **dict.fromkeys(["mean", "sum", "amax", "max"], windows.reduction),
    **dict.fromkeys(activations.NAMES, activations.activation),
    **dict.fromkeys(["add", "sub", "rsub"], arithmetic.add),
    "mul": arithmetic.multiply,
    "div": arithmetic.divide,
    "neg": arithmetic.negate,
    **dict.fromkeys(["matmul", "mm", "bmm"], arithmetic.matrix_product),
    "dropout": arithmetic.dropout,
    **dict.fromkeys(["layer_norm", "group_norm"], norms.layer_norm),
    "batch_norm": norms.batch_norm,
    "scaled_dot_product_attention": attention.scaled_dot_product,
    "baddbmm": attention.baddbmm,
    **dict.fromkeys(["masked_fill", "where"], attention.filled),
    **dict.fromkeys(["softmax", "_softmax"], attention.softmax),
}

# These only copy entries of their first argument, so they can be run on its labels.
MOVES = {
    *("cat", "stack", "clone", "_to_copy", "copy", "_unsafe_view", "constant_pad_nd"),
    *("index", "index_select", "embedding", "flip", "roll", "repeat"),
}

# These take only a shape and a dtype from their argument.
CONSTANTS = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "zero"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}

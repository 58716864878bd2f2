"""What every kernel obeys. These checks are cheap, and catch what the estimates of error miss."""

import warnings

import numpy as np
import sympy as sp

from widelimit.kernels.model.functions.intervals import largest_size
from widelimit.kernels.model.primitives import OwnMap
from widelimit.kernels.recursion import own_maps
from widelimit.kernels.recursion.cancellation import Difference
from widelimit.kernels.recursion.moment_values import MomentValues, without_cancelling
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError

_BOUND_SLACK = 1e-4
_ONLY_ROUNDING = 0.01  # of a pooled variance; less error is the limit that pooling has anyway
_MOST_ENTRIES = 2**16  # of a block that is checked whole; of a larger one, evenly spread rows are


def check_bound(label: str, function: sp.Expr, variances: Array) -> None:
    """After an activation with |phi| <= b, no variance is above b^2."""
    size = largest_size(function)
    if size < np.inf and (largest := float(variances.max())) > size * size * (1 + _BOUND_SLACK):
        _warn(f"{label} gave a variance of {largest:.6g}, though its size is at most {size:.6g}")


def check_cancellation(
    difference: Difference,
    moments: MomentValues,
    error: float,
    promise: float,
    is_read: Array | bool = True,
) -> None:
    """A difference keeps the absolute error of its terms, whose relative error is `error`.

    `is_read` marks the pixels at which its variance was computed.
    """
    total, *terms = (moments.variances[each] for each in difference.equations)
    total = total.reshape(len(total), -1)
    if difference.pixel_map:
        matrices, _ = difference.total.moments
        if isinstance(difference.pixel_map, OwnMap):  # neither kind has negative weights
            assert matrices is not None
            sds = terms[0].reshape(total.shape) ** 0.5
            sizes = own_maps.times(moments[matrices], sds) ** 2
        else:
            sizes = without_cancelling(terms[0], difference.pixel_map).reshape(total.shape)
        _check_pooling(difference, total, error * sizes * is_read)
    else:
        first, second = terms
        sizes = (first + second).reshape(total.shape)
        _check_sum(difference, total, error * sizes * is_read, promise)


def _check_pooling(difference: Difference, total: Array, errors: Array) -> None:
    """`total` and its absolute `errors` are (inputs, pixels)."""
    if (errors > _ONLY_ROUNDING * (total + difference.floor_at_scale_free)).any():
        warnings.warn(
            f"{difference.total.label}: some pixels cancel in it, and a later layer norm or "
            "jump magnifies the rounding that is left, so the kernel may be far off. Add a "
            "bias before that layer",
            AccuracyWarning,
            stacklevel=4,
        )


def _check_sum(difference: Difference, total: Array, errors: Array, promise: float) -> None:
    """The errors count against the largest pixel, and against each one that a layer magnifies."""
    largest = total.max(axis=1, keepdims=True)
    is_off = errors > promise * largest
    is_off |= errors > promise * (total + difference.floor_at_scale_free)
    if difference.floor_at_kink < np.inf:
        # The error of a square root, sqrt(v + d) - sqrt(v), is d / (sqrt(v + d) + sqrt(v)).
        at_kink = total + difference.floor_at_kink
        is_off |= errors > promise * largest**0.5 * ((at_kink + errors) ** 0.5 + at_kink**0.5)
    if is_off.any():
        warnings.warn(
            f"{difference.total.label}: its branches nearly cancel on some input or pixel, so the "
            f"kernel may be off by more than {promise:.0e} of the diagonal. End a branch with a "
            "dense, conv or local layer",
            AccuracyWarning,
            stacklevel=4,
        )


def check_scores(label: str, weights: Array, error: float, promise: float) -> None:
    """Scores that are off by `error` move a row of attention's `weights`, unless one has it all."""
    if 4 * error * (1 - weights.max(axis=-1).min()) > promise:
        warnings.warn(
            f"{label}: its scores are so large that the softmax magnifies their rounding, and the "
            f"kernel may be off by more than {promise:.0e} of the diagonal. Put a layer norm "
            "before it, or use a smaller score_var",
            AccuracyWarning,
            stacklevel=4,
        )


def require_finite(block: Array) -> None:
    if not devices.of(block).isfinite(block).all():
        raise InputError(
            f"the kernel is too large for {block.dtype}. Bring the inputs, variances and "
            "projection weights nearer to 1"
        )


def check_diagonal(diagonal: Array, variances: Array | None, tolerance: float) -> None:
    """It is not negative, and equals each input's own variance where that is known."""
    if variances is None:
        if (least := float(diagonal.min())) < 0:
            _warn(f"its diagonal has the negative entry {least:.6g}")
        return
    diagonal = _beside(diagonal, variances)
    excess = abs(diagonal - variances) - tolerance * variances
    if excess.max() > 0:
        found, own = (float(each[int(excess.argmax())]) for each in (diagonal, variances))
        _warn(f"its diagonal has {found:.12g} for a variance of {own:.12g}")


def check_entries(block: Array, rows: Array, columns: Array, tolerance: float) -> None:
    """Cauchy-Schwarz, given the diagonal at the block's rows and at its columns."""
    step = 1 + block.size // _MOST_ENTRIES
    left, right = (abs(_beside(side, block)) ** 0.5 for side in (rows[::step], columns))
    sizes = abs(block[::step]).ravel()
    bounds = (left[:, None] * right).ravel()
    excess = sizes - bounds * (1 + tolerance)
    if excess.max() > 0:
        size, bound = (float(each[int(excess.argmax())]) for each in (sizes, bounds))
        _warn(f"an entry has size {size:.12g}, and its variances allow {bound:.12g}")


def _beside(array: Array, other: Array) -> Array:
    """On the same device."""
    xp = devices.of(other)
    moved: Array = devices.on_host(array) if xp is np else xp.asarray(array)
    return moved


def _warn(fault: str) -> None:
    warnings.warn(
        f"the kernel lost its accuracy to rounding: {fault}. Use float64, and bring the inputs and "
        "variances nearer to 1",
        AccuracyWarning,
        stacklevel=3,
    )

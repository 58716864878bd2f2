"""What every kernel obeys. These checks are cheap, and catch what the estimates of error miss."""

import warnings

import numpy as np
import sympy as sp

from widelimit.kernels import devices
from widelimit.kernels.errors import AccuracyWarning
from widelimit.kernels.expectations.intervals import largest_size
from widelimit.kernels.inputs import Array

_BOUND_SLACK = 1e-4
_MOST_ENTRIES = 2**18  # that are checked, in evenly spread rows


def check_bound(label: str, function: sp.Expr, variances: Array) -> None:
    """After an activation with |phi| <= b, no variance is above b^2."""
    size = largest_size(function)
    if size < np.inf and (largest := float(variances.max())) > size * size * (1 + _BOUND_SLACK):
        _warn(f"{label} gave a variance of {largest:.6g}, though its size is at most {size:.6g}")


def check_diagonal(diagonal: Array, variances: Array | None, tolerance: float) -> None:
    """It is not negative, and equals each input's own variance where that is known."""
    diagonal = devices.on_host(diagonal).astype(float)
    if variances is not None:
        variances = devices.on_host(variances)
        for row in np.flatnonzero(abs(diagonal - variances) > tolerance * variances)[:1]:
            _warn(f"its diagonal has {diagonal[row]:.12g} for a variance of {variances[row]:.12g}")
    elif diagonal.min() < 0:
        _warn(f"its diagonal has the negative entry {diagonal.min():.6g}")


def check_entries(block: Array, rows: Array, columns: Array, tolerance: float) -> None:
    """Cauchy-Schwarz, given the diagonal at the block's rows and at its columns."""
    step = 1 + block.size // _MOST_ENTRIES * 8
    left, right = (np.sqrt(abs(devices.on_host(side))) for side in (rows[::step], columns))
    sizes, bounds = abs(devices.on_host(block[::step])), np.outer(left * (1 + tolerance), right)
    for i, j in np.argwhere(sizes > bounds)[:1]:
        _warn(f"an entry has size {sizes[i, j]:.12g}, and its variances allow {bounds[i, j]:.12g}")


def _warn(fault: str) -> None:
    warnings.warn(
        f"the kernel lost its accuracy to rounding: {fault}. Use float64, and bring the inputs and "
        "variances nearer to 1",
        AccuracyWarning,
        stacklevel=3,
    )

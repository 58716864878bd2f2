"""Warnings, before any network is drawn, that the finite networks' results cannot be trusted."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError
from widelimit.limits.networks.finite import ARRAYS_IN_AN_ACTIVATION, FiniteNetwork, on_every_shape
from widelimit.limits.networks.rounding import NARROW, lost_batch, lost_pixel
from widelimit.limits.networks.weighted import distance_added_by_span

# For each shape of input, the network on that shape and the inputs that have it.
Runs = Sequence[tuple[FiniteNetwork, Array]]

_ROUNDINGS = 10  # that a sum may gather
_CLEAR = 10  # times its error, for a pixel to be right to 1% in its square
# A slope is divided by the spread of m values. E spread^-k is finite only for k < m - 1.
_LEAST_BATCH_FOR_NTK = 6


def warn_of_small_batches(runs: Runs) -> None:
    """If a batch norm has too few values for the NTK's estimate to have a variance."""
    first, _ = runs[0]
    for label, shape in first.batch_norms.items():
        count = sum(len(x) * math.prod(network.batch_norms[label].pixels) for network, x in runs)
        if shape.moves and 1 < count < _LEAST_BATCH_FOR_NTK:
            warnings.warn(
                f"{label} takes its statistics over only {count} values, so the NTK or the "
                "variance of its estimate is infinite, and the standard error means nothing. "
                f"Give {_LEAST_BATCH_FOR_NTK} or more",
                AccuracyWarning,
                stacklevel=2,
            )
            return


def warn_of_rounding(net: Network, runs: Runs, dtype: np.dtype, xp: Any) -> None:
    """If a layer magnifies the rounding errors of `dtype` on these inputs."""
    first, _ = runs[0]
    limits = np.finfo(dtype)
    advice = "Add a bias before that layer"
    if dtype != np.float64:
        advice += ", or use float64"
    error = _ROUNDINGS * float(limits.eps)
    if not first.explicit:
        advice += ", or leave weight_free out"
        error = distance_added_by_span(dtype)

    if first.batch_norms and (label := _lost_batch(net, runs, _CLEAR * error, xp)):
        warnings.warn(
            f"{label} magnifies rounding: what reaches it hardly differs between inputs or "
            "pixels, so the finite networks may be far off. Give inputs that differ more",
            AccuracyWarning,
            stacklevel=2,
        )
        return
    for network, x in runs:
        if lost := lost_pixel(net, network, x, _CLEAR * error, smallest=float(limits.tiny)):
            warnings.warn(
                f"{lost.label} magnifies rounding: at some pixel, what reaches it has "
                f"cancelled or underflowed, so the finite networks may be far off. {advice}",
                AccuracyWarning,
                stacklevel=2,
            )
            return


def _lost_batch(net: Network, runs: Runs, resolution: float, xp: Any) -> str | None:
    inputs = [x for _, x in runs]
    with contextlib.suppress(InputError):  # no narrow network has the shares of some concats
        narrow = on_every_shape(net, [x[0].shape for x in inputs], NARROW)
        runs = list(zip(narrow, inputs, strict=True))
    values = sum(len(x) * network.largest_array for network, x in runs)
    devices.require_memory(
        xp,
        8 * ARRAYS_IN_AN_ACTIVATION * values,
        "running all these inputs at once, as batch norm must,",
        "Use fewer or smaller inputs",
    )
    return lost_batch(runs, resolution, xp)

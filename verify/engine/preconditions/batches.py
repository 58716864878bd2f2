"""What a batch norm needs: values that differ, and for the NTK, in enough directions."""

import math

import numpy as np
from scipy.special import logsumexp

from widelimit.kernels.support.arrays import Array
from widelimit.verify.engine.preconditions.firing import CAUTION, ORDINARY_RARITY, Need

_LOG_TIMES = np.linspace(-30, 46, 305)  # to 1e20, so that a divergent integral is huge
_STEP = _LOG_TIMES[1] - _LOG_TIMES[0]
_ONE_DIRECTION = 1e-8  # of the first one's variance. The others then add about its root


def for_slopes(label: str, values: Array) -> Need:
    """The width at a fluctuation of 1, from all that reaches it in one network: (..., units).

    A unit's slopes are divided by its spread r over the batch, so the NTK has terms 1 / r^2. If the
    batch varies in two directions they have no mean, and in three or four no variance. In one, the
    unit is a sign, and has no slope.
    """
    rows = values.reshape(-1, values.shape[-1])
    sds = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False)
    if len(sds) < 2 or sds[1] <= math.sqrt(_ONE_DIRECTION) * sds[0]:
        return Need()
    # E r^-2k is the integral over t of t^(k - 1) E exp(-t r^2), for k of 1 and 2.
    log_transform = -np.log1p(2 * np.outer(np.exp(_LOG_TIMES), (sds / sds[0]) ** 2)).sum(axis=1) / 2
    first, second = (logsumexp(log_transform + k * _LOG_TIMES) + math.log(_STEP) for k in (1, 2))
    rarity = math.exp(second - 2 * first)
    return Need(
        CAUTION * max(rarity - ORDINARY_RARITY, 0),
        f"the values that reach {label} vary in too few directions, so a few units that are nearly "
        "constant carry the NTK, which may be infinite",
        "Give more inputs or pixels, with five channels or more.",
    )

"""How far a map's values may be from the true expectation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array

SQUARINGS = 14  # c^(2^14) tells "near" from the rest: it is 1/e where 1 - |c| is 6e-5
_HOPELESS = 1e100


@dataclass(frozen=True)
class Uncertainty:
    """Errors relative to the diagonal, for two equal variances in each of the `octaves`.

    Between two variances, the error is taken as the geometric mean of theirs.
    """

    octaves: Array
    anywhere: Array  # at any correlation
    near: Array  # what is added to that near correlation +-1
    noise: Array  # what rounding alone does at correlation 1, which later layers may magnify

    @property
    def worst(self) -> float:
        """The largest error, at any of the variances and any correlation."""
        return float(np.max(self.anywhere + self.near))

    def at(self, errors: Array, variances: Array) -> Array:
        """One of the fields at any variances: the larger of its values on either side."""
        xp = devices.of(variances)
        octaves = np.frexp(devices.on_host(variances))[1] - 1
        above = np.minimum(np.searchsorted(self.octaves, octaves), len(errors) - 1)
        below = np.maximum(np.searchsorted(self.octaves, octaves, "right") - 1, 0)
        found: Array = xp.asarray(np.minimum(np.maximum(errors[below], errors[above]), _HOPELESS))
        return found


def spread_over(octaves: Sequence[int], most: int) -> list[int]:
    """All of them, or `most` that are evenly spread from the first to the last."""
    places = np.linspace(0, len(octaves) - 1, min(most, len(octaves))).round().astype(int)
    return [octaves[place] for place in places]

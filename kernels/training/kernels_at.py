"""The two kernels between some inputs and the training inputs, each computed when it is needed."""

import functools

import numpy as np

from widelimit.kernels.inference import forecast
from widelimit.kernels.inference.tiles import Tiles
from widelimit.kernels.runtime.covariance import Covariance, KeptPixels
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array


class KernelsAt:
    """T(new, x), and the ensemble's K(new, x) and K(new, new). The new inputs may be x itself.

    The columns are the rows of x that have targets.

    Args:
        tangent: The tiles of T(new, x).
        prior: Those of K(new, x), or None for one network.
    """

    def __init__(self, tangent: Tiles, prior: Tiles | None) -> None:
        self._tangent = tangent
        self._prior = prior

    def against(self, x: Array) -> "KernelsAt":
        """For other, checked inputs. These must be the training inputs."""
        return KernelsAt(self._tangent.against(x), self._prior and self._prior.against(x))

    @property
    def x(self) -> Array:
        """The new inputs."""
        return self._tangent.left.x

    @property
    def pixels(self) -> KeptPixels:
        """Those that the network keeps of each new input."""
        return self._tangent.covariance.kept_pixels(self.x)

    @functools.cached_property
    def tangent(self) -> Array:
        """T(new, x)."""
        return _assembled(self._tangent)

    @functools.cached_property
    def prior(self) -> Array:
        """K(new, x)."""
        assert self._prior is not None
        return _assembled(self._prior)

    def own_prior(self, *, full: bool) -> Array:
        """K(new, new) if it is to be `full`, and else its diagonal."""
        assert self._prior is not None
        if self._prior.is_triangle:
            return self.prior if full else self.prior.diagonal()
        return self._prior.left_with_itself() if full else self._prior.left_diagonal()


def _assembled(tiles: Tiles) -> Array:
    height, width = tiles.shape
    size = 8 * height * width
    hardware.require_memory(
        size,
        f"the {height:,} x {width:,} kernel",
        "Use fewer inputs at a time. The mean at infinite time is also that of posterior with "
        "kernel='ntk', which holds less",
    )
    has_known_cost = isinstance(tiles.covariance, Covariance)
    if tiles.resources.progress and has_known_cost and forecast.is_long([tiles]):
        forecast.announce([tiles], size)
    return tiles.assemble(np.empty(tiles.shape))

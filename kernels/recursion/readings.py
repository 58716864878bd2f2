"""A filter, or a map that is the same for all inputs, as the pixels that each pixel reads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from widelimit.kernels.model.primitives import Filter, FixedMap, Projection, Sizes
from widelimit.kernels.recursion import geometry
from widelimit.kernels.recursion.geometry import NOTHING
from widelimit.kernels.support.arrays import Array


class Reading(NamedTuple):
    """Output pixel a is the sum over b of weights[a, b] times pixel sources[a, b], or NOTHING."""

    sources: Array
    weights: Array

    @classmethod
    def of_map(cls, pixel_map: FixedMap | None, shape: Sizes) -> "Reading":
        """On pixels of that shape. With no map, each pixel reads itself."""
        if pixel_map is None:
            pixels = np.arange(math.prod(shape))[:, None]
            return cls(pixels, np.ones(pixels.shape))
        if isinstance(pixel_map, Projection):
            weights = geometry.projection(pixel_map, shape).ravel()
            read = np.flatnonzero(weights)
            return cls(read[None], weights[read][None])
        maps = geometry.axis_maps(pixel_map, shape)
        return cls._of_axes([each.window for each in maps], [each.weights for each in maps])

    @staticmethod
    def shape_after(pixel_map: FixedMap, shape: Sizes) -> Sizes:
        if isinstance(pixel_map, Projection):
            return ()
        return tuple(axis.window.outputs for axis in geometry.axis_maps(pixel_map, shape))

    @classmethod
    def of_filter(cls, filter: Filter, shape: Sizes) -> "Reading":
        windows = geometry.windows(filter, shape)
        return cls._of_axes(windows, [np.ones((w.outputs, w.span)) for w in windows])

    @classmethod
    def _of_axes(cls, windows: Sequence[geometry.Window], weights: Sequence[Array]) -> "Reading":
        whole = cls(np.zeros((1, 1), int), np.ones((1, 1)))
        for window, along in zip(windows, weights, strict=True):
            before = whole.sources[:, None, :, None]
            read = window.sources(np.arange(window.outputs))[None, :, None, :]
            outside = (before == NOTHING) | (read == NOTHING)
            sources = np.where(outside, NOTHING, before * window.size + read)
            product = np.kron(whole.weights, along)
            whole = cls(sources.reshape(product.shape), product)
        return whole

    def at_position(self, position: int) -> "Reading":
        """Of one b alone."""
        return Reading(self.sources[:, position, None], self.weights[:, position, None])

    def matrix(self, columns: int) -> Any:
        rows, positions = np.nonzero(self.sources != NOTHING)
        entries = self.weights[rows, positions], (rows, self.sources[rows, positions])
        return sparse.csr_array(entries, shape=(len(self.sources), columns))

"""Ensembles that come from the public `sample`, or from the drawing behind it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import conditional_kernels
from widelimit.limits.networks.normals import Block
from widelimit.limits.sampling.drawing import Drawing
from widelimit.limits.sampling.ensemble import Draws, Ensemble
from widelimit.limits.sampling.monte_carlo import sample


@dataclass(kw_only=True)
class SampledEnsemble(Ensemble):
    """It sees nothing but outputs, so `Draws.kernels` holds each network's sample covariance."""

    model: Network
    backend: str

    def grow(self, count: int) -> Iterator[int]:
        missing = self.missing(count)
        if not missing:
            return
        outputs = sample(
            self.model,
            self.x,
            width=self.network.widths,
            draws=count,
            seed=self.seed,
            outputs=self.network.outputs,
            weight_free=not self.network.explicit,
            backend=self.backend,
            progress=False,
        )
        covariances = outputs @ outputs.swapaxes(1, 2) / outputs.shape[2]
        self._drawn = Draws(covariances, outputs, np.empty((count, 0)), np.empty((count, 0, 0)))
        yield missing


@dataclass(kw_only=True)
class RaggedEnsemble(Ensemble):
    """On inputs of several shapes, as `monte_carlo` runs them. It keeps only the kernels.

    `network` is that on the largest input, and ends in a trained dense layer.
    """

    model: Network

    @functools.cached_property
    def _job(self) -> Drawing:
        backend = "numpy" if self.xp is np else "cupy"
        options = False, backend, "float64", self.tangent
        return Drawing(self.model, self.x, self.network.widths, 1, 1, self.seed, *options)

    def _normals(self, block: Block) -> Array:
        return self._job.draw(block)

    def _run(self, normals: Array) -> list[Draws]:
        factors = devices.on_host(self._job.forward(normals, "features"))
        features = factors[:, :, : self.network.features]  # any slopes follow them
        nothing = np.empty((len(factors), 0, 0))
        kernels = conditional_kernels(self._job.bias_var, features)
        tangents = conditional_kernels(self._job.bias_var, factors) if self.tangent else nothing
        return [Draws(kernels, nothing, nothing[:, None], tangents)]

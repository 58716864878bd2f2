"""An ensemble whose outputs come from the public `sample`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.model.network import Network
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

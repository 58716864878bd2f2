"""Finite networks on a few inputs, drawn within a budget. Nothing here knows an exact kernel."""

import hashlib

import numpy as np

from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.drawing import TANGENT_PASSES, runs_on
from widelimit.limits.sampling.ensemble import Draws, Ensemble
from widelimit.limits.sampling.ragged import network_on
from widelimit.verify.engine.backpropagated import BackpropagatedEnsemble
from widelimit.verify.engine.decide import FEWEST_DRAWS
from widelimit.verify.engine.effort import Effort
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.sampled import SampledEnsemble
from widelimit.verify.engine.undecidable import UndecidableError

_PILOT_SHARE = 0.25  # of the budget
_DRAWS_FOR_EACH_REGRESSOR = 6


class Ensembles:
    """The networks of each rung on the inputs `x`, kept as far as they have been drawn.

    `seed` is anything with a stable repr.
    """

    def __init__(
        self, x: Array, effort: Effort, seed: tuple[object, ...], backend: str, bar: Progress
    ) -> None:
        self.x = x
        self.effort = effort
        self.backend = backend
        self.bar = bar
        self._seed = seed
        self._ensembles: dict[Rung, Ensemble] = {}

    def seed_for(self, purpose: object) -> int:
        text = repr((*self._seed, purpose))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16])

    def fewest(self, rung: Rung, multiple: int) -> int:
        regressors = control_variates.PER_LAYER * len(rung.widths)
        if rung.tangent and rung.statistics:  # as many again, for the slopes
            regressors *= 2
        return max(FEWEST_DRAWS * multiple, _DRAWS_FOR_EACH_REGRESSOR * regressors)

    def afford_pilot(self, counts: dict[Rung, int]) -> None:
        if self.cost(counts) > _PILOT_SHARE * self.effort.budget:
            width = max(rung.width for rung in counts)
            reason = f"networks of width {width:,} or more are needed, which is beyond the budget"
            if self.effort.name:
                reason += f" of --effort {self.effort.name}"
            raise UndecidableError(reason)

    def cost(self, counts: dict[Rung, int]) -> float:
        return sum(self.ensemble(rung).cost * count for rung, count in counts.items())

    def draw(self, counts: dict[Rung, int], share: float = 0) -> list[Draws]:
        """Draw what is missing, and move the progress bar by `share` in all."""
        missing = {rung: self.ensemble(rung).missing(count) for rung, count in counts.items()}
        total = self.cost(missing)
        draws = []
        for rung, count in counts.items():
            ensemble = self.ensemble(rung)
            step = share * ensemble.cost / (total or 1)
            for new in ensemble.grow(count):
                self.bar.advance(new * step)
            draws.append(ensemble.first(count))
            if not all(np.isfinite(field).all() for field in draws[-1]):
                raise UndecidableError("the finite networks overflow float64")
        return draws

    def ensemble(self, rung: Rung) -> Ensemble:
        if rung not in self._ensembles:
            self._ensembles[rung] = self._new_ensemble(rung)
        return self._ensembles[rung]

    def _new_ensemble(self, rung: Rung) -> Ensemble:
        network = self._finite_network(rung)
        self._require_memory(network, rung.width, tangent=rung.tangent)
        seed = self.seed_for((rung.network.to_dict(), rung.widths, rung.stream, rung.tail_index))
        if rung.sampled:
            return SampledEnsemble(network, self.x, seed, model=rung.network, backend=self.backend)
        if rung.backpropagated:
            return BackpropagatedEnsemble(network, self.x, seed, statistics=None)
        return Ensemble(
            network,
            self.x,
            seed,
            tail_index=rung.tail_index,
            xp=runs_on(self.backend),
            law=rung.law,
            statistics=rung.statistics,
            tangent=rung.tangent,
            stratified=rung.stratified,
        )

    def _finite_network(self, rung: Rung) -> FiniteNetwork:
        """With explicit weights or, where they are many, within the span of its inputs."""
        arguments = (rung.network, self.x, rung.widths, rung.outputs)
        explicit = network_on(*arguments)
        if rung.explicit or rung.law or rung.stratified or rung.backpropagated:
            return explicit
        most_weights: float = self.effort.explicit_weights
        if rung.stream.startswith(("pilot", "control")):
            most_weights /= 4  # they need only the right law, which the span gives at less cost
        if rung.in_span or explicit.normals > most_weights:
            slopes = len(self.x) if rung.tangent else 0
            return network_on(*arguments, span=len(self.x) + slopes)
        return explicit

    def _require_memory(self, network: FiniteNetwork, width: int, *, tangent: bool = False) -> None:
        size = 8 * hardware.cores() * (network.normals + 4 * len(self.x) * network.largest_array)
        if tangent:
            size *= TANGENT_PASSES
        try:
            hardware.require_memory(size, f"width {width:,}", "")
        except InputError:
            raise UndecidableError(
                f"networks of width {width:,} are needed, which do not fit in memory"
            ) from None

"""Finite networks on a few inputs, drawn within a budget. Nothing here knows an exact kernel."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels import machine
from widelimit.kernels.errors import InputError
from widelimit.kernels.inputs import Array
from widelimit.kernels.network import Network
from widelimit.kernels.progress import Progress
from widelimit.limits import control_variates, gaussianity
from widelimit.limits.drawing import runs_on
from widelimit.limits.ensemble import Draws, Ensemble, Statistics
from widelimit.limits.finite import FiniteNetwork, hidden_layers
from widelimit.verify.decide import FEWEST_DRAWS
from widelimit.verify.effort import Effort
from widelimit.verify.sampled import SampledEnsemble

RUNGS = 4  # widths, each twice the one before
SECOND_LOOK = 4  # times as wide
_PILOT_SHARE = 0.25  # of the budget
_GAUGED_INPUTS = 8  # as many as choose the widths, since their pairs grow as the square


class UndecidableError(Exception):
    """The experiment cannot be run. The message says why."""


@dataclass(frozen=True)
class Rung:
    """A set of networks. Those that differ in network, widths, stream or tails are independent.

    `tail_index`, `law`, `statistics`, `tangent` and `stratified` are an Ensemble's.
    """

    network: Network
    widths: tuple[int, ...]
    stream: str = ""
    tail_index: float | None = None
    law: str | None = None
    statistics: Statistics = control_variates.surprises
    index: int | None = None  # the n of a + b/n, if it is not the largest width
    channels: int | None = None  # of the output
    in_span: bool = False  # whatever the size; see FiniteNetwork
    tangent: bool = False
    sampled: bool = False  # through the public `sample`; see SampledEnsemble
    stratified: bool = False

    @classmethod
    def of(cls, network: Network, width: int) -> "Rung":
        return cls(network, (width,) * hidden_layers(network))

    @property
    def width(self) -> int:
        return self.index or max(self.widths)

    @property
    def outputs(self) -> int:
        """More outputs cut the noise of sampling them, until that of K_n, O(1/n), is left."""
        return self.channels or (4 if self.tail_index else min(max(min(self.widths) // 2, 8), 64))


class Bench:
    """`seed` is anything with a stable repr."""

    def __init__(
        self, x: Array, effort: Effort, seed: tuple[object, ...], backend: str, bar: Progress
    ) -> None:
        self.x, self.effort, self._seed, self.backend, self.bar = x, effort, seed, backend, bar
        self.widening = 1
        self._ensembles: dict[Rung, Ensemble] = {}

    def seed_for(self, purpose: object) -> int:
        text = repr((*self._seed, purpose))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16])

    def ladder(
        self, network: Network, limit: Array | None = None, ratios: Sequence[int] = ()
    ) -> list[Rung]:
        """The narrowest widths, in the given ratios, at which the expansion in 1/n can be trusted.

        Without the `limit`, the networks' own mean kernel sets the scale.
        """
        ratios, least = ratios or (1,) * hidden_layers(network), self.effort.least_width
        for doublings, half_steps in itertools.product(range(20), (2, 3)):
            width = (least * half_steps // 2) << doublings
            widths = [tuple(ratio * width << step for ratio in ratios) for step in range(RUNGS)]
            rungs = [Rung(network, each) for each in widths]
            self.afford_pilot({rung: self.fewest(rung, 1) for rung in rungs})
            kernels = self.draw({pilot_of(rungs[0]): 4 * FEWEST_DRAWS})[0].kernels
            if _fluctuation(kernels, limit) <= self.effort.fluctuation:
                return [Rung(network, tuple(self.widening * n for n in each)) for each in widths]
        raise UndecidableError("the networks' kernels do not settle at any width")

    def fewest(self, rung: Rung, multiple: int) -> int:
        regressors = control_variates.PER_LAYER * len(rung.widths)
        return max(FEWEST_DRAWS * multiple, 6 * regressors)

    def afford_pilot(self, counts: dict[Rung, int]) -> None:
        if self.cost(counts) > _PILOT_SHARE * self.effort.budget:
            raise UndecidableError(
                f"networks of width {max(rung.width for rung in counts):,} or more are needed, "
                "which is beyond the budget"
                + f" of --effort {self.effort.name}"
                * bool(self.effort.name)
            )

    def cost(self, counts: dict[Rung, int]) -> float:
        return sum(self.ensemble(rung).cost * count for rung, count in counts.items())

    def draw(self, counts: dict[Rung, int], share: float = 0) -> list[Draws]:
        """Draw what is missing, and move the progress bar by `share` in all."""
        total = self.cost({r: self.ensemble(r).missing(count) for r, count in counts.items()})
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
            arguments = (rung.network, self.x.shape[1:], rung.widths, rung.outputs)
            network = FiniteNetwork(*arguments)
            # Pilots and controls need only the right law, which the span gives at less cost.
            auxiliary = rung.stream.startswith(("pilot", "control"))
            large = network.normals > self.effort.explicit_weights / (4 if auxiliary else 1)
            if (large or rung.in_span) and not (rung.law or rung.tangent or rung.stratified):
                network = FiniteNetwork(*arguments, span=len(self.x))
            size = 8 * machine.cores() * (network.normals + 4 * len(self.x) * network.largest_array)
            try:
                machine.require_memory(size, f"width {rung.width:,}", "")
            except InputError as error:
                raise UndecidableError(str(error).rstrip(". ")) from None
            seed = self.seed_for(
                (rung.network.to_dict(), rung.widths, rung.stream, rung.tail_index)
            )
            xp = runs_on(self.backend)
            self._ensembles[rung] = Ensemble(
                network,
                self.x,
                seed,
                rung.tail_index,
                xp,
                rung.law,
                rung.statistics,
                rung.tangent,
                rung.stratified,
            )
            if rung.sampled:
                self._ensembles[rung] = SampledEnsemble(
                    network, self.x, seed, model=rung.network, backend=self.backend
                )
        return self._ensembles[rung]


def pilot_of(rung: Rung) -> Rung:
    """Pilots have streams of their own, so sample sizes do not depend on the sample."""
    return dataclasses.replace(rung, stream=f"pilot {rung.stream}")


def _fluctuation(kernels: Array, limit: Array | None) -> float:
    """Var(s) / E(s)^2 for an output's variance s: the small parameter of the expansion in 1/n."""
    limit = kernels.mean(axis=0) if limit is None else limit
    gauged = np.flatnonzero(np.diag(limit) > 0)[:_GAUGED_INPUTS]
    if not gauged.size:
        return 0
    kernels, directions = (
        kernels[:, gauged][:, :, gauged],
        gaussianity.directions(limit[gauged][:, gauged]),
    )
    with np.errstate(all="ignore"):
        gap = gaussianity.characteristic_gap(kernels, directions).value[0]
        # Where the limit nearly merges two inputs, noise can outweigh their difference.
        low, high = np.quantile(gaussianity.projected(kernels, directions), [0.25, 0.75], 0)
        spread = (high - low) / 1.349  # a standard deviation that heavy tails leave alone
    return float(max(gap / gaussianity.GAP_PER_RELATIVE_VARIANCE, spread.max() ** 2 / 2))

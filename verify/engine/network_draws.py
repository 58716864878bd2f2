"""Finite networks on a few inputs, drawn within a budget. Nothing here knows an exact kernel."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import FiniteNetwork, hidden_layers
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.drawing import runs_on
from widelimit.limits.sampling.ensemble import Draws, Ensemble, Statistics
from widelimit.limits.statistics import gaussianity
from widelimit.verify.engine.decide import FEWEST_DRAWS
from widelimit.verify.engine.effort import Effort
from widelimit.verify.engine.preconditions import widths as preconditions
from widelimit.verify.engine.preconditions.firing import Need
from widelimit.verify.engine.preconditions.parting import FLOAT64_RESOLUTION, KERNEL_RESOLUTION
from widelimit.verify.engine.sampled import SampledEnsemble

RUNGS = 4  # widths, each twice the one before
SECOND_LOOK = 4  # times as wide
_PILOT_SHARE = 0.25  # of the budget
_AVERAGED_INPUTS = 8  # over whose directions the fluctuation is averaged. All are held to its bound
_HOPELESS_WIDTH = 2**20
_GAUGE_WIDTH = 256  # the least of the network that shows each layer's scales, to about 4%
_GAUGE_VALUES = 2**23  # in one of its layers; large inputs get a narrower one
_GAUGE_WEIGHTS = 2**19  # beyond which it is drawn within the span


class UndecidableError(Exception):
    """The experiment cannot be run. The message says why, and `advice` what may help."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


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
    statistics: Statistics | None = control_variates.surprises
    index: int | None = None  # the n of a + b/n, if it is not the largest width
    channels: int | None = None  # of the output
    in_span: bool = False  # whatever the size; see FiniteNetwork
    tangent: bool = False
    explicit: bool = False  # whatever the size, and in spite of `in_span`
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


class Ensembles:
    """`seed` is anything with a stable repr."""

    def __init__(
        self, x: Array, effort: Effort, seed: tuple[object, ...], backend: str, bar: Progress
    ) -> None:
        self.x, self.effort, self._seed, self.backend, self.bar = x, effort, seed, backend, bar
        self.widening = 1
        self.need = Need()  # what made the last ladder wide, if a precondition did
        self._ensembles: dict[Rung, Ensemble] = {}

    def seed_for(self, purpose: object) -> int:
        text = repr((*self._seed, purpose))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16])

    def ladder(
        self, network: Network, limit: Array | None = None, ratios: Sequence[int] = ()
    ) -> list[Rung]:
        """The narrowest widths, in the given ratios, at which the expansion in 1/n can be trusted.

        At them enough units fire, enough tell each pair of inputs apart, and the kernel fluctuates
        little. Without the `limit`, the networks' own mean kernel sets the scale.
        """
        ratios, least = ratios or (1,) * hidden_layers(network), self.effort.least_width
        gauged, needs = 0, preconditions.Needs()
        for doublings, half_steps in itertools.product(range(28), (2, 3)):
            width = (least * half_steps // 2) << doublings
            if width < needs.greatest.width:
                continue
            self.need = needs.greatest
            if self.need.width < max(width / SECOND_LOOK, least):
                self.need = Need()  # it is not what set the width
            widths = [tuple(ratio * width << step for ratio in ratios) for step in range(RUNGS)]
            rungs = [Rung(network, each, explicit=needs.explicit) for each in widths]
            with blaming(self.need):
                self.afford_pilot({rung: self.fewest(rung, 1) for rung in rungs})
            # A later layer's scale is right only once the earlier ones are wide enough.
            if width > gauged:
                gauged = max(2 * width, _GAUGE_WIDTH)
                needs = self.needs(network, gauged, has_limit=limit is not None)
                if needs.greatest.width > _HOPELESS_WIDTH:
                    raise UndecidableError(needs.greatest.cause, needs.greatest.advice)
                if width < needs.greatest.width:
                    continue
            narrowest = Rung(network, widths[0], explicit=needs.explicit)
            kernels = self.draw({pilot_of(narrowest): 4 * FEWEST_DRAWS})[0].kernels
            if _fluctuation(kernels, limit) <= self.effort.fluctuation:
                widened = [tuple(self.widening * n for n in each) for each in widths]
                return [dataclasses.replace(narrowest, widths=each) for each in widened]
        raise UndecidableError("the networks' kernels do not settle at any width")

    def needs(self, network: Network, width: int, *, has_limit: bool) -> preconditions.Needs:
        """What one network of about that width shows of the widths that are needed.

        With `has_limit`, the inputs must also be told apart by a kernel in float64.
        """
        shape = self.x.shape[1:]
        finite = FiniteNetwork(network, shape, width)
        while len(self.x) * finite.largest_array > _GAUGE_VALUES and width > 32:
            width //= 2
            finite = FiniteNetwork(network, shape, width)

        def gauge(finite: FiniteNetwork) -> preconditions.Needs:
            self._require_memory(finite, width)
            return preconditions.needs(
                network,
                finite,
                self.x,
                self.seed_for("gauge"),
                fluctuation=self.effort.fluctuation,
                tolerance=self.effort.covariance,
                resolution=KERNEL_RESOLUTION if has_limit else FLOAT64_RESOLUTION,
            )

        if finite.normals > _GAUGE_WEIGHTS:
            found = gauge(FiniteNetwork(network, shape, width, span=len(self.x)))
            if not found.explicit:
                return found
        return gauge(finite)

    def require_precision(self, network: Network, *, has_limit: bool) -> None:
        """The one precondition of a network with no hidden layer: that float64 holds its kernel."""
        need = self.needs(network, 1, has_limit=has_limit).greatest
        if need.width:
            raise UndecidableError(need.cause, need.advice)

    def fewest(self, rung: Rung, multiple: int) -> int:
        regressors = control_variates.PER_LAYER * len(rung.widths)
        return max(FEWEST_DRAWS * multiple, 6 * regressors)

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
            explicit = rung.explicit or rung.law or rung.tangent or rung.stratified
            if (large or rung.in_span) and not explicit:
                network = FiniteNetwork(*arguments, span=len(self.x))
            self._require_memory(network, rung.width)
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

    def _require_memory(self, network: FiniteNetwork, width: int) -> None:
        size = 8 * hardware.cores() * (network.normals + 4 * len(self.x) * network.largest_array)
        try:
            hardware.require_memory(size, f"width {width:,}", "")
        except InputError:
            raise UndecidableError(
                f"networks of width {width:,} are needed, which do not fit in memory"
            ) from None


@contextlib.contextmanager
def blaming(need: Need) -> Iterator[None]:
    """Where networks turn out too wide to draw, say what made them so."""
    try:
        yield
    except UndecidableError as error:
        if error.advice or not need.width:
            raise
        raise UndecidableError(f"{need.cause}. As a result, {error}", need.advice) from None


def pilot_of(rung: Rung) -> Rung:
    """Pilots have streams of their own, so sample sizes do not depend on the sample."""
    return dataclasses.replace(rung, stream=f"pilot {rung.stream}")


def _fluctuation(kernels: Array, limit: Array | None) -> float:
    """Var(s) / E(s)^2 for an output's variance s: the small parameter of the expansion in 1/n."""
    limit = kernels.mean(axis=0) if limit is None else limit
    live = np.flatnonzero(np.diag(limit) > 0)
    if not live.size:
        return 0
    sds = np.sqrt(np.diag(limit)[live])
    kernels, limit = (
        each[..., live[:, None], live] / sds[:, None] / sds for each in (kernels, limit)
    )
    some = slice(_AVERAGED_INPUTS)
    with np.errstate(all="ignore"):
        directions = gaussianity.directions(limit[some, some])
        gap = gaussianity.characteristic_gap(kernels[:, some, some], directions).value[0]
        # Where the limit nearly merges two inputs, noise can outweigh their difference.
        expected = _variances(limit)
        resolved = expected > 1e-6  # the rest would magnify rounding
        low, high = np.quantile(_variances(kernels)[:, resolved], [0.25, 0.75], axis=0)
        # A standard deviation that heavy tails leave alone
        spread = (high - low) / 1.349 / expected[resolved]
    return float(max(gap / gaussianity.GAP_PER_RELATIVE_VARIANCE, spread.max() ** 2 / 2))


def _variances(kernels: Array) -> Array:
    """Of each output, and of each difference of two."""
    own = kernels.diagonal(axis1=-2, axis2=-1)
    i, j = np.triu_indices(own.shape[-1], 1)
    return np.concatenate([own, own[..., i] + own[..., j] - 2 * kernels[..., i, j]], axis=-1)

"""Run statistical tests on finite networks: a pilot, then as many fresh draws as power needs."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels import machine
from widelimit.kernels.errors import InputError
from widelimit.kernels.gram import nngp
from widelimit.kernels.inputs import Array
from widelimit.kernels.network import Network
from widelimit.kernels.progress import Progress
from widelimit.limits import control_variates, gaussianity
from widelimit.limits.ensemble import Draws, Ensemble
from widelimit.limits.finite import FiniteNetwork, hidden_layers
from widelimit.limits.monte_carlo import runs_on
from widelimit.limits.rates import Fit
from widelimit.verify import decide
from widelimit.verify.claim import Check, Findings, Verdict
from widelimit.verify.effort import Effort
from widelimit.verify.subjects import Subject

RUNGS = 4  # widths, each twice the one before
# The share of a margin set aside for the terms in 1/n^2 that a fit leaves out.
TRUNCATION = 0.4
_PILOT_ERROR = 1.25  # a pilot may underestimate a variance
_PILOT_SHARE = 0.25  # of the budget
_PILOT_ONLY = "pilot only"
_SECOND_LOOK = 4  # times as wide


class UndecidableError(Exception):
    """The experiment cannot be run. The message says why."""


@dataclass(frozen=True)
class Rung:
    """A set of independent networks. Those that differ in any field are independent too."""

    network: Network
    widths: tuple[int, ...]
    stream: str = ""
    tail_index: float | None = None

    @property
    def width(self) -> int:
        return max(self.widths)

    @property
    def outputs(self) -> int:
        """More outputs cut the noise of sampling them, until that of K_n, O(1/n), is left."""
        return 4 if self.tail_index else min(max(min(self.widths) // 2, 8), 64)


@dataclass(frozen=True)
class Test:
    """The statement that every component of `measure` lies within `margin` of `target`.

    A negative control gives `room`: how far beyond the margin it is built to lie. `groups` says
    how many networks of each rung make one observation.
    """

    name: str
    rungs: Sequence[Rung]
    measure: Callable[[Sequence[Draws]], Fit]
    margin: float
    target: float = 0
    room: float | None = None
    groups: Sequence[int] = (1,) * RUNGS
    asymptotic: bool = True  # false where the statement is exact at every width
    exponentiate: bool = False  # the measure is a logarithm; show the ratio


class Lab:
    """One subject's experiments. Claims share draws, but none depends on which others ran."""

    def __init__(
        self,
        subject: Subject,
        effort: Effort,
        seed: int,
        backend: str,
        error_rate: float,
        bar: Progress,
    ) -> None:
        self.subject, self.effort, self.seed, self.backend = subject, effort, seed, backend
        self.error_rate = error_rate  # for one claim on this subject
        self.x = subject.at(subject.small())
        self.bar, self._widening = bar, 1
        self._ensembles: dict[Rung, Ensemble] = {}

    def kernel(self, network: Network, x1: Array, x2: Array | None = None) -> Array:
        return nngp(network, x1, x2, backend=self.backend, progress=False)

    def limit(self, network: Network) -> Array:
        """The exact kernel of the inputs that finite networks are run on."""
        kernel = self.kernel(network, self.x)
        if not (np.diag(kernel) > 0).all():
            raise UndecidableError("an input's output has variance 0, which leaves no scale")
        return kernel

    def seed_for(self, purpose: object) -> int:
        text = repr((self.seed, self.subject.name, purpose))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16])

    def settle(self, examine: Callable[["Lab"], Findings]) -> Findings:
        """The findings on the usual widths or, if those leave a doubt, on wider networks.

        The claims are about a limit, so networks that are too narrow must not refute them.
        """
        findings = self.attempt(examine)
        doubts = [c for c in findings.evidence if c.interval and c.verdict is not Verdict.CONFIRMED]
        if not doubts or doubts[0].detail.startswith(_PILOT_ONLY):
            return findings
        self._widening = _SECOND_LOOK
        try:
            return self.attempt(examine)
        finally:
            self._widening = 1

    def attempt(self, examine: Callable[["Lab"], Findings]) -> Findings:
        """The findings, or one inconclusive check that says why there are none."""
        try:
            return examine(self)
        except UndecidableError as error:
            check = Check("finite networks", "statistical", Verdict.INCONCLUSIVE, detail=str(error))
            return Findings([check])

    def ladder(self, network: Network) -> list[Rung]:
        """The narrowest widths at which the expansion in 1/n can be trusted."""
        directions = gaussianity.directions(self.limit(network))
        depth, least = hidden_layers(network), self.effort.least_width
        for doublings, half_steps in itertools.product(range(20), (2, 3)):
            width = (least * half_steps // 2) << doublings
            rungs = [Rung(network, (width << step,) * depth) for step in range(RUNGS)]
            self._afford_pilot({rung: self._fewest(rung, 1) for rung in rungs})
            kernels = self._draw({_pilot(rungs[0]): 4 * decide.FEWEST_DRAWS})[0].kernels
            with np.errstate(all="ignore"):
                gap = gaussianity.characteristic_gap(kernels, directions).value[0]
                # Where the limit nearly merges two inputs, noise can outweigh their difference.
                low, high = np.quantile(gaussianity.projected(kernels, directions), [0.25, 0.75], 0)
                spread = (high - low) / 1.349  # a standard deviation that heavy tails leave alone
            fluctuation = max(gap / gaussianity.GAP_PER_RELATIVE_VARIANCE, spread.max() ** 2 / 2)
            if fluctuation <= self.effort.fluctuation:
                widths = (self._widening * rung.width for rung in rungs)
                return [Rung(network, (width,) * depth) for width in widths]
        raise UndecidableError("the networks' kernels do not settle at any width")

    def run(self, tests: Sequence[Test]) -> Findings:
        """The evidence from `tests`. One call spends one claim's error rate and budget."""
        rate = self.error_rate / sum(test.room is None for test in tests)
        pilot: dict[Rung, int] = {}
        for test in tests:
            for rung, group in zip(test.rungs, test.groups, strict=False):
                # Narrow networks are cheap, and their statistics have the heaviest tails.
                more = max(test.rungs[-1].width // rung.width, 1)
                pilot[rung] = max(pilot.get(rung, 0), self._fewest(rung, max(group, more)))
        self._afford_pilot(pilot)
        piloted = self._draw({_pilot(rung): count for rung, count in pilot.items()})
        drawn = dict(zip(pilot, piloted, strict=True))

        plan = dict(pilot)
        for test in tests:
            for rung, count in zip(test.rungs, self._draws_needed(test, drawn, rate), strict=True):
                plan[rung] = max(plan[rung], count)
        shortfall = self._cost(plan) / self.effort.budget
        if shortfall <= 1:
            drawn = dict(zip(plan, self._draw(plan, share=1), strict=True))

        findings = Findings()
        for test in tests:
            check = self._check(test, [drawn[rung] for rung in test.rungs], rate)
            if shortfall > 1:
                detail = f"{_PILOT_ONLY}: deciding takes {shortfall:.1f} times this effort's budget"
                check = dataclasses.replace(check, verdict=Verdict.INCONCLUSIVE, detail=detail)
            (findings.evidence if test.room is None else findings.controls).append(check)
        return findings

    def _draws_needed(self, test: Test, pilot: dict[Rung, Draws], rate: float) -> list[int]:
        """The cheapest split of draws over the rungs that reaches the standard error (Neyman)."""
        draws = [pilot[rung] for rung in test.rungs]
        with np.errstate(all="ignore"):
            fit = test.measure(draws)
        target = decide.stderr_needed(
            test.room or test.margin * (1 - TRUNCATION * test.asymptotic), rate / len(fit.value)
        )
        variances = np.nan_to_num(fit.variances, posinf=0) * [[len(d.kernels)] for d in draws]
        costs = np.array([[self._ensemble(rung).cost] for rung in test.rungs])
        counts = np.sqrt(variances / costs) * np.sqrt(variances * costs).sum(axis=0) / target**2
        return [math.ceil(min(count, 1e18) * _PILOT_ERROR) for count in counts.max(axis=1)]

    def _check(self, test: Test, draws: Sequence[Draws], rate: float) -> Check:
        with np.errstate(all="ignore"):
            fit = test.measure(draws)
            half = decide.critical_value(rate / len(fit.value)) * fit.stderr
            margin = (test.target - test.margin, test.target + test.margin)
            verdict, at = decide.judge(fit.value - half, fit.value + half, margin)
            numbers = np.array([*(fit.value[at] + half[at] * np.array([0, -1, 1])), *margin])
            estimate, low, high, *edges = (
                np.exp(numbers) if test.exponentiate else numbers
            ).tolist()
        widths = ", ".join(map(str, dict.fromkeys(rung.width for rung in test.rungs)))
        explicit = [rung.width for rung in test.rungs if self._ensemble(rung).network.explicit]
        detail = f"{sum(len(d.kernels) for d in draws):,} networks of width {widths}"
        if len(explicit) < len(test.rungs):
            detail += f" (explicit weights up to {max(explicit)})" if explicit else " (in span)"
        detail += f" on {self.subject.describe(self.x)}"
        return Check(
            test.name, "statistical", verdict, estimate, (low, high), (edges[0], edges[1]), detail
        )

    def _fewest(self, rung: Rung, multiple: int) -> int:
        regressors = control_variates.PER_LAYER * len(rung.widths)
        return max(decide.FEWEST_DRAWS * multiple, 6 * regressors)

    def _afford_pilot(self, counts: dict[Rung, int]) -> None:
        if self._cost(counts) > _PILOT_SHARE * self.effort.budget:
            raise UndecidableError(
                f"networks of width {max(rung.width for rung in counts):,} or more are needed, "
                f"which is beyond the budget of --effort {self.effort.name}"
            )

    def _cost(self, counts: dict[Rung, int]) -> float:
        return sum(self._ensemble(rung).cost * count for rung, count in counts.items())

    def _draw(self, counts: dict[Rung, int], share: float = 0) -> list[Draws]:
        """Draw what is missing, and move the progress bar by `share` of one claim."""
        total = self._cost({r: self._ensemble(r).missing(count) for r, count in counts.items()})
        draws = []
        for rung, count in counts.items():
            ensemble = self._ensemble(rung)
            step = share * ensemble.cost / (total or 1)
            for new in ensemble.grow(count):
                self.bar.advance(new * step)
            draws.append(ensemble.first(count))
            if not all(np.isfinite(field).all() for field in draws[-1]):
                raise UndecidableError("the finite networks overflow float64")
        return draws

    def _ensemble(self, rung: Rung) -> Ensemble:
        if rung not in self._ensembles:
            arguments = (rung.network, self.x.shape[1:], rung.widths, rung.outputs)
            network = FiniteNetwork(*arguments)
            # Pilots and controls need only the right law, which the span gives at less cost.
            auxiliary = rung.stream.startswith(("pilot", "control"))
            if network.normals > self.effort.explicit_weights / (4 if auxiliary else 1):
                network = FiniteNetwork(*arguments, span=len(self.x))
            size = 8 * machine.cores() * (network.normals + 4 * len(self.x) * network.largest_array)
            try:
                machine.require_memory(size, f"width {rung.width:,}", "Use smaller inputs")
            except InputError as error:
                raise UndecidableError(str(error)) from None
            seed = self.seed_for(
                (rung.network.to_dict(), rung.widths, rung.stream, rung.tail_index)
            )
            self._ensembles[rung] = Ensemble(
                network, self.x, seed, rung.tail_index, runs_on(self.backend)
            )
        return self._ensembles[rung]


def _pilot(rung: Rung) -> Rung:
    """Pilots have streams of their own, so sample sizes do not depend on the sample."""
    return dataclasses.replace(rung, stream=f"pilot {rung.stream}")

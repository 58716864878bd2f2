"""Run statistical tests on finite networks: a pilot, then as many fresh draws as power needs."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.exact import nngp
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.progress import Progress
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.statistics.rates import Fit
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Findings, Plot, Verdict
from widelimit.verify.engine.effort import Effort
from widelimit.verify.engine.examined_networks import ExaminedNetwork
from widelimit.verify.engine.ladders import Ladders
from widelimit.verify.engine.rungs import SECOND_LOOK, Rung, pilot_of
from widelimit.verify.engine.undecidable import UndecidableError

# The share of a margin set aside for the terms in 1/n^2 that a fit leaves out.
TRUNCATION = 0.4
_PILOT_ERROR = 1.25  # a pilot may underestimate a variance
_PILOT_ONLY = "pilot only"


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
    groups: Sequence[int] = ()
    asymptotic: bool = True  # false where the statement is exact at every width
    exponentiate: bool = False  # the measure is a logarithm; show the ratio
    picture: Callable[[Sequence[Draws], Fit], Plot] | None = None

    @property
    def truncation(self) -> float:
        """The share of the margin that is set aside for the terms in 1/n^2."""
        return TRUNCATION if self.asymptotic else 0


class Examiner(Ladders):
    """One network's experiments. Claims share draws, but none depends on which others ran."""

    def __init__(
        self,
        examined: ExaminedNetwork,
        effort: Effort,
        seed: int,
        backend: str,
        error_rate: float,
        bar: Progress,
    ) -> None:
        super().__init__(examined.at(examined.small()), effort, (seed, examined.name), backend, bar)
        self.examined = examined
        self.seed = seed
        self.error_rate = error_rate  # for one claim on this network

    def on(self, x: Array, share: float = 1) -> "Examiner":
        """An examiner for other inputs, with a share of this one's error rate."""
        other = copy.copy(self)
        other.x = x
        other.error_rate = self.error_rate * share
        other._ensembles = {}
        other.examined = dataclasses.replace(self.examined, images=x)
        return other

    def kernel(self, network: Network, x1: Array, x2: Array | None = None) -> Array:
        return nngp(network, x1, x2, backend=self.backend, progress=False)

    def limit(self, network: Network) -> Array:
        """The exact kernel of the inputs that finite networks are run on."""
        kernel = self.kernel(network, self.x)
        if not (np.diag(kernel) > 0).all():
            raise UndecidableError("an input's output has variance 0, which leaves no scale")
        return kernel

    def settle(self, examine: Callable[["Examiner"], Findings]) -> Findings:
        """The findings on the usual widths or, if those leave a doubt, on wider networks.

        The claims are about a limit, so networks that are too narrow must not refute them. Their
        statistics also have the heaviest tails, where one draw can hide a control.
        """
        findings = self.attempt(examine)
        doubts = [c for c in findings.evidence if c.interval and c.verdict is not Verdict.CONFIRMED]
        doubts += [c for c in findings.controls if c.interval and not decide.caught(c)]
        if not doubts or doubts[0].detail.startswith(_PILOT_ONLY):
            return findings
        self.widening = SECOND_LOOK
        try:
            return self.attempt(examine)
        finally:
            self.widening = 1

    def attempt(self, examine: Callable[["Examiner"], Findings]) -> Findings:
        """The findings, or one inconclusive check that says why there are none."""
        try:
            return examine(self)
        except UndecidableError as error:
            check = Check("finite networks", "statistical", Verdict.INCONCLUSIVE, detail=str(error))
            return Findings([check])

    def run(self, tests: Sequence[Test]) -> Findings:
        """The evidence from `tests`. One call spends one claim's error rate and budget."""
        rate = self.error_rate / max(sum(test.room is None for test in tests), 1)
        pilot: dict[Rung, int] = {}
        for test in tests:
            for rung, group in itertools.zip_longest(test.rungs, test.groups):
                # Narrow networks are cheap, and their statistics have the heaviest tails.
                more = max(test.rungs[-1].width // rung.width, 1)
                pilot[rung] = max(pilot.get(rung, 0), self.fewest(rung, max(group or 1, more)))
        self.afford_pilot(pilot)
        piloted = self.draw({pilot_of(rung): count for rung, count in pilot.items()})
        drawn = dict(zip(pilot, piloted, strict=True))

        plan = self._plan(tests, drawn, rate, glaring=False)
        if self.cost(plan) > self.effort.budget:
            plan = self._plan(tests, drawn, rate, glaring=True)
        shortfall = self.cost(plan) / self.effort.budget
        if shortfall <= 1:
            drawn = dict(zip(plan, self.draw(plan, share=1), strict=True))

        findings = Findings()
        for test in tests:
            check = self._check(test, [drawn[rung] for rung in test.rungs], rate)
            if shortfall > 1:
                detail = f"{_PILOT_ONLY}: deciding takes {shortfall:.1f} times this effort's budget"
                check = dataclasses.replace(check, verdict=Verdict.INCONCLUSIVE, detail=detail)
            if test.room is None:
                findings.evidence.append(check)
            else:
                findings.controls.append(check)
        return findings

    def _plan(
        self, tests: Sequence[Test], pilot: dict[Rung, Draws], rate: float, *, glaring: bool
    ) -> dict[Rung, int]:
        """With `glaring`, a test that the pilot puts far off gets only the draws to show that."""
        plan = {rung: len(draws.kernels) for rung, draws in pilot.items()}
        for test in tests:
            needed = self._draws_needed(test, pilot, rate, glaring=glaring)
            for rung, count in zip(test.rungs, needed, strict=True):
                plan[rung] = max(plan[rung], count)
        return plan

    def _draws_needed(
        self, test: Test, pilot: dict[Rung, Draws], rate: float, *, glaring: bool
    ) -> list[int]:
        """The cheapest split of draws over the rungs that reaches the standard error (Neyman)."""
        draws = [pilot[rung] for rung in test.rungs]
        with np.errstate(all="ignore"):
            fit = test.measure(draws)
            rate /= len(fit.value)
            least = abs(fit.value - test.target) - decide.critical_value(rate) * fit.stderr
        room = test.room or test.margin * (1 - test.truncation)
        if glaring:
            room = max(room, (np.nan_to_num(least, posinf=0).max() - test.margin) / 2)
        target = decide.stderr_needed(room, rate)
        variances = np.nan_to_num(fit.variances, posinf=0) * [[len(d.kernels)] for d in draws]
        costs = np.array([[self.ensemble(rung).cost] for rung in test.rungs])
        counts = np.sqrt(variances / costs) * np.sqrt(variances * costs).sum(axis=0) / target**2
        return [math.ceil(min(count, 1e18) * _PILOT_ERROR) for count in counts.max(axis=1)]

    def _check(self, test: Test, draws: Sequence[Draws], rate: float) -> Check:
        margin = (test.target - test.margin, test.target + test.margin)
        with np.errstate(all="ignore"):
            fit = test.measure(draws)
            check = decide.statistical(test.name, fit, rate, margin)
            if test.exponentiate:
                check = _exponentiated(check)
        widths = ", ".join(map(str, dict.fromkeys(rung.width for rung in test.rungs)))
        explicit = [rung.width for rung in test.rungs if self.ensemble(rung).network.explicit]
        detail = f"{sum(len(d.kernels) for d in draws):,} networks of width {widths}"
        if len(explicit) < len(test.rungs):
            detail += f" (explicit weights up to {max(explicit)})" if explicit else " (in span)"
        detail += f" on {self.examined.describe(self.x)}"
        plot = test.picture(draws, fit) if test.picture else None
        return dataclasses.replace(check, detail=detail, plot=plot)


def _exponentiated(check: Check) -> Check:
    estimate = np.exp(np.array(check.estimate)).item()
    interval, margin = np.exp(np.array([check.interval, check.margin])).tolist()
    return dataclasses.replace(
        check, estimate=estimate, interval=tuple(interval), margin=tuple(margin)
    )

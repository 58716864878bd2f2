"""Draw until a verdict, at an error rate that allows for every look. See docs/statistics.md."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from widelimit.kernels.inputs import Array
from widelimit.limits import rates
from widelimit.verify import decide
from widelimit.verify.bench import SECOND_LOOK, UndecidableError
from widelimit.verify.claim import Verdict

_GROWTH = 1.5  # of the sample, from one look to the next
_SHOWN = 10
_GROSS = 0.5  # beyond this, the error of an estimated diagonal outweighs the radius


class Ladder(NamedTuple):
    """`estimate` draws so many networks of each width, and returns differences that should be 0."""

    widths: Sequence[int]
    costs: Array  # of one draw at each width
    spreads: Array  # of one draw at each width, up to a common factor
    fewest: int
    estimate: Callable[[list[int]], Sequence[rates.Estimate]]


class Decision(NamedTuple):
    verdict: Verdict
    difference: Array
    radius: Array
    draws: int
    widths: tuple[int, ...]
    detail: str = ""


def settle(
    ladder: Callable[[int], Ladder], tolerance: float, error_rate: float, budget: float
) -> Decision:
    """`ladder` takes a factor for the widths. Narrow networks alone never refute a limit."""
    first, spent = _decide(ladder(1), tolerance, error_rate / 2, budget)
    if first.verdict is not Verdict.REFUTED:
        return first
    try:
        second, _ = _decide(ladder(SECOND_LOOK), tolerance, error_rate / 2, budget - spent)
    except UndecidableError as error:
        detail = f"Narrow networks disagree, and wider ones are out of reach: {error}."
        return first._replace(verdict=Verdict.INCONCLUSIVE, detail=detail)
    return second._replace(draws=first.draws + second.draws)


def _decide(
    ladder: Ladder, tolerance: float, error_rate: float, budget: float
) -> tuple[Decision, float]:
    """The looks are fixed before any draw, so the error rate can be split over them."""
    weights = rates.limit_weights(ladder.widths) if ladder.widths[1:] else np.ones(1)
    shares = abs(weights) * ladder.spreads / np.sqrt(ladder.costs)  # Neyman's
    looks, size = [], float(ladder.fewest)
    while (
        counts := np.maximum(size * shares / shares.max(), ladder.fewest)
    ) @ ladder.costs <= budget:
        looks.append([math.ceil(count) for count in counts])
        size *= _GROWTH
    if not looks:
        raise UndecidableError(f"the first draws at width {max(ladder.widths):,} exceed the budget")
    for look in looks:
        with np.errstate(all="ignore"):
            fit = rates.combine(weights, ladder.estimate(look))
        radius = decide.critical_value(error_rate / len(looks) / len(fit.value)) * fit.stderr
        verdict, _ = decide.judge(fit.value - radius, fit.value + radius, (-tolerance, tolerance))
        if verdict is not Verdict.INCONCLUSIVE:
            break
    detail = "The budget ended first." * (verdict is Verdict.INCONCLUSIVE)
    decision = Decision(verdict, fit.value, radius, sum(look), tuple(ladder.widths), detail)
    return decision, float(look @ ladder.costs)


@dataclass(frozen=True, eq=False)
class KernelCheck:
    """A verdict on someone's kernel or sampler: "confirmed", "refuted" or "inconclusive".

    `difference` is theirs less the reference, relative to the reference's diagonal, and the true
    one lies within `radius` of it. Each is (N, N).
    """

    verdict: str
    difference: Array
    radius: Array
    tolerance: float
    error_rate: float
    draws: int
    widths: tuple[int, ...]
    detail: str = ""

    @property
    def off(self) -> list[tuple[int, int]]:
        """The entries that are shown to be beyond the tolerance, the worst first."""
        return self._beyond(abs(self.difference) - self.radius)

    def _beyond(self, sizes: Array) -> list[tuple[int, int]]:
        # An entry below the diagonal is listed only if it is not its mirror image's equal.
        repeats = np.tril(np.isclose(self.difference, self.difference.T, rtol=0, atol=1e-9), -1)
        found = [(i, j) for i, j in np.argwhere((sizes > self.tolerance) & ~repeats).tolist()]
        return sorted(found, key=lambda entry: -sizes[entry])

    def __bool__(self) -> bool:
        """So that `assert check_kernel(...)` means what it says."""
        return self.verdict == Verdict.CONFIRMED

    def __repr__(self) -> str:
        lines = [f"{self.verdict}, at a tolerance of {100 * self.tolerance:g}% of the diagonal"]
        reach = abs(self.difference) + self.radius
        title, entries = ("off", self.off) if self.off else ("undecided", self._beyond(reach))
        if self:
            lines.append(f"Every entry is within {reach.max():.2%}.")
        for i, j in entries[:_SHOWN]:
            value = self.difference[i, j]
            size = f"{value:+.2%} +- {self.radius[i, j]:.2%}"
            if abs(value) > _GROSS:
                size = f"{value:+.3g} times the diagonal"
            lines.append(f"  K[{i}, {j}] is {title}: {size}")
        lines += [f"  and {len(entries) - _SHOWN:,} more"] * (len(entries) > _SHOWN)
        if self.draws:
            lines.append(
                f"From {self.draws:,} networks, extrapolated from widths "
                f"{', '.join(map(str, self.widths))}. Error rate {self.error_rate:g}."
            )
        return "\n".join(filter(None, [*lines, self.detail]))

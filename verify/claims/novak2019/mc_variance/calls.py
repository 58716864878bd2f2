"""Call `monte_carlo` with independent seeds, and size those calls from a pilot."""

import math
from typing import NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.limits.statistics import rates
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.rungs import Rung, pilot_of
from widelimit.verify.engine.statistical_tests import Examiner
from widelimit.verify.engine.undecidable import UndecidableError

CHECKS = 6  # that share the error rate
PILOT = 1024  # networks of the narrowest width
_PILOT_ERROR = 1.25  # a pilot may underestimate a variance


class Calls(NamedTuple):
    """What calls of `monte_carlo` with independent seeds returned: (calls, entries)."""

    rung: Rung
    draws: int
    errors: Array  # the mean, less the limit
    variances: Array  # the square of the standard error
    detail: str

    @property
    def networks(self) -> int:
        return self.draws * len(self.errors)

    def variance_of_one(self, noise: float) -> rates.Estimate:
        """M times the reported variance. `noise` is the relative variance of one draw's share."""
        value = self.draws * self.variances.sum(axis=1).mean(keepdims=True)
        return rates.Estimate(value, value**2 * noise / self.networks)


def call(
    examiner: Examiner, rung: Rung, limit: Array, draws: int, calls: int, share: float
) -> Calls:
    """`share` is that of the progress bar."""
    explicit = examiner.ensemble(rung).network.explicit
    errors = []
    variances = []
    for number in range(calls):
        found = monte_carlo(
            rung.network,
            examiner.x,
            width=rung.widths,
            draws=draws,
            seed=examiner.seed_for(("monte_carlo", rung.widths, draws, calls, number)),
            weight_free=not explicit,
            backend=examiner.backend,
            progress=False,
        )
        errors.append(experiments.relative(found.mean - limit, limit))
        variances.append(experiments.relative(found.stderr, limit) ** 2)
        examiner.bar.advance(share / calls)
    detail = (
        f"{calls:,} calls of monte_carlo, each with {draws:,} networks of width "
        f"{width_in_words(examiner, rung)}, on {examiner.examined.describe(examiner.x)}"
    )
    return Calls(rung, draws, np.array(errors), np.array(variances), detail)


def width_in_words(examiner: Examiner, rung: Rung) -> str:
    if examiner.ensemble(rung).network.explicit:
        return str(rung.width)
    return f"{rung.width} (in span)"


def pilot_entries(examiner: Examiner, rung: Rung, limit: Array, count: int) -> Array:
    examiner.afford_pilot({rung: count})
    entries = experiments.relative(examiner.draw({pilot_of(rung): count})[0].kernels, limit)
    if entries.std(axis=0).max() <= decide.ROUNDING:
        raise UndecidableError("every network has the same kernel, so there is no variance to fall")
    return entries


def noise_of_variance(entries: Array) -> float:
    """The relative variance of an estimate of the total variance, times the draws behind it."""
    return float(rates.total_variance(entries).log().variance[0]) * len(entries)


def draws_needed(noise: float, room: float, rate: float) -> int:
    return math.ceil(_PILOT_ERROR * noise / decide.stderr_needed(room, rate) ** 2)


def afford(examiner: Examiner, counts: dict[Rung, int], share: float) -> None:
    shortfall = examiner.cost(counts) / (share * examiner.effort.budget)
    if shortfall > 1:
        raise UndecidableError(f"deciding takes {shortfall:.1f} times this effort's budget")


def with_interval(fit: rates.Fit, rate: float) -> Array:
    """The value, and the ends of its interval."""
    return np.asarray(fit.value + decide.radius(fit, rate) * np.array([0, -1, 1]))

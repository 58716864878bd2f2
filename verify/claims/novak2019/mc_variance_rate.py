"""The Monte Carlo kernel's variance is proportional to 1/(M n)."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from widelimit.kernels.inputs import Array
from widelimit.limits import gaussianity, rates
from widelimit.limits.ensemble import Draws
from widelimit.verify import experiments
from widelimit.verify.bench import RUNGS
from widelimit.verify.claim import Claim, Findings
from widelimit.verify.lab import Lab, Test

_Estimator = Callable[[Array, int], Array]


def _averaged(kernels: Array, draws: int) -> Array:
    """Independent copies of K_{n,M} for M = `draws` (Eq. 21)."""
    whole = kernels[: len(kernels) // draws * draws]
    return np.asarray(whole.reshape(-1, draws, *kernels.shape[1:]).mean(axis=1))


def _one_network_repeated(kernels: Array, draws: int) -> Array:
    """What Eq. 21 would give if every draw reused the first one's seed."""
    return _averaged(kernels[np.arange(len(kernels)) // draws * draws], draws)


def examine(lab: Lab) -> Findings:
    network, margin = lab.subject.network, lab.effort.exponent
    limit = lab.limit(network)
    ladder = lab.ladder(network, limit)
    directions, counts = gaussianity.directions(limit), [2**step for step in range(RUNGS)]

    def errors(draws: Draws) -> Array:
        """K_n - K, relative to K along each direction. The rates are the same in every norm, and
        this one needs half the draws of Frobenius's, which one direction dominates."""
        return gaussianity.projected(draws.kernels - limit, directions)

    def in_draws(name: str, estimator: _Estimator, room: float | None = None) -> Test:
        def variances(draws: Sequence[Draws]) -> list[rates.Estimate]:
            return list(map(rates.total_variance, map(estimator, map(errors, draws), counts)))

        rungs = [dataclasses.replace(ladder[0], stream=f"M = {count}") for count in counts]
        return Test(
            name,
            rungs,
            lambda draws: rates.exponent(counts, variances(draws)),
            margin,
            target=-1,
            room=room,
            groups=counts,
            asymptotic=False,
            picture=lambda draws, _: experiments.power_law(
                "draws M", "variance", counts, variances(draws)
            ),
        )

    def at_constant_product(name: str, estimator: _Estimator, room: float | None = None) -> Test:
        def error(draws: Draws, count: int) -> rates.Estimate:  # Eq. 126, in the norm above
            return rates.mean(np.square(estimator(errors(draws), count)).sum(axis=1)).log()

        def measure(draws: Sequence[Draws]) -> rates.Fit:
            against_widest = np.vstack([np.eye(RUNGS - 1), -np.ones(RUNGS - 1)])
            return rates.combine(against_widest, list(map(error, draws, counts[::-1])))

        # The ratio that an exponent at the edge of its margin would build up over the ladder.
        return Test(
            name, ladder, measure, margin * span, room=room, groups=counts[::-1], exponentiate=True
        )

    span = math.log(counts[-1])
    in_width = experiments.rate_test(
        lab, "variance: exponent in n", ladder, lambda draws: rates.total_variance(errors(draws))
    )
    repeated = "one network reused M times"
    return lab.run(
        [
            in_draws("variance: exponent in M", _averaged),
            in_width,
            at_constant_product("error ratio at constant Mn", _averaged),
            in_draws(f"{repeated}: exponent", _one_network_repeated, 1 - margin),
            experiments.narrow_layer_control(in_width),
            at_constant_product(f"{repeated}: ratio", _one_network_repeated, (0.9 - margin) * span),
        ]
    )


CLAIM = Claim(
    id="mc-variance-rate",
    order=2,
    source="Novak et al. 2019, Section 4, Eq. 21 and 126",
    statement="The Monte Carlo kernel of M networks of width n has variance proportional to "
    "1/(Mn), so its error is nearly constant at constant Mn.",
    formula=r"\mathrm{Var}\, K_{n,M} \propto 1/(Mn)",
    methods=("statistical",),
    objection=experiments.needs_hidden_layer,
    examine=examine,
)

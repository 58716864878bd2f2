"""Outputs tend in distribution to the GP, at the rate 1/n."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from widelimit.limits import gaussianity, rates
from widelimit.limits.ensemble import Draws
from widelimit.verify import experiments
from widelimit.verify.claim import Claim, Findings
from widelimit.verify.experiments import WRONG_BY, in_the_limit
from widelimit.verify.lab import Lab, Test


def examine(lab: Lab) -> Findings:
    network = lab.subject.network
    limit = lab.limit(network)
    ladder = lab.ladder(network, limit)
    directions, sd = gaussianity.directions(limit), np.sqrt(np.diag(limit))

    def mean_test(name: str, shift: float) -> Test:
        def mean(draws: Draws) -> rates.Estimate:
            return rates.mean(draws.outputs.mean(axis=2) / sd + shift)

        return Test(name, ladder, in_the_limit(ladder, mean), mean_margin, asymptotic=False)

    def sampled_covariance(draws: Sequence[Draws]) -> rates.Fit:
        # The other checks of covariance and rate read K_n. This one ties K_n to real outputs.
        kernels, outputs = draws[0].kernels, draws[0].outputs
        excess = outputs @ outputs.swapaxes(1, 2) / outputs.shape[2] - kernels
        return rates.combine(np.ones(1), [rates.mean(experiments.relative(excess, limit))])

    # The shift of the mean, and the change of variance, that the margin on the law would allow.
    mean_margin, variance_margin = 2.5 * lab.effort.probability, 2 * lab.effort.probability
    law = experiments.law_test(lab, ladder, limit)
    rate = experiments.rate_test(
        lab,
        "distance from Gaussian: exponent",
        ladder,
        lambda draws: gaussianity.characteristic_gap(draws.kernels, directions),
    )
    shift = 2 * mean_margin
    return lab.run(
        [
            mean_test("mean / GP's sd", 0),
            experiments.kernel_test(lab, "covariance K_n - GP's", ladder, limit),
            Test(
                "sampled covariance - K_n",
                ladder[:1],
                sampled_covariance,
                variance_margin,
                asymptotic=False,
            ),
            law,
            rate,
            dataclasses.replace(mean_test(f"mean {shift:.2g} sd off", shift), room=mean_margin),
            experiments.wrong_kernel_control(
                lab, f"kernel {WRONG_BY:.0%} too small", ladder, limit
            ),
            experiments.wrong_kernel_control(
                lab, f"one pair's entry {WRONG_BY:.0%} off", ladder, limit, one_pair=True
            ),
            experiments.heavy_tail_control(law),
            experiments.narrow_layer_control(rate),
        ]
    )


CLAIM = Claim(
    id="convergence-in-distribution",
    order=1,
    source="Novak et al. 2019, Eq. 12 and 16",
    statement="As width n grows, the outputs' mean, covariance and law approach the GP's, and "
    "their distance from Gaussian falls as 1/n.",
    formula=r"z^L \to \mathcal{N}(0, \mathcal{A}(K_\infty^L)), \quad K_\infty^L "
    r"= (\mathcal{C} \circ \mathcal{A})^L K^0",
    methods=("statistical",),
    objection=experiments.needs_hidden_layer,
    examine=examine,
)

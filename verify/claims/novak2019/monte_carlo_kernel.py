"""The Monte Carlo kernel's bias, rank and memory (Section 4 and Figures 5 and 10)."""

import math
from collections.abc import Sequence

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.inputs import Array
from widelimit.limits import rates
from widelimit.limits.ensemble import Draws
from widelimit.limits.monte_carlo import monte_carlo
from widelimit.verify import decide, experiments
from widelimit.verify.bench import Rung
from widelimit.verify.claim import Check, Claim, Findings
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.lab import Lab, Test
from widelimit.verify.setups import ERF, RELU, cnn, inputs

_PIXELS, _POINTS = 4, 2**12


def _bias_is_small(_: Lab) -> Findings:
    findings, x = Findings(), inputs(_PIXELS, 2)
    for activation in (RELU, ERF):
        theory = finite_width(cnn(3, activation), x, points=_POINTS, progress=False)
        ratio = np.square(theory.bias).sum() / theory.variance.sum()  # at M = n
        for checks, times in ((findings.evidence, 1), (findings.controls, 10_000)):
            name = f"{activation.name}: squared bias / variance at M = {times:,} n"
            checks.append(decide.between(name, times * ratio, (0, 0.1), "the 1/n theory, depth 3"))
    return findings


BIAS = Claim(
    id="mc-bias-is-small",
    section=sections.MONTE_CARLO,
    order=305,
    source="Novak et al. 2019, Section 4",
    statement="The Monte Carlo kernel's bias is small beside its noise, while the number of "
    "draws M is no larger than the width. It does not fall with M, so in the end it dominates.",
    formula=r"\mathrm{E} \Vert K_{n,M} - K \Vert^2 \approx \mathrm{tr}\, V / (Mn) "
    r"+ \Vert B \Vert^2 / n^2",
    methods=("exact",),
    calls=("finite_width",),
    examine=_bias_is_small,
)


def _estimate(lab: Lab, x: Array, width: int, draws: int, purpose: str = "") -> Array:
    seed = lab.seed_for(purpose)
    return monte_carlo(
        cnn(1, ERF), x, width=width, draws=draws, seed=seed, backend=lab.backend
    ).mean


def _rank(lab: Lab) -> Findings:
    x, sizes = inputs(_PIXELS, 6, count=40), ((1, 1), (2, 1), (1, 3), (2, 2), (8, 4))
    ranks = np.array([np.linalg.matrix_rank(_estimate(lab, x, *size)) for size in sizes])

    def check(name: str, pixels: int) -> Check:
        predicted = [min(width * draws * pixels + 1, len(x)) for width, draws in sizes]
        detail = f"ranks {ranks.tolist()} of 40 inputs, at (n, M) = {', '.join(map(str, sizes))}"
        return decide.equal(name, np.abs(ranks - predicted).max(), detail)

    return Findings([check("rank - min(M n d + 1, N)", _PIXELS)], [check("without the d", 1)])


RANK = Claim(
    id="mc-rank",
    section=sections.MONTE_CARLO,
    order=315,
    source="Novak et al. 2019, Figure 5",
    statement="The Monte Carlo kernel is a sum of M n d outer products and a constant, so it is "
    "singular until those outnumber the inputs.",
    formula=r"\mathrm{rank}\, K_{n,M} = \min(Mnd + 1, N)",
    methods=("exact",),
    calls=("monte_carlo",),
    examine=_rank,
)


def _memory(lab: Lab) -> Findings:
    x = inputs(_PIXELS, 2, count=4)
    whole = _estimate(lab, x, 8, 5)

    def check(name: str, purpose: str) -> Check:
        pairs = [
            [_estimate(lab, x[[i, j]], 8, 5, purpose)[0, 1] for j in range(4)] for i in range(4)
        ]
        difference = decide.relative_difference(whole, np.array(pairs))
        return decide.equal(name, difference, "5 networks of width 8 on 4 inputs")

    return Findings([check("all at once - pair by pair", "")], [check("other networks", "other")])


MEMORY = Claim(
    id="mc-memory",
    section=sections.MONTE_CARLO,
    order=310,
    source="Novak et al. 2019, Section 4",
    statement="Each entry of the Monte Carlo kernel needs only the weights and two inputs' "
    "activations, so no covariance of pixels is ever stored.",
    formula=r"\mathrm{memory} = O(N^2 + n^2 + nd)",
    methods=("exact",),
    calls=("monte_carlo",),
    examine=_memory,
)


def _sharing(lab: Lab) -> Findings:
    lab, pair = lab.on(inputs(_PIXELS, 2)), [cnn(1, ERF, kind=k) for k in (nn.Conv, nn.Local)]
    # With one hidden layer the predicted ratio is exact at every width.
    cnn_noise, lcn_noise = (
        finite_width(net, lab.x, points=_POINTS, progress=False).variance.sum() for net in pair
    )
    predicted = math.log(cnn_noise / lcn_noise)

    def measure(draws: Sequence[Draws]) -> rates.Fit:
        variances = [rates.total_variance(each.kernels).log() for each in draws]
        return rates.combine(np.array([1, -1]), variances)

    rungs = [Rung.of(network, 8) for network in pair]
    # The margin leaves out a ratio of 1.
    test = Test(
        "variance of K_n: CNN / LCN",
        rungs,
        measure,
        abs(predicted) / 2,
        abs(predicted),
        asymptotic=False,
        exponentiate=True,
    )
    return lab.run([test, experiments.against(test, "no difference", 0)])


SHARING = Claim(
    id="shared-weights-converge-slower",
    section=sections.MONTE_CARLO,
    order=320,
    source="Novak et al. 2019, Figure 10",
    statement="A CNN's Monte Carlo kernel is noisier than an LCN's of the same width, although "
    "their limits are equal.",
    formula=r"\mathrm{Var}\, K_n^{\mathrm{CNN}} > \mathrm{Var}\, K_n^{\mathrm{LCN}}",
    methods=("statistical",),
    calls=("finite_width",),
    examine=_sharing,
)

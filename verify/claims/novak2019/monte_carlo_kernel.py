"""The Monte Carlo kernel's bias, rank and memory (Section 4 and Figures 5 and 10)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.sampling.monte_carlo import monte_carlo, sample
from widelimit.limits.statistics import rates
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide, experiments, peak_memory
from widelimit.verify.engine.claim import Check, Claim, Findings, Verdict
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import ERF, cnn, fcn, inputs, inputs_with
from widelimit.verify.engine.statistical_tests import Examiner, Test

_PIXELS, _POINTS = 4, 2**12
_WIDTH, _MANY = 8, 256  # the bias is to dominate at M = _MANY n
# They leave a standard error of 0.037 B/n, and the term in 1/n^2 is about -0.1 B/n. That puts the
# nearest edge of any margin below over 10 standard errors away, where the power needs 9.
_DRAWS = 160_000


def _bias_is_small(examiner: Examiner) -> Findings:
    """Two inputs at right angles, since ReLU's bias vanishes as they align."""
    network = fcn(3)
    x = inputs_with(np.eye(2))
    limit = examiner.kernel(network, x)[0, 1]
    predicted = finite_width(network, x, progress=False).bias[0, 1] / _WIDTH
    seed = examiner.seed_for("bias")
    found = monte_carlo(
        network, x, width=_WIDTH, draws=_DRAWS, seed=seed, backend=examiner.backend, progress=False
    )
    bias = found.mean[0, 1] - limit
    stderr = found.stderr[0, 1]
    # One interval for the bias serves every check.
    ends = bias + decide.critical_value(examiner.error_rate) * stderr * np.array([-1, 1])

    def noise(draws: int) -> float:
        """The estimate's standard deviation, with the sign that the bias should have."""
        return math.copysign(stderr * math.sqrt(_DRAWS / draws), predicted)

    def check(name: str, unit: float, margin: tuple[float, float]) -> Check:
        low, high = np.sort(ends / unit).tolist()
        verdict, _ = decide.judge(np.array([low]), np.array([high]), margin)
        detail = f"{_DRAWS:,} ReLU networks of width {_WIDTH} and depth 3, on 2 inputs"
        return Check(name, "statistical", verdict, float(bias / unit), (low, high), margin, detail)

    small = (-0.5, 0.5)
    dominant = (1, 0.5 * math.sqrt(_MANY))  # any more would not have been small at M = n
    at_many = f"bias / noise at M = {_MANY} n"
    evidence = [
        check("bias / noise at M = n", noise(_WIDTH), small),
        check(f"bias at M = {_DRAWS:,} / (B/n)", predicted, (0.5, 1.5)),
        check(at_many, noise(_MANY * _WIDTH), dominant),
    ]
    controls = [
        check(f"small {at_many}", noise(_MANY * _WIDTH), small),
        check("a bias that has averaged out", predicted, small),
    ]
    return Findings(evidence, controls)


BIAS = Claim(
    id="mc-bias-is-small",
    section=sections.MONTE_CARLO,
    order=305,
    source="Novak et al. 2019, Section 4",
    statement="The Monte Carlo kernel's bias is small beside its noise, while the number of "
    "draws M is no larger than the width. It does not fall with M, so in the end it dominates.",
    formula=r"\mathrm{E} \Vert K_{n,M} - K \Vert^2 \approx \mathrm{tr}\, V / (Mn) "
    r"+ \Vert B \Vert^2 / n^2",
    methods=("statistical",),
    calls=("monte_carlo", "nngp", "finite_width"),
    examine=_bias_is_small,
)


def _estimate(examiner: Examiner, x: Array, width: int, draws: int, purpose: str = "") -> Array:
    seed = examiner.seed_for(purpose)
    return monte_carlo(
        cnn(1, ERF),
        x,
        width=width,
        draws=draws,
        seed=seed,
        backend=examiner.backend,
        progress=False,
    ).mean


def _rank(examiner: Examiner) -> Findings:
    x = inputs(_PIXELS, 6, count=40)
    sizes = ((1, 1), (2, 1), (1, 3), (2, 2), (8, 4))
    ranks = np.array([np.linalg.matrix_rank(_estimate(examiner, x, *size)) for size in sizes])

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


def _pair_by_pair(examiner: Examiner) -> Findings:
    x = inputs(_PIXELS, 2, count=4)
    whole = _estimate(examiner, x, 8, 5)

    def check(name: str, purpose: str) -> Check:
        pairs = [
            [_estimate(examiner, x[[i, j]], 8, 5, purpose)[0, 1] for j in range(4)]
            for i in range(4)
        ]
        difference = decide.relative_difference(whole, np.array(pairs))
        return decide.equal(name, difference, "5 networks of width 8 on 4 inputs")

    return Findings([check("all at once - pair by pair", "")], [check("other networks", "other")])


def _memory(examiner: Examiner) -> Findings:
    """With pooling, where the exact kernel needs the covariance of every two pixels."""
    body = cnn(2).layers[:-2]
    options: dict[str, Any] = {"seed": 0, "backend": "numpy", "threads": 1, "progress": False}

    def estimate(x: Array, width: int, draws: int) -> Array:
        pooled = Network(*body, nn.GlobalAvgPool())
        return monte_carlo(pooled, x, width=width, draws=draws, **options).mean

    def every_covariance(x: Array, width: int, draws: int) -> Array:
        """Eq. 21 as it stands, from all the networks' activations."""
        y = sample(Network(*body, nn.Flatten()), x, width=width, draws=draws, **options)
        units = np.moveaxis(y.reshape(draws, -1, width), 1, 0).reshape(-1, draws * width)
        return np.asarray(units @ units.T / (draws * width))

    def checks(name: str, kernel: Callable[[Array, int, int], Array]) -> list[Check]:
        return [
            peak_memory.growth(
                f"{name}: exponent in the pixels",
                lambda pixels: kernel(np.ones((2, pixels, 1)), 16, 1),
                (128, 512),
                peak_memory.LINEAR,
            ),
            peak_memory.growth(
                f"{name}: exponent in the draws",
                lambda draws: kernel(np.ones((2, 16, 1)), 4, draws),
                (512, 2048),
                peak_memory.CONSTANT,
            ),
        ]

    measured = Findings(checks("memory", estimate), checks("keeping everything", every_covariance))
    return measured + _pair_by_pair(examiner)


MEMORY = Claim(
    id="mc-memory",
    section=sections.MONTE_CARLO,
    order=310,
    source="Novak et al. 2019, Section 4",
    statement="Each entry of the Monte Carlo kernel needs only the weights and two inputs' "
    "activations, so its memory is linear in the pixels, even with pooling, and does not "
    "grow with the draws.",
    formula=r"\mathrm{memory} = O(N^2 + n^2 + nd)",
    methods=("exact",),
    calls=("monte_carlo",),
    examine=_memory,
)


def _sharing(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(_PIXELS, 2))
    pair = [cnn(1, ERF, kind=kind) for kind in (nn.Conv, nn.Local)]
    # With one hidden layer the predicted ratio is exact at every width.
    cnn_noise, lcn_noise = (
        finite_width(net, examiner.x, points=_POINTS, progress=False).variance.sum() for net in pair
    )
    ratio = cnn_noise / lcn_noise
    gap = decide.relative_difference(*map(examiner.limit, pair))
    detail = f"one erf layer on 3 inputs of {_PIXELS} pixels"
    exact = Findings(
        [
            decide.equal("CNN's limit - LCN's", gap, detail),
            # Sobol's points leave an error of under 1%.
            decide.between("predicted variance: CNN / LCN", ratio, (1.01, math.inf), detail),
        ]
    )
    if decide.conclude(exact) is Verdict.REFUTED:
        return exact  # the margin below would be empty

    def measure(draws: Sequence[Draws]) -> rates.Fit:
        variances = [rates.total_variance(each.kernels).log() for each in draws]
        return rates.combine(np.array([1, -1]), variances)

    test = Test(
        "variance of K_n: CNN / LCN",
        [Rung.of(network, 8) for network in pair],
        measure,
        margin=math.log(ratio) / 2,  # which leaves out a ratio of 1
        target=math.log(ratio),
        asymptotic=False,
        exponentiate=True,
    )
    return exact + examiner.run([test, experiments.against(test, "no difference", 0)])


SHARING = Claim(
    id="shared-weights-converge-slower",
    section=sections.MONTE_CARLO,
    order=320,
    source="Novak et al. 2019, Figure 10",
    statement="A CNN's Monte Carlo kernel is noisier than an LCN's of the same width, although "
    "their limits are equal.",
    formula=r"\mathrm{Var}\, K_n^{\mathrm{CNN}} > \mathrm{Var}\, K_n^{\mathrm{LCN}}",
    methods=("exact", "statistical"),
    calls=("finite_width", "nngp"),
    examine=_sharing,
)

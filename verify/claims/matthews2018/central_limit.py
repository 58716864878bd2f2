"""The central limit theorems that the proof is built on."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import sympy as sp
from scipy import special, stats

from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.ensemble import Draws
from widelimit.verify.claims.matthews2018 import sections
from widelimit.verify.claims.novak2019.channels import over_pairs
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.claim import Check, Claim, Curves, Findings, Series
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import fcn, inputs_with, relu_moment
from widelimit.verify.engine.statistical_tests import Examiner

_SIZES = np.array([100, 1000, 10_000, 100_000])
_WIDTH, _TERMS = 16, 100


def _distance(atoms: Array, masses: Array) -> float:
    """Kolmogorov's, from the standard normal, on either side of each jump."""
    gaps = np.cumsum(masses) - special.ndtr(atoms)
    return float(np.abs([gaps, gaps - masses]).max())


def _sum_distance(n: int, p: float) -> float:
    heads = np.arange(n + 1)
    return _distance((heads - n * p) / np.sqrt(n * p * (1 - p)), stats.binom.pmf(heads, n, p))


def _falls(name: str, distances: list[float]) -> Check:
    """As n^(-1/2), which is the size of the largest jump. The next term is 1/sqrt(n) of that."""
    exponent = np.polyfit(np.log(_SIZES), np.log(distances), 1)[0]
    line = Series("slope -1/2", _SIZES, distances[0] * (_SIZES / _SIZES[0]) ** -0.5, line=True)
    plot = Curves(
        "terms n", "distance", [Series("exact", _SIZES, distances), line], logarithmic=True
    )
    check = decide.between(
        name, exponent, (-0.52, -0.48), "exact binomial laws, n = 100 to 100,000"
    )
    return dataclasses.replace(check, plot=plot)


def _classical(_: Examiner) -> Findings:
    # With p = 1/n the terms change with n, and the limit is Poisson's.
    return Findings(
        [_falls("skewed terms: exponent of the distance", [_sum_distance(n, 0.2) for n in _SIZES])],
        [_falls("ever rarer terms", [_sum_distance(n, 1 / n) for n in _SIZES])],
    )


CLASSICAL = Claim(
    id="classical-clt",
    section=sections.ONE_LAYER,
    order=110,
    source="Matthews et al. 2018, the central limit theorem",
    statement="The distribution function of a standardised sum of independent copies tends to "
    "the Gaussian's.",
    formula=r"\sup_t |P(S_n \leq t) - \Phi(t)| \to 0",
    methods=("exact",),
    examine=_classical,
)


def _lies_in_a(name: str, sizes: Sequence[sp.Expr]) -> Check:
    """For every choice of signs. A holds just the numbers whose squares are rational."""
    variance = sum(size**2 for size in sizes)
    terms = itertools.product(*((size, -size) for size in sizes))
    rational = all(sp.expand(sp.Add(*signed) ** 2 / variance).is_Rational for signed in terms)
    return decide.holds(name, rational, f"all {2 ** len(sizes)} sums of {len(sizes)} terms")


def _cover_shrinks(name: str, cdf: Callable[[Array], Array]) -> Check:
    """Intervals about the values of S_n cover a share of the line, and have just that probability.

    So the values have probability 0, and so has A, which is a countable union of such lattices.
    """
    spacing = 2 / _TERMS**0.5
    values = spacing * (np.arange(_TERMS + 1) - _TERMS / 2)
    shares = np.array([[0.1], [0.01], [0.001]])
    reach = shares * spacing / 2
    masses = (cdf(values + reach) - cdf(values - reach)).sum(axis=1)
    detail = f"n = {_TERMS}, and covers of 1/10 to 1/1,000 of the line"
    return decide.equal(name, np.abs(masses - shares.ravel()).max(), detail)


def _rademacher(_: Examiner) -> Findings:
    def own_cdf(t: Array) -> Array:
        return np.asarray(stats.binom.cdf((t * _TERMS**0.5 + _TERMS) / 2, _TERMS, 0.5))

    distances = [_sum_distance(n, 0.5) for n in _SIZES]
    repeated = [_distance(np.sqrt(n) * np.array([-1, 1]), np.full(2, 0.5)) for n in _SIZES]
    evidence = [
        _falls("exponent of the distance from Gaussian", distances),
        _lies_in_a("S_n is in A", [sp.S.One] * 7),
        _cover_shrinks("Gaussian probability of a cover of S_n's values - its share", special.ndtr),
    ]
    controls = [
        _falls("the sum as the slide misprints it, of x_n alone", repeated),
        _lies_in_a("a sum with one term of size sqrt(2)", [sp.sqrt(2), *[sp.S.One] * 6]),
        _cover_shrinks("the cover's probability under S_n's own law", own_cdf),
    ]
    return Findings(evidence, controls)


RADEMACHER = Claim(
    id="rademacher-sums",
    section=sections.ONE_LAYER,
    order=115,
    source="Matthews et al. 2018, subtleties of convergence in distribution",
    statement="Sums of random signs tend to a Gaussian in distribution, yet always lie in a set A "
    "to which the Gaussian gives probability 0.",
    formula=r"S_n = n^{-1/2} \sum_i x_i \in A = \{a / \sqrt{b}\}",
    methods=("symbolic", "exact"),
    examine=_rademacher,
)


def _exchangeable(examiner: Examiner) -> Findings:
    """X_i = sqrt(2) w_i max(f_i, 0), where f_i given the first layer is N(0, s), and E s = 1."""
    n = sp.Symbol("n", positive=True)
    w = sp.Symbol("w", real=True)
    density = sp.exp(-(w**2) / 2) / sp.sqrt(2 * sp.pi)
    second, third, fourth = map(relu_moment, (2, 3, 4))
    s_squared = 1 + (fourth / second**2 - 1) / n  # s is a mean of n independent terms
    first_condition = sp.integrate(w * density, (w, -sp.oo, sp.oo)) ** 2 * 2 * relu_moment(1) ** 2
    second_condition = (2 * second) ** 2 * s_squared
    # By Jensen's inequality, E s^(3/2) is at most (E s^2)^(3/4).
    third_bound = 2 * third * sp.sqrt(2) ** 3 * third * s_squared ** sp.Rational(3, 4)
    detail = "two hidden ReLU layers and one input"
    proofs = Findings(
        [
            decide.identity("1: E X1 X2 = 0", first_condition, sp.S.Zero, detail),
            decide.identity("2: E X1^2 X2^2 = 1 + 5/n", second_condition, 1 + 5 / n, detail),
            decide.holds(
                "3: E |X1|^3 stays bounded", sp.limit(third_bound, n, sp.oo).is_finite, detail
            ),
        ],
        [
            decide.identity(
                "2 tends to 1 with a first layer of 4",
                second_condition.subs(n, 4),
                sp.S.One,
                detail,
            )
        ],
    )

    def products(draws: Draws) -> Array:  # with the mean over w taken
        return over_pairs(2 * np.maximum(draws.outputs, 0) ** 2)

    examiner = examiner.on(inputs_with(np.eye(1) / 2))
    rung = dataclasses.replace(Rung.of(fcn(1, bias_var=0), _WIDTH), channels=64)
    predicted = float(second_condition.subs(n, _WIDTH))
    test = experiments.mean_test(
        "2, in networks", [rung], products, examiner.effort.constant, predicted
    )
    test = dataclasses.replace(test, groups=[experiments.HEAVY_TAILS])
    return proofs + examiner.run([test, experiments.against(test, "independent units", 1)])


EXCHANGEABLE = Claim(
    id="exchangeable-clt",
    section=sections.DEEP,
    order=210,
    source="Matthews et al. 2018, after Blum et al. 1958",
    statement="The paths through a second hidden layer are dependent, but meet the three "
    "conditions of the exchangeable central limit theorem.",
    formula=r"\mathrm{E} X_1 X_2 = o(1/n), \quad \mathrm{E} X_1^2 X_2^2 \to 1, "
    r"\quad \mathrm{E} |X_1|^3 = o(\sqrt{n})",
    methods=("symbolic", "statistical"),
    examine=_exchangeable,
)

"""The bounds on moments and tails that the proof uses (Appendix F.7)."""

import itertools

import numpy as np
import sympy as sp
from scipy import special

from widelimit.kernels.analysis.derive import derive
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide, tails
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.statistical_tests import Examiner

a, b, c, d, k, r, x, t = sp.symbols("a b c d k r x t", positive=True)


def _function_class(_: Examiner) -> Findings:
    """Bounds depend on |x| alone, so x is positive here."""

    def bounded(name: str, function: sp.Expr, rate: sp.Expr) -> Check:
        ends = (sp.limit(function * sp.exp(-rate * x), x, end) for end in (0, sp.oo))
        return decide.holds(
            name,
            all(end.is_finite for end in ends),
            "its ratio to the bound is continuous, with finite limits",
        )

    bound = a * sp.exp(b * x)
    power = sp.Symbol("n", integer=True, positive=True)
    return Findings(
        [
            bounded("any power of x", x**power, sp.S.One),
            bounded("a product of two bounds", bound * c * sp.exp(d * x), b + d),
            bounded("an integral of a bound", sp.integrate(bound.subs(x, t), (t, 0, x)) + c, b),
        ],
        [bounded("exp(x^2)", sp.exp(x**2), b)],
    )


FUNCTION_CLASS = Claim(
    id="exponentially-bounded-class",
    section=sections.PROOFS,
    order=635,
    source="Novak et al. 2019, Appendix F.7 and Eq. 97",
    statement="Exponentially bounded functions include the polynomials, and are closed under "
    "products and integrals.",
    formula=r"|f(x)| \leq a\, e^{b|x|}",
    methods=("symbolic",),
    examine=_function_class,
)


def _moment_bound(_: Examiner) -> Findings:
    """E (a exp(b sqrt(r) |x|))^k is an integral over x > 0 of twice a tilted Gaussian density."""
    shift = k * b * sp.sqrt(r)
    integrand = (a * sp.exp(b * sp.sqrt(r) * x)) ** k * 2 * sp.exp(-(x**2) / 2)

    def check(name: str, bound: sp.Expr) -> Check:
        # Then the moment is the bound times a probability.
        return decide.identity(
            name, integrand, bound * sp.exp(-((x - shift) ** 2) / 2), "symbolic a, b, k and r"
        )

    bound = 2 * a**k * sp.exp(shift**2 / 2)
    return Findings(
        [check("the integrand is the bound times a Gaussian density", bound)],
        [check("k in place of k^2", 2 * a**k * sp.exp(shift**2 / k / 2))],
    )


MOMENT_BOUND = Claim(
    id="moment-bound",
    section=sections.PROOFS,
    order=640,
    source="Novak et al. 2019, Eq. 98 and 99",
    statement="Every Gaussian moment of an exponentially bounded activation is finite, with an "
    "explicit bound.",
    formula=r"C_k(\phi, R) \leq 2 a^k e^{k^2 b^2 R / 2}",
    methods=("symbolic",),
    examine=_moment_bound,
)


def _chebyshev(_: Examiner) -> Findings:
    grid = list(itertools.product(tails.WIDTHS, tails.DEVIATIONS))
    ratios = np.array([tails.probability(n, e) * n * e**2 / tails.FOURTH_MOMENT for n, e in grid])
    detail = f"{tails.SET_UP}; {len(grid)} pairs of n and epsilon"
    widths = np.array([n for n, _ in grid])
    return Findings(
        [decide.bounded("probability / bound", ratios, detail)],
        [decide.bounded("a bound in 1/n^(5/4)", ratios * widths**0.25, detail)],
    )


CHEBYSHEV = Claim(
    id="chebyshev-bound",
    section=sections.PROOFS,
    order=645,
    source="Novak et al. 2019, Eq. 112 to 114",
    statement="One layer's kernel is far from its expectation with a probability that falls at "
    "least as 1/n. The main theorem rests on this bound.",
    formula=r"P(|K_n - \mathcal{T}(\Sigma)| > \epsilon) \leq C_4 / (n \epsilon^2)",
    methods=("exact",),
    examine=_chebyshev,
)


def _moment_growth(_: Examiner) -> Findings:
    p = np.geomspace(1, 1e4, 200)

    def norm(power: float) -> np.ndarray:
        """Of max(x, 0)^power. By Cauchy-Schwarz, x = y is the worst case."""
        order = power * p
        logarithm = order / 2 * np.log(2) + special.gammaln((order + 1) / 2) - np.log(4 * np.pi) / 2
        return np.asarray(np.exp(logarithm / p))

    detail = "p from 1 to 10,000, with R = 1 and kappa = 1"
    return Findings(
        [decide.bounded("ReLU: p-norm / (kappa p)", norm(2) / (tails.KAPPA * p), detail)],
        [
            decide.bounded(
                "its square, which has no linear envelope", norm(4) / (tails.KAPPA * p), detail
            )
        ],
    )


MOMENT_GROWTH = Claim(
    id="moment-growth",
    section=sections.PROOFS,
    order=650,
    source="Novak et al. 2019, Claim F.9",
    statement="With a linear envelope, the p-norm of a product of two activations grows at most "
    "linearly in p.",
    formula=r"(\mathrm{E}\, |\phi(x)\phi(y)|^p)^{1/p} \leq \kappa p",
    methods=("exact",),
    examine=_moment_growth,
)


def _not_nested(_: Examiner) -> Findings:
    """The functions are even, so limits over x > 0 are enough to check what `derive` says."""

    def stays_finite(ratio: sp.Expr) -> bool:
        return all(sp.limit(ratio, x, end).is_finite for end in (0, sp.oo))

    def meets(name: str, function: sp.Expr, *, novak: bool, matthews: bool) -> Check:
        by_limits = stays_finite(function.diff(x) * sp.exp(-x)), stays_finite(function / (1 + x))
        derived = derive(str(function).replace("x", "Abs(x)"))
        by_derive = derived.exponentially_bounded_derivative, derived.linear_envelope
        agree = by_limits == by_derive == (novak, matthews)
        return decide.holds(name, agree, "by limits, and by derive")

    return Findings(
        [
            meets("x^2 meets only Novak's", x**2, novak=True, matthews=False),
            meets("sqrt|x| meets only Matthews'", sp.sqrt(x), novak=False, matthews=True),
        ],
        [
            meets("|x| meets only Novak's", x, novak=True, matthews=False),
            meets("|x| meets only Matthews'", x, novak=False, matthews=True),
        ],
    )


NOT_NESTED = Claim(
    id="conditions-are-not-nested",
    section=sections.LIMIT,
    order=105,
    source="Novak et al. 2019, Section 1.1",
    statement="The paper's condition on the activation admits some that Matthews et al. exclude. "
    "The reverse is true as well, so neither condition contains the other.",
    formula=r"|d\phi/dx| \leq a e^{b|x|} \quad \mathrm{against} \quad |\phi| \leq c + m|x|",
    methods=("symbolic",),
    calls=("derive",),
    examine=_not_nested,
)

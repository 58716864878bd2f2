"""The affine map A and the nonlinear map C (Section 2.2 and Appendix F.6)."""

import itertools

import numpy as np
import sympy as sp

from widelimit.kernels import layers as nn
from widelimit.kernels import rules
from widelimit.kernels.activations import k11, k12, k22
from widelimit.kernels.corrections import derivatives
from widelimit.kernels.corrections.covariance import activated, covariance
from widelimit.kernels.expectations import quadrature
from widelimit.kernels.inputs import Array
from widelimit.verify import decide
from widelimit.verify.claim import Check, Claim, Findings
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.lab import Lab
from widelimit.verify.setups import ERF, RELU, WEIGHT_VAR, conv, inputs

_PIXELS, _FILTER, _R = 4, 3, 2


def _keeps_psd(_: Lab) -> Findings:
    """Every PSD matrix is a sum of y y^T, so it is enough to write a^T A(y y^T) a as squares."""
    y, a = sp.symbols(f"y:{_PIXELS}"), sp.symbols(f"a:{_PIXELS}")
    shares = sp.symbols(f"v:{_FILTER}", nonnegative=True)
    rule = rules.CONV.subs(rules.filter_size, _FILTER).doit()
    rule = rule.xreplace({rules.filter_var[b]: share for b, share in enumerate(shares)})

    def form(direction: int, size: sp.Expr = sp.S.One) -> sp.Expr:
        def entry(p: int, q: int) -> sp.Expr:
            under = (
                y[(p + b) % _PIXELS] * y[(q + direction * b) % _PIXELS] for b in range(_FILTER)
            )
            return rule.xreplace({rules.window[b]: size * k for b, k in enumerate(under)})

        return sp.Add(*(a[p] * a[q] * entry(p, q) for p, q in np.ndindex(_PIXELS, _PIXELS)))

    squares = rules.bias_var * sum(a) ** 2 + rules.weight_var * sum(
        share * sum(a[p] * y[(p + b) % _PIXELS] for p in range(_PIXELS)) ** 2
        for b, share in enumerate(shares)
    )
    t, detail = sp.Symbol("t"), f"{_PIXELS} pixels and a filter of {_FILTER}, all symbolic"
    return Findings(
        [
            decide.identity(
                "A(t K) is affine in t", form(1, t), t * form(1) + (1 - t) * form(1, 0), detail
            ),
            decide.identity("a A(y y) a is a sum of squares", form(1), squares, detail),
        ],
        [decide.identity("the filter flipped on one side", form(-1), squares, detail)],
    )


KEEPS_PSD = Claim(
    id="affine-map-keeps-psd",
    section=sections.LIMIT,
    order=115,
    source="Novak et al. 2019, Eq. 7 and Appendix F.6",
    statement="The map A is affine and keeps a covariance positive semi-definite, for any filter "
    "variances.",
    formula=r"a^T \mathcal{A}(y y^T)\, a = \sigma_b^2 (\sum a_\alpha)^2 + \sigma_w^2 "
    r"\sum_\beta v_\beta (\sum a_\alpha y_{\alpha+\beta})^2",
    methods=("symbolic",),
    examine=_keeps_psd,
)


def _closed_forms(_: Lab) -> Findings:
    pairs = (0.01, 0.3), (1, 1), (2, 30)
    points = [(p, c * (p * q) ** 0.5, q) for p, q in pairs for c in (-1, -0.6, 0.2, 0.99, 1)]
    findings = Findings()
    for layer in (RELU, ERF):
        found = [quadrature.expectation(layer.function, *point).value for point in points]

        def check(name: str, form: sp.Expr, found: list[float] = found) -> Check:
            exact = (
                form.xreplace(dict(zip((k11, k12, k22), map(sp.Rational, p), strict=True)))
                for p in points
            )
            errors = (
                abs(e.evalf(20) - f) / (p * q) ** 0.5
                for e, f, (p, _, q) in zip(exact, found, points, strict=True)
            )
            return decide.equal(name, float(max(errors)), f"{len(points)} covariances")

        form = rules.rule(layer)
        findings.evidence.append(check(f"{layer.name}: closed form - quadrature", form))
        findings.controls.append(check(f"{layer.name}: sd for variance", form.subs(k22, k22**0.5)))
    return findings


CLOSED_FORMS = Claim(
    id="closed-forms",
    section=sections.LIMIT,
    order=125,
    source="Novak et al. 2019, Eq. 10",
    statement="For ReLU and erf the map C has a closed form.",
    formula=r"\mathcal{C}(S)_{ab} = \mathrm{E}_{u \sim \mathcal{N}(0, S)}\, \phi(u_a) \phi(u_b)",
    methods=("exact",),
    examine=_closed_forms,
)


def psd_2(radius: float) -> Array:
    """A grid over PSD_2(R) as rows (k11, k12, k22), crowded towards correlations of +-1."""
    variances, near = np.geomspace(1 / radius, radius, 5), 1 - np.geomspace(1e-8, 0.5, 9)
    grid = itertools.product(variances, [-1, *-near, 0, *near, 1], variances)
    return np.array([(p, c * (p * q) ** 0.5, q) for p, c, q in grid])


def steepest(points: Array, values: Array, power: float = 1) -> float:
    """The largest |change of value| / |change of point|^power over all pairs, in the max norm."""
    moved, changed = (
        np.abs(a[:, None] - a).max(axis=2) for a in (points, values.reshape(len(values), -1))
    )
    return float((changed[moved > 1e-12] / moved[moved > 1e-12] ** power).max())


def _lipschitz(_: Lab) -> Findings:
    grid, x = psd_2(_R), inputs(_PIXELS, 2, count=6)
    detail = f"all pairs of {len(grid)} covariances in PSD_2({_R})"
    # The gradient's 1-norm. ReLU: |dC/dk12| <= 1/2, |dC/dk11| <= R / (4 pi). erf: 4/pi times 1
    # and |k12| / (1 + 2 k11) <= R / 2.
    bounds = {RELU: 0.5 + _R / (2 * np.pi), ERF: 4 / np.pi * (1 + _R)}

    def slope(layer: nn.Activation) -> float:
        return steepest(grid, derivatives.value(layer.function, grid))

    evidence = [
        decide.bounded(f"{layer.name}: steepest slope / beta", slope(layer) / beta, detail)
        for layer, beta in bounds.items()
    ]
    size = 3 * _PIXELS
    before = [covariance(half, nn.Dense()).reshape(size, size) for half in np.split(x, 2)]
    after = [covariance(half, conv(3)).reshape(size, size) for half in np.split(x, 2)]
    both = [activated(RELU, each) for each in after]
    moved, *changes = (np.abs(a - b).max() for a, b in (before, after, both))
    radius = max(np.max([np.diag(k), 1 / np.diag(k)]) for k in after)
    limits = WEIGHT_VAR * moved * np.array([1, 0.5 + radius / (2 * np.pi)])
    evidence.append(
        decide.bounded("A and C A: change / bound", changes / limits, "two sets of 3 inputs")
    )
    control = decide.bounded(
        "a step, which has no such bound", slope(nn.Activation("step")) / 10, detail
    )
    return Findings(evidence, [control])


LIPSCHITZ = Claim(
    id="lipschitz-maps",
    section=sections.PROOFS,
    order=630,
    source="Novak et al. 2019, Theorem F.4, Eq. 61 and Appendix F.6",
    statement="The map C is beta-Lipschitz where variances lie between 1/R and R, correlations of "
    "1 included. A is Lipschitz with the weight variance for its constant.",
    formula=r"|\mathcal{T}(\Sigma) - \mathcal{T}(\Sigma_2)| "
    r"\leq \beta\, \Vert \Sigma - \Sigma_2 \Vert_\infty",
    methods=("exact",),
    examine=_lipschitz,
)

"""The affine map A and the nonlinear map C (Section 2.2 and Appendix F.6)."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from widelimit.kernels.analysis.derive import derive
from widelimit.kernels.analysis.symbolic_kernel import symbolic_kernel
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.rules import k22
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide, pixels
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.setups import ERF, RELU, WEIGHT_VAR, conv, inputs
from widelimit.verify.engine.statistical_tests import Examiner

_PIXELS, _FILTER, _R = 4, 3, 2


def _squares(a: Sequence[sp.Expr], y: Sequence[sp.Expr], shares: Sequence[sp.Expr]) -> sp.Expr:
    """The claim's formula, for a filter that is centred on its pixel."""
    sums = (
        sum(a[p] * y[(p + b - _FILTER // 2) % _PIXELS] for p in range(_PIXELS))
        for b in range(_FILTER)
    )
    weighted = sum(share * total**2 for share, total in zip(shares, sums, strict=True))
    return rules.bias_var * sum(a) ** 2 + rules.weight_var * weighted


def _rule_keeps_psd() -> Findings:
    """Every PSD matrix is a sum of y y^T, so it is enough to write a^T A(y y^T) a as squares."""
    y = sp.symbols(f"y:{_PIXELS}")
    a = sp.symbols(f"a:{_PIXELS}")
    shares = sp.symbols(f"v:{_FILTER}", nonnegative=True)
    rule = rules.CONV.subs(rules.filter_size, _FILTER).doit()
    rule = rule.xreplace({rules.coefficients[b]: share for b, share in enumerate(shares)})

    def form(direction: int, size: sp.Expr = sp.S.One) -> sp.Expr:
        def entry(p: int, q: int) -> sp.Expr:
            offsets = (b - _FILTER // 2 for b in range(_FILTER))
            under = (y[(p + b) % _PIXELS] * y[(q + direction * b) % _PIXELS] for b in offsets)
            return rule.xreplace({rules.window[b]: size * k for b, k in enumerate(under)})

        return sp.Add(*(a[p] * a[q] * entry(p, q) for p, q in np.ndindex(_PIXELS, _PIXELS)))

    squares = _squares(a, y, shares)
    t = sp.Symbol("t")
    detail = f"{_PIXELS} pixels and a filter of {_FILTER}, all symbolic"
    return Findings(
        [
            decide.identity(
                "A(t K) is affine in t", form(1, t), t * form(1) + (1 - t) * form(1, 0), detail
            ),
            decide.identity("a A(y y) a is a sum of squares", form(1), squares, detail),
        ],
        [decide.identity("the filter flipped on one side", form(-1), squares, detail)],
    )


def _keeps_psd(_: Examiner) -> Findings:
    """The rule is proved for any a and filter. A network takes those as numbers."""
    a = [3, -1, 2, 5]
    shares = [0.5, 0.375, 0.125]
    layer = conv(_FILTER, weight_var=rules.weight_var, bias_var=rules.bias_var, filter_var=shares)
    kernel = symbolic_kernel(Network(layer, nn.Project(a)), (_PIXELS, 1))
    found = kernel.expression.xreplace(dict(zip(kernel.x.flat, kernel.y.flat, strict=True)))
    squares = _squares(a, kernel.y.ravel().tolist(), [*map(sp.Rational, shares)])
    detail = "a symbolic input and variances"
    network = decide.identity("a network's kernel is that sum", found, squares, detail)
    return _rule_keeps_psd() + Findings([network])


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
    calls=("symbolic_kernel",),
    examine=_keeps_psd,
)


def _map_c(examiner: Examiner, activation: nn.Activation, points: Array) -> Array:
    """`nngp` of one layer, on a pair of inputs for each row (k11, k12, k22) of `points`."""
    first_variance, covariance, second_variance = points.T
    cosine = np.clip(covariance / np.sqrt(first_variance * second_variance), -1, 1)
    first = np.sqrt(2 * first_variance)[:, None] * [1, 0]
    second = np.sqrt(2 * second_variance)[:, None] * np.stack([cosine, np.sqrt(1 - cosine**2)], 1)
    distinct, rows = np.unique(first, axis=0, return_inverse=True)
    kernel = examiner.kernel(Network(nn.Dense(), activation), distinct, second)
    return kernel[rows.ravel(), np.arange(len(points))]


def _closed_forms_of(examiner: Examiner, activation: nn.Activation) -> Findings:
    pairs = (0.01, 0.3), (1, 1), (2, 30)
    points = [(p, c * (p * q) ** 0.5, q) for p, q in pairs for c in (-1, -0.6, 0.2, 0.99, 1)]
    derivation = derive(activation)
    integrals = np.array([derivation.quadrature(*point).value for point in points])
    scales = np.sqrt([p * q for p, _, q in points])

    def check(name: str, values: ArrayLike) -> Check:
        error = np.abs((values - integrals) / scales).max()
        return decide.equal(f"{activation.name}: {name}", error, f"{len(points)} covariances")

    def values_of(form: sp.Expr) -> list[float]:
        at = (dict(zip(derivation.symbols, map(sp.Rational, p), strict=True)) for p in points)
        return [float(sp.re(form.xreplace(point).evalf(20))) for point in at]

    form = derivation.closed_form
    if form is None:
        return Findings([decide.holds(f"{activation.name}: derive finds a closed form", False)])
    evidence = [
        check("derived form - quadrature", values_of(form)),
        check("kernel - quadrature", _map_c(examiner, activation, np.array(points))),
    ]
    return Findings(evidence, [check("sd for variance", values_of(form.subs(k22, sp.sqrt(k22))))])


def _closed_forms(examiner: Examiner) -> Findings:
    return _closed_forms_of(examiner, RELU) + _closed_forms_of(examiner, ERF)


CLOSED_FORMS = Claim(
    id="closed-forms",
    section=sections.LIMIT,
    order=125,
    source="Novak et al. 2019, Eq. 10",
    statement="For ReLU and erf the map C has a closed form.",
    formula=r"\mathcal{C}(S)_{ab} = \mathrm{E}_{u \sim \mathcal{N}(0, S)}\, \phi(u_a) \phi(u_b)",
    methods=("exact",),
    calls=("derive", "nngp"),
    examine=_closed_forms,
)


def psd_2(radius: float) -> Array:
    """A grid over PSD_2(R) as rows (k11, k12, k22), crowded towards correlations of +-1."""
    variances = np.geomspace(1 / radius, radius, 5)
    near = 1 - np.geomspace(1e-8, 0.5, 9)
    grid = itertools.product(variances, [-1, *-near, 0, *near, 1], variances)
    return np.array([(p, c * (p * q) ** 0.5, q) for p, c, q in grid])


def steepest(points: Array, values: Array, power: float = 1) -> float:
    """The largest |change of value| / |change of point|^power over all pairs, in the max norm."""
    moved, changed = (
        np.abs(a[:, None] - a).max(axis=2) for a in (points, values.reshape(len(values), -1))
    )
    return float((changed[moved > 1e-12] / moved[moved > 1e-12] ** power).max())


# On PSD_2(R): the largest dC/dk12, which is at correlation 1, and a bound on dC/dk11 and dC/dk22.
_SLOPES = {
    RELU: (1 / 2, _R / (4 * math.pi)),
    ERF: (4 / math.pi / math.sqrt(1 + 4 / _R), 1 / math.pi),
}


def _slope_of_c(
    examiner: Examiner, name: str, activation: nn.Activation, like: nn.Activation
) -> Check:
    """The gradient's 1-norm bounds it, and the grid comes within 1% of the largest dC/dk12."""
    grid = psd_2(_R)
    in_covariance, in_variance = _SLOPES[like]
    margin = (0.99 * in_covariance, in_covariance + 2 * in_variance)
    detail = f"all pairs of {len(grid)} covariances in PSD_2({_R})"
    return decide.between(name, steepest(grid, _map_c(examiner, activation, grid)), margin, detail)


def _slopes_of_layers(examiner: Examiner) -> Check:
    x = inputs(_PIXELS, 2, count=6)

    def covariances(*layers: nn.Layer) -> Array:
        """Of the first three inputs, and of the others."""
        whole = pixels.by_shifts(examiner, x, *layers)
        return np.stack([whole[:3, :, :3], whole[3:, :, 3:]])

    before = covariances(nn.Dense())
    affine = covariances(conv(3))
    both = covariances(conv(3), RELU)
    moved, *changes = (np.abs(first - second).max() for first, second in (before, affine, both))
    variances = np.einsum("siaia->sia", affine)
    radius = max(variances.max(), 1 / variances.min())
    bounds = WEIGHT_VAR * moved * np.array([1, 0.5 + radius / (2 * np.pi)])
    return decide.bounded("A and C A: change / bound", changes / bounds, "two sets of 3 inputs")


def _lipschitz(examiner: Examiner) -> Findings:
    evidence = [_slope_of_c(examiner, f"{phi.name}: steepest slope", phi, phi) for phi in _SLOPES]
    control = _slope_of_c(examiner, "a step, which has no such bound", nn.Activation("step"), ERF)
    return Findings([*evidence, _slopes_of_layers(examiner)], [control])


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
    calls=("nngp",),
    examine=_lipschitz,
)

"""Exact regression with a GP, and the data that it is given (Appendices E and G)."""

from collections.abc import Callable

import numpy as np
import sympy as sp

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.inference.prediction import Prediction
from widelimit.kernels.support.arrays import Array
from widelimit.verify import datasets
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.setups import fcn, inputs
from widelimit.verify.engine.statistical_tests import Examiner

_PRIOR = sp.Matrix(3, 3, lambda i, j: sp.Symbol(f"k{min(i, j)}{max(i, j)}"))  # the test input last
_Y = sp.Matrix(sp.symbols("y1 y2"))
_NOISE = sp.Symbol("noise")
_NOISE_VAR = 0.3
_CLASSES, _LABELS = 3, np.array([2, 0, 1, 2, 2, 0])  # of unequal counts, so that centring shows


def _conditional() -> tuple[sp.Expr, sp.Expr]:
    """The mean and variance, read from the joint density's precision with no use of Eq. 23."""
    joint = _PRIOR + sp.diag(_NOISE, _NOISE, 0)
    cofactors = np.array([joint.cofactor(2, column) for column in range(3)])
    # They are the precision's last row, times the determinant.
    mean = -(cofactors[:2] @ list(_Y)) / cofactors[2]
    return mean, cofactors @ list(joint[2, :]) / cofactors[2]


def _printed(noise: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """With the 2x2 inverse written out, since SymPy's products of matrices are slow."""
    (first, between), (_, second) = (_PRIOR[:2, :2] + noise * sp.eye(2)).tolist()
    inverse = np.array([[second, -between], [-between, first]]) / (first * second - between**2)
    cross = np.array(list(_PRIOR[2, :2]))
    return cross @ inverse @ list(_Y), _PRIOR[2, 2] - cross @ inverse @ cross


def _proof(mean: sp.Expr, variance: sp.Expr) -> Findings:
    def same(name: str, left: sp.Expr, right: sp.Expr) -> Check:
        numerator, _ = (left - right).as_numer_denom()
        detail = "a symbolic kernel on 2 training inputs and 1 test input"
        return decide.holds(name, sp.expand(numerator) == 0, detail)

    printed_mean, printed_variance = _printed(_NOISE)
    noiseless_mean, _ = _printed(sp.S.Zero)
    return Findings(
        [
            same("Eq. 23: mean", mean, printed_mean),
            same("Eq. 24: variance", variance, printed_variance),
        ],
        [same("Eq. 23 without the noise", mean, noiseless_mean)],
    )


def _posterior(examiner: Examiner) -> Findings:
    network = fcn(1)
    x = inputs(4, count=5)
    y = np.array([1.5, -0.4])
    other_y = np.array([-0.2, 0.7])
    mean, variance = _conditional()

    kernel = examiner.kernel(network, x)
    formulas = sp.lambdify(
        [_PRIOR[0, :], _PRIOR[1, 1:], _PRIOR[2, 2], _Y, _NOISE], [mean, variance]
    )
    priors = [kernel[np.ix_([0, 1, test], [0, 1, test])] for test in range(2, len(x))]
    means, variances = np.transpose(
        [formulas(k[0], k[1, 1:], k[2, 2], y, _NOISE_VAR) for k in priors]
    )

    def predicted(targets: Array, noise_var: float = _NOISE_VAR) -> Prediction:
        fitted = posterior(
            network, x[:2], targets, noise_var=noise_var, backend=examiner.backend, progress=False
        )
        return fitted.predict(x[2:])

    def check(name: str, found: Array | None, expected: Array) -> Check:
        difference = np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()
        return decide.equal(
            name, difference, "a ReLU network on 2 training inputs and 3 test inputs"
        )

    def affine(name: str, mean_for: Callable[[Array], Array]) -> Check:
        mixed = mean_for(3 * y - 2 * other_y)
        return check(name, mixed, 3 * mean_for(y) - 2 * mean_for(other_y))

    found = predicted(y)
    evidence = [
        check("posterior's mean - the formula's", found.mean, means),
        check("posterior's variance - the formula's", found.variance, variances),
        affine("mean for a mix of targets - mix of means", lambda t: predicted(t).mean),
    ]
    controls = [
        check("the variance with the noise in it", found.variance, variances + _NOISE_VAR),
        affine("the mix, with the noise fitted to y", lambda t: predicted(t, float(t @ t)).mean),
    ]
    return _proof(mean, variance) + Findings(evidence, controls)


POSTERIOR = Claim(
    id="gp-posterior",
    section=sections.EXTENSIONS,
    order=525,
    source="Novak et al. 2019, Eq. 23 and 24; Matthews et al. 2018, limitations of kernel methods",
    statement="A GP's posterior has the usual mean and variance. With the hyperparameters fixed, "
    "its mean is affine in the targets.",
    formula=r"\mu_* = k_*^T (K + \sigma^2 I)^{-1} y, \quad \sigma_*^2 = k_{**} - k_*^T (K "
    r"+ \sigma^2 I)^{-1} k_*",
    methods=("symbolic", "exact"),
    calls=("posterior", "nngp"),
    examine=_posterior,
)


def _preprocessing(examiner: Examiner) -> Findings:
    """Without noise a posterior passes through its targets, which shows what labels became."""
    raw = datasets.fashion_mnist()[: len(_LABELS)]
    x = datasets.standardise(raw).reshape(len(raw), -1)  # as --standardise does
    size = x.shape[1]
    detail = f"{len(x)} images of {size} pixels, in {_CLASSES} classes"

    def on_the_sphere(name: str, x: Array) -> Check:
        return decide.equal(name, np.abs(np.square(x).sum(axis=1) / size - 1).max(), detail)

    fitted = posterior(
        fcn(2), x, _LABELS, noise_var=0, classify=True, backend=examiner.backend, progress=False
    )
    targets = fitted.predict(x, variance=False).mean

    def are_targets(name: str, right: float, wrong: float) -> Check:
        expected = np.where(_LABELS[:, None] == np.arange(_CLASSES), right, wrong)
        return decide.equal(name, np.abs(targets - expected).max(), detail)

    evidence = [
        on_the_sphere("squared norm / d - 1", x),
        decide.equal("an input's mean", np.abs(x.mean(axis=1)).max(), detail),
        are_targets("targets - ((C - 1)/C or -1/C)", (_CLASSES - 1) / _CLASSES, -1 / _CLASSES),
        decide.equal("a target's mean", np.abs(targets.mean(axis=1)).max(), detail),
    ]
    controls = [
        on_the_sphere("the variance with d - 1 for d", x / x.std(axis=1, ddof=1, keepdims=True)),
        are_targets("targets of 1 and 0", 1, 0),
    ]
    return Findings(evidence, controls)


PREPROCESSING = Claim(
    id="standardised-data",
    section=sections.EXPERIMENTS,
    order=705,
    source="Novak et al. 2019, Appendix G",
    statement="Standardised inputs lie on the sphere of radius sqrt(d), and the class targets "
    "have mean 0.",
    formula=r"\Vert x \Vert^2 = d, \quad (C - 1)/C - (C - 1) \cdot 1/C = 0",
    methods=("exact",),
    calls=("posterior",),
    examine=_preprocessing,
)

"""Exact regression with a GP, and the data that it is given (Appendices E and G)."""

import sympy as sp

from widelimit.verify import decide
from widelimit.verify.claim import Claim, Findings
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.lab import Lab


def _posterior(_: Lab) -> Findings:
    """The posterior is read from the joint density's precision, with no use of Eq. 23."""
    noise, y = sp.Symbol("noise"), sp.Matrix(sp.symbols("y1 y2"))
    prior = sp.Matrix(3, 3, lambda i, j: sp.Symbol(f"k{min(i, j)}{max(i, j)}"))
    precision = (prior + sp.diag(noise, noise, 0)).adjugate()  # up to its determinant
    mean = -(precision[2, :2] * y)[0] / precision[2, 2]
    variance = (prior + sp.diag(noise, noise, 0)).det() / precision[2, 2]

    def printed(noise: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        weights = prior[2, :2] * (prior[:2, :2] + noise * sp.eye(2)).inv()
        return (weights * y)[0], prior[2, 2] - (weights * prior[:2, 2])[0]

    detail = "a symbolic kernel on 2 training inputs and 1 test input"
    curvature = sum(entry**2 for entry in sp.hessian(mean, list(y)))
    return Findings(
        [
            decide.identity("mean", mean, printed(noise)[0], detail),
            decide.identity("variance", variance, printed(noise)[1], detail),
            decide.identity("the mean has no curvature in y", curvature, sp.S.Zero, detail),
        ],
        [
            decide.identity("the mean without the noise", mean, printed(0)[0], detail),
            decide.identity(
                "no curvature, with the noise fitted to y",
                mean.subs(noise, y.dot(y)).diff(y[0], 2),
                sp.S.Zero,
                detail,
            ),
        ],
    )


POSTERIOR = Claim(
    id="gp-posterior",
    section=sections.EXTENSIONS,
    order=525,
    source="Novak et al. 2019, Eq. 23 and 24; Matthews et al. 2018, limitations of kernel methods",
    statement="A GP's posterior has the usual mean and variance. With the hyperparameters fixed, "
    "its mean is affine in the targets.",
    formula=r"\mu_* = k_*^T (K + \sigma^2 I)^{-1} y, \quad \sigma_*^2 = k_{**} - k_*^T (K "
    r"+ \sigma^2 I)^{-1} k_*",
    methods=("symbolic",),
    examine=_posterior,
)


def _preprocessing(_: Lab) -> Findings:
    x, classes = sp.symbols("x:4", real=True), sp.Symbol("C", positive=True)
    squares = sum((value - sum(x) / len(x)) ** 2 for value in x)
    mean = sum(x) / len(x)
    variance = sum(value**2 for value in x) / len(x) - mean**2
    target_sum = (classes - 1) / classes + (classes - 1) * (-1 / classes)
    return Findings(
        [
            decide.identity(
                "squared norm of a standardised input = d",
                squares / variance,
                sp.S(len(x)),
                "d = 4",
            ),
            decide.identity(
                "a target's entries sum to 0", target_sum, sp.S.Zero, "any number of classes"
            ),
        ],
        [
            decide.identity(
                "the same with the n - 1 variance",
                squares / (variance * 4 / 3),
                sp.S(len(x)),
                "d = 4",
            )
        ],
    )


PREPROCESSING = Claim(
    id="standardised-data",
    section=sections.EXPERIMENTS,
    order=705,
    source="Novak et al. 2019, Appendix G",
    statement="Standardised inputs lie on the sphere of radius sqrt(d), and the class targets "
    "have mean 0.",
    formula=r"\Vert x \Vert^2 = d, \quad (C - 1)/C - (C - 1) \cdot 1/C = 0",
    methods=("symbolic",),
    examine=_preprocessing,
)

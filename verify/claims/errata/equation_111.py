"""A Cholesky factor is not Lipschitz where the correlation is 1."""

import math

import numpy as np
import sympy as sp

from widelimit.kernels.support.formulas.rules import k11, k12, k22
from widelimit.verify.claims.errata import sections
from widelimit.verify.claims.novak2019.the_two_maps import psd_2, steepest
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Claim, Erratum, Findings, Verdict
from widelimit.verify.engine.statistical_tests import Examiner

_R = 2
_FACTOR = sp.Matrix(  # Eq. 100
    [[sp.sqrt(k11), 0], [k12 / sp.sqrt(k11), sp.sqrt((k22 * k11 - k12**2) / k11)]]
)


def _near_one(power: sp.Expr) -> Check:
    gap = sp.Symbol("gap", positive=True)
    corner = _FACTOR[1, 1].subs({k11: 1, k22: 1})
    limit = sp.limit((corner.subs(k12, 1 - gap) - corner.subs(k12, 1)) / gap**power, gap, 0)
    name = f"change of A / change of Sigma^({power}) stays bounded"
    return decide.holds(
        name, limit.is_finite, f"as the correlation tends to 1, it tends to {limit}"
    )


def _corrected(_: Examiner) -> Findings:
    grid = psd_2(_R)
    product = _FACTOR * _FACTOR.T - sp.Matrix([[k11, k12], [k12, k22]])
    entries = sp.lambdify((k11, k12, k22), [_FACTOR[0], _FACTOR[2], _FACTOR[3]])(*grid.T + 0j)
    # A22^2 is (1 + R)^2-Lipschitz. A21 is Lipschitz as below, and Sigma moves by at most 2 R.
    constant = max(1 + _R, math.sqrt(2 * _R) * (_R**0.5 + _R**1.5 / 2))

    def check(name: str, power: float) -> Check:
        ratio = steepest(grid, np.real(entries).T, power) / constant
        return decide.bounded(name, ratio, f"all pairs of {len(grid)} covariances in PSD_2({_R})")

    return Findings(
        [
            decide.holds("A A^T = Sigma", product.applyfunc(sp.simplify).is_zero_matrix, "Eq. 100"),
            _near_one(sp.S.Half),
            check("change of A / its bound", 0.5),
        ],
        [check("the same with the power 1", 1)],
    )


AS_PRINTED = Claim(
    id="equation-111-as-printed",
    section=sections.PROOFS,
    order=235,
    source="Novak et al. 2019, Eq. 111",
    statement="On PSD_2(R), the Cholesky factor A is a Lipschitz function of the covariance.",
    formula=r"\Vert A_2 - A \Vert_\infty \leq c\, \Vert \Sigma_2 - \Sigma \Vert_\infty",
    methods=("symbolic",),
    examine=lambda _: Findings([_near_one(sp.S.One)]),
    expected=Verdict.REFUTED,
    erratum=Erratum(
        "substantive",
        "The factor's corner is the square root of 1 - correlation^2, and PSD_2(R) includes "
        "correlation 1. This leaves a gap in the proof, but its conclusion stands: by Price's "
        "theorem C has bounded derivatives, as `lipschitz-maps` checks.",
    ),
)
CORRECTED = Claim(
    id="equation-111-corrected",
    section=sections.PROOFS,
    order=240,
    source="Novak et al. 2019, Eq. 100 and 111, corrected",
    statement="On PSD_2(R), the Cholesky factor A is Hoelder continuous with exponent 1/2.",
    formula=r"\Vert A_2 - A \Vert_\infty \leq c\, \Vert \Sigma_2 - \Sigma \Vert_\infty^{1/2}",
    methods=("symbolic", "exact"),
    examine=_corrected,
)

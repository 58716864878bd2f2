"""Without biases, a blank region of an image stays blank."""

import math

import numpy as np

from widelimit.verify.claims.errata import sections
from widelimit.verify.engine import decide, pixels
from widelimit.verify.engine.claim import Check, Claim, Erratum, Findings, Verdict
from widelimit.verify.engine.setups import BIAS_VAR, RELU, conv
from widelimit.verify.engine.statistical_tests import Examiner

_PIXELS = 12


def _smallest(examiner: Examiner, depth: int, bias_var: float, least: float) -> Check:
    x = np.eye(1, _PIXELS).reshape(1, _PIXELS, 1)
    covariance = pixels.by_shifts(examiner, x, *(conv(3, bias_var=bias_var), RELU) * depth)
    variances = np.einsum("iaia->a", covariance)
    detail = f"one lit pixel of {_PIXELS}; {sum(variances == 0)} variances are 0 at depth {depth}"
    name = f"smallest diagonal entry, depth {depth}, bias variance {bias_var:g}"
    return decide.between(name, variances.min(), (least, math.inf), detail)


def _corrected(examiner: Examiner) -> Findings:
    """The bound is reached at depth 1, so one that is 1% higher must fail there."""
    least = BIAS_VAR / 2 * (1 - decide.ROUNDING)
    return Findings(
        [_smallest(examiner, depth, BIAS_VAR, least) for depth in (1, 2)],
        [_smallest(examiner, 1, BIAS_VAR, 1.01 * least), _smallest(examiner, 2, 0, least)],
    )


AS_PRINTED = Claim(
    id="footnote-9-as-printed",
    section=sections.PROOFS,
    order=225,
    source="Novak et al. 2019, Appendix F.6, footnote 9",
    statement="The diagonal of the limiting covariance is never 0.",
    formula=r"[K^l_\infty]_{\alpha\alpha}(x, x) > 0",
    methods=("exact",),
    calls=("nngp",),
    examine=lambda examiner: Findings([_smallest(examiner, 2, 0, math.ulp(0))]),
    expected=Verdict.REFUTED,
    erratum=Erratum(
        "substantive",
        "With a bias variance of 0, a pixel whose receptive field is blank has variance 0. Such "
        "units are constant at every width too, so the theorem holds for the others.",
    ),
)
CORRECTED = Claim(
    id="footnote-9-corrected",
    section=sections.PROOFS,
    order=230,
    source="Novak et al. 2019, footnote 9, corrected",
    statement="With a positive bias variance the diagonal is never 0. For ReLU it is at least "
    "half of that variance.",
    formula=r"[K^l_\infty]_{\alpha\alpha}(x, x) \geq \sigma_b^2 / 2",
    methods=("exact",),
    calls=("nngp",),
    examine=_corrected,
)

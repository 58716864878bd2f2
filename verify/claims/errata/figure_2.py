"""The caption divides a sum over 4x4 pixels by 6x6."""

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.errata import sections
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.claim import Check, Claim, Erratum, Findings, Verdict
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import BIAS_VAR, RELU, WEIGHT_VAR, conv, dense, inputs
from widelimit.verify.engine.statistical_tests import Examiner

# The figure's own network. On one input, ReLU has no bias at its 12 channels.
_BODY = (conv(3, 3, padding="valid"), RELU) * 2
_NETWORK = Network(*_BODY, nn.Flatten(), dense())
_CHANNELS = 12


def _formulas(examiner: Examiner) -> tuple[Array, Array]:
    """The sum over the last 4x4 pixels, divided by 4x4, and by 6x6 as it is printed."""
    each = [examiner.limit(Network(*_BODY, nn.Pixel(pixel))) for pixel in np.ndindex(4, 4)]
    total = WEIGHT_VAR * np.sum(each, axis=0)
    return total / 4**2 + BIAS_VAR, total / 6**2 + BIAS_VAR


def _as_printed(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(8, 8, 3, count=1))
    rungs = [Rung.of(_NETWORK, _CHANNELS)]
    test = experiments.rival_control(
        examiner, "output variance: K_n - K", rungs, *_formulas(examiner)
    )
    return experiments.as_printed(examiner, test)


def _corrected(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(8, 8, 3, count=1))
    rungs = [Rung.of(_NETWORK, _CHANNELS)]
    right, printed = _formulas(examiner)

    def check(name: str, formula: Array) -> Check:
        difference = decide.relative_difference(examiner.limit(_NETWORK), formula)
        return decide.equal(name, difference, "one image of 8x8 pixels")

    exact = Findings([check("flatten kernel - formula", right)], [check("with 6x6", printed)])
    return exact + examiner.run(experiments.reaches(examiner, "output variance", rungs, right))


AS_PRINTED = Claim(
    id="figure-2-as-printed",
    section=sections.MAIN_TEXT,
    order=105,
    source="Novak et al. 2019, Figure 2",
    statement="Two valid 3x3 layers on 8x8 inputs give the sum over the last 4x4 pixels, divided "
    "by 6x6.",
    formula=r"K = \frac{\sigma_w^2}{6 \times 6} \sum_\alpha K^2_{\alpha\alpha} + \sigma_b^2",
    methods=("statistical",),
    calls=("nngp",),
    examine=_as_printed,
    expected=Verdict.REFUTED,
    erratum=Erratum("misprint", "6x6 is the size of the layer before. Eq. 16 has it right."),
)
CORRECTED = Claim(
    id="figure-2-corrected",
    section=sections.MAIN_TEXT,
    order=110,
    source="Novak et al. 2019, Figure 2, corrected",
    statement="Two valid 3x3 layers on 8x8 inputs give the mean over the last 4x4 pixels.",
    formula=r"K = \frac{\sigma_w^2}{4 \times 4} \sum_\alpha K^2_{\alpha\alpha} + \sigma_b^2",
    methods=("exact", "statistical"),
    calls=("nngp",),
    examine=_corrected,
)

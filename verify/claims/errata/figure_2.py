"""The caption divides a sum over 4x4 pixels by 6x6."""

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels.corrections.covariance import covariance
from widelimit.kernels.network import Network
from widelimit.verify import experiments
from widelimit.verify.bench import Rung
from widelimit.verify.claim import Claim, Erratum, Findings, Verdict
from widelimit.verify.claims.errata import sections
from widelimit.verify.lab import Lab
from widelimit.verify.setups import BIAS_VAR, RELU, WEIGHT_VAR, conv, dense, inputs


def _examine(lab: Lab, *, corrected: bool) -> Findings:
    """The figure's own network. On one input, ReLU has no bias at its 12 channels."""
    lab, body = lab.on(inputs(8, 8, 3, count=1)), (conv(3, 3, padding="valid"), RELU) * 2
    total = np.einsum("iaja->ij", covariance(lab.x, *body))
    right, printed = (WEIGHT_VAR * total / side**2 + BIAS_VAR for side in (4, 6))
    rungs = [Rung.of(Network(*body, nn.Flatten(), dense()), 12)]
    if corrected:
        return lab.run(experiments.reaches(lab, "output variance", rungs, right))
    test = experiments.rival_control(lab, "output variance: K_n - K", rungs, right, printed)
    return experiments.as_printed(lab, test)


AS_PRINTED = Claim(
    id="figure-2-as-printed",
    section=sections.MAIN_TEXT,
    order=105,
    source="Novak et al. 2019, Figure 2",
    statement="Two valid 3x3 layers on 8x8 inputs give the sum over the last 4x4 pixels, divided "
    "by 6x6.",
    formula=r"K = \frac{\sigma_w^2}{6 \times 6} \sum_\alpha K^2_{\alpha\alpha} + \sigma_b^2",
    methods=("statistical",),
    examine=lambda lab: _examine(lab, corrected=False),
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
    methods=("statistical",),
    examine=lambda lab: _examine(lab, corrected=True),
)

"""The variance of a projection leaves out the covariances of different inputs."""

import dataclasses

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.verify.claims.errata import sections
from widelimit.verify.engine import experiments
from widelimit.verify.engine.claim import Claim, Erratum, Findings, Verdict
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import RELU, conv, inputs
from widelimit.verify.engine.statistical_tests import Examiner


def _examine(examiner: Examiner, *, corrected: bool) -> Findings:
    """With a = 1 everywhere. One hidden layer makes the variance exact at every width."""
    examiner = examiner.on(inputs(4, 2))
    network = Network(conv(3), RELU, conv(3), nn.Project(np.ones(4)))
    blocks = examiner.limit(network)
    test = experiments.mean_test(
        "variance of the sum / Eq. 68's",
        [Rung.of(network, 16)],
        lambda draws: np.square(draws.outputs.sum(axis=1)).mean(axis=1) / blocks.sum(),
        examiner.effort.constant,
        target=1,
    )
    printed = experiments.against(test, "Eq. 64's value", float(np.trace(blocks) / blocks.sum()))
    if corrected:
        return examiner.run([test, printed])
    return experiments.as_printed(examiner, dataclasses.replace(printed, name=test.name))


AS_PRINTED = Claim(
    id="equation-64-as-printed",
    section=sections.PROOFS,
    order=215,
    source="Novak et al. 2019, Eq. 64",
    statement="The variance of a projection of the outputs is a sum over single inputs.",
    formula=r"\mathrm{Var} \sum_x a(x)^T z(x) = \sum_x a(x)^T \mathcal{A}(K)(x, x)\, a(x)",
    methods=("statistical",),
    calls=("nngp",),
    examine=lambda examiner: _examine(examiner, corrected=False),
    expected=Verdict.REFUTED,
    erratum=Erratum(
        "misprint",
        "The terms with two different inputs are missing. Eq. 68, in the same proof, has them.",
    ),
)
CORRECTED = Claim(
    id="equation-64-corrected",
    section=sections.PROOFS,
    order=220,
    source="Novak et al. 2019, Eq. 64, corrected as in Eq. 68",
    statement="The variance of a projection of the outputs is a sum over pairs of inputs.",
    formula=r"\mathrm{Var} \sum_x a(x)^T z(x) = \sum_{x, y} a(x)^T \mathcal{A}(K)(x, y)\, a(y)",
    methods=("statistical",),
    calls=("nngp",),
    examine=lambda examiner: _examine(examiner, corrected=True),
)

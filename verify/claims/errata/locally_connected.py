"""An LCN's pixels have independent pre-activations, but K is a moment about 0, not the mean."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.ensemble import Draws
from widelimit.verify.claims.errata import sections
from widelimit.verify.engine import decide, experiments, pixels
from widelimit.verify.engine.claim import Check, Claim, Erratum, Findings, Verdict
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import (
    BIAS_VAR,
    ERF,
    RELU,
    WEIGHT_VAR,
    cnn,
    conv,
    inputs,
    relu_moment,
)
from widelimit.verify.engine.statistical_tests import Examiner, Test

_PIXELS, _DEEP, _WIDTH = 4, 3, 16
_LOCAL = conv(3, kind=nn.Local)
_APART = ~np.eye(_PIXELS, dtype=bool)[None, :, None]
_DEEP_DETAIL = f"the exact kernel at depth {_DEEP}, on 3 inputs of {_PIXELS} pixels"


def _variances(examiner: Examiner, *layers: nn.Layer) -> Array:
    """For each input and pixel."""
    readouts = (Network(*layers, nn.Pixel([pixel])) for pixel in range(_PIXELS))
    return np.transpose([np.diag(examiner.limit(network)) for network in readouts])


def _products_of_means(examiner: Examiner, depth: int, activation: nn.Activation = RELU) -> Array:
    """m_a(x) m_b(y) for different pixels a and b, and 0 for equal ones."""
    if activation == ERF:  # which is odd
        means = np.zeros((len(examiner.x), _PIXELS))
    else:
        variances = _variances(examiner, *(_LOCAL, RELU) * (depth - 1), _LOCAL)
        means = np.sqrt(variances) * float(relu_moment(1))
    return np.asarray(np.multiply.outer(means, means) * _APART)


def _pixel_moments(features: Array, bias_std: float, z: Array) -> Sequence[Array]:
    y = z.clip(0, np.inf).reshape(len(z), -1, z.shape[-1])
    return [y @ y.swapaxes(1, 2) / y.shape[2]]


def _cross_pixel(examiner: Examiner, name: str, claimed: Array) -> Test:
    """In networks of one hidden layer, which are unbiased at every width."""
    rung = dataclasses.replace(Rung.of(cnn(1, kind=nn.Local), _WIDTH), statistics=_pixel_moments)
    scale = _variances(examiner, _LOCAL, RELU).mean()

    def error(draws: Draws) -> Array:
        moments = (draws.surprises.reshape(-1, *claimed.shape) - claimed) * _APART / scale
        return np.asarray(moments.sum(axis=(2, 4)) / _APART.sum())

    return experiments.mean_test(name, [rung], error, examiner.effort.covariance)


def _exact_cross_pixel(
    examiner: Examiner, name: str, activation: nn.Activation, claimed: Array
) -> Check:
    kernel = pixels.by_projections(examiner, examiner.x, *(_LOCAL, activation) * _DEEP)
    in_either_order = (claimed + claimed.swapaxes(1, 3)) / 2
    difference = np.abs(kernel * _APART - in_either_order).max() / kernel.max()
    return decide.equal(name, difference, _DEEP_DETAIL)


def _zero_as_printed(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(_PIXELS, 2))
    zeros = np.zeros((len(examiner.x), _PIXELS) * 2)
    test = _cross_pixel(examiner, "ReLU networks: K between pixels", zeros)
    exact = _exact_cross_pixel(examiner, "ReLU: K between pixels", RELU, zeros)
    return Findings([exact]) + experiments.as_printed(examiner, dataclasses.replace(test, room=0.2))


def _zero_corrected(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(_PIXELS, 2))
    test = _cross_pixel(
        examiner, "ReLU networks: K between pixels - m m", _products_of_means(examiner, 1)
    )
    exact = [
        _exact_cross_pixel(
            examiner,
            f"{phi.name}: K between pixels - m m",
            phi,
            _products_of_means(examiner, _DEEP, phi),
        )
        for phi in (RELU, ERF)
    ]
    return Findings(exact) + examiner.run([test, experiments.against(test, "an error of 5%", 0.05)])


ZERO_AS_PRINTED = Claim(
    id="lcn-cross-pixel-as-printed",
    section=sections.MAIN_TEXT,
    order=115,
    source="Novak et al. 2019, Section 5.1",
    statement="In an LCN, the covariance K between different pixels is 0.",
    formula=r"K^{\mathrm{LCN}}_{\alpha\beta} = 0 \quad (\alpha \neq \beta)",
    methods=("exact", "statistical"),
    calls=("nngp",),
    examine=_zero_as_printed,
    expected=Verdict.REFUTED,
    erratum=Erratum(
        "substantive",
        "The pre-activations are independent, but K is the activations' moment about 0, so it is "
        "the product of their means. That is 0 for an odd activation such as erf, but not ReLU.",
    ),
)
ZERO_CORRECTED = Claim(
    id="lcn-cross-pixel-corrected",
    section=sections.MAIN_TEXT,
    order=120,
    source="Novak et al. 2019, Section 5.1, corrected",
    statement="In an LCN, K between different pixels is the product of the activations' means.",
    formula=r"K^{\mathrm{LCN}}_{\alpha\beta}(x, y) = m_\alpha(x)\, m_\beta(y), \quad m "
    r"= \mathrm{E}\, \phi(u)",
    methods=("exact", "statistical"),
    calls=("nngp",),
    examine=_zero_corrected,
)


def _pooled_formula(
    examiner: Examiner, depth: int, activation: nn.Activation, *, corrected: bool
) -> Array:
    rescaled = (examiner.limit(cnn(depth, activation)) - BIAS_VAR) / _PIXELS + BIAS_VAR
    if not corrected:
        return rescaled
    means = _products_of_means(examiner, depth, activation).sum(axis=(1, 3))
    return np.asarray(rescaled + WEIGHT_VAR * means / _PIXELS**2)


def _pooled(examiner: Examiner, *, corrected: bool) -> Findings:
    examiner = examiner.on(inputs(_PIXELS, 2))
    findings = Findings()
    for phi in (RELU, ERF):
        kernel = examiner.limit(cnn(_DEEP, phi, nn.GlobalAvgPool(), kind=nn.Local))
        difference = decide.relative_difference(
            kernel, _pooled_formula(examiner, _DEEP, phi, corrected=corrected)
        )
        findings.evidence.append(
            decide.equal(f"{phi.name}: pooled LCN - formula", difference, _DEEP_DETAIL)
        )
    rungs = [Rung.of(cnn(1, RELU, nn.GlobalAvgPool(), kind=nn.Local), _WIDTH)]
    right, printed = (_pooled_formula(examiner, 1, RELU, corrected=c) for c in (True, False))
    if corrected:
        return findings + examiner.run(experiments.reaches(examiner, "ReLU networks", rungs, right))
    test = experiments.rival_control(
        examiner, "ReLU networks: K_n - formula", rungs, right, printed
    )
    return findings + experiments.as_printed(examiner, test)


POOLED_AS_PRINTED = Claim(
    id="pooled-lcn-as-printed",
    section=sections.MAIN_TEXT,
    order=125,
    source="Novak et al. 2019, Section 5.1 and Appendix G.1",
    statement="A pooled LCN's kernel is the flatten CNN's, rescaled by the number of pixels.",
    formula=r"K^{\mathrm{pool}}_{\mathrm{LCN}} = (K^{\mathrm{vec}} - \sigma_b^2)/d + \sigma_b^2",
    methods=("exact", "statistical"),
    calls=("nngp",),
    examine=lambda examiner: _pooled(examiner, corrected=False),
    expected=Verdict.REFUTED,
    erratum=Erratum(
        "substantive",
        "It leaves out the products of the means at different pixels, which stay of order 1 while "
        "the printed term falls as 1/d. It is right for erf, which Appendix G.1 uses. That an LCN "
        "and a CNN have one GP without pooling stands.",
    ),
)
POOLED_CORRECTED = Claim(
    id="pooled-lcn-corrected",
    section=sections.MAIN_TEXT,
    order=130,
    source="Novak et al. 2019, Section 5.1, corrected",
    statement="A pooled LCN's kernel is the rescaled flatten CNN's, plus the products of the "
    "activations' means at different pixels.",
    formula=r"K^{\mathrm{pool}}_{\mathrm{LCN}} = (K^{\mathrm{vec}} - \sigma_b^2)/d + \sigma_b^2 "
    r"+ \sigma_w^2 d^{-2} \sum_{\alpha \neq \beta} m_\alpha(x)\, m_\beta(y)",
    methods=("exact", "statistical"),
    calls=("nngp",),
    examine=lambda examiner: _pooled(examiner, corrected=True),
)

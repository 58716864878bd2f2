"""Channels are Gaussian and independent given the layer before, and in the limit outright."""

import dataclasses

import numpy as np
from scipy.special import ndtr, ndtri

from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.statistics import gaussianity
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import experiments
from widelimit.verify.engine.claim import Claim, Findings
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import ERF, cnn, fcn, inputs
from widelimit.verify.engine.statistical_tests import Examiner

_POINTS = np.array([-2, -1, -0.3, 0.3, 1, 2])
_QUARTILE, _CHANNELS = ndtri(0.75), 32


def over_pairs(values: Array) -> Array:
    """The mean of v_i v_j over different channels i and j, which are the last axis."""
    count = values.shape[-1]
    return np.asarray((values.sum(-1) ** 2 - np.square(values).sum(-1)) / (count * (count - 1)))


def _conditional(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4, 1))
    network = cnn(2)
    rung = dataclasses.replace(Rung.of(network, 2), channels=_CHANNELS)
    directions = np.vstack([np.eye(3), np.ones(3), [2, -1, 1]])

    def whitened(draws: Draws) -> Array:
        sd = np.sqrt(gaussianity.projected(draws.kernels, directions))
        return np.asarray(directions @ draws.outputs / sd[..., None])

    def gap(draws: Draws) -> Array:
        return np.asarray((whitened(draws)[..., None] <= _POINTS).mean(axis=2) - ndtr(_POINTS))

    def dependence(draws: Draws) -> Array:
        return over_pairs(np.sign(abs(whitened(draws)) - _QUARTILE))

    def unconditional(draws: Draws) -> Array:
        sd = np.sqrt(gaussianity.projected(limit[None], directions))
        large = np.sign(abs(directions @ draws.outputs / sd[..., None]) - _QUARTILE)
        return over_pairs(large - large.mean(axis=(0, 2), keepdims=True))

    margin = examiner.effort.probability
    limit = examiner.limit(network)
    law = experiments.mean_test(
        "given K_n: distribution function - Gaussian's", [rung], gap, margin
    )
    control = experiments.mean_test("the same, not given K_n", [rung], unconditional, margin)
    return examiner.run(
        [
            law,
            experiments.mean_test(
                "given K_n: covariance of being large", [rung], dependence, margin
            ),
            dataclasses.replace(control, room=0.1),
            experiments.heavy_tail_control(law),
        ]
    )


CONDITIONAL = Claim(
    id="channels-are-conditionally-gaussian",
    section=sections.LIMIT,
    order=120,
    source="Novak et al. 2019, Eq. 8 and 68; Matthews et al. 2018, on exchangeability",
    statement="At any width, even 2, the next layer's channels are independent Gaussians once "
    "this layer's kernel is given.",
    formula=r"z^l \mid K^l \sim \mathcal{N}(0, \mathcal{A}(K^l) \otimes I)",
    methods=("statistical",),
    examine=_conditional,
)


def _independent(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4))
    network = fcn(2, ERF)
    limit = examiner.limit(network)
    margin = examiner.effort.probability
    ladder = [dataclasses.replace(r, channels=_CHANNELS) for r in examiner.ladder(network, limit)]
    sd = np.sqrt(np.diag(limit))[:, None]

    def squares(draws: Draws) -> Array:
        return over_pairs(np.square(draws.outputs / sd) - 1)

    dependence = experiments.mean_test(
        "covariance of two channels' squares", ladder, squares, margin
    )
    plain = experiments.mean_test(
        "covariance of two channels", ladder, lambda d: over_pairs(d.outputs / sd), margin
    )
    # A layer of 2 makes s chi-squared, with Var(s) / E(s)^2 = 1.
    control = dataclasses.replace(experiments.narrow_layer_control(dependence), room=0.9)
    return examiner.run([plain, dependence, control])


INDEPENDENT = Claim(
    id="channels-become-independent",
    section=sections.LIMIT,
    order=135,
    source="Novak et al. 2019, Eq. 12 and Theorem F.6; Matthews et al. 2018, a first intuition",
    statement="Output channels are uncorrelated, and the dependence that they have at finite "
    "width vanishes in the limit.",
    formula=r"[z^L_j]_j \to \mathcal{N}(0, \mathcal{A}(K^L_\infty) \otimes I_m)",
    methods=("statistical",),
    calls=("nngp",),
    examine=_independent,
)

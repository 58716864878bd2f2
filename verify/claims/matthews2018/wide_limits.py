"""Dense networks tend to a GP, unless a layer stays narrow."""

import math

import numpy as np

from widelimit.limits.statistics import gaussianity
from widelimit.verify.claims.matthews2018 import sections
from widelimit.verify.engine import experiments
from widelimit.verify.engine.claim import Claim, Findings
from widelimit.verify.engine.rungs import RUNGS, Rung
from widelimit.verify.engine.setups import fcn, inputs, inputs_with
from widelimit.verify.engine.statistical_tests import Examiner

_NARROW = 2


def _one_layer(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4))
    network = fcn(1)
    limit = examiner.limit(network)
    ladder = examiner.ladder(network, limit)
    law = experiments.law_test(examiner, ladder, limit)
    covariance = experiments.reaches(examiner, "at a finite width", ladder[-1:], limit)
    return examiner.run([law, experiments.heavy_tail_control(law), *covariance])


ONE_LAYER = Claim(
    id="one-hidden-layer",
    section=sections.ONE_LAYER,
    order=105,
    source="Matthews et al. 2018, after Neal 1994; Novak et al. 2019, Eq. 9",
    statement="With one hidden layer the outputs tend to a GP. Their covariance is the GP's at "
    "every width.",
    formula=r"C_{ij} = \mathrm{E}_w\, \phi(w^T x_i)\, \phi(w^T x_j)",
    methods=("statistical",),
    calls=("nngp",),
    examine=_one_layer,
)


def _width_functions(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4))
    network = fcn(2)
    tests = []
    limit = examiner.limit(network)
    indices = [rung.width for rung in examiner.ladder(network, limit)]
    # The second function grows as n^(3/2), so the two part without bound.
    pairs = [(n, round(n * math.sqrt(n / indices[0]))) for n in indices]
    for name, step in (("largest last", 1), ("largest first", -1)):
        ladder = [Rung(network, pair[::step], index=pair[0], in_span=True) for pair in pairs]
        tests += experiments.reaches(examiner, name, ladder, limit)
    law = experiments.law_test(examiner, ladder, limit)
    return examiner.run([*tests, law, experiments.heavy_tail_control(law)])


WIDTH_FUNCTIONS = Claim(
    id="any-width-functions",
    section=sections.DEEP,
    order=205,
    source="Matthews et al. 2018, the main theorem",
    statement="A deep ReLU network tends to the GP of the covariance recursion for any increasing "
    "width functions, here n and n^(3/2) in either order.",
    formula=r"C^{(2)}_{ij} = \mathrm{E}_{\epsilon \sim \mathcal{N}(0, C^{(1)})}\, "
    r"\phi(\epsilon_i)\, \phi(\epsilon_j)",
    methods=("statistical",),
    calls=("nngp",),
    examine=_width_functions,
)


def _bottleneck(examiner: Examiner) -> Findings:
    """Given K_n, the output's characteristic function at 1 is exp(-K_n / 2).

    In the limit K_n is the narrow layer's mean of 2 max(u, 0)^2, whose terms are 0 or chi-squared.
    """
    examiner = examiner.on(inputs_with(np.eye(1) / 2))
    network = fcn(3, bias_var=0)
    widths = (4 * examiner.effort.least_width * examiner.widening << step for step in range(RUNGS))
    ladder = [Rung(network, (n, _NARROW, n), in_span=True) for n in widths]
    predicted = ((1 + (1 + 2 / _NARROW) ** -0.5) / 2) ** _NARROW
    directions = gaussianity.directions(examiner.limit(network))
    test = experiments.mean_test(
        "characteristic function at 1",
        ladder,
        lambda draws: np.exp(-gaussianity.projected(draws.kernels, directions) / 2),
        examiner.effort.probability,
        predicted,
    )
    return examiner.run([test, experiments.against(test, "the Gaussian's", math.exp(-0.5))])


BOTTLENECK = Claim(
    id="narrow-bottleneck",
    section=sections.FINITE,
    order=310,
    source="Matthews et al. 2018, deep Gaussian processes",
    statement="A layer that is kept narrow stops the central limit theorem: the limit is a "
    "mixture of Gaussians, however wide the other layers are.",
    formula=r"\mathrm{E}\, e^{i f} \to ((1 + (1 + 2/m)^{-1/2}) / 2)^m \neq e^{-1/2}",
    methods=("statistical",),
    calls=("nngp",),
    examine=_bottleneck,
)

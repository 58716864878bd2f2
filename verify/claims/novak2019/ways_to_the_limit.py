"""The limit does not depend on how the layers grow, nor on the law of the hidden weights."""

import dataclasses

import numpy as np

from widelimit.kernels.analysis.derive import derive
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.limits.sampling.ensemble import LAWS
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.claim import Check, Claim, Findings, Verdict
from widelimit.verify.engine.decide import FEWEST_DRAWS
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import ERF, RELU, cnn, dense, fcn, inputs, inputs_with
from widelimit.verify.engine.statistical_tests import Examiner


def _unequal_widths(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(3, 1))
    network = cnn(2, ERF)
    limit = examiner.limit(network)
    tests = []
    for ratios in ((1, 3), (3, 1)):
        ladder = examiner.ladder(network, limit, ratios)
        tests += experiments.reaches(examiner, "widths {}:{}".format(*ratios), ladder, limit)
    return examiner.run(tests)


UNEQUAL_WIDTHS = Claim(
    id="unequal-widths",
    section=sections.LIMIT,
    order=130,
    source="Novak et al. 2019, Eq. 11 and Theorem F.5",
    statement="The kernel has the same limit whichever layer is the wider, once the narrowest "
    "grows.",
    formula=r"\min_l n^l \to \infty \ \Rightarrow\ K^L_n \to (\mathcal{C} \circ \mathcal{A})^L K^0",
    methods=("statistical",),
    calls=("nngp",),
    examine=_unequal_widths,
)


def _sequential(examiner: Examiner) -> Findings:
    """With the first layer infinite, the second is exactly unbiased at any width."""
    together = examiner.on(inputs(4), share=1 / 2)
    network = fcn(2)
    limit = together.limit(network)
    first = together.limit(Network(dense(), RELU))
    in_turn = examiner.on(inputs_with(first), share=1 / 2)
    tests = experiments.reaches(in_turn, "one layer, then the next", [Rung.of(fcn(1), 32)], limit)
    return in_turn.run(tests) + together.run(
        experiments.reaches(together, "both at once", together.ladder(network, limit), limit)
    )


SEQUENTIAL = Claim(
    id="sequential-equals-simultaneous",
    section=sections.PROOFS,
    order=625,
    source="Novak et al. 2019, Theorems F.3 and F.5",
    statement="Taking the layers to infinite width one after another gives the same kernel as "
    "taking them there together.",
    formula=r"\lim_{n^2} \lim_{n^1} K_n = \lim_{\min(n^1, n^2)} K_n",
    methods=("statistical",),
    calls=("nngp",),
    examine=_sequential,
)


def _largest_weight(examiner: Examiner, name: str, law: str | None, bound: float) -> Check:
    """Weights that stayed Gaussian would reach the kernel too, so this shows that they have not.

    After a linear layer of one unit, an output's square over K_n is its standard weight's square.
    """
    rung = dataclasses.replace(Rung.of(fcn(1, nn.Activation("identity"), bias_var=0), 1), law=law)
    (draws,) = examiner.draw({rung: FEWEST_DRAWS})
    squares = np.square(draws.outputs[:, 0]) / draws.kernels[:, 0, :1]
    # The largest of 1,024 uniform weights' squares is 5% short of the bound with probability 4e-12.
    margin = (0.95, 1 + decide.ROUNDING)
    detail = f"{squares.size:,} weights of the last layer"
    return decide.between(name, squares.max() / bound, margin, detail)


def _non_gaussian(examiner: Examiner) -> Findings:
    """There are no biases: one is not summed with others, so its law would stay in the limit."""
    examiner = examiner.on(inputs(4))
    network = fcn(2, bias_var=0)
    tests = []
    evidence = [
        _largest_weight(examiner, f"{law}: largest squared weight / {bound}", law, bound)
        for law, bound in (("Rademacher", 1), ("uniform", 3))
    ]
    control = _largest_weight(examiner, "Gaussian: largest squared weight / 3", None, 3)
    laws = Findings(evidence, [control])
    if decide.conclude(laws) is Verdict.REFUTED:
        return laws  # these are not the networks that the claim is about

    limit = examiner.limit(network)
    for law in LAWS:
        ladder = [
            dataclasses.replace(r, stream=law, law=law) for r in examiner.ladder(network, limit)
        ]
        tests += experiments.reaches(examiner, f"{law} weights", ladder, limit)
    return laws + examiner.run(tests)


NON_GAUSSIAN = Claim(
    id="non-gaussian-weights",
    section=sections.PROOFS,
    order=620,
    source="Novak et al. 2019, Theorem F.3 and Remark F.3",
    statement="After the first layer, the weights need not be Gaussian: Rademacher and uniform "
    "ones of the same variance give the same kernel.",
    formula=r"\mathrm{E}\, \omega^l = 0, \quad \mathrm{Var}\, \omega^l = \sigma_w^2 v_\beta / n "
    r"\quad (l \geq 1)",
    methods=("exact", "statistical"),
    calls=("nngp",),
    examine=_non_gaussian,
)


def _fast_growth(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4))
    activation = nn.Activation("x + x**2/8")
    derived = derive(activation)
    premise = decide.holds(
        "x + x^2/8 meets the condition, and has no linear envelope",
        derived.exponentially_bounded_derivative and not derived.linear_envelope,
    )
    network = fcn(2, activation, weight_var=0.5)
    return Findings([premise]) + examiner.run(
        experiments.reaches_its_kernel(examiner, "x + x^2/8", network)
    )


FAST_GROWTH = Claim(
    id="superlinear-activations",
    section=sections.LIMIT,
    order=140,
    source="Novak et al. 2019, Section 2.2.3 and Eq. 63",
    statement="The limit holds for an activation with an exponentially bounded derivative, also "
    "where it has no linear envelope.",
    formula=r"|d\phi/dx| \leq a\, e^{b |x|}",
    methods=("symbolic", "statistical"),
    calls=("nngp", "derive"),
    examine=_fast_growth,
)

"""The definition of the finite network leaves out its 1/sqrt(n)."""

import dataclasses
from collections.abc import Sequence

from widelimit.kernels.model.network import Network
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.statistics import rates
from widelimit.verify.claims.errata import sections
from widelimit.verify.engine import experiments
from widelimit.verify.engine.claim import Claim, Erratum, Findings, Verdict
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import RELU, WEIGHT_VAR, dense, inputs
from widelimit.verify.engine.statistical_tests import Examiner, Test

_WIDTHS = (8, 16, 32, 64)
_MARGIN = 0.1  # of K_n as it is drawn, whose relative variance is 0.16 at the last width


def _growth(examiner: Examiner, name: str, *, normalised: bool) -> Test:
    """A kernel that has a limit grows with the exponent 0."""

    def rung(n: int) -> Rung:
        second = dense(weight_var=WEIGHT_VAR * (1 if normalised else n))
        return Rung.of(Network(dense(), RELU, second, RELU, dense()), n)

    def measure(draws: Sequence[Draws]) -> rates.Fit:
        return rates.exponent(_WIDTHS, [rates.mean(each.kernels[:, 0, 0]) for each in draws])

    test = Test(name, [*map(rung, _WIDTHS)], measure, examiner.effort.exponent, asymptotic=False)
    return test if normalised else dataclasses.replace(test, room=0.9 - test.margin)


def _as_printed(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4, count=1))
    return experiments.as_printed(
        examiner, _growth(examiner, "exponent of K_n in n", normalised=False)
    )


def _corrected(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4, count=1))
    growth = _growth(examiner, "exponent of K_n in n", normalised=True)
    widest = growth.rungs[-1]
    limit = examiner.limit(widest.network)
    # Denoising leaves one input's ReLU kernel with no noise, so the control is on it as drawn.
    as_drawn = experiments.mean_test(
        "as drawn: K_n / K", [widest], lambda draws: draws.kernels / limit, _MARGIN, target=1
    )
    tests = [
        experiments.kernel_test(examiner, "denoised: K_n - K", [widest], limit),
        as_drawn,
        experiments.against(as_drawn, f"a limit {2 * _MARGIN:.0%} off", 1 - 2 * _MARGIN),
    ]
    return examiner.run([growth, _growth(examiner, "without the factor", normalised=False), *tests])


AS_PRINTED = Claim(
    id="equation-56-as-printed",
    section=sections.PROOFS,
    order=205,
    source="Novak et al. 2019, Eq. 56",
    statement="A network whose hidden layers sum their n inputs, with no factor 1/sqrt(n), has a "
    "kernel that converges.",
    formula=r"z^l_{i,\alpha} = \sum_{j, \beta} \sqrt{v_\beta}\, \omega^l_{ij,\beta}\, "
    r"y^l_{j,\alpha+\beta} + b^l_i",
    methods=("statistical",),
    examine=_as_printed,
    expected=Verdict.REFUTED,
    erratum=Erratum(
        "misprint",
        "Each such layer multiplies the kernel by n. Eq. 66, in the proof, has the factor.",
    ),
)
CORRECTED = Claim(
    id="equation-56-corrected",
    section=sections.PROOFS,
    order=210,
    source="Novak et al. 2019, Eq. 56, corrected",
    statement="With the factor 1/sqrt(n) in its hidden layers, the network's kernel converges.",
    formula=r"z^l_{i,\alpha} = n^{-1/2} "
    r"\sum_{j, \beta} \sqrt{v_\beta}\, \omega^l_{ij,\beta}\, y^l_{j,\alpha+\beta} + b^l_i",
    methods=("statistical",),
    calls=("nngp",),
    examine=_corrected,
)

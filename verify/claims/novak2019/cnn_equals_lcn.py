"""Without pooling, weight sharing makes no difference to the GP."""

import math
from collections.abc import Mapping

import numpy as np
import sympy as sp

from widelimit.kernels import layers as nn
from widelimit.kernels import symbolic
from widelimit.kernels.errors import by
from widelimit.verify import decide, experiments
from widelimit.verify.claim import Check, Claim, Findings, Verdict
from widelimit.verify.experiments import WRONG_BY
from widelimit.verify.lab import Lab
from widelimit.verify.subjects import Subject, readout_pixels

_SYMBOLIC_PIXELS, _SYMBOLIC_CHANNELS = 3, 2


def objection(subject: Subject) -> str | None:
    if not any(isinstance(layer, nn.Filtered) for layer in subject.layers):
        return "the model has no conv or local layer"
    pools = any(isinstance(layer, nn.Pool) for layer in subject.layers)
    if pools or not isinstance(subject.readout, nn.Flatten | nn.Pixel):
        return "the model pools over pixels, and the claim is about networks that do not"
    return None


def examine(lab: Lab) -> Findings:
    return _symbolic(lab) + _numeric(lab) + lab.attempt(_finite)


def _symbolic(lab: Lab) -> Findings:
    subject, pixels = lab.subject, lab.subject.small(_SYMBOLIC_PIXELS)
    findings = Findings([_identity(lab, "CNN = LCN, as formulas", subject, pixels)])
    weight_var, _ = symbolic.scales(1)
    wrong = {weight_var: weight_var * (1 - sp.nsimplify(WRONG_BY))}
    findings.controls.append(
        _identity(lab, f"formulas, one variance {WRONG_BY:.0%} off", subject, pixels, wrong)
    )
    final = readout_pixels(subject.network, pixels) or ()
    if math.prod(final) > 1:  # pooling one pixel is no pooling
        two_pixels = np.zeros(final)
        two_pixels.flat[:2] = 0.5
        pooled = subject.with_readout(nn.Project(two_pixels))
        findings.controls.append(_identity(lab, "formulas, two pixels pooled", pooled, pixels))
    return findings


def _identity(
    lab: Lab,
    name: str,
    subject: Subject,
    pixels: tuple[int, ...],
    in_lcn: Mapping[sp.Symbol, sp.Expr] | None = None,
) -> Check:
    steps, shape = symbolic.NamedSteps(symbolic_variances=True), (*pixels, _SYMBOLIC_CHANNELS)
    try:
        cnn = steps.kernel(subject.with_filters(nn.Conv).network, shape)
        lcn = steps.kernel(subject.with_filters(nn.Local).network, shape, in_lcn)
    except symbolic.TooLargeError:
        detail = f"on {by(shape)} inputs the formula has over {symbolic.MAX_ENTRIES:,} steps"
        return Check(name, "symbolic", Verdict.INCONCLUSIVE, detail=detail)
    detail = f"{len(steps.names):,} steps in symbolic variances and two symbolic {by(shape)} inputs"
    if cnn == lcn:
        return Check(name, "symbolic", Verdict.CONFIRMED, detail=detail)
    # Different formulas may still be equal, so refuting takes a point where they are not.
    generator = np.random.default_rng(lab.seed_for("counterexample"))
    a, b = symbolic.evaluate(steps.definitions(), (cnn, lcn), lambda _: generator.uniform(0.5, 1.5))
    difference = float(abs(a - b) / abs(a))
    verdict = Verdict.REFUTED if difference > steps.resolution else Verdict.INCONCLUSIVE
    return Check(name, "symbolic", verdict, difference, detail=detail)


def _numeric(lab: Lab) -> Findings:
    subject = lab.subject
    x = subject.at(subject.large())

    def compare(name: str, subject: Subject, factor: float = 1) -> Check:
        cnn, lcn = (lab.kernel(subject.with_filters(k).network, x) for k in (nn.Conv, nn.Local))
        return decide.equal(
            name, decide.relative_difference(cnn, lcn * factor), subject.describe(x)
        )

    if math.prod(readout_pixels(subject.network, x.shape[1:-1]) or ()) > 1:
        control = compare("kernels with pooling", subject.with_readout(nn.GlobalAvgPool()))
    else:
        control = compare(f"kernels, one {WRONG_BY:.0%} too small", subject, 1 - WRONG_BY)
    return Findings([compare("CNN kernel - LCN kernel", subject)], [control])


def _finite(lab: Lab) -> Findings:
    """Each kind of finite network against the other kind's kernel."""
    cnn, lcn = (lab.subject.with_filters(kind).network for kind in (nn.Conv, nn.Local))
    tests = []
    for name, other, finite, exact in (("CNN", "LCN", cnn, lcn), ("LCN", "CNN", lcn, cnn)):
        ladder, limit = lab.ladder(finite, lab.limit(finite)), lab.limit(exact)
        wrong = f"finite {name}s, kernel {WRONG_BY:.0%} too small"
        tests += [
            experiments.kernel_test(lab, f"finite {name}s - {other} kernel", ladder, limit),
            experiments.wrong_kernel_control(lab, wrong, ladder, limit),
        ]
    return lab.run(tests)


CLAIM = Claim(
    id="cnn-equals-lcn",
    order=3,
    source="Novak et al. 2019, Section 5.1, Eq. 7 and 16",
    statement="Without pooling, a convolutional network and a locally connected one have the "
    "same GP.",
    formula=r"K^{\mathrm{CNN}}_{\alpha\alpha}(x, y) = K^{\mathrm{LCN}}_{\alpha\alpha}(x, y)",
    methods=("symbolic", "exact", "statistical"),
    objection=objection,
    examine=examine,
)

"""What depth does to the kernel (Appendices C and G.1)."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.analysis.propagation import FixedPoint, critical_point, fixed_point
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Claim, Curves, Findings, Series
from widelimit.verify.engine.setups import ERF, fcn, inputs, inputs_with
from widelimit.verify.engine.statistical_tests import Examiner

_PRINTED = {"weight_var": 1.7562, "bias_var": 0.1841}
_ORDERED, _CHAOTIC = {"weight_var": 1.0, "bias_var": 0.3}, {"weight_var": 4.0, "bias_var": 0.05}
_DETAIL = "dense erf networks on 3 images"


def _gaps(examiner: Examiner, scales: dict[str, float], depths: Sequence[int]) -> Array:
    """The largest distance of a correlation from the fixed one, at each depth."""
    kernels = np.array([examiner.kernel(fcn(depth, ERF, **scales), inputs(16)) for depth in depths])
    sd = np.sqrt(np.diagonal(kernels, axis1=1, axis2=2))
    i, j = np.triu_indices(3, 1)
    correlations = kernels[:, i, j] / sd[:, i] / sd[:, j]
    return np.asarray(abs(correlations - _point(scales).correlation).max(axis=1))


def _point(scales: dict[str, float]) -> FixedPoint:
    return fixed_point("erf", weight_var=scales["weight_var"], bias_var=scales["bias_var"])


def _exponent(name: str, gaps: Array) -> Check:
    # The gap is c / (depth + a + O(log depth)), with a about 3: within 0.05 from depth 128.
    return decide.between(name, math.log2(gaps[-1] / gaps[-2]), (-1.05, -0.95), _DETAIL)


def _fixed_point(examiner: Examiner) -> Findings:
    point = critical_point("erf")
    critical = {"weight_var": point.weight_var, "bias_var": point.bias_var}
    cases = {"ordered": (_ORDERED, 32), "chaotic": (_CHAOTIC, 64), "critical": (critical, 256)}
    depths = {name: 2 ** np.arange(1, last.bit_length()) for name, (_, last) in cases.items()}
    gaps = {name: _gaps(examiner, cases[name][0], depths[name].tolist()) for name in cases}

    def rate(name: str) -> Check:
        found = math.log(gaps[name][-2] / gaps[name][-1]) / depths[name][-2]
        ratio = found * _point(cases[name][0]).correlation_depth_scale
        return decide.between(f"{name}: exponential rate / predicted", ratio, (0.99, 1.01), _DETAIL)

    series = [Series(name, depths[name], gaps[name]) for name in cases]
    polynomial = dataclasses.replace(
        _exponent("critical: exponent of the gap in depth", gaps["critical"]),
        plot=Curves("depth", "gap to the fixed correlation", series, logarithmic=True),
    )
    control = _exponent("a power law in the ordered phase", gaps["ordered"])
    return Findings([rate("ordered"), rate("chaotic"), polynomial], [control])


FIXED_POINT = Claim(
    id="deep-fixed-point",
    section=sections.EXTENSIONS,
    order=505,
    source="Novak et al. 2019, Appendix C",
    statement="With depth, all pairs of inputs reach one correlation: exponentially fast off the "
    "critical line, and as a power of the depth on it.",
    formula=r"|c^l - c^*| \propto e^{-l / \xi}, \quad \mathrm{or}\ 1/l\ \mathrm{at}\ \chi = 1",
    methods=("exact",),
    calls=("nngp", "fixed_point", "critical_point"),
    examine=_fixed_point,
)


def _constants(examiner: Examiner) -> Findings:
    def checks(prefix: str, weight_var: float, bias_var: float) -> list[Check]:
        network = fcn(40, ERF, weight_var=weight_var, bias_var=bias_var)
        variance = examiner.kernel(network, inputs_with(np.eye(1)))[0, 0]
        chi = fixed_point("erf", weight_var=weight_var, bias_var=bias_var).chi
        # The constants are printed to 5e-5, and these two move by under 4 times as much.
        margin = (1 - 2e-4, 1 + 2e-4)
        detail = f"erf with variances {weight_var} and {bias_var}"
        return [
            decide.between(prefix + name, value, margin, detail)
            for name, value in (("q*", variance), ("chi", chi))
        ]

    point = critical_point("erf")
    gap = max(abs(getattr(point, name) - printed) for name, printed in _PRINTED.items())
    rounds = decide.between("critical point - printed", gap, (0, 5e-5), "erf, with q* = 1")
    _, off_the_line = checks("another point with q* = 1: ", 1, 0.5354)
    return Findings([*checks("", **_PRINTED), rounds], [off_the_line])


CONSTANTS = Claim(
    id="critical-constants",
    section=sections.EXPERIMENTS,
    order=710,
    source="Novak et al. 2019, Appendix G.1",
    statement="For erf, the variances 1.7562 and 0.1841 give the fixed variance 1. They also lie "
    "on the critical line, which that alone does not imply.",
    formula=r"q^* = 1, \quad \chi = \sigma_w^2\, \mathrm{E}\, (d\phi/du)^2 = 1",
    methods=("exact",),
    calls=("nngp", "fixed_point", "critical_point"),
    examine=_constants,
)

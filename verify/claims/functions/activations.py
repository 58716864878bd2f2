"""Each activation's map and derivation, against plain quadrature."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from widelimit.kernels.analysis.derive import derive
from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.functions import plain_integrals
from widelimit.verify.claims.functions.comparison import (
    NNGP,
    NTK,
    Comparison,
    compared,
    diagonal_scale,
    fact,
    is_quick,
    kernels,
)
from widelimit.verify.claims.functions.plain_integrals import Function
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

SECTION = "Activations"
# Between them the correlations are 0.9996, -0.9998, 0.01, and several that are nothing special.
_ANGLES = (0.2, 0.23, 1.76, 2.3, 3.32)
_MODERATE = (0.61, 1.9, 0.07, 1.3, 0.83)  # variances
_SPREAD = (0.61, 5.3, 0.003, 1.3, 2.9)
_WITH_AN_OUTLIER = (0.61, 11.3, 0.003, 1.3, 0.83)
_INPUTS_IN_A_LONG_JOB, _PIXELS_IN_A_LONG_JOB = 512, 64

# Between them they take each rule of docs/activations.md, and each part of the grammar.
WITH_A_FORM = {
    "x^3 - 0.7*x + pi/10": Function(lambda x: x**3 - 0.7 * x + np.pi / 10),
    "x**2 if x > 0 else 0.4*x + 0.2": Function(lambda x: np.where(x > 0, x * x, 0.4 * x + 0.2)),
    "exp(0.3*x - 0.4*x**2 + 0.2)": Function(lambda x: np.exp(0.3 * x - 0.4 * x * x + 0.2)),
    "exp(x/2) + sin(x)": Function(lambda x: np.exp(x / 2) + np.sin(x)),
    "erf(-0.7*x) + x*exp(x/3)": Function(lambda x: special.erf(-0.7 * x) + x * np.exp(x / 3)),
}
_IRRATIONAL_KINKS = "Abs(x**2 + x/4 - 0.3)"  # the other has a form, but kernels cannot run its Phi2
WITH_A_SERIES = {
    "Piecewise((x/2, (x < -0.3) | (x >= 0.2)), (x**2, True))": Function(
        lambda x: np.where((x < -0.3) | (x >= 0.2), x / 2, x * x), kinks=(-0.3, 0.2)
    ),
    _IRRATIONAL_KINKS: Function(
        lambda x: np.abs(x * x + x / 4 - 0.3), kinks=tuple(np.roots([1, 0.25, -0.3]))
    ),
}


def _inputs(variances: Sequence[float]) -> Array:
    """Points in the plane, to which a plain dense layer gives these variances."""
    directions = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
    return np.asarray(np.sqrt(2 * np.array(variances))[:, None] * directions)


def _one_layer(
    text: str, function: Function, variances: Sequence[float], *, tangent: bool = True
) -> Iterator[Comparison]:
    activation = nn.Activation(text)
    x = _inputs(variances)
    net = Network(nn.Dense(), activation)
    covariance = x @ x.T / 2
    products, slopes = plain_integrals.maps(function, covariance)
    where = f"{text}, variances {min(variances):g} to {max(variances):g}"
    yield kernels(f"nngp: {where}", nngp(net, x, backend="numpy", progress=False), products, NNGP)
    if tangent and has_tangent_kernel(activation.function):
        found = ntk(net, x, backend="numpy", progress=False)
        yield kernels(f"ntk: {where}", found, slopes * covariance, NTK)


@compared
def _named(examiner: Examiner) -> Iterator[Comparison]:
    variances = _MODERATE if is_quick(examiner) else _SPREAD
    for name in ACTIVATIONS:
        yield from _one_layer(name, plain_integrals.named(name), variances)


NAMED = Claim(
    id="named-activations-match-quadrature",
    source="docs/accuracy.md",
    statement="For every named activation, the NNGP kernel and the NTK of one hidden layer are "
    "the Gaussian integrals that define them, to the promised accuracy.",
    formula=r"K' = E[\phi(u) \phi(v)], \quad \Theta' = E[\phi'(u) \phi'(v)] \, \Theta",
    methods=("exact",),
    examine=_named,
    calls=("nngp", "ntk"),
    section=SECTION,
    order=1,
)


@compared
def _expressions(examiner: Examiner) -> Iterator[Comparison]:
    functions = WITH_A_SERIES if is_quick(examiner) else WITH_A_FORM | WITH_A_SERIES
    for text, function in functions.items():
        tangent = text in WITH_A_SERIES and not is_quick(examiner)
        yield from _one_layer(text, function, _MODERATE, tangent=tangent)


EXPRESSIONS = Claim(
    id="expressions-match-quadrature",
    source="docs/activations.md",
    statement="The same holds for activations that are given as expressions, with kinks and "
    "jumps away from 0.",
    formula=r"K' = E[\phi(u) \phi(v)]",
    methods=("exact",),
    examine=_expressions,
    calls=("nngp",),
    section=SECTION,
    order=2,
)


def _in_a_long_job(name: str, *, tangent: bool) -> Iterator[Comparison]:
    """A few inputs among many, of which one has a far larger variance than the bulk."""
    few = _inputs(_WITH_AN_OUTLIER)
    bulk = np.resize(_inputs(_MODERATE), (_INPUTS_IN_A_LONG_JOB, 2))
    bulk *= np.linspace(0.5, 1, len(bulk))[:, None]
    # All the pixels of an input are the same, so the kernel is the map itself.
    x = np.repeat(np.concatenate([few, bulk])[:, None], _PIXELS_IN_A_LONG_JOB, axis=1)
    net = Network(nn.Conv([1]), nn.Activation(name), nn.Flatten())
    covariance = few @ few.T / 2
    products, slopes = plain_integrals.maps(plain_integrals.named(name), covariance)
    corner = np.s_[: len(few), : len(few)]
    yield kernels(f"nngp: {name}", nngp(net, x, progress=False)[corner], products, NNGP)
    if tangent:
        yield kernels(f"ntk: {name}", ntk(net, x, progress=False)[corner], slopes * covariance, NTK)


@compared
def _long_jobs(examiner: Examiner) -> Iterator[Comparison]:
    yield from _in_a_long_job("elu", tangent=False)
    if not is_quick(examiner):
        yield from _in_a_long_job("tanh", tangent=True)


LONG_JOBS = Claim(
    id="long-jobs-match-quadrature",
    source="docs/activations.md",
    statement="A long job, which sums its series in the angle, has the same kernels to the "
    "promised accuracy: in the bulk of its variances, and at an outlier.",
    formula=r"K' = E[\phi(u) \phi(v)]",
    methods=("exact",),
    examine=_long_jobs,
    calls=("nngp",),
    section=SECTION,
    order=2.1,
)


def _derivation(text: str, function: Function, *, with_code: bool) -> Iterator[Comparison]:
    derivation = derive(text)
    x = _inputs(_MODERATE)[[0, 1, 3]]
    covariance = x @ x.T / 2
    true, _ = plain_integrals.maps(function, covariance)
    variances = np.diag(covariance)
    arguments = np.broadcast_arrays(variances[:, None], covariance, variances)

    row = 1
    scale = diagonal_scale(true)
    integrals = [derivation.quadrature(*at).value for at in np.stack(arguments, axis=2)[row]]
    yield Comparison(f"quadrature: {text}", integrals, true[row], NNGP, scale[row])
    # Were a rule wrong, the series would take over in silence, and the kernels would be right.
    has_form = derivation.closed_form is not None
    yield fact(f"whether it has a closed form: {text}", has_form == (text != _IRRATIONAL_KINKS))
    if derivation.closed_form is None:
        return
    k11, k12, k22 = (each[0, 2] for each in arguments)
    value = derivation.closed_form.subs(zip(derivation.symbols, (k11, k12, k22), strict=True))
    yield Comparison(f"closed form: {text}", float(sp.re(value)), true[0, 2], NNGP, scale[0, 2])
    if with_code:
        module: dict[str, Any] = {}
        exec(derivation.code(), module)
        yield kernels(f"code: {text}", module["expectation"](*arguments), true, NNGP)


@compared
def _derivations(examiner: Examiner) -> Iterator[Comparison]:
    named = {name: plain_integrals.named(name) for name in ("relu", "gelu")}
    for text, function in (named | WITH_A_FORM | WITH_A_SERIES).items():
        with_code = text == "relu" or (text in named and not is_quick(examiner))
        yield from _derivation(text, function, with_code=with_code)

    u, weights = plain_integrals.single(1.69)
    phi = plain_integrals.NAMED["softplus"].phi
    integral = derive("softplus").quadrature
    opposite = integral(1.69, -0.91, 0.49).value
    blank = integral(1.69, 0, 0).value
    true = [weights @ (phi(u) * phi(ratio * u)) for ratio in (-0.7 / 1.3, 0)]
    yield Comparison("quadrature of opposite units, and a blank one", [opposite, blank], true, NNGP)

    # Whether it has a linear envelope, and whether its slope is bounded by an exponential.
    conditions = {"relu": (True, True), "exp": (False, True), "step": (False, False)}
    for text, expected in conditions.items():
        found = derive(text)
        stated = found.linear_envelope, found.exponentially_bounded_derivative
        yield fact(f"the papers' conditions: {text}", stated == expected)


DERIVATIONS = Claim(
    id="derivations-match-quadrature",
    source="docs/activations.md",
    statement="A derivation's closed form, its quadrature and its printed code all give the "
    "Gaussian integral.",
    formula=r"C(k_{11}, k_{12}, k_{22}) = E[\phi(u) \phi(v)]",
    methods=("exact",),
    examine=_derivations,
    calls=("derive",),
    section=SECTION,
    order=3,
)

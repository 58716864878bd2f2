"""Finite networks' outputs and their Monte Carlo kernel, against the same networks' activations."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy as sp
from scipy import special

from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import monte_carlo, sample
from widelimit.verify.claims.functions import plain_integrals
from widelimit.verify.claims.functions.activations import WITH_A_FORM, WITH_A_SERIES
from widelimit.verify.claims.functions.comparison import Comparison, compared, fact, normals
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

SECTION = "Finite networks"
_DENSE, _ERF = nn.Dense(weight_var=1.7, bias_var=0.13), nn.Activation("erf")
_KEYS: dict[str, Any] = {"seed": 5, "backend": "numpy", "progress": False}
_SECOND_STREAM = 2**160  # what extrapolation adds to the seed, for its wider networks

_GRAMMAR: dict[str | sp.Expr, Callable[[Array], Array]] = {
    "atan(x) - asinh(x)*erfc(x) + 2**(x/3) - E^(x/4)": lambda x: (
        np.arctan(x) - np.arcsinh(x) * special.erfc(x) + 2 ** (x / 3) - np.exp(x / 4)
    ),
    "leaky_relu(x, 0.3) if -0.4 < x <= 0.9 else Max(x/2, -x)": lambda x: np.where(
        (x > -0.4) & (x <= 0.9), np.maximum(x, 0.3 * x), np.maximum(x / 2, -x)
    ),
    0.3 * sp.Symbol("z") ** 2: lambda x: 0.3 * x * x,
}
# As they are written, these overflow long before their values do.
_OVERFLOWING: dict[str, Callable[[Array], Array]] = {
    "exp(x)/(1 + exp(x))": special.expit,
    "Abs(exp(x) - 1)/(exp(x) + 2)*sign(x) if x > 0 else Max(erf(x), x*exp(x))": lambda x: np.where(
        x > 0,
        1 - 1.5 * special.expit(math.log(2) - x),
        np.maximum(special.erf(x), x * np.exp(-np.abs(x))),
    ),
    "log(cosh(x))": lambda x: np.logaddexp(x, -x) - math.log(2),
    "sqrt(exp(x) + 3)*exp(-x/2)/cosh(x/900) + sinh(x)/cosh(x)": lambda x: (
        np.exp(np.logaddexp(0, math.log(3) - x) / 2) / np.cosh(x / 900) + np.tanh(x)
    ),
}


def _averages() -> Iterator[Comparison]:
    """With 50 inputs, 300 networks take several blocks, and each block several batches."""
    net = Network(_DENSE, _ERF, _DENSE, _ERF)
    x = normals(50, 3)
    draws = 300
    keys: dict[str, Any] = {"width": [3, 5], "backend": "numpy", "progress": False}
    units = sample(net, x, draws=draws, seed=5, **keys)
    each = units @ units.swapaxes(1, 2) / 5
    found = monte_carlo(net, x, draws=draws, seed=5, threads=3, **keys)
    yield Comparison("the mean", found.mean, each.mean(axis=0))
    yield Comparison("its standard error", found.stderr, each.std(axis=0, ddof=1) / draws**0.5)
    yield fact("no network is used twice", len(np.unique(units[:, 0, 0])) == found.draws == draws)

    one = monte_carlo(net, x[-3:], width=[3, 5], draws=1, seed=5)
    yield Comparison("the first network, on other inputs", one.mean, each[0, -3:, -3:])
    yield fact("one network has no standard error", np.isinf(one.stderr).all())
    other = sample(net, x, draws=draws, seed=6, **keys)
    yield fact("another seed shares no network", not np.isin(other[:, 0, 0], units).any())

    plain, scaled = (
        monte_carlo(Network(*net.layers, last), x[:3], draws=3, seed=5, **keys).mean
        for last in (nn.Dense(), _DENSE)
    )
    yield Comparison("a final dense layer's variances", scaled, 0.13 + 1.7 * plain)

    # So wide that the inputs run in batches.
    wide: dict[str, Any] = {"width": 4100, "draws": 2} | _KEYS
    net = Network(_DENSE, _ERF, _DENSE)
    x = normals(70, 2)
    together = sample(net, x, outputs=2, **wide)
    apart = sample(net, x[60:], outputs=2, **wide)
    yield Comparison("inputs in batches", together[:, 60:], apart)


def _without_bias() -> Iterator[Comparison]:
    net = Network(_DENSE, _ERF, _DENSE, _ERF, _DENSE)
    x = normals(3, 2)
    keys: dict[str, Any] = {"width": [3, 6], "draws": 20} | _KEYS
    narrow = monte_carlo(net, x, **keys)
    bias = finite_width(net, x, relative_widths=[1, 2], progress=False).bias / 3
    found = monte_carlo(net, x, remove_bias=True, **keys)
    true = [narrow.mean - bias, narrow.stderr]
    yield Comparison("the bias removed by theory", [found.mean, found.stderr], true)

    doubled: dict[str, Any] = keys | {"width": [6, 12], "seed": _KEYS["seed"] + _SECOND_STREAM}
    wide = monte_carlo(net, x, **doubled)
    found = monte_carlo(net, x, remove_bias="extrapolation", **keys)
    true = [2 * wide.mean - narrow.mean, np.sqrt(4 * wide.stderr**2 + narrow.stderr**2)]
    yield Comparison("the bias removed by extrapolation", [found.mean, found.stderr], true)
    yield Comparison("the networks that this takes", found.draws, 40)


@compared
def _monte_carlo(_: Examiner) -> Iterator[Comparison]:
    yield from _averages()
    yield from _without_bias()


MONTE_CARLO = Claim(
    id="monte-carlo-averages-its-networks",
    source="Novak et al. 2019, Eq. 21; docs/python.md",
    statement="A Monte Carlo kernel and its standard error are the mean and standard error over "
    "the networks that `sample` gives, all different. Removing the bias does what it says.",
    formula=r"K_{n,M} = \frac{1}{M n} \sum_{m, c} y_{m c}(x) \, y_{m c}(x')",
    methods=("exact",),
    examine=_monte_carlo,
    calls=("monte_carlo", "sample", "finite_width"),
    section=SECTION,
    order=10,
)


@compared
def _activations(_: Examiner) -> Iterator[Comparison]:
    functions = {name: plain_integrals.named(name) for name in ACTIVATIONS}
    functions |= WITH_A_FORM | WITH_A_SERIES
    cases = [(text, function.phi, 1.3) for text, function in functions.items()]
    cases += [(text, phi, 1.3) for text, phi in _GRAMMAR.items()]
    cases += [(text, phi, 400) for text, phi in _OVERFLOWING.items()]
    keys: dict[str, Any] = {"width": 50, "draws": 1} | _KEYS
    for text, phi, size in cases:
        x = size * np.array([[1], [-0.01], [0]])
        before, after = (
            sample(Network(nn.Dense(), nn.Activation(each)), x, **keys)
            for each in ("identity", text)
        )
        yield Comparison(str(text), after, phi(before), scale=1 + np.abs(phi(before)))


FINITE_ACTIVATIONS = Claim(
    id="finite-networks-apply-the-activation",
    source="docs/activations.md",
    statement="A finite network's units are phi of its pre-activations, for every named "
    "activation, and for expressions whose parts overflow.",
    formula=r"y = \phi(z)",
    methods=("exact",),
    examine=_activations,
    calls=("sample",),
    section=SECTION,
    order=11,
)

"""Inputs that are blank, equal, huge or tiny, where the kernel is known by other means."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.verify.claims.functions import plain_integrals
from widelimit.verify.claims.functions.comparison import (
    FLOAT32,
    NNGP,
    NTK,
    Comparison,
    compared,
    fact,
    kernels,
    normals,
)
from widelimit.verify.claims.functions.plain_integrals import NAMED, Function
from widelimit.verify.claims.functions.plain_recursion import State
from widelimit.verify.claims.functions.routes import ERF, RELU, SECTION
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

_KEYS: dict[str, Any] = {"backend": "numpy", "progress": False}


def _one_layer(text: str, x: Array) -> Array:
    return nngp(Network(nn.Dense(), nn.Activation(text)), x, **_KEYS)


def _scaling() -> Iterator[Comparison]:
    dense = nn.Dense(weight_var=1.7)
    x = normals(3, 4)
    net = Network(dense, RELU, dense, RELU, dense)
    true = State.of(x).through(net.layers)
    sizes = np.array([1e-100, 3, 1e100])
    scaled = x * sizes[:, None]
    scale = np.outer(sizes, sizes)
    yield kernels(
        "nngp, sizes 1e-100 to 1e100", nngp(net, scaled, **_KEYS), true.nngp * scale, NNGP
    )
    yield kernels("ntk, sizes 1e-100 to 1e100", ntk(net, scaled, **_KEYS), true.ntk * scale, NTK)

    covariance = x @ x.T / 4
    found = _one_layer("tanh", 1e-8 * x)
    yield kernels("tanh is linear on tiny inputs", found, 1e-16 * covariance, NNGP)
    # E[sin u sin v] is a difference of exponentials, which cancels for one of these inputs.
    mixed = x * [[1e-6], [0.5], [1.3]]
    k = mixed @ mixed.T / 4
    sines = np.exp(-np.add.outer(np.diag(k), np.diag(k)) / 2) * np.sinh(k)
    yield kernels("sin on tiny and ordinary inputs", _one_layer("sin", mixed), sines, NNGP)
    # Its closed form cancels to nothing here.
    squares = np.outer(np.diag(covariance), np.diag(covariance)) + 2 * covariance**2
    found = _one_layer("1 - cos(x)", 1e-6 * x)
    yield kernels("1 - cos(x) is x^2 / 2 on tiny inputs", found, 1e-24 * squares / 4, NNGP)


def _large() -> Iterator[Comparison]:
    x = 6 * normals(3, 4)
    true, _ = plain_integrals.maps(NAMED["tanh"], x @ x.T / 4)
    yield kernels("tanh on large inputs", _one_layer("tanh", x), true, NNGP)


def _blank() -> Iterator[Comparison]:
    """A blank input's units are all phi(0)."""
    x = np.array([[0.0], [1.2]])
    u, weights = plain_integrals.single(1.2**2)
    for name in ("relu", "step", "sin", "sigmoid"):
        at_zero = NAMED[name].phi(np.zeros(1))[0]
        units = NAMED[name].phi(u)
        between = at_zero * weights @ units
        true = [[at_zero**2, between], [between, weights @ units**2]]
        yield Comparison(f"a blank input: {name}", _one_layer(name, x), true, NNGP)
    found = nngp(Network(nn.Dense(), nn.LayerNorm()), x, **_KEYS)
    yield Comparison("a blank input: layer norm", found, [[0, 0], [0, 1]])


def _equal() -> Iterator[Comparison]:
    """A chaotic network magnifies rounding, and would part an input from its own copy."""
    x = normals(2, 4)
    copies = [0, 1, 0]
    net = Network(nn.Repeat(30, nn.Dense(weight_var=30, bias_var=0.1), ERF))
    found = nngp(net, x[copies], **_KEYS)
    variance = np.mean(x[0] ** 2)
    for _ in range(30):
        variance = 2 / np.pi * np.arcsin(1 - 1 / (1.2 + 60 * variance))
    yield Comparison("equal inputs in a chaotic network", found[0, ::2], [variance] * 2, NNGP)
    between = [nngp(net, x[:1], others, **_KEYS)[0, -1] for others in (x[copies], x[1:])]
    yield Comparison("the same between two sets", between, found[0, :2], NNGP)
    found = nngp(net, x[copies], dtype="float32", **_KEYS)
    yield Comparison("the same in float32", found[0, ::2], [variance] * 2, FLOAT32)


def _warned(net: Network, x: Array) -> tuple[Array, bool]:
    with warnings.catch_warnings(record=True, action="always", category=AccuracyWarning) as caught:
        return nngp(net, x, **_KEYS), bool(caught)


def _out_of_reach() -> Iterator[Comparison]:
    """What cannot be had to the promise must warn, and still have its diagonal right."""
    steep = Network(nn.Repeat(4, nn.Dense(), nn.Activation("sign")))
    found, warned = _warned(steep, np.array([[1, 0], [1, 1e-5]]))
    yield fact("nearly equal inputs in a steep network warn", warned)
    yield Comparison("their diagonal", np.diag(found), [1, 1], NNGP)

    x = np.array([[0.13, 0], [0.05, 0.14]])
    function = Function(lambda x: np.maximum(x - 0.6, 0), (0.6,))
    found, warned = _warned(Network(nn.Dense(), nn.Activation("Max(x - 0.6, 0)")), x)
    yield fact("units that hardly ever fire warn", warned)
    true = [plain_integrals.mean_squares(function, each)[0] for each in np.mean(x**2, axis=1)]
    yield Comparison("their variances", np.diag(found), true, NNGP, scale=true)


@compared
def _extremes(_: Examiner) -> Iterator[Comparison]:
    yield from _scaling()
    yield from _blank()
    yield from _equal()
    yield from _out_of_reach()
    yield from _large()


EXTREMES = Claim(
    id="extreme-inputs-keep-the-promise",
    source="docs/accuracy.md",
    statement="Kernels of blank, equal, huge and tiny inputs have the promised accuracy. Where "
    "that is out of reach there is a warning, and the diagonal is still right.",
    formula=r"|K - K_{\mathrm{true}}| \leq 10^{-9} \sqrt{K(x, x) K(x', x')}",
    methods=("exact",),
    examine=_extremes,
    calls=("nngp", "ntk"),
    section=SECTION,
    order=7,
)

"""The catalogue of activations. A new activation is one entry."""

from dataclasses import dataclass

import sympy as sp

x = sp.Symbol("x", real=True)
k11, k22 = sp.symbols("k11 k22", positive=True)
k12 = sp.Symbol("k12", real=True)


@dataclass(frozen=True)
class Nonlinearity:
    """phi(x), and E[phi(u) phi(v)] for centred Gaussians with covariance [[k11, k12], [k12, k22]].

    Finite networks use `function` alone and kernels use `expectation` alone (Eq. 10).
    """

    function: sp.Expr
    expectation: sp.Expr
    source: str


_scale = sp.sqrt(k11) * sp.sqrt(k22)
_angle = sp.acos(k12 / _scale)

ACTIVATIONS = {
    "relu": Nonlinearity(
        function=sp.Max(x, 0),
        expectation=_scale * (sp.sin(_angle) + (sp.pi - _angle) * sp.cos(_angle)) / (2 * sp.pi),
        source="Cho and Saul 2009",
    ),
    "erf": Nonlinearity(
        function=sp.erf(x),
        expectation=2 / sp.pi * sp.asin(2 * k12 / (sp.sqrt(1 + 2 * k11) * sp.sqrt(1 + 2 * k22))),
        source="Williams 1997",
    ),
}

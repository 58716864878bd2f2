"""The catalogue of activations. A new activation is one entry."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp
from numpy.typing import NDArray
from sympy.codegen.numpy_nodes import logaddexp
from sympy.codegen.rewriting import expm1_opt, optimize

x = sp.Symbol("x", real=True)
k11, k22 = sp.symbols("k11 k22", positive=True)
k12 = sp.Symbol("k12", real=True)


@dataclass(frozen=True)
class Nonlinearity:
    """phi(x), in the language of expressions.py, with the defaults of its parameters.

    `expectation` is E[phi(u) phi(v)] for centred Gaussians with covariance [[k11, k12], [k12, k22]]
    (Eq. 10). Storing it only saves deriving it; a test holds the rules to every stored form.
    """

    expression: str
    defaults: Mapping[str, float] = field(default_factory=dict)
    expectation: sp.Expr | None = None
    source: str = ""


_scale = sp.sqrt(k11) * sp.sqrt(k22)
_angle = sp.acos(k12 / _scale)

ACTIVATIONS = {
    "relu": Nonlinearity(
        "Max(x, 0)",
        expectation=_scale * (sp.sin(_angle) + (sp.pi - _angle) * sp.cos(_angle)) / (2 * sp.pi),
        source="Cho and Saul 2009",
    ),
    "erf": Nonlinearity(
        "erf(x)",
        expectation=2 / sp.pi * sp.asin(2 * k12 / (sp.sqrt(1 + 2 * k11) * sp.sqrt(1 + 2 * k22))),
        source="Williams 1997",
    ),
    "leaky_relu": Nonlinearity("Max(x, 0) + slope*Min(x, 0)", {"slope": 0.01}),
    "abs": Nonlinearity("Abs(x)"),
    "sign": Nonlinearity("sign(x)"),
    "step": Nonlinearity("Heaviside(x)"),
    "identity": Nonlinearity("x"),
    "gelu": Nonlinearity("x*(1 + erf(x/sqrt(2)))/2"),
    "sin": Nonlinearity("sin(x)"),
    "cos": Nonlinearity("cos(x)"),
    "exp": Nonlinearity("exp(x)"),
    "gaussian": Nonlinearity("exp(-x**2)"),
    "tanh": Nonlinearity("tanh(x)"),
    "sigmoid": Nonlinearity("1/(1 + exp(-x))"),
    "softplus": Nonlinearity("log(1 + exp(x))"),
    "silu": Nonlinearity("x*sigmoid(x)"),
    "elu": Nonlinearity("x if x > 0 else exp(x) - 1"),
    "selu": Nonlinearity(
        "1.0507009873554805*(x if x > 0 else 1.6732632423543772*(exp(x) - 1))",
        source="Klambauer et al. 2017",
    ),
    "hard_tanh": Nonlinearity("Max(-1, Min(x, 1))"),
    "mish": Nonlinearity("x*tanh(softplus(x))"),
}


@functools.lru_cache(1024)
def on_arrays(function: sp.Expr) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """The function of x on float64 arrays. It may overflow, so callers check what it returns."""
    a = sp.Wild("a")
    stable = function.replace(sp.log(1 + sp.exp(a)), logaddexp(0, a), exact=True)
    stable = optimize(stable, [expm1_opt])
    # Exact constants may hold integers too large for NumPy.
    awkward = (part for part in stable.atoms(sp.Pow, sp.Function) if part.is_number)
    stable = stable.xreplace({part: part.evalf(20) for part in awkward})
    stable = stable.xreplace({n: n.evalf(20) for n in stable.atoms(sp.Integer) if abs(n) > 2**53})
    compiled = sp.lambdify(x, stable, ["scipy", "numpy"])

    def apply(values: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            result = np.asarray(compiled(values), np.float64)
        return result if result.shape == values.shape else np.full(values.shape, result)

    return apply

"""Layers that act on each unit alone: activations, scaling and dropout."""

from dataclasses import dataclass
from typing import Any, Self

import sympy as sp

from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.functions.conditions import require_kernel
from widelimit.kernels.model.functions.expressions import as_text, parse
from widelimit.kernels.model.layers import arguments
from widelimit.kernels.model.layers.declaration import Layer, Site, StandIn, register
from widelimit.kernels.model.layers.trials import Among, Trials
from widelimit.kernels.model.primitives import Combination, Masked, Pointwise, Value
from widelimit.kernels.support.errors import InputError, one_of

__all__ = ["Activation", "Dropout", "Scale"]

_LARGEST_FACTOR = 1e100  # its square must be a float too


@register(*ACTIVATIONS, "activation")
@dataclass(frozen=True, init=False, repr=False)
class Activation(Layer):
    """K -> E[phi(u) phi(v)], for Gaussian u and v of covariance K (Eq. 10). It has no gain factor.

    Two activations in a row are composed into one.

    Args:
        name: A name from the catalogue, or else an expression.
        slope: For "leaky_relu" alone, its slope below 0.
        expr: phi as an expression in x, in text or in SymPy.

    Examples:
        >>> Activation("leaky_relu", slope=0.2), Activation("x*tanh(x)")
        (Activation('leaky_relu', slope=0.2), Activation('x*tanh(x)'))
    """

    is_activation = True
    trials = Trials(
        {"slope": Among((0.3,), tried=0.3), "expr": Among(("x + cos(x)",), tried="x + cos(x)")},
        follows="gaussian",
        keeps_gaussian=False,
        polynomial=False,
    )

    name: str  # "activation" for an expression
    slope: float | None
    expr: str | None

    def __init__(self, name: Any = None, *, slope: float | None = None, expr: Any = None) -> None:
        if expr is None and not (isinstance(name, str) and name.strip().isidentifier()):
            name, expr = None, name
        if expr is None and name is not None and name.strip() != "x":
            name = one_of("activation", name, ACTIVATIONS)
        elif expr is None or name in (None, "activation"):
            expr = as_text(name if expr is None else expr)
            name = "activation"
        else:
            raise InputError("give an activation's name or its expr, not both")

        default = ACTIVATIONS[name].defaults.get("slope") if expr is None else None
        if slope is not None and default is None:
            raise InputError(f"only leaky_relu has a slope, and this is {name}")
        slope = default if slope is None else arguments.number("slope", slope, -1e6, 1e6)
        self._store(name=name, slope=slope, expr=expr)
        function = self.function
        if expr is not None:
            require_kernel(function)

    @property
    def function(self) -> sp.Expr:
        """phi, as a SymPy expression in x."""
        if self.expr is not None:
            return parse(self.expr)
        if self.slope is not None:
            return parse(f"{self.name}(x, {self.slope!r})")
        return parse(f"{self.name}(x)")

    def build(self, site: Site) -> Value:
        return Pointwise(site.label, (site.source,), self.function, self.name)

    @property
    def type_name(self) -> str:
        return self.name

    @classmethod
    def keys(cls, type_name: str) -> dict[str, bool]:
        if type_name in ACTIVATIONS:
            return dict.fromkeys(ACTIVATIONS[type_name].defaults, False)
        return {"expr": True}

    @classmethod
    def from_keys(cls, type_name: str, values: dict[str, Any]) -> Self:
        return cls(type_name, **values)

    def latex_settings(self) -> list[str]:
        return [rf"\phi(x) = {sp.latex(self.function)}"]

    def __repr__(self) -> str:
        slope = "" if self.slope is None else f", slope={self.slope!r}"
        return f"Activation({self.expr or self.name!r}{slope})"

    def _repr_latex_(self) -> str:
        return f"${self.latex_settings()[0]}$"


@register("scale")
@dataclass(frozen=True, repr=False)
class Scale(Layer):
    """z -> factor z, so K -> factor^2 K.

    Args:
        factor: A number of either sign. It is not trained. For `symbolic_kernel`, it may be a
            SymPy symbol.
    """

    trials = Trials({"factor": Among((0.5, -1.0, 2.0), tried=-0.7)})

    factor: float

    def __post_init__(self) -> None:
        factor: Any = self.factor
        if isinstance(factor, sp.Expr) and factor.free_symbols:
            return
        if isinstance(factor, sp.Expr) and factor.is_comparable:
            factor = float(factor)
        self._store(factor=arguments.number("factor", factor, -_LARGEST_FACTOR, _LARGEST_FACTOR))

    def build(self, site: Site) -> Value:
        return Combination(site.label, (site.source,), (self.factor,))


@register("dropout")
@dataclass(frozen=True, repr=False)
class Dropout(Layer):
    """K[a, a] -> K[a, a] / (1 - rate) for an input with itself. No other covariance changes.

    Each unit of each input is dropped on its own, and the rest are scaled by 1 / (1 - rate).

    Args:
        rate: The probability of dropping a unit.
    """

    trials = Trials(
        {"rate": Among((0.1, 0.5), tried=0.2)},
        follows="wide",
        keeps_gaussian=False,
        polynomial=False,
    )

    rate: float

    def __post_init__(self) -> None:
        name = "rate, the probability of dropping,"
        self._store(rate=arguments.number(name, self.rate, 0, 1, below=True))

    def build(self, site: Site) -> Value:
        return Masked(site.label, (site.source,), identity=object(), rate=self.rate)

    def equivariant(self) -> StandIn | None:
        return StandIn(Dropout(0), "no dropout") if self.rate else None

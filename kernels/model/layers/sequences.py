"""Layers for sequences: attention, positions and recurrence."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import sympy as sp

from widelimit.kernels.model.functions.expressions import as_text
from widelimit.kernels.model.layers import arguments
from widelimit.kernels.model.layers.declaration import Layer, Site, register
from widelimit.kernels.model.layers.pointwise import Activation
from widelimit.kernels.model.layers.trials import Among, Between, EachOf, Switch, Trials
from widelimit.kernels.model.layers.weighted import Trained
from widelimit.kernels.model.layers.width_arguments import without_width
from widelimit.kernels.model.primitives import (
    Combination,
    Embedding,
    Mix,
    Opaque,
    Pointwise,
    Recurrence,
    Softmax,
    Value,
    Weights,
)
from widelimit.kernels.support.errors import one_of, whole_number

__all__ = ["Attention", "PositionEmbedding", "Recurrent"]

_MOST_HEADS = 1024


@register("attention")
@without_width("Attention(score_var=1, causal=True)", positional=0)
@dataclass(frozen=True, kw_only=True, repr=False)
class Attention(Trained):
    """K -> weight_var A K A', where A = softmax(score_var K(x, x)), row by row, over all pixels.

    Queries and keys share a matrix, and their products are divided by the size of a head (Hron et
    al. 2020). There is no bias and no output matrix: let a dense layer follow.

    Args:
        score_var: What multiplies the scores. It may be a SymPy symbol.
        weight_var: The variance of the values' weights, times the fan-in. It may be a symbol too.
        causal: Whether a pixel attends only to itself and those before it, in C order.
        scaling: "linear", or "sqrt" for the usual attention: queries and keys have a matrix each,
            of variance 1 / fan-in, and the scores are score_var times their products over the
            root of the size of a head. Its scores stay random at any width, so it has no exact
            kernel: use `monte_carlo`.
        heads: Into how many heads the channels are split. With "linear" scaling the limit does
            not depend on it.
        trainable: As for `Dense`.
        tie: As for `Dense`.
    """

    has_weights: ClassVar[bool] = True
    symbolic_keys = ("score_var", "weight_var")
    trials = Trials(
        {
            "score_var": Between(0.5, 2.0, tried=1.4),
            "weight_var": Between(0.5, 2.5, tried=1.7),
            "causal": EachOf((False, True)),
            "scaling": Switch("sqrt", only_by_name=True, written_by_hand=True),
            "heads": Switch(2, only_by_name=True),
            **Trained.trials.keys,
        },
        polynomial=False,
        couples_channels=True,
        only_by_name=True,
    )

    score_var: float = 1.0
    weight_var: float = 1.0
    causal: bool = False
    scaling: str = "linear"
    heads: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(
            score_var=arguments.variance_or_symbol("score_var", self.score_var),
            weight_var=arguments.variance_or_symbol("weight_var", self.weight_var),
            causal=arguments.flag("causal", self.causal),
            scaling=one_of("scaling", self.scaling, ("linear", "sqrt")),
            heads=whole_number("heads", self.heads, most=_MOST_HEADS),
        )

    @property
    def needs_pixels(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        values = Weights(
            site.label, (site.source,), self._identity(), self.weight_var, 0.0, self.trainable
        )
        if self.scaling == "linear":
            return Mix(site.label, (values,), Softmax(self.score_var, self.causal))
        return Opaque(
            site.label,
            (values,),
            "attention with sqrt scaling has no exact kernel. Estimate it with "
            "widelimit.monte_carlo(net, x, width=..., draws=..., seed=..., kernel=...), or use "
            "linear scaling",
        )


@register("position_embedding")
@without_width("PositionEmbedding(embedding_var=1)", positional=0)
@dataclass(frozen=True, kw_only=True, repr=False)
class PositionEmbedding(Trained):
    """K[a, a'] -> K[a, a'] + embedding_var where a = a': each position adds a Gaussian vector.

    Positions are counted from the start, so inputs may differ in the size of their first axis.

    Args:
        embedding_var: The variance of each entry of those vectors. It may be a SymPy symbol.
        trainable: As for `Dense`.
        tie: As for `Dense`.
    """

    symbolic_keys = ("embedding_var",)
    trials = Trials(
        {"embedding_var": Between(0.1, 2.0, tried=0.6), **Trained.trials.keys},
        follows="wide",
        only_by_name=True,
    )

    embedding_var: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(embedding_var=arguments.variance_or_symbol("embedding_var", self.embedding_var))

    @property
    def needs_pixels(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        vectors = Embedding(
            site.label, (site.source,), self._identity(), 0.0, self.embedding_var, self.trainable
        )
        return Combination(site.label, (site.source, vectors), (1, 1))


@register("recurrent")
@without_width("Recurrent('tanh', state_var=1.5)", positional=1)
@dataclass(frozen=True, repr=False)
class Recurrent(Trained):
    """s[t] = phi(U x[t] + W s[t - 1] + b) along the one pixel axis, from a state of 0.

    It gives every s[t]. Before phi, the covariance is H[t, t'] = input_var K[t, t'] + state_var
    S[t - 1, t' - 1] + bias_var, where S is that of the states (Alemohammad et al. 2021).

    Args:
        activation: phi: a name from the catalogue, an expression in x, or an `Activation`.
        input_var: The variance of U, times the fan-in. Each variance may be a SymPy symbol.
        state_var: The variance of W, times the width.
        bias_var: The variance of b.
        trainable: As for `Dense`.
        tie: As for `Dense`.

    Attributes:
        activation: An `Activation`, however it was given.
    """

    has_weights: ClassVar[bool] = True
    symbolic_keys = ("input_var", "state_var", "bias_var")
    trials = Trials(
        {
            "activation": Among(("erf", "relu"), tried="erf"),
            "input_var": Between(0.5, 2.5, tried=1.7),
            "state_var": Between(0.5, 1.5, tried=1.3),
            "bias_var": Among((0, 0.01, 0.5), tried=0.3),
            **Trained.trials.keys,
        },
        keeps_gaussian=False,
        polynomial=False,
        couples_channels=True,
        only_by_name=True,
    )

    activation: Any
    _: KW_ONLY
    input_var: float = 1.0
    state_var: float = 1.0
    bias_var: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.activation, Activation):
            self._store(activation=Activation(self.activation))
        if not self.activation.symbols:  # as a model file gives it back
            self._store(activation=Activation(_as_text(self.activation)))
        for key in self.symbolic_keys:
            self._store(**{key: arguments.variance_or_symbol(key, getattr(self, key))})

    @property
    def pixel_axes(self) -> int:
        return 1

    def build(self, site: Site) -> Value:
        identity = self._identity()
        function = self.activation.function
        driven = Weights(
            site.label, (site.source,), identity, self.input_var, self.bias_var, self.trainable
        )
        before = Recurrence(
            site.label, (driven,), (identity, "state"), self.state_var, self.trainable, function
        )
        return Pointwise(site.label, (before,), function, self.activation.name)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"activation": _as_text(self.activation)}

    @classmethod
    def from_keys(cls, type_name: str, values: dict[str, Any]) -> Self:
        others = {key: value for key, value in values.items() if key != "parameters"}
        if values.get("parameters"):
            others["activation"] = Activation(values["activation"], parameters=values["parameters"])
        return cls(**others)

    @property
    def symbols(self) -> frozenset[sp.Symbol]:
        of_activation: frozenset[sp.Symbol] = self.activation.symbols
        return super().symbols | of_activation

    def with_expressions(self, change: Any) -> Self:
        changed = {key: change(expr) for key, expr in self._expressions().items()}
        return replace(self, **changed)

    def bound(self, values: Mapping[str, float]) -> Self:
        return replace(super().bound(values), activation=self.activation.bound(values))

    def __repr__(self) -> str:
        if self.activation.symbols:
            return Layer.__repr__(self)
        return Layer.__repr__(self).replace(repr(self.activation), repr(_as_text(self.activation)))


def _as_text(activation: Activation) -> str:
    """What a model file has for it."""
    if activation.expr is not None:
        return activation.expr
    if activation == Activation(activation.name):
        return activation.name
    return as_text(activation.function, tuple(sorted(map(str, activation.symbols))))

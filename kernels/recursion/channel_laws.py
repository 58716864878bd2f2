"""What is known of the law of a value's channels, at infinite width.

Given the layers before, each channel of some weights is Gaussian, and independent of all other
channels and weights. Every value is a function, channel by channel, of the last weights on each of
its paths: its *origins*. Two values with no origin in common are independent.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import sympy as sp

from widelimit.kernels.model import primitives
from widelimit.kernels.model.functions.activations import x
from widelimit.kernels.model.primitives import Value
from widelimit.kernels.support.errors import InputError

MONTE_CARLO = (
    "Estimate it with widelimit.monte_carlo(net, x, width=..., draws=..., seed=..., kernel=...)"
)


def no_formula(label: str, cause: str, otherwise: str = "") -> InputError:
    """The refusal of a network that has a limit, and so may still be estimated."""
    advice = f"{MONTE_CARLO}, or {otherwise}" if otherwise else MONTE_CARLO
    return InputError(f"{label} {cause}, so its limit has no formula. {advice}")


@dataclass(frozen=True, eq=False, repr=False)
class Rescaled(Value):
    """The source over the standard deviation of `by`. It is `Normalised`, for one block."""

    by: Value
    over_pixels: bool


class Cause(NamedTuple):
    """The layer at which channels lost a property, and the last sum that they came by."""

    label: str
    join: str | None = None

    def __str__(self) -> str:
        if self.join:
            return f"{self.join}, a skip connection that adds in the output of {self.label}"
        return self.label

    @property
    def advice(self) -> str:
        weights = "put a dense, conv or local layer before it"
        if self.join:
            return (
                f"{weights}, or use pre-activation blocks: each activation inside a branch that "
                "ends with such a layer, and none between blocks"
            )
        return weights


@dataclass(frozen=True)
class ChannelLaw:
    """Where a property is lost, the field names the cause."""

    origins: int  # a bit for each
    not_gaussian: Cause | None = None
    not_centred: Cause | None = None
    in_blocks: bool = False  # its channels do not all have one law
    is_vector: bool = False  # a readout has removed its pixels


class Laws:
    """The law of each value that has been added."""

    def __init__(self) -> None:
        self._laws: dict[Value, ChannelLaw] = {}
        self._numbers: dict[object, int] = {}

    def __getitem__(self, value: Value) -> ChannelLaw:
        return self._laws[value]

    def origin(self, identity: object) -> int:
        """The bit of some weights, or of a mask."""
        return 1 << self._numbers.setdefault(identity, len(self._numbers))

    def are_independent(self, first: Value, second: Value) -> bool:
        return not self[first].origins & self[second].origins

    def add(self, value: Value) -> None:
        if not value.sources:
            self._laws[value] = ChannelLaw(
                self.origin(value), Cause(value.label), Cause(value.label)
            )
        elif len(value.sources) == 1:
            self._laws[value] = self._after(value, self[value.source])
        else:
            self._laws[value] = _joined(value, [self[source] for source in value.sources])

    def _after(self, value: Value, law: ChannelLaw) -> ChannelLaw:
        here = Cause(value.label)
        match value:
            case primitives.Weights():
                return ChannelLaw(self.origin(value.identity), is_vector=law.is_vector)
            case primitives.Recurrence():
                return replace(law, origins=law.origins | self.origin(value.identity))
            case primitives.Pointwise():
                return replace(
                    law, not_gaussian=here, not_centred=None if _is_odd(value.function) else here
                )
            case primitives.Masked():
                origins = law.origins | self.origin(value.identity)
                return replace(law, origins=origins, not_gaussian=here)
            case primitives.Flattened():
                return replace(law, in_blocks=True, is_vector=True)
            case primitives.Mix(pixel_map=primitives.Projection()):
                return replace(law, is_vector=True)
        return law


@functools.lru_cache(1024)
def _is_odd(function: sp.Expr) -> bool:
    """By its form alone, so some odd functions are missed."""
    return bool(function + function.xreplace({x: -x}) == 0)


def _joined(value: Value, laws: list[ChannelLaw]) -> ChannelLaw:
    origins = 0
    for law in laws:
        origins |= law.origins
    not_gaussian = next((law.not_gaussian for law in laws if law.not_gaussian), None)
    not_centred = next((law.not_centred for law in laws if law.not_centred), None)

    if isinstance(value, primitives.Multiplied):  # of independent factors
        not_gaussian = Cause(value.label)
        if not all(law.not_centred for law in laws):
            not_centred = None
    elif isinstance(value, primitives.Combination):
        not_gaussian = not_gaussian and not_gaussian._replace(join=value.label)
        not_centred = not_centred and not_centred._replace(join=value.label)
    in_blocks = isinstance(value, primitives.Blocks)
    return ChannelLaw(origins, not_gaussian, not_centred, in_blocks, laws[0].is_vector)

"""How a layer says which values of its keys to try, and where in a network it may stand.

Its Hypothesis strategy and its claim against finite networks both follow from that. The strategy
draws from the whole range of a key. The claim sets the value `tried`, which is not the default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias


@dataclass(frozen=True)
class Between:
    """A real number from `low` to `high`."""

    low: float
    high: float
    tried: float


@dataclass(frozen=True)
class Among:
    """One of a few values."""

    values: tuple[Any, ...]
    tried: Any


@dataclass(frozen=True)
class EachOf:
    """One of a few values, of which the claim tries every one."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Switch:
    """The one other value of a key that is seldom set.

    The strategy sets it only if it is asked to, and the claim tries it in a case of its own.
    `only_by_name` and `written_by_hand` are as for `Trials`.
    """

    tried: Any
    only_by_name: bool = False
    written_by_hand: bool = False


@dataclass(frozen=True)
class SharedName:
    """A name that means something only if several layers have it. One claim tries it for all."""


@dataclass(frozen=True)
class PerAxis:
    """A whole number for each pixel axis. `tried` has a list for one axis, and one for two."""

    least: int
    most: int
    tried: tuple[list[int], list[int]]


@dataclass(frozen=True)
class FractionsOf:
    """Positive numbers that sum to 1, in an array whose shape is the value of another key."""

    key: str


@dataclass(frozen=True)
class PerPixel:
    """A number for each pixel that reaches the layer."""


@dataclass(frozen=True)
class PerBranch:
    """A small whole number for each branch."""


@dataclass(frozen=True)
class OneBranch:
    """A list of layers that acts on the layer's input. It may be empty unless the key is required.

    If it is run several times in a row, `repeated_by` is the key that says how often.
    """

    repeated_by: str | None = None


@dataclass(frozen=True)
class ManyBranches:
    """Two or more lists of layers. If they must be `independent`, each starts with weights."""

    independent: bool = False


Values: TypeAlias = (
    Between
    | Among
    | EachOf
    | Switch
    | SharedName
    | PerAxis
    | FractionsOf
    | PerPixel
    | PerBranch
    | OneBranch
    | ManyBranches
)


@dataclass(frozen=True)
class Trials:
    """What tests need to know of a type of layer. The defaults suit a linear map with no keys.

    Args:
        keys: The values of each of its keys in a model file.
        follows: What must stand before it, for the kernel to have a formula: "anything", units
            that are "wide" because weights came earlier, or units that are "gaussian".
        keeps_gaussian: Whether Gaussian units are Gaussian after it.
        polynomial: Whether its output is a polynomial in the weights, of degree 1 in each layer's.
            Its claim is then exact, by cubature. Otherwise finite networks are sampled.
        couples_channels: Whether a unit depends on the other channels of its own layer. That
            biases even a network of one hidden layer, by O(1 / width).
        amplifies: Whether it can multiply variances by hundreds. Expectations without a closed
            form are slow there, so the strategy draws only its first activation afterwards.
        pixels_are_rows: Whether the kernel has a row for each pixel after it.
        exhaustive: Whether even the quick suite tries each of its cases on every number of pixel
            axes and with every readout. Otherwise it takes those in turn, on smaller images.
        written_by_hand: Whether its claim cannot be generated, as where there is no formula.
        only_by_name: Whether the strategy's extras="all" leaves it out. Users' tests hand those
            networks to any function, with arrays for inputs, and some would refuse this layer.
        largest_of: For a layer with no formula, which takes the largest value in each window: the
            type that averages over the same windows.
    """

    keys: Mapping[str, Values] = field(default_factory=dict)
    follows: Literal["anything", "wide", "gaussian"] = "anything"
    keeps_gaussian: bool = True
    polynomial: bool = True
    couples_channels: bool = False
    amplifies: bool = False
    pixels_are_rows: bool = False
    exhaustive: bool = False
    only_by_name: bool = False
    largest_of: str | None = None
    written_by_hand: bool = False

    @property
    def have_pixels(self) -> bool:
        """Whether some key has a number for each pixel, or for each pixel axis."""
        return any(isinstance(values, PerAxis | PerPixel) for values in self.keys.values())

    def with_keys(self, **more: Values) -> Self:
        """The trials of a subclass that has more keys."""
        return replace(self, keys={**self.keys, **more})

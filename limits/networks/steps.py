"""What a layer's finite meaning is made of, and the table that holds one for each layer.

A *meaning* takes a layer and its `Place` in a network. It returns a `Step`, which is the layer's
forward pass, and the `Shape` of what that gives. Every step acts on arrays of shape
(draws or 1, inputs, pixels, channels), with the pixels in C order.

In a *tangent pass* the weights move in a direction, and the inputs' axis is twice as long: first
the values, then their slopes. A step that is linear needs no change for that. Any other takes the
two apart with `values_and_slopes`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from widelimit.kernels.model.layers import Labelled, Layer
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks.slopes import ActivationFunction

if TYPE_CHECKING:
    from widelimit.limits.networks.batch_norm import WholeBatch
    from widelimit.limits.networks.weighted import Weighted

# Sees a hidden layer's scaled inputs, its bias's standard deviation, and its pre-activations.
Observer: TypeAlias = Callable[[Array, float, Array], None]
# In a tangent pass, sees the layer itself and the same two arrays, each with its slopes.
SlopeObserver: TypeAlias = Callable[["Weighted", Array, Array], None]
# Sees an activation's function, and the values that it is about to act on.
Watcher: TypeAlias = Callable[[ActivationFunction, Array], None]


@dataclass(frozen=True)
class Shape:
    """The shape of one input's values, at some point of the network."""

    pixels: tuple[int, ...]
    channels: int
    multiple: Fraction = Fraction(0)  # channels over the width, unrounded; 0 before any weights
    kept: bool = False  # each pixel is a row of the kernel
    moves: bool = False  # trained weights lead to it, so its slopes need not be 0

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.pixels) * self.channels

    def with_pixels(self, pixels: Sequence[int]) -> "Shape":
        """The same channels, on other pixels."""
        return replace(self, pixels=tuple(pixels))


@dataclass
class Probe:
    """Puts a relative `error` into what each layer reads, and notes what reaches scale-free ones.

    Those are layer norms, batch norms and activations that jump. See `rounding.py`.
    """

    error: float
    generator: np.random.Generator
    labels: list[str] = field(default_factory=list)
    sizes: list[Array] = field(default_factory=list)  # each (inputs, pixels or 1)
    by_input: bool = False  # whether each input has errors of its own, as a batch norm needs
    spreads: dict[str, float] = field(default_factory=dict)  # that reach each batch norm
    batches: dict[str, Array] | None = None  # all that reaches each, if it is kept
    # For each attention layer: its heads, and the largest rms over an input of its own scores.
    scores: dict[str, tuple[int, float]] = field(default_factory=dict)

    def disturbed(self, y: Array) -> Array:
        """Errors that all inputs share are cheap to draw."""
        if not self.error:
            return y
        shape = y.shape[1:] if self.by_input else y.shape[2:]
        factors = 1 + self.error * self.generator.standard_normal(shape)
        changed: Array = y * devices.of(y).asarray(factors)
        return changed

    def note(self, label: str, values: Array, axes: int | tuple[int, ...]) -> None:
        """The largest of the values that the layer judges together, in the first draw."""
        self.labels.append(label)
        self.sizes.append(abs(values).max(axis=axes)[0].reshape(values.shape[1], -1))


@dataclass
class RunState:
    """The state of one forward pass."""

    normals: Array  # (draws, count)
    numbers: int | Array  # of the inputs: see `FiniteNetwork.forward`
    observe: Observer | None = None
    watch: Watcher | None = None
    probe: Probe | None = None
    direction: Array | None = None  # in which the normals move, if this is a tangent pass
    observe_slopes: SlopeObserver | None = None
    adjacencies: list[Any] | None = None  # of the inputs, if they are graphs
    batch: "WholeBatch | None" = None  # if batch norms must see more inputs than these
    features: Array | None = None  # what the final dense layer's normals multiplied
    aggregators: dict[Layer, Any] = field(default_factory=dict)  # sparse matrices, once made


def values_and_slopes(y: Array) -> tuple[Array, Array]:
    """The two halves of what a tangent pass carries."""
    inputs = y.shape[1] // 2
    return y[:, :inputs], y[:, inputs:]


def with_slopes(values: Array, slopes: Array) -> Array:
    """The two halves, put together."""
    both: Array = devices.of(values).concatenate([values, slopes], axis=1)
    return both


Step: TypeAlias = Callable[[Array, RunState], Array]


class Place(NamedTuple):
    """Where a layer stands in a network that is being assembled."""

    labelled: Labelled
    shape: Shape  # that reaches it
    assembly: "Assembly"


class PlacedActivation(NamedTuple):
    """An activation in a network, and whether training moves the values that reach it."""

    label: str
    function: ActivationFunction
    moves: bool
    steps: int = 1  # how many times in a row it acts, in a recurrent layer


Meaning: TypeAlias = Callable[[Any, Place], tuple[Step, Shape]]
_Registered = TypeVar("_Registered", bound=Meaning)

MEANINGS: dict[type[Layer], Meaning] = {}


def meaning(*kinds: type[Layer]) -> Callable[[_Registered], _Registered]:
    """Enter a function in the table, for these classes of layer and their subclasses."""

    def registered(function: _Registered) -> _Registered:
        MEANINGS.update(dict.fromkeys(kinds, function))
        return function

    return registered


def _meaning_of(labelled: Labelled) -> Meaning:
    for kind in type(labelled.layer).__mro__:
        if kind in MEANINGS:
            return MEANINGS[kind]
    raise InputError(f"{labelled.label} has no meaning at finite width")


@dataclass
class Assembly:
    """What the layers take from a network, and tell it, as they are put together in order."""

    widths: Iterator[tuple[int, Fraction]]  # for each layer with weights: channels and multiple
    span: int | None  # see `FiniteNetwork`
    final: Labelled | None  # the dense layer that makes the outputs
    rescale: "Callable[[Weighted], Weighted] | None"
    shared_ties: frozenset[str] = frozenset()  # those that several layers have
    least_positions: Mapping[str, int] = field(default_factory=dict)  # see `FiniteNetwork`

    normals: int = 0
    weighted: "list[tuple[Weighted, slice]]" = field(default_factory=list)  # with their normals
    # Of each tie's matrices: the label of their first use, what they were there, and their normals.
    tied: "dict[tuple[str, str], tuple[str, Weighted, slice]]" = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)  # that each embedding needs
    tables: dict[str, slice] = field(default_factory=dict)  # each embedding's normals
    mask_keys: list[int] = field(default_factory=list)
    masked_units: list[int] = field(default_factory=list)
    has_scale_free_layer: bool = False
    activations: list[PlacedActivation] = field(default_factory=list)
    # Layers whose weights or channels depend on the pixels that reach them, with those pixels.
    bound_to_pixels: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    embedded: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # likewise
    batch_norms: dict[str, Shape] = field(default_factory=dict)  # what reaches each, by its label
    stays_random: str | None = None  # the label of a layer whose randomness no width averages out

    # Numbers of values, for one draw and one input.
    values: int = 0  # that the layers with weights write
    products: int = 0
    largest_array: int = 0
    largest_output: int = 0
    held: int = 0  # by the joins around the present layer
    most_held: int = 0

    def chain(self, layers: Sequence[Labelled], shape: Shape) -> tuple[Step, Shape]:
        """The layers, one after another, on values of that shape."""
        steps: list[Step] = []
        for labelled in layers:
            labelled.layer.check_fits(labelled.label, shape.pixels)
            step, shape = _meaning_of(labelled)(labelled.layer, Place(labelled, shape, self))
            steps.append(step)
            self.largest_output = max(self.largest_output, shape.size)
            self.needs_array(shape.size)

        def in_turn(y: Array, run: RunState) -> Array:
            for step in steps:
                if run.probe:
                    y = run.probe.disturbed(y)
                y = step(y, run)
            return y

        return in_turn, shape

    def take_normals(self, count: int) -> slice:
        """Where the next `count` standard normals lie, among a network's."""
        self.normals += count
        return slice(self.normals - count, self.normals)

    def needs_array(self, size: int) -> None:
        """Note that a step makes an array of so many values."""
        self.largest_array = max(self.largest_array, size)

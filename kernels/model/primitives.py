"""The few primitives that every layer is built from (after Yang, Tensor Programs I and II).

A *value* is what a network has computed at some point: a number for each pixel and each channel.
The classes here say how one value follows from earlier ones. They are data, and know no sizes, so
that one program serves inputs of every shape. The kernels know these classes and no layer.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy as sp

Sizes: TypeAlias = tuple[int, ...]  # one for each pixel axis


@dataclass(frozen=True)
class Filter:
    """The pixels that weights read, for each pixel that they write.

    `variances` is v of Eq. 1 in C order, or None if it is uniform. Unless the filter is `shared`,
    each pixel that it writes has weights of its own.
    """

    size: Sizes
    strides: Sizes
    dilations: Sizes
    padding: str
    variances: tuple[float, ...] | None = None
    shared: bool = True
    transposed: bool = False

    @property
    def positions(self) -> int:
        return math.prod(self.size)


@dataclass(frozen=True)
class Pooling:
    """The sum over each window, divided by "nothing", the "window" or the pixels "inside" it."""

    size: Sizes
    strides: Sizes
    padding: str
    divisor: str


@dataclass(frozen=True)
class Interpolation:
    """To `shape` pixels, from the nearest pixel or else the two nearest on each axis."""

    shape: Sizes
    linear: bool


@dataclass(frozen=True)
class Projection:
    """The sum of h[a] z[a] over all pixels a, which leaves no pixel axes (Eq. 18).

    h is `weights` if given, or else 1 at the pixel `index` or at the `last`, or else the same
    everywhere: 1, or with `mean`, one over the number of pixels.
    """

    weights: tuple[Any, ...] | None = None
    index: Sizes | None = None
    mean: bool = False
    last: bool = False


@dataclass(frozen=True)
class Delay:
    """Each step of a sequence reads the step before it, and the first reads 0."""


@dataclass(frozen=True)
class Neighbours:
    """The sum over a node's neighbours in its own input's graph. See `Aggregate` for the fields."""

    self_loops: bool
    normalize: str


@dataclass(frozen=True)
class Softmax:
    """Attention's weights, softmax(`score_var` K(x, x)), row by row.

    The map follows some weights, and K is the covariance of what those read. If it is `causal`, a
    pixel gives no weight to those after it in C order.
    """

    score_var: Any
    causal: bool


FixedMap: TypeAlias = Pooling | Interpolation | Projection | Delay  # the same for all inputs
OwnMap: TypeAlias = Neighbours | Softmax  # each input has its own, which keeps its pixels
PixelMap: TypeAlias = FixedMap | OwnMap


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """`label` is what messages call the layer that made it, and `sources` are what it reads."""

    label: str
    sources: "tuple[Value, ...]"

    @property
    def source(self) -> "Value":
        (only,) = self.sources
        return only


@dataclass(frozen=True, eq=False, repr=False)
class Input(Value):
    """The data. Its channels do not grow with the width."""


@dataclass(frozen=True, eq=False, repr=False)
class Weights(Value):
    """A Gaussian matrix over the channels, applied through a filter, and a Gaussian bias (Eq. 1).

    Values are correlated only through weights of the same `identity`. With no filter, each pixel
    reads itself.
    """

    identity: object
    weight_var: Any
    bias_var: Any
    trainable: bool
    filter: Filter | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Embedding(Weights):
    """A bias of its own at each pixel, and no matrix. It has its source's pixels and channels."""


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Value):
    """h[t] = source[t] + W function(h[t - 1]) along the one pixel axis, from h[0] = source[0].

    W is one Gaussian matrix for all steps, with an `identity` as `Weights` have. So h is Gaussian.
    """

    identity: object
    weight_var: Any
    trainable: bool
    function: sp.Expr


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Value):
    """A linear map over the pixels, the same in each channel."""

    pixel_map: PixelMap


@dataclass(frozen=True, eq=False, repr=False)
class Combination(Value):
    """The sum of the sources, each times its factor."""

    factors: tuple[Any, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Value):
    """A function of x, at each pixel and channel. Formulas call its expectation by `name`."""

    function: sp.Expr
    name: str = "activation"


@dataclass(frozen=True, eq=False, repr=False)
class Multiplied(Value):
    """The product of the sources, at each pixel and channel."""


@dataclass(frozen=True, eq=False, repr=False)
class Normalised(Value):
    """The source, made to have mean 0 and variance 1 over the channels, or the pixels as well.

    At infinite width the divisor is a *moment*: it follows from each input's own covariance.
    """

    over_pixels: bool


@dataclass(frozen=True, eq=False, repr=False)
class Masked(Value):
    """Each unit of each input is 0 with probability `rate`, and else divided by 1 - rate."""

    identity: object  # of the mask
    rate: float


@dataclass(frozen=True, eq=False, repr=False)
class Blocks(Value):
    """The sources' channels, one block after another. `shares` asks for their proportions."""

    shares: tuple[Any, ...] | None


@dataclass(frozen=True, eq=False, repr=False)
class Flattened(Value):
    """Each pixel's channels, as a block of the channels of one vector."""


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Value):
    """Each pixel, as a row of the kernel."""


@dataclass(frozen=True, eq=False, repr=False)
class Opaque(Value):
    """What has a limit but no formula. `reason` says so to users."""

    reason: str
    moves_pixels: bool = False

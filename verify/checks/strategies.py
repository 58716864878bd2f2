"""Hypothesis strategies: random architectures, and inputs that fit them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.layers import LAYER_TYPES, trials
from widelimit.kernels.model.layers.arguments import PADDINGS
from widelimit.kernels.model.network import Network, refuse_if_for_graphs
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of, shown, whole_number
from widelimit.kernels.support.extras import advice
from widelimit.verify.engine.fitting_layers import Pixels, pixels_after

try:
    from hypothesis import strategies as st

    from widelimit.verify.checks import drawn_graphs
    from widelimit.verify.checks.drawn_layers import COMPOSITION, LONGEST, Drawer, Palette
    from widelimit.verify.checks.drawn_layers import generators as generators
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"the strategies need Hypothesis. {advice('test')}") from error

# The released defaults. Every other type is drawn as an extra.
READOUTS = ("flatten", "global_avg_pool", "pixel", "project")
KINDS = ("conv", "conv", "local", "dense")

# Those that mean the same on inputs of any size.
_RAGGED_DEFAULTS: dict[str, Any] = {
    "kinds": ("conv", "conv", "dense"),
    "readouts": ("global_avg_pool", "pixel"),
}
_SEQUENCE_DEFAULTS: dict[str, Any] = {
    "kinds": ("attention", "recurrent", "dense"),
    "readouts": ("last_step", "global_avg_pool"),
    "extras": ("position_embedding", "residual", "layer_norm"),
}
_GRAPH_DEFAULTS: dict[str, Any] = {
    "kinds": ("dense",),
    "readouts": ("global_avg_pool", "global_sum_pool"),
    "extras": ("aggregate", "aggregate", "residual"),
}


def _switches() -> dict[str, bool]:
    """What `extras` may name besides types, each with whether "all" leaves it out."""
    keys = {
        key: isinstance(values, trials.SharedName) or values.only_by_name
        for kind in LAYER_TYPES.values()
        for key, values in kind.trials.keys.items()
        if isinstance(values, trials.Switch | trials.SharedName)
    }
    return keys | {COMPOSITION: False}


def _extra_types() -> list[str]:
    return [
        name
        for name, kind in LAYER_TYPES.items()
        if not kind.is_activation and name not in (*KINDS, *READOUTS)
    ]


def _all_extras() -> tuple[str, ...]:
    """Those that every function takes. They leave a formula, and one row for each input."""
    declared = {name: LAYER_TYPES[name].trials for name in _extra_types()}
    usual = [
        name
        for name, own in declared.items()
        if not (own.largest_of or own.pixels_are_rows or own.only_by_name)
    ]
    return (*usual, *(key for key, left_out in _switches().items() if not left_out))


EXTRAS = _all_extras()


@st.composite
def inputs(draw: st.DrawFn, pixels: Sequence[int] = (), channels: int | None = None) -> Array:
    """Two to four inputs. Some are equal, opposite, blank or sparse.

    Args:
        pixels: The size of each pixel axis.
        channels: How many there are. By default it is drawn, from 1 to 3.

    Returns:
        A strategy for arrays of shape (count, *pixels, channels).
    """
    generator = draw(generators)
    count = draw(st.integers(2, 4))
    last = draw(st.integers(1, 3)) if channels is None else whole_number("channels", channels)
    x = generator.normal(size=(count, *_checked(pixels), last))
    match draw(st.sampled_from(["generic", "generic", "equal", "opposite", "blank", "sparse"])):
        case "equal":
            x[1] = x[0]
        case "opposite":
            x[1] = -x[0]
        case "blank":
            x[1] = 0
        case "sparse":
            x[1:] = np.where(x[1:] > 0.5, x[1:], 0)
    return x


@st.composite
def networks(
    draw: st.DrawFn,
    pixels: Sequence[int] = (),
    *,
    activations: Sequence[str] = ("relu", "erf"),
    readouts: Sequence[str] = READOUTS,
    paddings: Sequence[str] = PADDINGS,
    kinds: Sequence[str] = KINDS,
    largest_stride: int = 3,
    biases: bool = True,
    extras: Sequence[str] = (),
) -> Network:
    """Up to four hidden blocks, each of weights and mostly an activation, and a final dense layer.

    The kernel has a formula unless "max_pool", "batch_norm" or "scaling" is named, and a row for
    each input unless "keep_pixels" is.

    Args:
        pixels: The size of each pixel axis of the inputs that the network must fit.
        activations: Names or expressions.
        readouts: Types of readout. With "keep_pixels", the kernel has a row for each pixel.
        paddings: Those of filters and windows.
        kinds: Types of layer with weights. Where one does not suit the pixel axes, as "recurrent"
            does not suit images, a dense layer takes its place.
        largest_stride: Of filters and windows.
        biases: If false, every `bias_var` is 0.
        extras: Other types to draw, such as "avg_pool" or "concat"; the keys "trainable",
            "normalize_edges" and "over", which are otherwise left out; and "composition", for the
            first of `activations` followed by the last. Branches may be nested, correlated or
            shaped like a U. The word "all" stands for every extra but these, which some functions
            refuse: "max_pool", "keep_pixels", "batch_norm", "attention" with its keys "scaling"
            and "heads", "position_embedding", "recurrent", "last_step", "aggregate", and the keys
            "tie" and "tied", which share weights.

    Returns:
        A strategy for networks.
    """
    if isinstance(extras, str) and extras == "all":
        extras = _all_extras()
    extras = [one_of("extra", name, [*_extra_types(), *_switches()]) for name in extras]
    with_weights = [name for name, kind in LAYER_TYPES.items() if kind.has_weights]
    reading_out = [name for name, kind in LAYER_TYPES.items() if kind.is_readout]
    kinds = [one_of("kind", name, with_weights) for name in kinds]
    readouts = [one_of("readout", name, reading_out) for name in readouts]

    most = whole_number("largest_stride", largest_stride)
    narrowed: dict[str, trials.Values] = {
        "padding": trials.EachOf(tuple(paddings)),
        "stride": trials.PerAxis(1, most, tried=([most], [most, 1])),
    }
    if not biases:
        narrowed["bias_var"] = trials.Among((0,), tried=0)
    types = [name for name in extras if name in LAYER_TYPES]
    palette = Palette(
        activations=activations,
        weighted=kinds + [name for name in types if name in with_weights],
        readouts=readouts + [name for name in types if name in reading_out],
        others=[name for name in types if name not in with_weights + reading_out],
        switches=[name for name in extras if name not in types],
        narrowed=narrowed,
    )
    return Drawer(draw, palette, _checked(pixels)).network()


@st.composite
def networks_with_inputs(
    draw: st.DrawFn, /, *, axes: Sequence[int] = (0, 1, 1, 2, 2, 3), **options: Any
) -> tuple[Network, Array]:
    """A network, and small inputs that fit it.

    Args:
        axes: The numbers of pixel axes to draw from, each from 0 to 3.
        **options: Those of `networks`.

    Returns:
        A strategy for pairs of a network and an array of shape (count, *pixels, channels).
    """
    pixels = _small_pixels(draw, axes, least_axes=0)
    x = draw(inputs(pixels))
    return _for_arrays(draw(networks(pixels, **options))), x


@st.composite
def networks_with_ragged_inputs(
    draw: st.DrawFn, /, *, axes: Sequence[int] = (1, 1, 2), **options: Any
) -> tuple[Network, list[Array]]:
    """A network, and a list of two to four inputs that fit it and mostly differ in size.

    Args:
        axes: The numbers of pixel axes to draw from, each from 1 to 3.
        **options: Those of `networks`. By default `kinds` are "conv" and "dense", and `readouts`
            are "global_avg_pool" and "pixel", which mean the same at any size.

    Returns:
        A strategy for pairs of a network and a list of arrays, each of shape (*pixels, channels).
    """
    smallest = _small_pixels(draw, axes, least_axes=1)
    network = _for_arrays(draw(networks(smallest, **(_RAGGED_DEFAULTS | options))))
    generator = draw(generators)
    channels = draw(st.integers(1, 3))
    shapes = [smallest]
    for _ in range(draw(st.integers(1, 3))):
        larger = tuple(side + draw(st.sampled_from([1, 2, 3, 0])) for side in smallest)
        fits = pixels_after(network.layers, larger) is not None
        shapes.append(larger if fits else smallest)
    order = draw(st.permutations(shapes))
    return network, [generator.normal(size=(*pixels, channels)) for pixels in order]


def networks_with_sequences(**options: Any) -> st.SearchStrategy[tuple[Network, list[Array]]]:
    """A network of attention and recurrent layers, and two to four sequences of 1 to 12 steps.

    Args:
        **options: Those of `networks`. By default `kinds` are "attention", "recurrent" and
            "dense", `readouts` are "last_step" and "global_avg_pool", and `extras` are
            "position_embedding", "residual" and "layer_norm".

    Returns:
        A strategy for pairs of a network and a list of arrays, each of shape (steps, channels).
    """
    return networks_with_ragged_inputs(axes=[1], **(_SEQUENCE_DEFAULTS | options))


@st.composite
def graphs(draw: st.DrawFn, channels: int | None = None) -> list[Graph]:
    """Two to four graphs of 1 to 7 nodes.

    Some are directed, weighted, complete or without edges, and some have loops or lone nodes. Some
    have the features of another and other edges, and some the same features at every node.

    Args:
        channels: How many features each node has. By default it is drawn, from 1 to 3.

    Returns:
        A strategy for lists of `Graph`s.
    """
    last = draw(st.integers(1, 3)) if channels is None else whole_number("channels", channels)
    return drawn_graphs.some_graphs(draw, last)


@st.composite
def networks_with_graphs(draw: st.DrawFn, /, **options: Any) -> tuple[Network, list[Graph]]:
    """A network that aggregates at least once, and what `graphs` draws.

    Args:
        **options: Those of `networks`. By default `kinds` is "dense", `readouts` are
            "global_avg_pool" and "global_sum_pool", and `extras` are "aggregate" and "residual".

    Returns:
        A strategy for pairs of a network and a list of `Graph`s.
    """
    x = draw(graphs())
    fewest = min(len(graph.features) for graph in x)
    network = draw(networks([fewest], **(_GRAPH_DEFAULTS | options)))
    return drawn_graphs.aggregating(draw, network), x


def _for_arrays(network: Network) -> Network:
    refuse_if_for_graphs(network, "an array that this strategy draws, unlike networks_with_graphs,")
    return network


def _small_pixels(draw: st.DrawFn, axes: Sequence[int], least_axes: int) -> Pixels:
    drawn = draw(st.sampled_from(axes))
    count = whole_number("axes", drawn, least=least_axes, most=len(LONGEST) - 1)
    return tuple(draw(st.integers(1, LONGEST[count])) for _ in range(count))


def _checked(pixels: Sequence[int]) -> Pixels:
    if not isinstance(pixels, Sequence):
        raise InputError(f"pixels must be a size for each axis, as in (8, 8); got {shown(pixels)}")
    return tuple(whole_number("pixels", size) for size in pixels)

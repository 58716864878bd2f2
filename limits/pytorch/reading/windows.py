"""Convolutions, pooling, means over pixels and upsampling, as layers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by
from widelimit.limits.pytorch.layers import windows
from widelimit.limits.pytorch.layers.pooling import resized
from widelimit.limits.pytorch.reading import arrangement, weighted
from widelimit.limits.pytorch.reading.calls import Call, Operand, on_axes, tensors_in
from widelimit.limits.pytorch.reading.graph import Graph, Node, Pixels
from widelimit.limits.pytorch.reading.parameters import on_host


class _Axis(NamedTuple):
    """An operation's settings along one pixel axis."""

    size: int
    window: int
    stride: int
    dilation: int
    padding: int  # before the first pixel
    outputs: int

    def extent(self, idle: int = 0) -> int:
        """The pixels that the window spans, with so many idle positions added to it."""
        return (self.window + idle - 1) * self.dilation + 1

    @property
    def is_valid(self) -> bool:
        return not self.padding and self.outputs == (self.size - self.extent()) // self.stride + 1

    def is_same(self, before: int = 0, after: int = 0) -> bool:
        """Whether `same` padding starts where PyTorch does, with idle positions around the window.

        With a stride, `same` may put less padding first than last, and PyTorch never does.
        """
        margin, _ = windows.margins(self.size, self.extent(before + after), self.stride, "same")
        starts_alike = margin - before * self.dilation == self.padding
        return starts_alike and self.outputs == math.ceil(self.size / self.stride)

    def widening(self) -> tuple[int, int]:
        """The fewest idle positions before and after the window that make it `is_same`."""
        for idle in range(self.window + self.stride + 1):
            for around in (0, idle), (idle, 0):
                if self.is_same(*around):
                    return around
        raise self.refusal()

    def transposed_widening(self, output_padding: int) -> int:
        """As `widening`, for a transposed convolution, whose padding crops its result."""
        if self.outputs == self.size * self.stride:
            for idle in range(self.stride + 1):
                before, _ = windows.transposed_margins(self.extent(idle), self.stride, "same")
                if self.extent(idle) - 1 - before == self.padding:
                    return idle
        raise self.refusal(f" and output_padding of {output_padding}")

    def refusal(self, more: str = "") -> InputError:
        return InputError(
            f"its padding of {self.padding}{more}, for a window of {self.window} and a stride of "
            f"{self.stride} on {self.size} pixels, is neither valid nor same"
        )


def _pixels_after(call: Call) -> Pixels:
    return tuple(tensors_in(call.result)[0].shape[2:])


def _axes(call: Call, window: Any, pixels: Pixels) -> list[_Axis]:
    settings = window, call["stride"] or window, call.get("dilation", 1), call["padding"]
    each = (on_axes(setting, len(pixels)) for setting in settings)
    return list(map(_Axis, pixels, *each, _pixels_after(call)))


def _labels(graph: Graph, call: Call, node: Node) -> Array:
    return arrangement.labels_channels_first(graph, node, tensors_in(call.result)[0].shape)


def _filter_settings(axes: Sequence[_Axis]) -> dict[str, Any]:
    return {
        "filter": [axis.window for axis in axes],
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
    }


def _widened(layer: nn.Filtered, idle: Sequence[tuple[int, int]]) -> nn.Filtered:
    """The layer with so many positions of variance 0 before and after its filter, on each axis."""
    if not np.any(idle):
        return layer
    shares = np.pad(np.full(layer.filter, 1 / math.prod(layer.filter)), idle)
    return replace(layer, filter=shares.shape, filter_var=shares)


def convolution(graph: Graph, call: Call) -> Array:
    """In 1 to 3 dimensions, transposed or not, and with any padding that was added before it."""
    call.require(groups=1)
    weight = call.operand("weight")
    window = tuple(weight.values.shape[2:])
    if call.within is not None and call.within.given[0].ndim == 1 + len(window):
        raise InputError(f"it needs {len(window)} pixel axes, and {len(window) - 1} reach it")
    labels, margins, padding = _unpadded(graph, call.operand("input"))
    source = arrangement.channels_first(graph, labels, len(window))
    axes = _axes(call, window, labels.shape[2:])
    terms = None
    layer: nn.Layer
    if call["transposed"]:
        if labels.shape != call.labels().shape:
            raise InputError("its input is padded")
        layer = _transposed(axes, on_axes(call["output_padding"], len(axes)))
        weight = weighted.transposed(weight)
        # Most positions of its filter meet only zeros.
        terms = source.channels * math.prod(max(axis.window // axis.stride, 1) for axis in axes)
    else:
        if padding == "circular" and any(axis.padding for axis in axes):
            raise InputError("it adds zeros around circular padding")
        axes = [
            axis._replace(padding=axis.padding + margin)
            for axis, margin in zip(axes, margins, strict=True)
        ]
        layer = _convolution(axes, padding, call)
    pixels = _pixels_after(call)
    if not source.pixels and math.prod(window) == math.prod(pixels) == 1:
        layer, pixels = nn.Dense(), ()
    weights = weighted.weights_and_biases(graph, weight, call.operand("bias"), terms)
    return _labels(graph, call, weighted.with_weights(graph, source, layer, weights, pixels=pixels))


def _unpadded(graph: Graph, operand: Operand) -> tuple[Array, list[int], str]:
    """The labels inside any padding, how much comes before them on each axis, and its kind."""
    labels = operand.labels
    if labels is None or not labels[0, 0].any():
        raise InputError("it acts on a constant, where a value of the input is expected")
    plane = labels[0, 0]
    node, start = graph.ledger.only_source(plane[plane != 0])
    as_it_is = labels, [0] * plane.ndim, "same"
    if not isinstance(node, Node) or len(node.pixels) != plane.ndim or node.pixels == plane.shape:
        return as_it_is
    corners = np.argwhere((plane != 0) & ((plane - start) // node.channels == 0))
    has_zeros = not plane.all()
    if not len(corners) or (has_zeros and on_host(operand.values)[labels == 0].any()):
        return as_it_is
    before = corners[0]
    after = np.subtract(plane.shape, node.pixels) - before
    if after.min() < 0:
        return as_it_is
    core: Any = (..., *map(slice, before, before + node.pixels))
    inside = labels[core]
    margins = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    padded = np.pad(inside, margins) if has_zeros else np.pad(inside, margins, "wrap")
    if not np.array_equal(padded, labels):
        return as_it_is
    return inside, before.tolist(), "same" if has_zeros else "circular"


def _convolution(axes: Sequence[_Axis], padding: str, call: Call) -> nn.Filtered:
    asks_for_same = call.within is not None and call.within.get("padding") == "same"
    if all(axis.is_valid for axis in axes) and not asks_for_same:
        return nn.Conv(**_filter_settings(axes), padding="valid")
    layer = nn.Conv(**_filter_settings(axes), padding=padding)
    return _widened(layer, [axis.widening() for axis in axes])


def _transposed(axes: Sequence[_Axis], output_padding: Sequence[int]) -> nn.Filtered:
    pairs = list(zip(axes, output_padding, strict=True))
    if all(
        not axis.padding and extra == max(axis.stride - axis.extent(), 0) for axis, extra in pairs
    ):
        return nn.ConvTranspose(**_filter_settings(axes), padding="valid")
    # PyTorch's filter is the mirror image of ours, so its end is our start.
    idle = [(axis.transposed_widening(extra), 0) for axis, extra in pairs]
    return _widened(nn.ConvTranspose(**_filter_settings(axes), padding="same"), idle)


def _pooled_node(graph: Graph, call: Call) -> Node:
    """The input of an operation whose name gives its pixel axes, as max_pool2d does."""
    axes = next(int(letter) for letter in call.name if letter.isdigit())
    node = arrangement.channels_first(graph, call.labels(), axes)
    if len(node.pixels) != axes:
        raise InputError(f"it needs {axes} pixel axes, and {len(node.pixels)} reach it")
    return node


def pool(graph: Graph, call: Call) -> Array:
    """A maximum or a mean over windows. With a divisor of its own, the mean is a scaled sum."""
    call.require(dilation=1)
    node = _pooled_node(graph, call)
    axes = _axes(call, call["kernel_size"], node.pixels)
    is_maximum = call.name.startswith("max")
    is_rounded_up = any(
        axis.outputs != (axis.size + 2 * axis.padding - axis.window) // axis.stride + 1
        for axis in axes
    )
    if is_rounded_up and not (is_maximum and all(axis.is_same() for axis in axes)):
        call.require(ceil_mode=False)

    strides = [axis.stride for axis in axes]
    settings: dict[str, Any] = {"window": [axis.window for axis in axes], "stride": strides}
    settings["padding"] = "valid" if all(axis.is_valid for axis in axes) else "same"
    later: list[nn.Layer] = []
    if settings["padding"] == "same" and not all(axis.is_same() for axis in axes):
        # A pool has no idle positions. But without a stride, its windows include PyTorch's.
        for axis in axes:
            every = axis._replace(stride=1, outputs=axis.size)
            if not every.is_same() or axis.outputs != math.ceil(axis.size / axis.stride):
                raise axis.refusal()
        settings["stride"] = 1
        later.append(nn.AvgPool([1] * len(axes), stride=strides))

    divisor = call.get("divisor_override")
    layer: nn.Layer
    if is_maximum:
        layer = nn.MaxPool(**settings)
    elif divisor is None:
        normalize_edges = settings["padding"] == "same" and not call["count_include_pad"]
        layer = nn.AvgPool(**settings, normalize_edges=normalize_edges)
    else:
        layer = nn.SumPool(**settings)
    pixels = _pixels_after(call)
    node = graph.after(node, layer, pixels=node.pixels if later else pixels)
    if divisor not in (None, 1):
        later.append(nn.Scale(1 / divisor))
    return _labels(graph, call, graph.after(node, *later, pixels=pixels))


def adaptive_pool(graph: Graph, call: Call) -> Array:
    """A mean or a maximum over windows, which must all have one size."""
    node = _pooled_node(graph, call)
    pixels = _pixels_after(call)
    window, left_over = np.divmod(node.pixels, pixels)
    if left_over.any():
        raise InputError(f"its output size does not divide its {by(node.pixels)} input")
    kind = nn.MaxPool if "max" in call.name else nn.AvgPool
    return _labels(graph, call, graph.after(node, kind(window.tolist()), pixels=pixels))


def reduction(graph: Graph, call: Call) -> Array:
    """`mean`, `sum`, `amax` or `max`, over whole pixel axes."""
    if "other" in call.arguments:
        raise InputError("no layer takes the larger of two values")
    (node,), within = arrangement.aligned(graph, [call.labels()])
    dims = on_axes(call.get("dim") if call.get("dim") is not None else (), 1) or range(within.ndim)
    rows = np.moveaxis(within, dims, range(-len(dims), 0))
    rows = rows.reshape(math.prod(rows.shape[: -len(dims)]), -1)
    inputs, *coordinates, channels = np.unravel_index(rows, graph.labels(node).shape)
    for name, index in ("the inputs of a batch", inputs), ("channels", channels):
        if (index != index[:, :1]).any():
            raise InputError(f"it is over {name}, and is read only over pixels")
    is_reduced = [(index != index[:, :1]).any() for index in coordinates]
    window = np.where(is_reduced, node.pixels, 1).astype(int).tolist()
    if rows.shape[1] != math.prod(window):
        raise InputError("it is over a part of a pixel axis. Use a pooling layer")

    shape = tensors_in(call.result)[0].shape
    kind = {"mean": nn.AvgPool, "sum": nn.SumPool}.get(call.name, nn.MaxPool)
    if rows.shape[1] == node.area > 1 and len(shape) <= 2 and kind is not nn.MaxPool:
        readout = nn.GlobalAvgPool() if kind is nn.AvgPool else nn.GlobalSumPool()
        node = graph.after(node, readout, pixels=())
        return np.reshape(graph.labels(node)[inputs[:, 0], channels[:, 0]], shape)
    if rows.shape[1] > 1:
        pixels = tuple(np.floor_divide(node.pixels, window).tolist())
        node = graph.after(node, kind(window), pixels=pixels)
    left = (index[:, 0] // size for index, size in zip(coordinates, window, strict=True))
    return np.reshape(graph.labels(node)[(inputs[:, 0], *left, channels[:, 0])], shape)


def upsampling(graph: Graph, call: Call) -> Array:
    """Nearest or linear, if at these sizes it takes each pixel from where `Resize` does."""
    node = _pooled_node(graph, call)
    pixels = _pixels_after(call)
    layer = nn.Resize(pixels, "nearest" if "nearest" in call.name else "linear")

    def theirs(image: Any) -> Any:
        return call.function(image, *call.given[1:], **call.keywords)

    # An image whose channels are its own coordinates shows where each new pixel is taken from.
    coordinates = torch.tensor(np.indices(node.pixels), dtype=torch.float64)[None]
    ours = resized(coordinates.movedim(1, -1), layer).movedim(-1, 1)
    agrees = theirs(coordinates).allclose(ours, rtol=1e-12, atol=1e-12)
    if layer.method == "nearest":  # how it rounds a tie depends on the dtype
        agrees = agrees and theirs(coordinates.float()).equal(ours.float())
    if not agrees:
        raise InputError(
            f"from {by(node.pixels)} pixels to {by(pixels)}, it does not sample at the centres of "
            "the new pixels, as resize does. Use a whole scale_factor, without align_corners"
        )
    return _labels(graph, call, graph.after(node, layer, pixels=pixels))

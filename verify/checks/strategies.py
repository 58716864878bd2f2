"""Hypothesis strategies: random architectures, and inputs that fit them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of, shown, whole_number

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "the strategies need Hypothesis. In the widelimit checkout run: pip install '.[test]'"
    ) from error

READOUTS = ("flatten", "global_avg_pool", "pixel", "project")
EXTRAS = ("avg_pool", "residual", "layer_norm", "dropout")
PADDINGS = ("same", "valid", "circular")
KINDS = ("conv", "conv", "local", "dense")
_Pixels = tuple[int, ...]
_LONGEST = (0, 9, 5, 3)  # side, by the number of pixel axes

generators = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def scales(draw: st.DrawFn, biases: bool = True) -> dict[str, Any]:
    bias_var = draw(st.sampled_from([0, 0.01, 0.5])) if biases else 0
    return {"weight_var": draw(st.floats(0.5, 2.5)), "bias_var": bias_var}


@st.composite
def _windows(
    draw: st.DrawFn,
    pixels: _Pixels,
    paddings: Sequence[str],
    largest_stride: int,
    dilate: bool = False,
) -> tuple[list[int], dict[str, Any], _Pixels]:
    """Sizes, the other arguments of a window that fits `pixels`, and the pixels that come out."""
    padding = draw(st.sampled_from(paddings))
    sizes, strides, holes, after = [], [], [], []
    for n in pixels:
        holes.append(draw(st.sampled_from([1, 1, 2, 3])) if dilate else 1)
        sizes.append(
            draw(st.integers(1, min((n - 1) // holes[-1] + 1, 3) if padding == "valid" else 4))
        )
        strides.append(draw(st.integers(1, largest_stride)))
        starts = n - (sizes[-1] - 1) * holes[-1] if padding == "valid" else n
        after.append(len(range(0, starts, strides[-1])))
    keys = {"stride": strides, "padding": padding} | ({"dilation": holes} if dilate else {})
    return sizes, keys, tuple(after)


@st.composite
def inputs(draw: st.DrawFn, pixels: Sequence[int] = (), channels: int | None = None) -> Array:
    """Two to four inputs, (count, *pixels, channels). Some are equal, opposite, blank or sparse."""
    generator, count = draw(generators), draw(st.integers(2, 4))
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
            x[1:] *= x[1:] > 0.5
    return x


@st.composite
def networks_with_inputs(
    draw: st.DrawFn, /, *, axes: Sequence[int] = (0, 1, 1, 2, 2, 3), **options: Any
) -> tuple[Network, Array]:
    """A network and small inputs with one of these numbers of pixel `axes`. See `networks`."""
    count = whole_number("axes", draw(st.sampled_from(axes)), least=0, most=len(_LONGEST) - 1)
    pixels = tuple(draw(st.integers(1, _LONGEST[count])) for _ in range(count))
    x = draw(inputs(pixels))
    return draw(networks(pixels, **options)), x


def _checked(pixels: Sequence[int]) -> _Pixels:
    if not isinstance(pixels, Sequence):
        raise InputError(f"pixels must be a size for each axis, as in (8, 8); got {shown(pixels)}")
    return tuple(whole_number("pixels", size) for size in pixels)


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
    """Up to four hidden layers that fit inputs with these `pixels`, and a final dense layer.

    `kinds` are of the layers with weights. `extras` may name "avg_pool", "residual", "layer_norm"
    and "dropout".
    """
    readouts = [one_of("readout", name, READOUTS) for name in readouts]
    kinds = [one_of("kind", name, KINDS[1:]) for name in kinds]
    extras = [one_of("extra", name, EXTRAS) for name in extras]
    pixels = _checked(pixels)
    layers: list[nn.Layer] = []

    def activation() -> nn.Activation:
        return nn.Activation(draw(st.sampled_from(activations)))

    def wanted(extra: str) -> bool:
        return extra in extras and draw(st.integers(0, 3)) == 3

    def affine(
        pixels: _Pixels, paddings: Sequence[str], largest_stride: int
    ) -> tuple[nn.Layer, _Pixels]:
        kind, keys = draw(st.sampled_from(kinds)) if pixels else "dense", draw(scales(biases))
        if kind == "dense":
            return nn.Dense(**keys), pixels
        sizes, window, pixels = draw(_windows(pixels, paddings, largest_stride, dilate=True))
        if draw(st.booleans()):
            shares = draw(generators).uniform(0.1, 1, sizes)
            keys["filter_var"] = shares / shares.sum()
        return (nn.Conv if kind == "conv" else nn.Local)(sizes, **window, **keys), pixels

    def residual(pixels: _Pixels, depth: int = 0) -> nn.Residual:
        keeping = [padding for padding in paddings if padding != "valid"] or ["same"]
        branch = [activation(), affine(pixels, keeping, 1)[0]]
        if depth == 0 and wanted("residual"):
            branch.append(residual(pixels, 1))
        shortcut = [affine(pixels, keeping, 1)[0]] if draw(st.booleans()) else []
        if pixels and wanted("avg_pool"):
            shortcut.append(nn.AvgPool([2] * len(pixels), stride=1, padding=keeping[0]))
        return nn.Residual(*branch, shortcut=shortcut)

    def block(pixels: _Pixels) -> _Pixels:
        layer, pixels = affine(pixels, paddings, largest_stride)
        layers.append(layer)
        if wanted("residual"):
            layers.append(residual(pixels))
        if wanted("layer_norm"):
            layers.append(nn.LayerNorm())
        if draw(st.integers(0, 4)) < 4:
            layers.append(activation())
        if wanted("dropout"):
            layers.append(nn.Dropout(draw(st.sampled_from([0.1, 0.5]))))
        if pixels and wanted("avg_pool"):
            sizes, window, pixels = draw(_windows(pixels, paddings, largest_stride))
            layers.append(nn.AvgPool(sizes, **window))
        return pixels

    for _ in range(draw(st.integers(1, 3))):
        pixels = block(pixels)

    match draw(st.sampled_from(readouts)) if pixels else None:
        case "flatten":
            layers.append(nn.Flatten())
        case "global_avg_pool":
            layers.append(nn.GlobalAvgPool())
        case "pixel":
            layers.append(nn.Pixel([draw(st.integers(0, n - 1)) for n in pixels]))
        case "project":
            layers.append(nn.Project(draw(generators).uniform(-0.3, 1, pixels)))
    if draw(st.booleans()):
        block(())
    return Network(*layers, nn.Dense(**draw(scales(biases))))

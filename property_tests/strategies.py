"""Random architectures, with inputs that fit them."""

import numpy as np
from hypothesis import strategies as st

import widelimit as wl

READOUTS = ("flatten", "global_avg_pool", "pixel", "project")
EXTRAS = ("avg_pool", "residual", "layer_norm", "dropout")
PADDINGS = ("same", "valid", "circular")

generators = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def scales(draw, biases=True):
    bias_var = draw(st.sampled_from([0, 0.01, 0.5])) if biases else 0
    return {"weight_var": draw(st.floats(0.5, 2.5)), "bias_var": bias_var}


@st.composite
def windows(draw, pixels, paddings, largest_stride, dilate=False):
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
def inputs(draw, pixels):
    x = draw(generators).normal(size=(draw(st.integers(2, 4)), *pixels, draw(st.integers(1, 3))))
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
def problems(
    draw,
    activations=("relu", "erf"),
    readouts=READOUTS,
    paddings=PADDINGS,
    kinds=("conv", "conv", "local", "dense"),
    axes=(0, 1, 1, 2, 2, 3),
    largest_stride=3,
    biases=True,
    extras=(),
):
    """A network and its inputs."""
    count = draw(st.sampled_from(axes))
    pixels = tuple(draw(st.integers(1, (0, 9, 5, 3)[count])) for _ in range(count))
    x, layers = draw(inputs(pixels)), []

    def activation():
        return wl.Activation(draw(st.sampled_from(activations)))

    def wanted(extra):
        return extra in extras and draw(st.integers(0, 3)) == 3

    def affine(pixels, paddings, largest_stride):
        kind, keys = draw(st.sampled_from(kinds)) if pixels else "dense", draw(scales(biases))
        if kind == "dense":
            return wl.Dense(**keys), pixels
        sizes, window, pixels = draw(windows(pixels, paddings, largest_stride, dilate=True))
        if draw(st.booleans()):
            shares = draw(generators).uniform(0.1, 1, sizes)
            keys["filter_var"] = shares / shares.sum()
        return (wl.Conv if kind == "conv" else wl.Local)(sizes, **window, **keys), pixels

    def residual(pixels, depth=0):
        keeping = [padding for padding in paddings if padding != "valid"]
        branch = [activation(), affine(pixels, keeping, 1)[0]]
        if depth == 0 and wanted("residual"):
            branch.append(residual(pixels, 1))
        shortcut = [affine(pixels, keeping, 1)[0]] if draw(st.booleans()) else []
        if pixels and wanted("avg_pool"):
            shortcut.append(wl.AvgPool([2] * len(pixels), stride=1, padding=keeping[0]))
        return wl.Residual(*branch, shortcut=shortcut)

    def block(pixels):
        layer, pixels = affine(pixels, paddings, largest_stride)
        layers.append(layer)
        if wanted("residual"):
            layers.append(residual(pixels))
        if wanted("layer_norm"):
            layers.append(wl.LayerNorm())
        if draw(st.integers(0, 4)) < 4:
            layers.append(activation())
        if wanted("dropout"):
            layers.append(wl.Dropout(draw(st.sampled_from([0.1, 0.5]))))
        if pixels and wanted("avg_pool"):
            sizes, window, pixels = draw(windows(pixels, paddings, largest_stride))
            layers.append(wl.AvgPool(sizes, **window))
        return pixels

    for _ in range(draw(st.integers(1, 3))):
        pixels = block(pixels)

    match draw(st.sampled_from(readouts)) if pixels else None:
        case "flatten":
            layers.append(wl.Flatten())
        case "global_avg_pool":
            layers.append(wl.GlobalAvgPool())
        case "pixel":
            layers.append(wl.Pixel([draw(st.integers(0, n - 1)) for n in pixels]))
        case "project":
            layers.append(wl.Project(draw(generators).uniform(-0.3, 1, pixels)))
    if draw(st.booleans()):
        block(())
    return wl.Network(*layers, wl.Dense(**draw(scales(biases)))), x

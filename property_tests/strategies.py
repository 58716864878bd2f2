"""Random architectures, with inputs that fit them."""

import numpy as np
from hypothesis import strategies as st

import widelimit as wl

READOUTS = ("flatten", "global_avg_pool", "pixel", "project")
PADDINGS = ("same", "valid", "circular")

generators = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def scales(draw, biases=True):
    bias_var = draw(st.sampled_from([0, 0.01, 0.5])) if biases else 0
    return {"weight_var": draw(st.floats(0.5, 2.5)), "bias_var": bias_var}


@st.composite
def windows(draw, pixels, paddings, largest_stride):
    """Sizes, strides and a padding that fit `pixels`, and the pixels that come out."""
    padding = draw(st.sampled_from(paddings))
    sizes = [draw(st.integers(1, min(n, 3) if padding == "valid" else 4)) for n in pixels]
    strides = [draw(st.integers(1, largest_stride)) for _ in pixels]
    starts = [n - k + 1 if padding == "valid" else n for n, k in zip(pixels, sizes, strict=True)]
    after = tuple(len(range(0, n, s)) for n, s in zip(starts, strides, strict=True))
    return sizes, {"stride": strides, "padding": padding}, after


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
):
    """A network and its inputs."""
    count = draw(st.sampled_from(axes))
    pixels = tuple(draw(st.integers(1, (0, 9, 5, 3)[count])) for _ in range(count))
    x, layers = draw(inputs(pixels)), []

    def activate():
        layers.append(wl.Activation(draw(st.sampled_from(activations))))

    for _ in range(draw(st.integers(1, 3))):
        kind, keys = draw(st.sampled_from(kinds)) if pixels else "dense", draw(scales(biases))
        if kind == "dense":
            layers.append(wl.Dense(**keys))
        else:
            sizes, window, pixels = draw(windows(pixels, paddings, largest_stride))
            if draw(st.booleans()):
                shares = draw(generators).uniform(0.1, 1, sizes)
                keys["filter_var"] = shares / shares.sum()
            layers.append((wl.Conv if kind == "conv" else wl.Local)(sizes, **window, **keys))
        if draw(st.integers(0, 4)) < 4:
            activate()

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
        layers.append(wl.Dense(**draw(scales(biases))))
        activate()
    return wl.Network(*layers, wl.Dense(**draw(scales(biases)))), x

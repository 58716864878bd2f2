"""Small networks that use every layer and option, each with its inputs."""

import numpy as np

import widelimit as wl


def inputs(*shape):
    return np.random.default_rng(shape).standard_normal(shape) + 0.3


def conv(size, kind=wl.Conv, **options):
    return kind(size, weight_var=1.7, bias_var=0.2, **options)


def hidden(activation, depth=2):
    return wl.Network(wl.Repeat(depth, DENSE, wl.Activation(activation)), DENSE)


DENSE, RELU, ERF = wl.Dense(weight_var=1.5, bias_var=0.3), *map(wl.Activation, ("relu", "erf"))
FLAT, POOLED = (wl.Flatten(), DENSE), (wl.GlobalAvgPool(), DENSE)
VECTORS, SIGNALS, IMAGES = inputs(4, 3), inputs(3, 7, 2), inputs(3, 5, 4, 2)

_LAYERS = {
    "dense": (VECTORS, DENSE, RELU, DENSE, ERF, DENSE),
    "flatten": (IMAGES, conv((3, 2)), RELU, conv((2, 3), padding="valid"), RELU, *FLAT),
    "global pooling": (IMAGES, conv((3, 2)), RELU, conv((3, 2), padding="circular"), *POOLED),
    "stride": (SIGNALS, conv([3], stride=2), RELU, conv([3], dilation=2), RELU, *POOLED),
    "filter_var": (SIGNALS, conv([3], filter_var=[0.5, 0.2, 0.3]), RELU, wl.Pixel([1]), DENSE),
    "local": (SIGNALS, conv([3]), RELU, conv([3], wl.Local), RELU, *POOLED),
    "project": (SIGNALS, conv([3]), RELU, wl.Project(np.linspace(-0.5, 1, 7).tolist()), DENSE),
    "average pooling": (IMAGES, conv((3, 2)), RELU, wl.AvgPool((2, 2)), DENSE, RELU, *FLAT),
    "overlapping pooling": (
        *(SIGNALS, conv([3]), RELU, wl.AvgPool([3], stride=2, padding="same")),
        *(conv([3]), *POOLED),
    ),
    "layer norm": (SIGNALS, conv([3]), wl.LayerNorm(), RELU, *POOLED),
    "dropout": (SIGNALS, conv([3]), RELU, wl.Dropout(0.3), conv([3]), RELU, *FLAT),
    "residual": (
        *(SIGNALS, conv([3]), wl.Residual(RELU, conv([3]))),
        *(wl.Residual(RELU, conv([3], stride=2), shortcut=[conv([1], stride=2)]), RELU, *POOLED),
    ),
    "no last layer": (VECTORS, DENSE, RELU),
}
MODELS = {name: (wl.Network(*layers), x) for name, (x, *layers) in _LAYERS.items()}

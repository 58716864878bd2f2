"""Each layer's finite meaning, against values worked out by hand."""

import itertools

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.networks.steps import MEANINGS

from helpers import assert_close, normal, z_limit

RELU = wl.Activation("relu")


def through(layers, image, normals=()):
    """What the layers make of one image of one channel, at width 1."""
    x = np.array(image, float)[None, ..., None]
    network = FiniteNetwork(wl.Network(*layers, wl.KeepPixels()), x.shape[1:], width=1)
    assert network.normals == len(normals)
    outputs = network.forward(x, np.array([normals], float)).outputs
    return outputs.reshape(*network.output_pixels, -1).squeeze()


def test_every_layer_has_a_finite_meaning():
    without = {kind for kind in LAYER_TYPES.values() if not issubclass(kind, tuple(MEANINGS))}
    assert without == {wl.Repeat}  # it is written out


@pytest.mark.parametrize(
    ("layer", "image", "expected"),
    [
        (wl.Scale(-2), [1, 2], [-2, -4]),
        (wl.Sum([], [], wl.Scale(3)), [1, 2], [5, 10]),
        (wl.Concat([], wl.Scale(3)), [1, 2], [[1, 3], [2, 6]]),
        (wl.SumPool([2], padding="same"), [1, 2, 4], [3, 4]),
        (wl.AvgPool([3], stride=1, padding="same"), [3, 6, 12], [3, 7, 6]),
        (wl.AvgPool([3], stride=1, padding="same", normalize_edges=True), [3, 6, 12], [4.5, 7, 9]),
        (wl.Resize([5]), [1, 2], [1, 1, 2, 2, 2]),
        (wl.Resize([2]), [1, 2, 3, 4], [2, 4]),
        (wl.Resize([4], "linear"), [0, 8], [0, 2, 6, 8]),
        (wl.Resize([2], "linear"), [0, 4, 12], [1, 10]),
        (wl.Resize([3, 1], "linear"), [[0, 2], [4, 10]], [1, 4, 7]),
    ],
)
def test_layers_without_weights(layer, image, expected):
    assert_close(through([layer], image), expected, 1e-15)


def test_a_product_and_a_layer_norm_over_everything():
    product = wl.Product([], RELU, wl.Dense())
    assert_close(through([wl.Dense(), product], [-1, 2], [1, 0, 5, 0]), [0, 40], 1e-15)
    assert_close(through([wl.Dense(), wl.LayerNorm("all")], [1, 5], [1, 0]), [-1, 1], 1e-15)


def test_readouts_inside_the_branches():
    net = wl.Network(wl.Concat(wl.GlobalSumPool(), wl.GlobalAvgPool(), wl.Pixel([1])))
    outputs = wl.sample(net, [[[1.0], [2.0], [6.0]]], width=1, draws=1, seed=0)
    assert_close(outputs.ravel(), [9, 3, 2], 1e-15)


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ("valid", [100, 10, 201, 20, 2]),
        ("same", [100, 10, 201, 20]),
        ("circular", [102, 10, 201, 20]),
    ],
)
def test_a_transposed_convolution(padding, expected):
    layer = wl.ConvTranspose([3], stride=2, padding=padding, weight_var=3)
    assert_close(through([layer], [1, 2], [1, 10, 100, 0]), expected, 1e-15)


@pytest.mark.parametrize(("size", "stride", "dilation"), [*itertools.product([1, 2, 5], repeat=3)])
def test_a_transposed_convolution_scatters_each_pixel(size, stride, dilation):
    image, weights = [2.0, 3.0], normal(size)
    span, pixels = (size - 1) * dilation + 1, 2 * stride
    overhang = max(span - stride, 0)
    valid = np.zeros(pixels + overhang)
    for (at, value), (position, weight) in itertools.product(enumerate(image), enumerate(weights)):
        valid[at * stride + span - 1 - position * dilation] += value * weight
    folded = np.bincount((np.arange(len(valid)) - overhang // 2) % pixels, valid)
    cut = max((span - stride) // 2, 0)
    for padding, expected in ("valid", valid), ("circular", folded), ("same", valid[cut:][:pixels]):
        keys = {"stride": stride, "dilation": dilation, "padding": padding, "weight_var": size}
        found = through([wl.ConvTranspose([size], **keys)], image, [*weights, 0])
        assert_close(found, expected, 1e-14)


def test_a_post_activation_resnet():
    """z = relu(u) + v, for u ~ N(0, 1) and v ~ N(0, 1/2), and then relu(z).

    Where u < 0, E relu(v)^2 is 1/4. The rest is E[(u + v)^2; u > 0, u + v > 0].
    """
    net = wl.Network(wl.Dense(), RELU, wl.Residual(wl.Dense()), RELU, wl.Dense())
    angle = np.arccos(np.sqrt(2 / 3))  # between u and u + v
    expected = 1 / 8 + 1.5 * (np.pi - angle + np.sin(angle) * np.cos(angle)) / (2 * np.pi)
    found = wl.monte_carlo(net, [[1.0]], width=32, draws=8000, seed=0, remove_bias="extrapolation")
    assert abs(found.mean - expected) < z_limit(1) * found.stderr < 0.05 * expected


def test_activations_after_an_activation_and_after_dropout():
    # Dropout leaves 2 u half the time, and E relu(2 u)^2 = 2. Then |.| changes nothing.
    net = wl.Network(wl.Dense(), wl.Dropout(0.5), RELU, wl.Activation("abs"))
    found = wl.monte_carlo(net, [[1.0]], width=256, draws=1000, seed=0)
    assert abs(found.mean - 1) < z_limit(1) * found.stderr < 0.05

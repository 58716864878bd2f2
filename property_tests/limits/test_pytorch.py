"""Networks as PyTorch modules, and modules as networks."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import widelimit as wl
from widelimit.kernels.model.functions.activations import ACTIVATIONS, on_arrays
from widelimit.limits.pytorch.layers.pointwise import NATIVE_ACTIVATIONS
from widelimit.torch import from_module, to_module

from helpers import POOLING, assert_close, cnn, fcn, normal

SCALES = {"weight_var": 1.5, "bias_var": 0.3}
RELU, READOUT = wl.Activation("relu"), wl.Dense(**SCALES)


def line(*steps):
    return wl.Network(*steps, RELU, wl.Flatten(), READOUT)


def outputs_of(module, x):
    return module(torch.tensor(x)).detach().numpy()


def assert_is_the_sampled_network(net, x, width=5):
    module = to_module(net, x.shape[1:], width=width, outputs=2, seed=3, dtype=torch.float64)
    expected = wl.sample(net, x, width=width, draws=1, outputs=2, seed=3)[0]
    assert_close(outputs_of(module, x), expected, 1e-12)
    return module


@pytest.mark.parametrize(
    ("net", "pixels"),
    [
        (fcn(depth=2, **SCALES), ()),
        (cnn(padding="valid", **SCALES), (6, 5)),
        (cnn(padding="circular", stride=2, dilation=(1, 2), **SCALES), (6, 5)),
        (cnn(readout=wl.Pixel([1, 2]), stride=(2, 1)), (6, 5)),
        (cnn(readout=wl.Project(normal(3, 4))), (3, 4)),
        (wl.Network(*POOLING.layers, READOUT), (4, 4)),
        (line(wl.Conv([2], filter_var=[0.9, 0.1], **SCALES)), (5,)),
        (line(wl.Conv([2, 2, 2], **SCALES)), (3, 2, 3)),
        (line(wl.Conv([2, 1, 2, 2], **SCALES)), (2, 2, 3, 2)),
        (line(wl.Local([3, 2], stride=2, **SCALES)), (5, 4)),
        (line(wl.Dense(**SCALES), wl.LayerNorm()), (3,)),
        (line(wl.Conv([3]), wl.Residual(RELU, wl.Conv([2], **SCALES))), (5,)),
        (line(wl.Conv([3]), RELU, wl.MaxPool([3], stride=2, padding="same"), wl.Dense()), (6,)),
        (line(wl.Conv([3]), wl.AvgPool([3], stride=2, padding="same")), (6,)),
    ],
)
def test_a_module_is_the_first_network_that_its_seed_samples(net, pixels):
    assert_is_the_sampled_network(net, normal(3, *pixels, 2))


@pytest.mark.parametrize(
    "name", [*ACTIVATIONS, "sqrt(x) if x > 0 else exp(x) - 1", "Min(x, 1)*cos(x) + 2"]
)
def test_every_activation_has_its_values_and_finite_gradients(name):
    x = normal(4, 3)
    module = assert_is_the_sampled_network(fcn(name, bias_var=0.1), x, width=[7])
    module(torch.tensor(x)).sum().backward()
    assert all(p.grad is None or p.grad.isfinite().all() for p in module.parameters())


def test_dropout_acts_in_training_and_leaves_later_weights_as_sampled():
    def net(rate):
        return wl.Network(wl.Dense(), RELU, wl.Dropout(rate), READOUT)

    x, module = normal(3, 2), to_module(net(0.5), [2], width=64, seed=3, dtype=torch.float64)
    assert not np.array_equal(outputs_of(module, x), outputs_of(module, x))
    expected = wl.sample(net(1e-12), x, width=64, draws=1, seed=3)[0]
    assert_close(outputs_of(module.eval(), x), expected, 1e-10)


def test_a_module_trains_and_its_state_can_be_saved():
    torch.manual_seed(0)
    net, x = cnn(), torch.randn(8, 4, 4, 1)
    module, other = (to_module(net, (4, 4, 1), width=16) for _ in range(2))
    assert not module(x).equal(other(x))
    adam, y = torch.optim.Adam(module.parameters(), 1e-2), torch.randn(8, 1)
    before = nn.functional.mse_loss(module(x), y)
    for _ in range(50):
        adam.zero_grad()
        nn.functional.mse_loss(module(x), y).backward()
        adam.step()
    assert nn.functional.mse_loss(module(x), y) < before / 10
    other.load_state_dict(module.state_dict())
    assert module(x).equal(other(x))
    assert from_module(module, (4, 4, 1)) == net


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"width": 0}, "width"),
        ({"width": 10**7}, "smaller width"),
        ({"width": 4, "dtype": "float32"}, "torch.float32"),
        ({"width": 4, "seed": -1}, "seed"),
        ({"width": 4, "parameterization": "mup"}, "ntk, standard"),
    ],
)
def test_bad_settings_are_named(keys, message):
    with pytest.raises(wl.InputError, match=message):
        to_module(cnn(), (4, 4, 1), **keys)


def test_a_batch_with_channels_first_is_refused():
    with pytest.raises(wl.InputError, match="movedim"):
        to_module(cnn(), (4, 4, 1), width=2)(torch.ones(2, 1, 4, 4))


def test_a_sequential_is_read_with_the_variances_that_it_has():
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        nn.Conv2d(6, 4, (1, 2), bias=False),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(1),
        nn.Identity(),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    for number, parameter in enumerate(model.parameters(), 1):
        nn.init.constant_(parameter, -number)
    with pytest.warns(wl.AccuracyWarning, match="have a mean"):
        net = from_module(model, (8, 8, 2))
    assert net == wl.Network(
        wl.Conv((3, 3), stride=(1, 1), dilation=(1, 1), weight_var=18, bias_var=4),
        RELU,
        wl.MaxPool((2, 2), stride=(2, 2)),
        wl.Conv((1, 2), stride=(1, 1), dilation=(1, 1), padding="valid", weight_var=9 * 12),
        wl.Activation("tanh"),
        wl.GlobalAvgPool(),
        wl.Dense(weight_var=16 * 4, bias_var=25),
    )


@given(
    size=st.integers(5, 12),
    window=st.integers(1, 5),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    padding=st.sampled_from(["half", "half", 0, 1]),
    mode=st.sampled_from(["zeros", "circular"]),
)
def test_a_convolution_that_is_read_sees_the_pixels_that_pytorch_does(
    size, window, stride, dilation, padding, mode
):
    """One linear layer's kernel is a sum over the filter's positions, which PyTorch can do."""
    usual = padding == 0 or (padding == "half" and window % 2)
    padding = dilation * (window // 2) if padding == "half" else padding
    assume((window - 1) * dilation < size)
    conv = nn.Conv1d(1, window, window, stride, padding, dilation, bias=False, padding_mode=mode)
    conv.weight.data = torch.eye(window, dtype=torch.float64)[:, None]
    x, model = normal(3, size, 1), nn.Sequential(conv, nn.Flatten())
    features = outputs_of(model, x.swapaxes(1, 2))
    try:
        net = from_module(model, (size, 1))
    except wl.InputError as error:
        assert not usual, error  # noqa: PT017
        return
    assert_close(wl.nngp(net, x, backend="numpy"), features @ features.T / features.shape[1], 1e-12)


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 1, 1),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d((2, 3), 1),
        nn.MaxPool2d(3, 3, 1),
        nn.AvgPool2d(3, 3, 1),
        nn.AvgPool2d(3, 3, 1, count_include_pad=False),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.AdaptiveMaxPool2d((3, 1)),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=1),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False, divisor_override=-5),
        nn.Upsample(scale_factor=(2, 3)),
        nn.Upsample((4, 11), mode="nearest-exact"),
        nn.Upsample((20, 3), mode="bilinear"),
        nn.UpsamplingNearest2d(scale_factor=2),
    ],
    ids=str,
)
def test_a_pooling_layer_that_is_read_gives_the_same_values(pool):
    x = normal(2, 9, 7, 1)
    model = nn.Sequential(nn.Conv2d(1, 1, 1), pool, nn.Flatten(), nn.Identity())
    *pooling, readout = from_module(model, x.shape[1:]).layers[1:]
    assert readout == wl.Flatten()
    ours = to_module(wl.Network(*pooling, wl.KeepPixels()), x.shape[1:], width=1)
    assert_close(outputs_of(ours, x), outputs_of(pool, x[:, None, ..., 0])[:, 0, ..., None], 1e-12)


@pytest.mark.parametrize(
    "module",
    [
        *(kind() for kind in NATIVE_ACTIVATIONS.values()),
        nn.LeakyReLU(0.3),
        nn.GELU("tanh"),
        nn.ELU(0.5),
        nn.Softplus(2),
        nn.Hardtanh(-2, 0.5),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.CELU(0.5),
        nn.LogSigmoid(),
        nn.Threshold(0.3, -1),
    ],
    ids=str,
)
def test_an_activation_that_is_read_gives_the_same_values(module):
    layer = from_module(nn.Sequential(nn.Linear(1, 1), module), [1]).layers[1]
    x = np.linspace(-8, 8, 64)
    assert_close(on_arrays(layer.function)(x), outputs_of(module, x), 1e-7)


SHARED = nn.Conv1d(2, 2, 1)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.InstanceNorm1d(2), r"module 1 \(InstanceNorm1d\).*instance_norm.*torch.monte_carlo"),
        (nn.Sequential(nn.ReLU(), nn.Softmax(1)), r"module 1.1 \(Softmax\)"),
        (SHARED, "has the weights of layer 1"),
        (nn.Conv1d(2, 2, 1, groups=2), "groups is 2"),
        (nn.Conv1d(3, 2, 1), r"module 1 \(Conv1d\): it fails on a batch of shape \(2, 2, 6\)"),
        (nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), "reflect"),
        (nn.Conv1d(2, 2, 3, padding=2), "neither valid nor same"),
        (nn.Conv1d(2, 2, 7), "module 1 .*fails on a batch"),
        (nn.Conv2d(2, 2, 1), "needs 2 pixel axes"),
        (nn.Linear(6, 2), "Flatten before it"),
        (nn.AvgPool1d(4, ceil_mode=True), "ceil_mode"),
        (nn.AdaptiveAvgPool1d(4), "does not divide"),
        (nn.LazyConv1d(2, 1), "LazyConv1d"),
        (nn.ConvTranspose1d(2, 2, 3, 2, padding=1), "output_padding of 0.*neither valid nor same"),
        (nn.ConvTranspose1d(3, 2, 2), "module 1 .*fails on a batch"),
        (nn.Upsample(4), "from 6 pixels to 4, it does not sample at the centres"),
        (nn.Upsample(scale_factor=1.3, mode="linear"), "does not sample at the centres"),
        (nn.Upsample(12, mode="linear", align_corners=True), "without align_corners"),
        (nn.Upsample(12, mode="area"), "module 1 .*does not divide"),
        (nn.Upsample(12, mode="bilinear"), "module 1 .*fails on a batch"),
        (nn.GroupNorm(2, 2), "num_groups is 2"),
        (nn.LayerNorm(6), "normalises 6 units"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(module, message):
    with pytest.raises(wl.InputError, match=message):
        from_module(nn.Sequential(SHARED, module, nn.Flatten()), (6, 2))

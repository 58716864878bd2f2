"""Reading a module drops no setting in silence, and knows when its units are not Gaussian."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch import nn
from torch.nn.utils import parametrizations, prune

import widelimit as wl
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.limits.pytorch import factory
from widelimit.torch import from_module, to_module

from helpers import assert_close, fcn, normal

pytestmark = pytest.mark.filterwarnings("error::widelimit.AccuracyWarning")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def gaussian(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=layer.weight[0].numel() ** -0.5)
    return layer


def model_of(fan_in=2, width=1000, middle=None):
    first = gaussian(nn.Linear(fan_in, width))
    return nn.Sequential(first, middle or nn.Tanh(), nn.Linear(width, 1))


@pytest.mark.parametrize(
    "module",
    [
        nn.Softplus(threshold=0),
        nn.Softplus(3, 2),
        nn.Softplus(-0.5, -1),
        nn.Hardtanh(0.5, math.inf),
        nn.Hardtanh(-math.inf, 2),
        nn.ELU(-2),
        nn.LeakyReLU(-3),
    ],
    ids=str,
)
def test_an_activations_settings_are_read(module):
    layer = from_module(model_of(middle=module), [2]).layers[1]
    x = np.linspace(-8, 8, 64)
    assert_close(on_arrays(layer.function)(x), module(torch.tensor(x)).numpy(), 1e-12)


def test_a_softplus_with_a_threshold_has_its_own_kernel():
    layer = from_module(model_of(middle=nn.Softplus(threshold=0)), [2]).layers[1]
    below, _ = integrate.quad(lambda z: np.logaddexp(0, z) ** 2 * stats.norm.pdf(z), -np.inf, 0)
    kernel = wl.nngp(wl.Network(wl.Dense(), layer, wl.Dense()), [[1.0]], backend="numpy")
    assert kernel.item() == pytest.approx(below + 0.5, rel=1e-6)
    assert kernel.item() == pytest.approx(0.5967, abs=1e-4)


def test_a_layer_norms_eps_is_warned_of():
    assert wl.LayerNorm() in from_module(model_of(middle=nn.LayerNorm(1000, 0)), [2]).layers
    with pytest.warns(wl.AccuracyWarning, match=r"module 1 \(LayerNorm\): its eps of 1e-05"):
        from_module(model_of(middle=nn.LayerNorm(1000)), [2])


def test_uniform_weights_of_small_fan_in_are_warned_of():
    model = nn.Sequential(nn.Linear(1, 400_000, bias=False), nn.Tanh(), nn.Linear(400_000, 1))
    with pytest.warns(wl.AccuracyWarning, match="module 0.*not Gaussian.*fan-in of 1.*normal_"):
        from_module(model, [1])
    nn.init.normal_(model[0].weight, std=3**-0.5)  # the way on that it names
    net = wl.Network(*from_module(model, [1]).layers[:2])
    squares = model[:2](torch.tensor([[2.0]])).detach().double().square().numpy()
    limit = wl.nngp(net, [[2.0]], backend="numpy").item()
    assert limit == pytest.approx(squares.mean(), abs=5 * squares.std() / 400_000**0.5)


def three_values(weights):
    """0 and +-sqrt(3), with a Gaussian's first five moments."""
    choices = torch.tensor([0, 0, 0, 0, 3**0.5, -(3**0.5)])
    weights.copy_(choices[torch.randint(6, weights.shape)])


@pytest.mark.parametrize(
    ("fan_in", "change", "message"),
    [
        (27, lambda layer: layer.weight.uniform_(-1, 1), "weights are not Gaussian"),
        (8, lambda layer: layer.weight.sign_(), "weights are not Gaussian"),
        (3, lambda layer: three_values(layer.weight), "weights are not Gaussian"),
        (300, lambda layer: layer.weight.exponential_().sub_(1), "weights are not Gaussian"),
        (300, lambda layer: nn.init.eye_(layer.weight), "weights"),
        (300, lambda layer: layer.bias.uniform_(-2, 2), "biases are not Gaussian"),
        (300, lambda layer: layer.bias.fill_(0.1), "biases have a mean of 0.1"),
        (300, lambda layer: layer.weight.add_(0.003), "weights have a mean"),
        (300, lambda layer: layer.weight[:, 0].mul_(2), "differs between its channels"),
        (300, lambda layer: layer.weight[:100].mul_(2), "differs between its channels"),
    ],
)
def test_parameters_that_change_the_kernel_are_warned_of(fan_in, change, message):
    model = model_of(fan_in)
    with torch.no_grad():
        change(model[0])
    with pytest.warns(wl.AccuracyWarning, match=f"module 0 .*{message}"):
        from_module(model, [fan_in])


def test_a_filter_with_only_a_centre_is_warned_of():
    conv = gaussian(nn.Conv1d(200, 200, 3))
    conv.weight.data[..., ::2] = 0
    with pytest.warns(wl.AccuracyWarning, match="across its filter"):
        from_module(nn.Sequential(conv, nn.Flatten()), [5, 200])


def test_a_copied_layer_is_warned_of():
    block = nn.Sequential(nn.Linear(100, 100), nn.ReLU())
    with pytest.warns(wl.AccuracyWarning, match="module 1.0.*a copy of those of module 0.0"):
        from_module(nn.Sequential(block, copy.deepcopy(block)), [100])


def test_what_leaves_the_kernel_alone_is_not_warned_of():
    usual = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    linear = nn.Linear(2, 500), nn.Linear(500, 500), nn.ReLU()
    nn.init.orthogonal_(usual[2].weight)
    nn.init.zeros_(usual[2].bias)
    assert len(from_module(nn.Sequential(*usual), [784]).layers) == 5
    assert len(from_module(nn.Sequential(*linear), [2]).layers) == 3
    assert len(from_module(model_of(1, 100_000), [1]).layers) == 3


@pytest.mark.parametrize(
    "double",
    [
        lambda model: model[1].register_forward_hook(lambda m, x, y: 2 * y),
        lambda model: model[2].register_forward_pre_hook(lambda m, x: 2 * x[0]),
        lambda model: setattr(model[1], "forward", lambda x: 2 * x.tanh()),
    ],
)
def test_a_hook_or_a_replaced_forward_is_read(double):
    first, tanh, last = from_module(model := model_of(), [2]).layers
    double(model)
    assert from_module(model, [2]).layers == (first, tanh, wl.Scale(2), last)


def test_a_hook_that_takes_values_out_is_warned_of():
    seen = []
    (model := model_of())[1].register_forward_hook(lambda m, x, y: seen.append(y.std().item()))
    with pytest.warns(wl.AccuracyWarning, match="module 1.*forward hook"):
        assert len(from_module(model, [2]).layers) == 3


def test_pruning_is_warned_of():
    prune.random_unstructured((model := model_of())[2], "weight", 0.5)
    with pytest.warns(wl.AccuracyWarning, match="module 2.*pruning"):
        from_module(model, [2])


def test_a_hook_on_our_own_module_is_warned_of():
    module = to_module(fcn(), [2], width=4)
    hook = nn.modules.module.register_module_forward_hook(lambda m, x, y: 2 * y)
    with hook, pytest.warns(wl.AccuracyWarning, match="forward hook"):
        from_module(module, [2])


def test_our_own_modules_dropout_in_evaluation_mode_is_warned_of():
    net = wl.Network(*fcn().layers, wl.Dropout(0.5), wl.Dense())
    with pytest.warns(wl.AccuracyWarning, match="evaluation mode"):
        from_module(to_module(net, [2], width=4).eval(), [2])


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = nn.Parameter(first.weight.T)
    return nn.Sequential(first, second)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (tied, "shares its weights"),
        (lambda: parametrizations.weight_norm(nn.Linear(4, 4)), "remove_parametrizations"),
        (lambda: nn.Linear(4, 4, dtype=torch.complex64), "real floats"),
        (lambda: nn.Linear(4, 4, device="meta"), "hold no values"),
        (lambda: nn.LayerNorm([3, 4]), "module 1 .*fails on a batch"),
    ],
)
def test_what_would_be_misread_is_refused(build, message):
    with pytest.raises(wl.InputError, match=message):
        from_module(nn.Sequential(nn.Linear(2, 4), build()), [2])


def test_sizes_are_those_that_pytorch_uses():
    conv = nn.Conv2d(1, 2, 3, stride=(2,))
    conv.weight = nn.Parameter(torch.randn(2, 1, 2, 1))
    model = nn.Sequential(conv, nn.AvgPool2d((2,)), nn.Flatten(), nn.Linear(2 * 2 * 2, 1))
    assert model(torch.ones(1, 1, 8, 8)).shape == (1, 1)
    first, pool, *_ = from_module(model, [8, 8, 1]).layers
    assert (first.filter, first.stride, pool.window) == ((2, 1), (2, 2), (2, 2))


@given(
    size=st.integers(1, 5),
    window=st.integers(1, 4),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    padding=st.integers(0, 2),
    doubles=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*centred Gaussians")
def test_a_transposed_convolution_that_is_read_has_pytorchs_kernel(
    size, window, stride, dilation, padding, doubles
):
    """One linear layer's kernel is a sum over the filter's positions, which PyTorch can do."""
    extent = (window - 1) * dilation + 1
    extra = stride - extent + 2 * padding if doubles else 0  # to give size * stride pixels
    assume(0 <= extra < max(stride, dilation))
    assume((size - 1) * stride + extent + extra > 2 * padding)
    conv = nn.ConvTranspose1d(1, window, window, stride, padding, extra, 1, False, dilation)
    conv.weight.data = torch.eye(window, dtype=torch.float64)[None]
    try:
        net = from_module(nn.Sequential(conv), (size, 1))
    except wl.InputError:
        assert not doubles or (dilation > 1 and extra > 0)
        return
    assert net.layers[-1] == wl.KeepPixels()
    x = normal(3, size, 1)
    rows = conv(torch.tensor(x).mT).mT.detach().numpy().reshape(-1, window)
    assert_close(wl.nngp(net, x, backend="numpy"), rows @ rows.T / window, 1e-12)


def test_a_transposed_convolutions_fan_in_is_of_its_input_channels():
    conv = nn.ConvTranspose2d(2, 300, 4, stride=2, padding=1, bias=False)
    nn.init.normal_(conv.weight)
    layer = from_module(nn.Sequential(conv), (3, 3, 2)).layers[0]
    assert layer.weight_var == pytest.approx(2 * 16 * conv.weight.square().mean().item())
    nn.init.uniform_(conv.weight, -1, 1)
    with pytest.warns(wl.AccuracyWarning, match="fan-in of 8 is too small"):
        from_module(nn.Sequential(conv, nn.ReLU()), (3, 3, 2))


@pytest.mark.parametrize("norm", [nn.GroupNorm(1, 4, 0), nn.LayerNorm([4, 5], 0)], ids=str)
def test_a_norm_over_channels_and_pixels_is_read(norm):
    net = from_module(nn.Sequential(gaussian(nn.Conv1d(2, 4, 1)), norm), (5, 2))
    assert net.layers[1] == wl.LayerNorm(over="all")
    y = torch.randn(3, 4, 5)
    ours = to_module(net, (5, 2), width=4).layers[1]
    torch.testing.assert_close(ours(y.mT).mT, norm(y))


def test_a_sum_over_all_pixels_is_read_as_the_readout():
    model = nn.Sequential(nn.AvgPool2d(3, divisor_override=1), nn.Flatten())
    assert from_module(model, (3, 3, 2)) == wl.Network(wl.GlobalSumPool())


def test_a_layer_is_trainable_if_its_weights_require_gradients():
    model = model_of()
    model[0].requires_grad_(False)
    assert [layer.trainable for layer in from_module(model, [2]).layers[::2]] == [False, True]
    model[0].bias.requires_grad_()
    with pytest.warns(wl.AccuracyWarning, match="module 0 .*only one of its weight and bias"):
        from_module(model, [2])


def test_our_own_module_is_warned_of_once_it_is_frozen():
    module = to_module(fcn(), [2], width=4)
    module.layers[2].requires_grad_(False)
    with pytest.warns(wl.AccuracyWarning, match="requires_grad has been changed.*layers.2.weight"):
        from_module(module, [2])


class WithoutFloat64(torch.Tensor):
    """As on Apple's MPS, it must leave its device before it is made double."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keys=None):
        result = super().__torch_function__(function, types, arguments, keys)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, cls) and result.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return result


def test_a_device_without_float64():
    def moved(width):
        model = copy.deepcopy(plain)
        for layer in model[::2]:
            layer.weight = nn.Parameter(layer.weight.detach().as_subclass(WithoutFloat64))
        return model

    plain = model_of()
    assert from_module(moved(0), [2]) == from_module(plain, [2])
    here, there = (factory.Models(f, 0, normal(3, 2), None) for f in (lambda _: plain, moved))
    here.draw(0)
    there.draw(0)
    assert_close(there.drawn.products, here.drawn.products, 1e-6)

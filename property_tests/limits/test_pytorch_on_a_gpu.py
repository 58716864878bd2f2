"""The bridge to PyTorch, on CUDA tensors. For every kind of module, see the NTK's own tests."""

import copy
import functools

import pytest
import sympy
import torch
from torch import nn

import widelimit as wl
from widelimit import torch as bridge

from helpers import assert_close, normal


@pytest.mark.parametrize("function", [bridge.nngp, bridge.ntk])
def test_kernels_and_their_gradients_lie_where_the_tensors_do(torch_gpu, function):
    w = sympy.Symbol("w", positive=True)
    net = wl.Network(wl.Conv((3, 3), weight_var=w), wl.Activation("relu"), wl.Flatten(), wl.Dense())

    def on(device):
        x = torch.tensor(normal(3, 5, 5, 2), device=device, requires_grad=True)
        value = torch.tensor(2.0, dtype=torch.float64, device=device, requires_grad=True)
        kernel = function(net, x, values={"w": value})
        return kernel.detach(), *torch.autograd.grad(kernel.logdet(), [x, value])

    for found, expected in zip(on(torch_gpu), on("cpu"), strict=True):
        assert found.device.type == torch_gpu
        assert_close(found.cpu().numpy(), expected.numpy(), 1e-7)


@pytest.mark.parametrize(("tf32", "tolerance"), [(False, 1e-5), (True, 2**-10)])
def test_wide_convolutions_have_the_digits_that_pytorch_is_set_to(torch_gpu, tf32, tolerance):
    torch.backends.cudnn.allow_tf32 = tf32  # the fixture puts it back
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Conv2d(64, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh()]
        module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 12 * 12, 2))
    x = normal(8, 64, 16, 16)
    expected = bridge.empirical_ntk(copy.deepcopy(module).double(), x)
    found = bridge.empirical_ntk(module.to(torch_gpu), x)
    assert_close(found.cpu().numpy(), expected.numpy(), tolerance)


def test_dropout_on_the_gpu_is_refused_and_its_generator_put_back(torch_gpu):
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1e-9), nn.Linear(4, 1)).to(torch_gpu)
    before = torch.cuda.get_rng_state()
    with pytest.raises(wl.InputError, match="draws random numbers"):
        bridge.empirical_ntk(module, normal(3, 4))
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_linearised_module_has_the_same_kernel(torch_gpu):
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    expected = bridge.empirical_ntk(module, normal(3, 4))
    found = bridge.empirical_ntk(bridge.linearize(module.to(torch_gpu)), normal(3, 4))
    assert_close(found.cpu().numpy(), expected.numpy(), 1e-12)


@pytest.mark.parametrize(
    ("kind", "with_cudnn"),
    [(functools.partial(nn.GRU, batch_first=True), False), (nn.Linear, True)],
)
def test_only_recurrent_modules_go_without_cudnn(kind, with_cudnn):
    module, seen = kind(3, 2).eval(), set()
    module.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.enabled))
    bridge.empirical_ntk(module, normal(2, 1, 3), output=lambda y: y if with_cudnn else y[0])
    assert seen == {with_cudnn}
    assert torch.backends.cudnn.enabled

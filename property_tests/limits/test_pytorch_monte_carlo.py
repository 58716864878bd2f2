"""`widelimit.torch.monte_carlo`, on factories whose kernels are known."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

import widelimit as wl
from widelimit import torch as bridge

from helpers import assert_close, fcn, normal, z_limit

X = normal(3, 4)
SEQUENCES = normal(3, 3, 3)  # every layout runs on them


def assert_within_errors(found, expected, stderr=0.0):
    errors = np.hypot(found.stderr, stderr)
    assert (np.abs(found.mean - expected) <= z_limit(6) * errors).all()
    assert z_limit(6) * errors.max() < 0.6 * np.abs(expected).max()  # or nothing was tested


@pytest.mark.parametrize(("kernel", "exact"), [("nngp", wl.nngp), ("ntk", wl.ntk)])
def test_one_hidden_layer_has_its_limit_at_any_width(kernel, exact):
    net = fcn(weight_var=2, bias_var=0.3)

    def factory(width):
        return bridge.to_module(net, [4], width=width, outputs=3, parameterization="ntk")

    found = bridge.monte_carlo(factory, X, kernel=kernel)
    assert found.draws == 100
    assert_within_errors(found, exact(net, X, backend="numpy"))


class Last(nn.Module):
    def __init__(self, width, batch_first=True):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, width, batch_first=batch_first), nn.Linear(width, 8)

    def forward(self, x):
        return self.head(self.lstm(x)[1][0][-1])


def test_an_lstm_has_the_mean_products_of_its_outputs_in_either_layout():
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = np.array([Last(8)(torch.tensor(SEQUENCES).float()).numpy() for _ in range(300)])
    products = outputs @ outputs.swapaxes(1, 2) / 8
    found = bridge.monte_carlo(Last, SEQUENCES, 8)
    assert_within_errors(found, products.mean(0), products.std(0) / 300**0.5)
    other = bridge.monte_carlo(functools.partial(Last, batch_first=False), SEQUENCES, 8)
    assert_close(other.mean, found.mean, 1e-5)


def test_the_ntk_of_one_output_is_the_empirical_one():
    models = []

    def factory(width):
        models.append(nn.Sequential(Last(width), nn.Linear(8, 1)))
        return models[-1]

    found = bridge.monte_carlo(factory, SEQUENCES, 8, draws=1, kernel="ntk")
    assert_close(found.mean, bridge.empirical_ntk(models[-1], SEQUENCES).numpy(), 1e-5)
    assert np.isinf(found.stderr).all()


def test_tokens_stay_whole_numbers_and_other_whole_numbers_become_floats():
    def factory(width):
        return nn.Sequential(nn.Embedding(5, width), nn.Flatten())

    found = bridge.monte_carlo(factory, [[0, 1], [0, 2]], draws=20)
    assert_within_errors(found, np.array([[1, 0.5], [0.5, 1]]))
    found = bridge.monte_carlo(lambda width: nn.Linear(2, width), [[1, 0], [1, 2]], kernel="ntk")
    assert_close(found.mean, np.array([[2, 2], [2, 6]]), 1e-6)


def dense(width):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 1, bias=False))


def test_integrating_the_readout_keeps_the_mean_and_shrinks_the_error():
    plain = bridge.monte_carlo(dense, X, draws=400, integrate_readout=False)
    found = bridge.monte_carlo(dense, X, draws=400)
    assert_within_errors(found, plain.mean, plain.stderr)
    assert (found.stderr < plain.stderr / 2).all()


@pytest.mark.parametrize("sign", [lambda: 1, lambda: random.choice([-1, 1])])
def test_a_readout_that_is_not_centred_or_is_correlated_is_not_integrated(sign):
    def factory(width):
        model = dense(width)
        model[2].weight.data.abs_().mul_(sign())
        return model

    plain = bridge.monte_carlo(factory, X, draws=20, integrate_readout=False)
    assert np.array_equal(bridge.monte_carlo(factory, X, draws=20).mean, plain.mean)


def test_the_seed_fixes_every_generator_and_leaves_the_users_alone():
    def factory(width):
        model = dense(width).insert(1, nn.BatchNorm1d(width)).insert(2, nn.Dropout())
        model[-1].weight.data *= random.random() + np.random.rand()
        return model

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())

    before = states()
    first, again, other = (bridge.monte_carlo(factory, X, 8, 3, seed, "ntk") for seed in (0, 0, 1))
    assert states() == before
    assert np.array_equal(first.mean, again.mean)
    assert not np.array_equal(first.mean, other.mean)


class Spectrum(nn.Linear):
    def forward(self, x):
        return super().forward(torch.fft.fft(x).real)


@pytest.mark.parametrize(
    ("factory", "x", "keys", "message"),
    [
        (dense(4), X, {}, "must be a function"),
        (lambda width: None, X, {}, "must return an nn.Module"),
        (functools.cache(dense), X, {}, "same model every time"),
        (dense, X[:, :3], {}, r"fails on a batch of shape \(3, 3\)"),
        (dense, X * np.nan, {}, "not finite"),
        (dense, [], {}, "no inputs"),
        (dense, X, {"kernel": "gp"}, "nngp"),
        (dense, X, {"draws": 0}, "draws"),
        (dense, X, {"layout": "NCHW"}, "channels_first"),
        (dense, X, {"output": torch.sum}, "one axis that runs over the 3 inputs"),
        (lambda width: Spectrum(3, width), SEQUENCES, {}, "Say which it takes"),
    ],
)
def test_bad_input_is_named(factory, x, keys, message):
    with pytest.raises(wl.InputError, match=message):
        bridge.monte_carlo(factory, x, **keys)

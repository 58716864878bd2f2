"""`check_model` on factories whose distance from the limit is known."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import widelimit as wl
from widelimit import torch as bridge

from helpers import FALSE_ALARM, assert_close, cnn, fcn, normal

X = normal(3, 4)
check_model = functools.partial(
    bridge.check_model, seed=0, error_rate=FALSE_ALARM, tolerance=0.1, max_draws=512
)


def dense(width, outputs=8):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, outputs))


class Own(nn.Module):
    """A draw from `fcn(weight_var=2)`."""

    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Linear(4, width, bias=False), nn.Linear(width, 8, bias=False)
        nn.init.kaiming_normal_(self.first.weight)
        nn.init.kaiming_normal_(self.last.weight, nonlinearity="linear")

    def forward(self, x):
        return self.last(self.first(x).relu())


def test_a_model_is_far_when_narrow_and_near_when_wide():
    found = check_model(Own, X, net=fcn(weight_var=2), widths=[16, 512, 1024])
    assert [at.verdict for at in found.widths] == ["refuted", "confirmed", "confirmed"]
    assert (found.near_from, bool(found)) == (512, True)
    assert "from width 512" in repr(found)
    for at in found.widths[1:]:  # Var relu(z)^2 is 5 times the square of its mean
        assert at.fluctuation.value == pytest.approx(5 / at.width, abs=2 * at.fluctuation.radius)


def test_a_sequential_is_checked_against_the_variances_that_pytorch_gives_it():
    def normal_first(width):
        model = dense(width)
        for parameter in model[0].parameters():
            nn.init.normal_(parameter)
        return model

    found = check_model(normal_first, X, widths=[1024])
    first, _, last = found.widths[0].net.layers
    assert found.verdict == "confirmed"
    assert (first.weight_var, first.bias_var) == pytest.approx((4, 1), rel=0.05)
    assert last.weight_var == pytest.approx(1 / 3, rel=0.05)


def test_the_widths_double_until_two_are_near():
    found = check_model(lambda width: bridge.to_module(fcn("erf"), [4], width=width, outputs=8), X)
    assert [at.width for at in found.widths[-2:]] == [found.near_from, 2 * found.near_from]
    assert found.near_from < 512


def test_images_reach_the_model_with_their_channels_first():
    def model(width):
        conv, readout = nn.Conv2d(2, width, 3, padding=1, bias=False), nn.Linear(12 * width, 4)
        nn.init.kaiming_normal_(conv.weight)
        return nn.Sequential(conv, nn.ReLU(), nn.Flatten(), readout)

    assert check_model(model, normal(3, 4, 3, 2), widths=[128])
    assert check_model(model, normal(3, 4, 3, 2), widths=[128], net=cnn()).verdict == "refuted"


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("covariance", lambda model: model.first.weight.mul_(1.2)),
        ("fluctuation", lambda model: model.first.weight.mul_((2 * torch.rand(())).sqrt())),
        ("mean", lambda model: model.last.weight.abs_()),
        ("readout", lambda model: model.last.weight.abs_().mul_(torch.randn(8, 1).sign())),
    ],
)
def test_each_statistic_catches_its_own_fault(part, change):
    def faulty(width):
        with torch.no_grad():
            change(model := Own(width))
        return model

    found = check_model(faulty, X, net=fcn(weight_var=2), widths=[512], max_draws=2048)
    assert (found.verdict, found.near_from, bool(found)) == ("refuted", None, False)
    assert getattr(found.widths[0], part).verdict == "refuted"


def test_the_seed_fixes_the_result_and_leaves_the_users_generator_alone():
    before = torch.get_rng_state()
    first, second = (repr(check_model(dense, X, widths=[8])) for _ in range(2))
    assert first == second
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("factory", "keys", "message"),
    [
        (dense(4), {}, "must be a function"),
        (lambda width: None, {}, "must return an nn.Module"),
        (functools.cache(dense), {}, "same model every time"),
        (lambda width: dense(width).append(nn.Tanh()), {}, "must end in an nn.Linear"),
        (lambda width: nn.Linear(5, 1), {"net": fcn()}, r"fails on a batch of shape \(3, 4\)"),
        (dense, {"widths": []}, "widths is empty"),
        (dense, {"widths": [np.nan]}, "each width"),
        (dense, {"tolerance": 2}, "tolerance"),
    ],
)
def test_bad_input_is_named(factory, keys, message):
    with pytest.raises(wl.InputError, match=message):
        check_model(factory, X, **keys)


class Shaped(Own):
    def __init__(self, function, width):
        super().__init__(width)
        self.function = function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def test_a_class_is_held_to_the_network_that_is_read_from_it():
    found = check_model(Own, X, widths=[16, 512])
    assert [at.verdict for at in found.widths] == ["refuted", "confirmed"]
    assert_close(wl.nngp(found.widths[1].net, X), wl.nngp(fcn(weight_var=2), X), 0.02)


def test_a_model_that_cannot_be_read_is_held_to_wider_ones():
    def verdict(function):
        found = check_model(functools.partial(Shaped, function), X[:2], widths=[256])
        assert found.widths[0].net is None
        assert "div cannot be read" in repr(found)
        return found.verdict

    assert verdict(nn.Softsign()) == "confirmed"
    assert verdict(lambda z: nn.Softsign()(z) * z.shape[1] ** 0.25) == "refuted"  # it has no limit


@pytest.mark.parametrize(
    ("expression", "function", "variance"),
    [
        ("Max(x - 1, 0)", lambda z: (z - 1).relu(), 0.04),
        # The jump has 4% of the kernel, and makes its variance about 5.
        ("x + 100*Heaviside(x - 4.5)", lambda z: z + 100 * (z > 4.5), 1),
    ],
)
def test_units_that_no_draw_shows_leave_no_verdict(expression, function, variance):
    x, net = np.full((1, 4), (variance / 2) ** 0.5), fcn(expression, weight_var=2)
    found = check_model(functools.partial(Shaped, function), x, net=net, widths=[64], max_draws=256)
    assert found.verdict != "confirmed"
    assert "too few units fire" in repr(found)


def test_a_blank_output_borrows_no_scale():
    x, net = X[:2] * [[1], [0]], fcn("erf", weight_var=2)
    verdicts = [
        check_model(functools.partial(Shaped, function), x, net=net, widths=[64]).verdict
        for function in (torch.erf, lambda z: torch.erf(z) + 1e-4)
    ]
    assert verdicts == ["confirmed", "refuted"]


@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
def test_models_too_narrow_to_part_two_inputs_are_far_and_say_why():
    class Signs(Own):
        def forward(self, x):
            hidden = self.first(x)
            for _ in range(3):
                hidden = hidden.sign() @ torch.randn(32, 32)
            return self.last(hidden.sign())

    x = np.array([[1, 0, 0, 0], [1, 1e-5, 0, 0]])
    found = check_model(Signs, x, net=fcn("sign", 4), widths=[32])
    assert found.verdict == "refuted"
    assert "Wider models may be nearer, as narrow networks do not tell" in repr(found)


def test_a_branching_model_with_no_formula_is_held_to_finite_networks():
    erf, dense = wl.Activation("erf"), wl.Dense()
    joined = wl.Concat([], [dense, erf], shares=[3, 2])
    net = wl.Network(dense, erf, wl.Residual(dense), erf, joined, dense)

    def verdict(drawn):
        def factory(width):
            return bridge.to_module(drawn, (4,), width=width, seed=int(torch.randint(2**31, ())))

        return check_model(factory, X[:2], net=net, widths=[192]).verdict

    assert verdict(net) == "confirmed"
    assert verdict(wl.Network(*net.layers[:-1], wl.Dense(weight_var=1.3))) == "refuted"

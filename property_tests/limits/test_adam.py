"""Training by Adam, against PyTorch's own loop and schedule."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from widelimit.limits.pytorch import training
from widelimit.limits.pytorch.building import to_module
from widelimit.verify.reproductions.classifiers import ARCHITECTURES, network

from helpers import assert_close, normal

X, Y = normal(22, 4, 4, 2).astype("float32"), normal(22, 3)
# The last batch of an epoch is smaller, and the last epoch is cut short.
RECIPE = training.Recipe(0.1, weight_decay=1, batch=8, steps=44, slow_after=2, stop_after=99)


def module_of(architecture):
    return to_module(network(architecture, 1), X.shape[1:], width=4, outputs=3, seed=0)


def by_pytorch(architecture):
    module, generator = module_of(architecture), np.random.default_rng(0)
    adam = torch.optim.Adam(module.parameters(), RECIPE.rate, weight_decay=RECIPE.weight_decay)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        adam, patience=RECIPE.slow_after - 1, threshold=1e-4, threshold_mode="abs"
    )
    x, y = torch.tensor(X), torch.tensor(Y, dtype=torch.float32)
    for done in range(0, RECIPE.steps, 3):
        total = 0
        for rows in torch.tensor(generator.permutation(22)).split(8)[: RECIPE.steps - done]:
            adam.zero_grad()
            loss = (module(x[rows]) - y[rows]).square().mean()
            loss.backward()
            adam.step()
            total += loss.item() * len(rows) / 22
        if done + 3 < RECIPE.steps:
            plateau.step(total)
    assert adam.param_groups[0]["lr"] < RECIPE.rate  # so the schedule is under test
    return training.applied(module, X)


def ours(architecture, device="cpu"):
    module = module_of(architecture).to(device)
    training.train(module, X, Y, RECIPE, seed=0)
    return training.applied(module, X)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_is_pytorchs_adam_with_its_rate_cut_on_a_plateau(architecture):
    assert_close(ours(architecture), by_pytorch(architecture), 1e-3)


def test_cooling_takes_the_rate_evenly_to_0():
    recipe = RECIPE._replace(steps=12, slow_after=99, cooling=8)
    module, expected = module_of("FCN"), module_of("FCN")
    training.train(module, X[:1], Y[:1], recipe, seed=0)
    adam = torch.optim.Adam(expected.parameters(), weight_decay=recipe.weight_decay)
    for eighths in (8, 8, 8, 8, 8, 7, 6, 5, 4, 3, 2, 1):
        adam.param_groups[0]["lr"] = recipe.rate * eighths / 8
        adam.zero_grad()
        (expected(torch.tensor(X[:1])) - torch.tensor(Y[:1])).square().mean().backward()
        adam.step()
    assert_close(training.applied(module, X), training.applied(expected, X), 1e-4)


def test_steps_that_threads_replay_on_a_gpu_are_the_same(torch_gpu):
    with ThreadPoolExecutor(len(ARCHITECTURES)) as pool:
        found = [*pool.map(lambda name: ours(name, torch_gpu), ARCHITECTURES)]
    for architecture, outputs in zip(ARCHITECTURES, found, strict=True):
        assert_close(outputs, by_pytorch(architecture), 1e-3)


@pytest.mark.parametrize(("rate", "targets", "epochs"), [(0, Y, 4), (0.1, np.nan * Y, 1)])
def test_it_stops_if_the_loss_stalls_or_is_not_finite(rate, targets, epochs):
    module, calls = module_of("FCN"), []
    module.register_forward_hook(lambda *_: calls.append(None))
    recipe = RECIPE._replace(rate=rate, batch=1, stop_after=3)
    training.train(module, X[:1], targets[:1], recipe, seed=0)
    assert len(calls) == epochs

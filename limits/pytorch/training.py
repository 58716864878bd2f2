"""Adam on the mean squared error (Appendix G)."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.support.arrays import Array

_LEAST_PROGRESS = 1e-4  # of the training loss
_BATCH = 256


class Recipe(NamedTuple):
    rate: float
    weight_decay: float
    batch: int
    steps: int
    slow_after: int  # epochs without progress, after which the rate falls tenfold
    stop_after: int  # epochs without any fall in the loss


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def train(module: Any, x: Array, targets: Array, recipe: Recipe, seed: int) -> None:
    """In place, and in float32. It stops early if the loss stalls or is not finite."""
    inputs, wanted = (torch.tensor(a, dtype=torch.float32) for a in (x, targets))
    adam = torch.optim.Adam(
        module.parameters(), recipe.rate, weight_decay=recipe.weight_decay, fused=True
    )
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        adam, patience=recipe.slow_after - 1, threshold=_LEAST_PROGRESS, threshold_mode="abs"
    )
    generator, left, best, stalled = np.random.default_rng(seed), recipe.steps, math.inf, 0
    while left and stalled < recipe.stop_after:
        batches = torch.tensor(generator.permutation(len(x))).split(recipe.batch)[:left]
        total, left = 0.0, left - len(batches)
        for rows in batches:
            adam.zero_grad()
            loss = torch.nn.functional.mse_loss(module(inputs[rows]), wanted[rows])
            loss.backward()
            adam.step()
            total += loss.item() * len(rows) / len(x)
        if not math.isfinite(total):
            return
        plateau.step(total)
        best, stalled = min(best, total), 0 if total < best else stalled + 1


def applied(module: Any, x: Array) -> Array:
    """The module's outputs, without gradients and a batch at a time."""
    with torch.no_grad():
        return np.asarray(torch.cat([module(some) for some in torch.as_tensor(x).split(_BATCH)]))

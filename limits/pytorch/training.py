"""Training on the squared error: by Adam (Appendix G), and by plain gradient descent."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.layers.normalisation import BatchNormModule

_LEAST_PROGRESS = 1e-4  # of the training loss
_BATCH = 256


class Recipe(NamedTuple):
    """The settings of one run of Adam."""

    rate: float
    weight_decay: float
    batch: int
    steps: int
    slow_after: int  # epochs without progress, after which the rate falls tenfold
    stop_after: int  # epochs without any fall in the loss


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let PyTorch use so many threads, within the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def train(module: Any, x: Array, targets: Array, recipe: Recipe, seed: int) -> None:
    """Train in place, in float32. It stops early if the loss stalls or is not finite.

    Args:
        module: Only its parameters that require gradients change.
        x: The inputs, (count, *pixels, channels).
        targets: With the shape of the module's outputs.
        recipe: The optimiser's settings.
        seed: For the order of the inputs in each epoch.
    """
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError("there is nothing to train: no layer with weights is trainable")
    inputs = torch.tensor(x, dtype=torch.float32)
    wanted = torch.tensor(targets, dtype=torch.float32)
    adam = torch.optim.Adam(trained, recipe.rate, weight_decay=recipe.weight_decay, fused=True)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        adam, patience=recipe.slow_after - 1, threshold=_LEAST_PROGRESS, threshold_mode="abs"
    )
    generator = np.random.default_rng(seed)
    steps_left = recipe.steps
    best_loss = math.inf
    stalled_epochs = 0
    while steps_left and stalled_epochs < recipe.stop_after:
        batches = torch.tensor(generator.permutation(len(x))).split(recipe.batch)[:steps_left]
        steps_left -= len(batches)
        epoch_loss = 0.0
        for rows in batches:
            adam.zero_grad()
            loss = torch.nn.functional.mse_loss(module(inputs[rows]), wanted[rows])
            loss.backward()
            adam.step()
            epoch_loss += loss.item() * len(rows) / len(x)
        if not math.isfinite(epoch_loss):
            return
        plateau.step(epoch_loss)
        if epoch_loss < best_loss:
            best_loss = epoch_loss
            stalled_epochs = 0
        else:
            stalled_epochs += 1


def descend(
    module: Any, x: Array, targets: Array, rate: float, schedule: Sequence[int], new: Array
) -> Array:
    """Train in place, in float32, by full-batch steps on (1/2N) sum |f - y|^2.

    Args:
        module: Only its parameters that require gradients change.
        x: The N inputs.
        targets: With the shape of the module's outputs.
        rate: The learning rate.
        schedule: Rising numbers of steps.
        new: Other inputs.

    Returns:
        The outputs at `new`, with a first axis for each of `schedule`.
    """
    inputs, wanted = (torch.tensor(each, dtype=torch.float32) for each in (x, targets))
    sgd = torch.optim.SGD([each for each in module.parameters() if each.requires_grad], rate)
    found = []
    for steps in np.diff(schedule, prepend=0):
        for _ in range(steps):
            sgd.zero_grad()
            loss = (module(inputs) - wanted).square().sum() / (2 * len(x))
            loss.backward()
            sgd.step()
        found.append(applied(module, new.astype(np.float32)))
    return np.array(found)


def applied(module: Any, x: Array) -> Array:
    """The module's outputs, without gradients and, unless it has batch norm, a few at a time."""
    size = len(x) if any(isinstance(part, BatchNormModule) for part in module.modules()) else _BATCH
    with torch.no_grad():
        return np.asarray(torch.cat([module(some) for some in torch.as_tensor(x).split(size)]))

"""Training on the squared error: by Adam (Appendix G), and by plain gradient descent."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch import replaying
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
    cooling: int = 0  # last steps, in which the rate falls evenly to 0, and with it their noise


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let PyTorch use so many threads, within the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def finds_a_gpu() -> bool:
    """Whether PyTorch does. Its build may be for the CPU alone, even where CuPy works."""
    return bool(torch.cuda.is_available())


def train(module: Any, x: Array, targets: Array, recipe: Recipe, seed: int) -> None:
    """Train in place, in float32. It stops early if the loss stalls or is not finite.

    Args:
        module: Only its parameters that require gradients change. It may be on a GPU.
        x: The inputs, (count, *pixels, channels).
        targets: With the shape of the module's outputs.
        recipe: The optimiser's settings.
        seed: For the order of the inputs in each epoch.
    """
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError("there is nothing to train: no layer with weights is trainable")
    device = trained[0].device
    with replaying.on_this_threads_stream(device):
        # In a tensor, so that a step that is replayed sees it fall.
        rate = torch.tensor(recipe.rate, dtype=torch.float32, device=device)
        step = _step_of_adam(module, x, targets, rate, recipe.weight_decay)
        schedule = _Schedule(recipe, rate)
        generator = np.random.default_rng(seed)
        steps_left = recipe.steps
        while steps_left:
            order = torch.tensor(generator.permutation(len(x)), device=device)
            total = torch.zeros((), device=device)
            for rows in order.split(recipe.batch)[:steps_left]:
                if steps_left < recipe.cooling:
                    rate *= steps_left / (steps_left + 1)
                total.add_(step(rows), alpha=len(rows) / len(x))
                steps_left -= 1
            if not schedule.goes_on(total.item()):
                break


def _step_of_adam(
    module: Any, x: Array, targets: Array, rate: Any, weight_decay: float
) -> replaying.Step:
    inputs = torch.tensor(x, dtype=torch.float32, device=rate.device)
    wanted = torch.tensor(targets, dtype=torch.float32, device=rate.device)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    adam = torch.optim.Adam(
        trained, rate, weight_decay=weight_decay, fused=True, capturable=rate.is_cuda
    )

    def step(rows: Any) -> Any:
        adam.zero_grad()
        loss = torch.nn.functional.mse_loss(module(inputs[rows]), wanted[rows])
        loss.backward()
        adam.step()
        return loss.detach()

    return replaying.Replayed(step) if rate.is_cuda else step


class _Schedule:
    """When the rate falls, and when training stops (G.1)."""

    def __init__(self, recipe: Recipe, rate: Any) -> None:
        self._recipe = recipe
        self._rate = rate
        self._lowest = self._at_last_progress = math.inf
        self._slow_epochs = self._stalled_epochs = 0

    def goes_on(self, epoch_loss: float) -> bool:
        self._slow_epochs += 1
        if epoch_loss < self._at_last_progress - _LEAST_PROGRESS:
            self._at_last_progress = epoch_loss
            self._slow_epochs = 0
        if self._slow_epochs == self._recipe.slow_after:
            self._rate /= 10
            self._slow_epochs = 0
        self._stalled_epochs += 1
        if epoch_loss < self._lowest:
            self._lowest = epoch_loss
            self._stalled_epochs = 0
        return math.isfinite(epoch_loss) and self._stalled_epochs < self._recipe.stop_after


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
    inputs = torch.as_tensor(x, device=next(module.parameters(), torch.empty(0)).device)
    with torch.no_grad():
        return np.asarray(torch.cat([module(some) for some in inputs.split(size)]).cpu())

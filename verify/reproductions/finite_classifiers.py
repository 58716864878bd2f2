"""Finite networks on a task: averaged into a kernel, or trained. They run in PyTorch."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.verify.reproductions.classifiers import Kernels, Task
from widelimit.verify.reproductions.experiment import Run, Step
from widelimit.verify.reproductions.findings import Measured, contrast

_FEATURES_AT_ONCE = 512  # so that products run at BLAS's full speed


@contextlib.contextmanager
def one_thread_each() -> Iterator[int]:
    """Small networks share cores best side by side. Gives how many may run."""
    from widelimit.limits.pytorch.training import using_threads

    with using_threads(1), hardware.using(None):
        yield hardware.cores()


def estimates(
    net: Network, train: Array, test: Array, width: int, draws: Sequence[int], seed: int
) -> Iterator[Kernels]:
    """Eq. 21 from the first so many networks, for each of the rising numbers `draws`."""
    from widelimit.limits.pytorch.building import to_module
    from widelimit.limits.pytorch.training import applied

    x = np.concatenate([train, test], dtype=np.float32)
    final_dense = net.layers[-1].settings()
    total = np.zeros((len(x), len(train)))
    waiting = []
    for count in range(1, draws[-1] + 1):
        module = to_module(net, x.shape[1:], width=width, seed=seed + count)
        waiting.append(applied(module.layers[:-1], x))
        size = waiting[0].shape[1]
        if count in draws or size * len(waiting) >= _FEATURES_AT_ONCE:
            features = np.hstack(waiting)
            waiting = []
            total += features @ features[: len(train)].T
        if count in draws:
            kernel = final_dense["bias_var"] + final_dense["weight_var"] * total / (size * count)
            yield Kernels(kernel[: len(train)], kernel[len(train) :])


class Search(NamedTuple):
    """Every combination of the first three is trained once, and the best again for more seeds."""

    rates: tuple[float, ...]
    weight_decays: tuple[float, ...]
    batches: tuple[int, ...]
    steps: int
    slow_after: int
    stop_after: int
    seeds: int


class Trained(NamedTuple):
    """Each array has a row for each seed."""

    settings: dict[str, float]
    accuracy: Array
    loss: Array
    training_accuracy: Array
    training_loss: Array

    def numbers(self) -> dict[str, Any]:
        return self.settings | {
            "accuracy": contrast(self.accuracy).numbers(),
            "loss": contrast(self.loss).numbers(),
            "training_accuracy": Measured.mean(self.training_accuracy).numbers(),
            "training_loss": Measured.mean(self.training_loss).numbers(),
        }


def trained(
    run: Run, task: Task, models: Sequence[tuple[Network, int]], search: Search, by: str
) -> list[Trained]:
    """Each network at its width. `by` "loss" chooses as G.1 does, and "accuracy" as G.6 does."""
    from widelimit.limits.pytorch.building import to_module
    from widelimit.limits.pytorch.training import Recipe, applied, train

    train_x, test_x = (side.x.astype(np.float32) for side in task)
    targets = task.targets
    on_itself = Task(task.train, task.train)
    schedule = search.steps, search.slow_after, search.stop_after
    grid = itertools.product(search.rates, search.weight_decays, search.batches)
    recipes = [Recipe(*each, *schedule) for each in grid]

    def one(key: tuple[tuple[Network, int], Recipe, int]) -> Step:
        (net, width), recipe, _ = key
        seed = run.seed_for(*key)
        module = to_module(net, train_x.shape[1:], width=width, outputs=targets.shape[1], seed=seed)
        train(module, train_x, targets, recipe, seed)
        with np.errstate(all="ignore"):  # a rate that is too high
            fitted = on_itself.scores(applied(module, train_x))
            scores = task.scores(applied(module, test_x))
        return scores | {f"training_{name}": values.mean() for name, values in fitted.items()}

    def badness(step: Step) -> tuple[float, ...]:
        if by == "accuracy":
            return (-step["accuracy"].mean(),)
        underfits = bool(step["training_accuracy"] < 100)  # those that fit come first
        return underfits, np.nan_to_num(step["loss"].mean(), nan=math.inf)

    with one_thread_each() as threads:
        tried = run.each("training", itertools.product(models, recipes, [0]), one, threads)
        best = [min(recipes, key=lambda r: badness(tried[model, r, 0])) for model in models]
        rows = [
            [(*each, n) for n in range(search.seeds)] for each in zip(models, best, strict=True)
        ]
        found = run.each("training", itertools.chain(*rows), one, threads)
    return [
        Trained(
            {name: getattr(recipe, name) for name in ("rate", "weight_decay", "batch")},
            *(np.array([found[key][name] for key in row]) for name in Trained._fields[1:]),
        )
        for recipe, row in zip(best, rows, strict=True)
    ]

"""Finite networks trained by Adam, with settings chosen on images that are not scored."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.reproductions.classifiers import Split, Task
from widelimit.verify.reproductions.experiment import LabelledInputs, Run, Step
from widelimit.verify.reproductions.findings import Measured, contrast
from widelimit.verify.reproductions.finite_classifiers import one_thread_each

FITS = 99.0  # percent of the training set
_AT_ONCE_ON_A_GPU = 8

Model = tuple[Network, int]  # with its width


class Search(NamedTuple):
    """Every combination of the first three is trained once, and the best again from new seeds.

    The steps, `slow_after`, `stop_after` and `cooling` are those of a `training.Recipe`.
    """

    rates: tuple[float, ...]
    weight_decays: tuple[float, ...]
    batches: tuple[int, ...]
    steps: int
    slow_after: int
    stop_after: int
    seeds: int
    cooling: int = 0

    @classmethod
    def short(
        cls,
        rates: tuple[float, ...],
        weight_decays: tuple[float, ...],
        batch: int,
        steps: int,
        seeds: int,
    ) -> "Search":
        """The rate is constant, and cools in the last fifth of the steps.

        A network keeps the random function that it started with as noise, until weight decay has
        erased it. In a short run, the paper's schedule would cut the rate before then.
        """
        return cls(rates, weight_decays, (batch,), steps, steps, steps, seeds, steps // 5)


class Trial(NamedTuple):
    net: Network
    width: int
    rate: float
    weight_decay: float
    batch: int


class Trained(NamedTuple):
    """Each array has a row for each seed."""

    trial: Trial
    accuracy: Array
    loss: Array
    training_accuracy: Array
    training_loss: Array

    def numbers(self) -> dict[str, Any]:
        return {name: getattr(self.trial, name) for name in Trial._fields[1:]} | {
            "accuracy": contrast(self.accuracy).numbers(),
            "loss": contrast(self.loss).numbers(),
            "training_accuracy": Measured.mean(self.training_accuracy).numbers(),
            "training_loss": Measured.mean(self.training_loss).numbers(),
        }


def underfitting(*networks: Trained) -> str:
    """Why a claim about networks that fit cannot be tested on these, or else nothing.

    A network that underfits no longer corresponds to a GP (Novak et al., footnote 5).
    """
    least = min(each.training_accuracy.mean() for each in networks)
    return "" if least >= FITS else f"a network fits only {least:.1f}% of the training set"


def compared(first: Trained | Array, second: Trained | Array) -> tuple[Array, Array, str]:
    """What `beats` and `matches` take, for networks that must fit. An array is a GP's accuracy."""
    sides = first, second
    one, other = (side.accuracy if isinstance(side, Trained) else side for side in sides)
    return one, other, underfitting(*(side for side in sides if isinstance(side, Trained)))


def best(tried: dict[Trial, Step], by: str, *, must_fit: bool = True) -> Trial:
    """By the validation "loss", as G.1 chooses, or "accuracy". Those that fit come first."""

    def badness(trial: Trial) -> tuple[float, ...]:
        step = tried[trial]
        score = step["loss"].mean() if by == "loss" else -step["accuracy"].mean()
        fitted = float(step["training_accuracy"]) if must_fit else 100
        return fitted < 100, fitted < FITS, np.nan_to_num(score, nan=math.inf)

    return min(tried, key=badness)


def of_model(tried: dict[Trial, Step], model: Model) -> dict[Trial, Step]:
    return {trial: step for trial, step in tried.items() if (trial.net, trial.width) == model}


class Trainer(NamedTuple):
    """Seed n gives every model the same normals and order of batches, so seeds are paired."""

    run: Run
    split: Split
    search: Search

    def tried(self, models: Iterable[Model]) -> dict[Trial, Step]:
        """The scores of every setting on the validation images, from seed 0."""
        grid = self.search.rates, self.search.weight_decays, self.search.batches
        settings = list(itertools.product(*grid))
        keys = [(Trial(net, width, *each), 0) for net, width in models for each in settings]
        found = self._scores("choosing settings", keys, self.split.validation)
        return {trial: step for (trial, _), step in found.items()}

    def scored(self, trials: Iterable[Trial]) -> dict[Trial, Trained]:
        """The scores on the test images, from seeds that had no part in the choice."""
        seeds = range(1, self.search.seeds + 1)
        rows = {trial: [(trial, seed) for seed in seeds] for trial in trials}
        found = self._scores("training", itertools.chain(*rows.values()), self.split.test)
        names = Trained._fields[1:]
        return {
            trial: Trained(trial, *(np.array([found[key][name] for key in row]) for name in names))
            for trial, row in rows.items()
        }

    def at_their_best(self, models: list[Model], by: str) -> list[Trained]:
        """Each model, scored at its own best settings."""
        tried = self.tried(models)
        chosen = [best(of_model(tried, model), by) for model in models]
        found = self.scored(chosen)
        return [found[trial] for trial in chosen]

    def _scores(
        self, text: str, keys: Iterable[tuple[Trial, int]], held: LabelledInputs
    ) -> dict[tuple[Trial, int], Step]:
        from widelimit.limits.pytorch import training
        from widelimit.limits.pytorch.building import to_module

        task = Task(self.split.train, held)
        on_itself = Task(task.train, task.train)
        train_x, held_x = (side.x.astype(np.float32) for side in task)
        targets = task.targets
        search = self.search
        schedule = search.steps, search.slow_after, search.stop_after, search.cooling
        on_gpu = self.run.backend == "cupy" and training.finds_a_gpu()

        def one(key: tuple[Trial, int]) -> Step:
            (net, width, rate, weight_decay, batch), number = key
            seed = self.run.seed_for("network", number)
            shape = train_x.shape[1:]
            module = to_module(net, shape, width=width, outputs=targets.shape[1], seed=seed)
            module.to("cuda" if on_gpu else "cpu")
            recipe = training.Recipe(rate, weight_decay, batch, *schedule)
            training.train(module, train_x, targets, recipe, seed)
            with np.errstate(all="ignore"):  # a rate that is too high
                fitted = on_itself.scores(training.applied(module, train_x))
                scores = task.scores(training.applied(module, held_x))
            return scores | {f"training_{name}": values.mean() for name, values in fitted.items()}

        with one_thread_each() as cores:
            return self.run.each(text, keys, one, _AT_ONCE_ON_A_GPU if on_gpu else cores)

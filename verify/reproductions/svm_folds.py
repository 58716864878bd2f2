"""An SVM's accuracy by cross-validation, with its settings chosen inside or outside the folds."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.support import extras
from widelimit.kernels.support.arrays import Array
from widelimit.verify.reproductions.experiment import Step

FOLDS = 10
_MOST_ITERATIONS = 500_000  # as Du et al. have it


def svm() -> Any:
    return extras.imported("sklearn.svm", "sklearn", "reproduce graph-ntk")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """At a large C the solver often stops at its limit, which is part of the protocol."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solver terminated early")
        yield


def stratified(y: Array, seed: int) -> Array:
    """A random fold from 1 for each input, with each class spread evenly."""
    order = np.random.default_rng(seed).permutation(len(y))
    folds = np.empty(len(y), int)
    folds[order[np.argsort(y[order], kind="stable")]] = np.arange(len(y)) % FOLDS + 1
    return folds


def scores(kernel: Array, y: Array, folds: Array, cost: float, *, inner: bool) -> Step:
    """`right` says whether each input is classified correctly when its fold is left out.

    With `inner`, row i of `inner` says the same when fold i + 1 is left out as well.
    """

    def right_without(*left_out: int) -> Array:
        out = np.isin(folds, left_out)
        machine = svm().SVC(C=cost, kernel="precomputed", max_iter=_MOST_ITERATIONS)
        machine.fit(kernel[np.ix_(~out, ~out)], y[~out])
        right = np.zeros(len(y), bool)
        right[out] = machine.predict(kernel[np.ix_(out, ~out)]) == y[out]
        return right

    numbers = range(1, FOLDS + 1)
    step = {"right": np.any([right_without(fold) for fold in numbers], axis=0)}
    if inner:
        step["inner"] = np.zeros((FOLDS, len(y)), bool)
        for first, second in itertools.combinations(numbers, 2):  # one fit serves both
            right = right_without(first, second)
            step["inner"][first - 1] |= right & (folds == second)
            step["inner"][second - 1] |= right & (folds == first)
    return step


def nested(trials: Sequence[Step], folds: Array) -> Array:
    """Whether each input is right, by the first trial that is best without sight of its fold."""
    able = [trial for trial in trials if "inner" in trial]
    chosen = np.argmax([trial["inner"].sum(axis=1) for trial in able], axis=0)
    right = np.zeros(len(folds), bool)
    for fold, number in enumerate(chosen, 1):
        right |= able[number]["right"] & (folds == fold)
    return right

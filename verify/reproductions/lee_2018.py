"""Lee et al. 2018, Table 1: the accuracy of dense GPs on MNIST."""

from typing import NamedTuple

import numpy as np

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.support.arrays import Array
from widelimit.verify import datasets
from widelimit.verify.reproductions import classifiers, published
from widelimit.verify.reproductions.classifiers import Task, Units
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.published import Comparison, Published

ACTIVATIONS = "relu", "tanh"
COUNTS = 1000, 10_000, 50_000
TRAINING_SET, HELD_OUT, TEST_SET, CLASSES = 60_000, 10_000, 10_000, 10
NOISE_VAR = 1e-10


class Row(NamedTuple):
    accuracy: float
    depth: int
    weight_var: float
    bias_var: float


TABLE = {
    ("relu", 1000): Row(92.79, 20, 1.45, 0.28),
    ("tanh", 1000): Row(92.66, 20, 1.96, 0.62),
    ("relu", 10_000): Row(97.65, 7, 0.61, 0.07),
    ("tanh", 10_000): Row(97.73, 2, 1.62, 0.28),
    ("relu", 50_000): Row(98.75, 1, 0.10, 0.48),
    ("tanh", 50_000): Row(98.79, 1, 1.28, 0.0),
}


class LeeSize(NamedTuple):
    counts: tuple[int, ...]
    activations: tuple[str, ...]
    test_count: int


def subset(labels: Array, count: int) -> Array:
    """The rows that the authors' loader takes.

    It keeps the first images for validation. Of the rest it takes all, or the first of each class.
    """
    rows = np.arange(HELD_OUT, len(labels))
    if count == len(rows):
        return rows
    of_each = [rows[labels[rows] == label][: count // CLASSES] for label in np.unique(labels)]
    return np.sort(np.concatenate(of_each))


def reproduce(run: Run, size: LeeSize, task: Task) -> Reproduced:
    """`task` has the whole training set, in its own order, and the images as they are stored."""
    test = datasets.standardise(task.test.x)

    def scored(key: tuple[str, int]) -> Step:
        activation, count = key
        row = TABLE[key]
        units = Units(activation, row.weight_var, row.bias_var)
        rows = subset(task.train.y, count)
        fitted = posterior(
            classifiers.network("FCN", row.depth, units),
            datasets.standardise(task.train.x[rows]),
            task.train.y[rows],
            noise_var=NOISE_VAR,
            classify=True,
            backend=run.backend,
        )
        right = fitted.predict(test, variance=False).labels == task.test.y
        return {
            "right": np.asarray(right),
            "jitter": np.array(fitted.jitter),
            "count": np.array(len(rows)),
        }

    keys = [(activation, count) for count in size.counts for activation in size.activations]
    comparisons = []
    numbers = []
    for (activation, count), step in run.each("Dense GPs", keys, scored).items():
        row = TABLE[activation, count]
        used = int(step["count"])
        comparison = Comparison(
            f"{activation} on {count:,}",
            step["right"],
            Published(row.accuracy, TEST_SET, CLASSES),
            "" if used == count else f"the data have only {used:,} such training images",
        )
        comparisons.append(comparison)
        settings = row._asdict() | {"activation": activation, "training_inputs": used}
        numbers.append(settings | comparison.numbers() | {"jitter": step["jitter"]})
    # The whole table shares the error rate, so a row's margin is the same in any run.
    findings = [each.finding(len(TABLE)) for each in comparisons]
    return Reproduced(findings, {"rows": numbers}, published.drawn(comparisons))

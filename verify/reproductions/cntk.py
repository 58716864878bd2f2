"""Arora et al. 2019, CNTK-2K: the accuracy of convolutional NTKs on CIFAR-10."""

import functools
from typing import NamedTuple

import numpy as np

from widelimit.kernels.exact import ntk
from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.verify.reproductions import published
from widelimit.verify.reproductions.classifiers import Task
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.findings import beats
from widelimit.verify.reproductions.published import Comparison, Published

COUNT, TEST_SET, CLASSES = 2000, 10_000, 10
FLATTENED = {3: 40.94, 4: 42.54, 6: 43.43, 11: 43.42, 21: 42.53}  # percent, by depth
POOLED = {3: 49.71, 4: 51.06, 6: 51.73, 11: 51.92, 21: 52.22}
BLOCK = 250  # images on the side of a pooled kernel's step


class CntkSize(NamedTuple):
    train_count: int
    depths: tuple[int, ...]
    pooled_count: int
    pooled_depths: tuple[int, ...]
    test_count: int
    dtype: str


def network(depth: int, *, pooled: bool) -> Network:
    """`depth` counts the readout. With pooling, the first layer and the last are not trained."""
    relu = nn.Activation("relu")
    first = nn.Conv((3, 3), padding="same", weight_var=2, bias_var=0, trainable=not pooled)
    later = nn.Conv((3, 3), padding="same", weight_var=2, bias_var=0)
    readout = nn.GlobalAvgPool() if pooled else nn.Flatten()
    last = nn.Dense(weight_var=2, bias_var=0, trainable=not pooled)
    return Network(first, relu, nn.Repeat(depth - 2, later, relu), readout, last)


def standardised(task: Task) -> tuple[Array, Array]:
    """Both sets, by each channel's mean and deviation over all the training images."""
    axes = tuple(range(task.train.x.ndim - 1))
    mean = task.train.x.mean(axis=axes, dtype=float)
    spread = task.train.x.std(axis=axes, dtype=float)
    if not spread.all():
        raise InputError("a channel is the same in all training images; leave it out of the data")
    return (task.train.x - mean) / spread, (task.test.x - mean) / spread


def reproduce(run: Run, size: CntkSize, task: Task) -> Reproduced:
    """`task` has the images as they are stored, and the first of them are trained on."""
    train, test = standardised(task)

    def scored(key: tuple[bool, int, int]) -> Step:
        pooled, depth, count = key
        kernel, cross = _kernels(run, depth, train[:count], test, size.dtype, pooled=pooled)
        fitted = posterior("precomputed", kernel, task.train.y[:count], noise_var=0, classify=True)
        right = fitted.predict(cross, variance=False).labels == task.test.y
        return {"right": np.asarray(right), "jitter": np.array(fitted.jitter)}

    # Pooling is compared with a flattened network of its own depth and training set.
    asked = [(False, depth, size.train_count) for depth in size.depths]
    asked += [(True, depth, size.pooled_count) for depth in size.pooled_depths]
    rivals = [(False, depth, size.pooled_count) for depth in size.pooled_depths]
    steps = run.each("NTKs", sorted(asked + rivals), scored)

    comparisons = []
    numbers = []
    for key in asked:
        pooled, depth, count = key
        comparison = Comparison(
            f"{'Pooled' if pooled else 'Flattened'}, depth {depth}",
            steps[key]["right"],
            Published((POOLED if pooled else FLATTENED)[depth], TEST_SET, CLASSES),
            "" if count == COUNT else f"trained on {count:,} images, and theirs on {COUNT:,}",
        )
        comparisons.append(comparison)
        settings = {"pooled": pooled, "depth": depth, "training_inputs": count}
        numbers.append(settings | comparison.numbers() | {"jitter": steps[key]["jitter"]})
    findings = [each.finding(len(asked) + len(rivals)) for each in comparisons]
    for _, depth, count in rivals:
        first, second = (100.0 * steps[pooled, depth, count]["right"] for pooled in (True, False))
        findings.append(beats(f"Pooling beats flattening at depth {depth}", first, second))
    return Reproduced(findings, {"rows": numbers}, published.drawn(comparisons))


def _kernels(
    run: Run, depth: int, train: Array, test: Array, dtype: str, *, pooled: bool
) -> tuple[Array, Array]:
    """T(train, train) and T(test, train). A pooled one is dear, so its blocks are steps."""
    between = functools.partial(
        ntk, network(depth, pooled=pooled), backend=run.backend, dtype=dtype, progress=False
    )
    if not pooled:
        return between(train), between(test, train)
    sides = {"train": train, "test": test}

    def block(key: tuple[str, tuple[int, int], tuple[int, int]]) -> Step:
        side, rows, columns = key
        right = None if side == "train" and rows == columns else train[slice(*columns)]
        return {"values": between(sides[side][slice(*rows)], right)}

    # One more block of training images at a time: an interrupted run has served a smaller count.
    keys = []
    for number, span in enumerate(_spans(len(train)), 1):
        keys += [("train", span, earlier) for earlier in _spans(len(train))[:number]]
        keys += [("test", rows, span) for rows in _spans(len(test))]
    found = {side: np.empty((len(x), len(train)), dtype) for side, x in sides.items()}
    for (side, rows, columns), step in run.each(f"Pooled, depth {depth}", keys, block).items():
        found[side][slice(*rows), slice(*columns)] = step["values"]
        if side == "train":
            found[side][slice(*columns), slice(*rows)] = step["values"].T
    return found["train"], found["test"]


def _spans(count: int) -> list[tuple[int, int]]:
    return [(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK)]

"""Novak et al., Figure 4: the readouts against depth (Appendix G.3)."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.reproductions import experiment, finite_classifiers
from widelimit.verify.reproductions.classifiers import MONTE_CARLO_NOISE, Task, network
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.findings import Measured, beats, contrast, matches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POOLED, SAMPLED, PADDED = "pooled, exact", "pooled, Monte Carlo", "CNN-GP, zero padding"
UNPADDED, CENTRE, DENSE = "CNN-GP, no padding", "centre pixel", "FCN-GP"
_WIDTH = 16
_TUNING = 8  # one test image in so many chooses the number of networks, and is not scored
LONG_KERNELS = True  # at the full size, so their tiles are stored


class Figure4Size(NamedTuple):
    train_count: int
    test_count: int
    pixels: int  # odd, and with no padding it shrinks to 1 at one of the depths
    depths: tuple[int, ...]
    pooled_depth: int  # the largest
    draws: int


DEFAULT = Figure4Size(1000, 2000, 7, (1, 2, 3, 6, 12), 12, 512)
FULL = Figure4Size(2000, 4000, 31, (1, 2, 3, 5, 7, 11, 15, 23, 31, 63, 127), 31, 2**15)


def _network(curve: str, depth: int, pixels: int) -> Network:
    if curve in (DENSE, UNPADDED):
        return network("FCN" if curve == DENSE else "CNN", depth)
    readout = {PADDED: nn.Flatten(), CENTRE: nn.Pixel([pixels // 2] * 2)}.get(curve)
    return network("CNN, pooled", depth, padding="same", readout=readout)


def reproduce(run: Run, size: Figure4Size, task: Task) -> Reproduced:
    collapse = size.pixels // 2
    held = max(len(task.test.x) // _TUNING, 1)
    deepest = dict.fromkeys((POOLED, SAMPLED), size.pooled_depth) | {UNPADDED: collapse}
    depths = {
        curve: [depth for depth in size.depths if depth <= deepest.get(curve, depth)]
        for curve in (POOLED, SAMPLED, PADDED, UNPADDED, CENTRE, DENSE)
    }

    def exact(key: tuple[str, int]) -> Step:
        kernels = task.exact(_network(*key, size.pixels), run, "float32")
        return task.gp_scores(kernels, MONTE_CARLO_NOISE)

    def sampled(key: tuple[str, int]) -> Step:
        draws = [2**k for k in range(size.draws.bit_length())]
        inputs = _network(*key, size.pixels), task.train.x, task.test.x
        kernels = finite_classifiers.estimates(*inputs, _WIDTH, draws, run.seed_for(*key))
        tried = (task.gp_scores(each, MONTE_CARLO_NOISE) for each in kernels)
        scored = [step | {"draws": np.array(n)} for step, n in zip(tried, draws, strict=True)]
        return max(scored[::-1], key=lambda step: step["accuracy"][:held].mean())

    with finite_classifiers.one_thread_each() as threads:
        keys = itertools.product([SAMPLED], depths[SAMPLED][::-1])
        steps = run.each("Monte Carlo kernels", keys, sampled, threads)
    keys_left = ((c, depth) for c in depths if c != SAMPLED for depth in depths[c])
    steps |= run.each("exact kernels", keys_left, exact)

    def at(curve: str, *some: int) -> Array:
        return np.asarray(np.mean([steps[curve, d]["accuracy"][held:] for d in some], axis=0))

    pooled = depths[POOLED]
    padded = at(PADDED, *size.depths)
    last = size.depths[-1]
    gaps = [at(PADDED, depth) - at(CENTRE, depth) for depth in (size.depths[0], last)]
    findings = [
        beats("Exact pooling beats the CNN-GP", at(POOLED, *pooled), at(PADDED, *pooled)),
        beats("Monte Carlo pooling beats the CNN-GP", at(SAMPLED, *pooled), at(PADDED, *pooled)),
        matches("Monte Carlo pooling matches exact", at(SAMPLED, *pooled), at(POOLED, *pooled)),
        beats(
            f"Zero padding beats none at depth {collapse}",
            at(PADDED, collapse),
            at(UNPADDED, collapse),
        ),
        beats("The CNN-GP beats the centre pixel", padded, at(CENTRE, *size.depths)),
        beats("The centre pixel gains on the CNN-GP with depth", gaps[0], gaps[1]),
        beats("The CNN-GP beats the FCN-GP", padded, at(DENSE, *size.depths)),
    ]
    curves = {curve: [contrast(at(curve, depth)) for depth in depths[curve]] for curve in depths}
    numbers = {
        "accuracy": {
            curve: [{"depth": d} | p.numbers() for d, p in zip(depths[curve], points, strict=True)]
            for curve, points in curves.items()
        },
        "chosen_draws": [steps[SAMPLED, depth]["draws"] for depth in pooled],
        "scored_inputs": len(task.test.x) - held,
    }
    return Reproduced(findings, numbers, _figure(curves, depths, size))


def _figure(
    curves: dict[str, list[Measured]], depths: dict[str, list[int]], size: Figure4Size
) -> "Figure":
    figure = experiment.figure(7, 4)
    axes = figure.subplots()
    styles = "o-", "s--", "o-", "^-", "v-", "D-"
    for (curve, points), style in zip(curves.items(), styles, strict=True):
        values = [point.value for point in points]
        errors = [point.stderr for point in points]
        axes.errorbar(depths[curve], values, errors, fmt=style, ms=4, capsize=2, label=curve)
    axes.set(xscale="log", xlabel="depth", ylabel="accuracy (%), with its standard error")
    axes.set_xticks(size.depths, map(str, size.depths))
    axes.minorticks_off()
    figure.legend(loc="outside right upper", frameon=False)
    return figure

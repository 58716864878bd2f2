"""Novak et al., Figures 5 and 10: Monte Carlo kernels over n and M (Appendix G.2)."""

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.verify.reproductions import experiment, finite_classifiers
from widelimit.verify.reproductions.classifiers import (
    ARCHITECTURES,
    MONTE_CARLO_NOISE,
    Task,
    network,
)
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.findings import Measured, PaperFinding, beats, contrast, matches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEPTH = 3
# A distance's error comes from the networks, so it is measured again over seeds, on a few images.
_FEW = 64
_SMALL, _LARGE = (4, 2), (16, 8)  # n and M
LONG_KERNELS = False


class Figure5Size(NamedTuple):
    train_count: int
    test_count: int
    pixels: int
    largest: int  # n and M are the powers of 2 up to this
    seeds: int


DEFAULT = Figure5Size(1000, 2000, 8, 128, 32)
FULL = Figure5Size(2000, 4000, 8, 1024, 128)


def distance(kernel: Array, limit: Array) -> float:
    """Eq. 126."""
    return float(np.square(kernel - limit).sum() / np.square(limit).sum())


def reproduce(run: Run, size: Figure5Size, task: Task) -> Reproduced:
    powers = [2**k for k in range(size.largest.bit_length())]
    few = task.train.x[:_FEW]
    nets = {name: network(name, _DEPTH) for name in ARCHITECTURES}

    def exact(name: str) -> Step:
        kernels = task.exact(nets[name], run)
        return task.gp_scores(kernels, MONTE_CARLO_NOISE) | {"kernel": kernels.train}

    def row(key: tuple[str, int]) -> dict[str, Any]:
        name, width = key
        kernels = finite_classifiers.estimates(
            nets[name], task.train.x, task.test.x, width, powers, run.seed_for(*key)
        )
        found: dict[str, list[Any]] = {"accuracy": [], "distance": []}
        for each in kernels:
            found["accuracy"].append(task.gp_scores(each, MONTE_CARLO_NOISE)["accuracy"])
            found["distance"].append(distance(each.train, limits[name]["kernel"]))
        return found

    def repeated(key: tuple[str, tuple[int, int]]) -> dict[str, Any]:
        name, (width, draws) = key
        net = nets[name]
        kernels = (
            next(finite_classifiers.estimates(net, few, few[:0], width, [draws], seed)).train
            for seed in (run.seed_for(*key, n) for n in range(size.seeds))
        )
        limit = limits[name]["kernel"][:_FEW, :_FEW]
        return {"distance": [distance(kernel, limit) for kernel in kernels]}

    limits = run.each("exact kernels", nets, exact)
    with finite_classifiers.one_thread_each() as threads:
        rows = run.each("Monte Carlo kernels", itertools.product(nets, powers[::-1]), row, threads)
        again = run.each("distances", itertools.product(nets, (_SMALL, _LARGE)), repeated, threads)
    spread = {key: Measured.mean(step["distance"]).log() for key, step in again.items()}

    findings = []
    numbers = {}
    for name, net in nets.items():
        right = np.array([rows[name, n]["accuracy"] for n in powers])
        far = np.array([rows[name, n]["distance"] for n in powers])
        # Each network adds this many outer products to the kernel, so its rank grows by as many.
        features = [FiniteNetwork(net, few.shape[1:], n).features for n in powers]
        octaves = np.rint(np.log2(np.outer(features, powers) / len(task.train.x)))
        findings += [
            beats(f"{name}: accuracy rises with n M", right[-1, -1], right[0, 0]),
            matches(f"{name}: it reaches the exact GP's", right[-1, -1], limits[name]["accuracy"]),
            PaperFinding(
                f"{name}: the distance falls with n M",
                "log of the ratio of distances",
                spread[name, _SMALL] - spread[name, _LARGE],
            ),
            _band(name, right, octaves),
        ]
        numbers[name] = {
            "accuracy": right.mean(axis=2),
            "distance": far,
            "features_of_a_network": features,
            "exact_accuracy": contrast(limits[name]["accuracy"]).numbers(),
        }
    findings += [
        PaperFinding(
            f"Shared weights converge more slowly{ending}",
            "log of the ratio of distances",
            spread[f"CNN{ending}", _LARGE] - spread[f"LCN{ending}", _LARGE],
        )
        for ending in ("", ", pooled")
    ]
    figure = _figure(numbers, powers, len(task.train.x))
    return Reproduced(findings, {"widths_and_draws": powers, "architectures": numbers}, figure)


def _band(name: str, right: Array, octaves: Array) -> PaperFinding:
    """Where the rank just reaches the number of inputs, against a quarter of that rank."""
    statement = f"{name}: accuracy dips in the band"
    sides = (octaves == -2, octaves == 0)
    if not all(side.any() for side in sides):
        return PaperFinding(
            statement, "", Measured(math.nan), doubt="the grid does not cross the band"
        )
    return beats(statement, *(right[side].mean(axis=0) for side in sides))


def _figure(numbers: dict[str, Any], powers: list[int], count: int) -> "Figure":
    figure = experiment.figure(13, 5.2)
    panels = figure.subplots(2, len(numbers), sharex=True, sharey=True)
    places = np.log2(powers)
    grids = [
        np.array([each["accuracy"] for each in numbers.values()]),
        np.log10([each["distance"] for each in numbers.values()]),
    ]
    labels = ("accuracy (%)", "log10 of the distance (Eq. 126)")
    colours = ("viridis", "magma_r")
    for row, grid, label, cmap in zip(panels, grids, labels, colours, strict=True):
        for axes, values in zip(row, grid, strict=True):
            mesh = axes.pcolormesh(
                places, places, values, vmin=grid.min(), vmax=grid.max(), cmap=cmap
            )
        figure.colorbar(mesh, ax=row, label=label)
        row[0].set_ylabel("channels n")
    for top, bottom, (name, each) in zip(*panels, numbers.items(), strict=True):
        top.set_title(f"{name} (exact: {each['exact_accuracy']['value']:.1f}%)", fontsize=10)
        band = np.log2(count / np.array(each["features_of_a_network"]))
        top.set_xlim(places[0] - 0.5, places[-1] + 0.5)  # the line runs past the grid
        top.plot(band, places, "w--", linewidth=1)
        bottom.set_xlabel("networks M")
        bottom.set_xticks(places, map(str, powers), fontsize=8)
        bottom.set_yticks(places, map(str, powers))
    figure.suptitle("Dashed: where the rank reaches the number of training images", fontsize=10)
    return figure

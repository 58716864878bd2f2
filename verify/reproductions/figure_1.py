"""Novak et al., Figure 1: what locality, weight sharing and pooling each bring (Appendix G.6)."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from widelimit.verify.reproductions import experiment
from widelimit.verify.reproductions.classifiers import ARCHITECTURES, Split, Units, network
from widelimit.verify.reproductions.experiment import Reproduced, Run
from widelimit.verify.reproductions.findings import beats, contrast, matches
from widelimit.verify.reproductions.trained_classifiers import Search, Trainer, compared

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNITS = Units("relu", 2, 0.01)
_NOISES = 1e-2, 1e-4, 1e-9  # of the mean diagonal
LONG_KERNELS = True  # at the full size, so their tiles are stored


class Figure1Size(NamedTuple):
    train_count: int
    validation_count: int
    test_count: int
    pixels: int | None
    depth: int
    widths: tuple[int, int, int]  # of FCN, LCN and CNN
    search: Search


_DECAYS = 1e-4, 5e-4, 1.5e-3, 3e-3, 6e-3, 9e-3
_SHORT = Search.short((1e-3,), _DECAYS, batch=30, steps=1000, seeds=16)
DEFAULT = Figure1Size(300, 500, 4200, 10, 3, (1024, 64, 128), _SHORT)
_LONG = Search.short((1e-3, 2e-4), _DECAYS, batch=100, steps=2000, seeds=16)
WIDE = Figure1Size(1000, 500, 3500, 16, 4, (2048, 32, 128), _LONG)
FULL = Figure1Size(
    45_000,
    5000,
    10_000,
    None,
    8,
    (2**12, 2**5, 2**10),
    Search(
        rates=tuple(10.0**-k for k in range(2, 13)),
        weight_decays=(0, *(10.0**-k for k in range(2, 8))),
        batches=(64,),
        steps=2**18,
        slow_after=2,
        stop_after=10,
        seeds=4,
    ),
)


def reproduce(run: Run, size: Figure1Size, split: Split) -> Reproduced:
    nets = {name: network(name, size.depth, _UNITS) for name in ARCHITECTURES}
    widths = dict(zip(("FCN", "LCN", "CNN"), size.widths, strict=True))
    models = [(net, widths[name[:3]]) for name, net in nets.items()]
    results = Trainer(run, split, size.search).at_their_best(models, "accuracy")
    limits = run.each("exact kernels", nets, lambda name: split.gp_scores(nets[name], run, _NOISES))
    fcn, lcn, lcn_pooled, cnn, cnn_pooled = results
    fcn_gp, lcn_gp, lcn_pooled_gp, cnn_gp, cnn_pooled_gp = (s["accuracy"] for s in limits.values())
    findings = [
        beats("Locality helps a GP: LCN-GP beats FCN-GP", lcn_gp, fcn_gp),
        beats("Locality helps a network: LCN beats FCN", *compared(lcn, fcn)),
        matches("Weight sharing does nothing for a GP", cnn_gp, lcn_gp),
        beats("Weight sharing helps a network: CNN beats LCN", *compared(cnn, lcn)),
        matches("Pooling does nothing for an LCN-GP", lcn_pooled_gp, lcn_gp),
        matches("Pooling does nothing for an LCN", *compared(lcn_pooled, lcn)),
        beats("Pooling helps a CNN-GP", cnn_pooled_gp, cnn_gp),
        beats("Pooling helps a CNN", *compared(cnn_pooled, cnn)),
        beats("A trained CNN beats its GP", *compared(cnn, cnn_gp)),
        matches("A trained FCN matches its GP", *compared(fcn, fcn_gp)),
        matches("A trained LCN matches its GP", *compared(lcn, lcn_gp)),
    ]
    numbers: dict[str, Any] = {
        name: {
            "trained": found.numbers(),
            "gp": {
                "accuracy": contrast(step["accuracy"]).numbers(),
                "relative_noise": step["relative_noise"],
            },
        }
        for (name, step), found in zip(limits.items(), results, strict=True)
    }
    return Reproduced(findings, numbers, _figure(numbers))


def _figure(numbers: dict[str, Any]) -> "Figure":
    figure = experiment.figure(7, 3.8)
    axes = figure.subplots()
    for shift, kind, label in ((-0.2, "trained", "trained with Adam"), (0.2, "gp", "its GP")):
        points = [each[kind]["accuracy"] for each in numbers.values()]
        values = [point["value"] for point in points]
        errors = [point["stderr"] for point in points]
        bars = axes.bar(np.arange(len(numbers)) + shift, values, 0.4, yerr=errors, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.set_xticks(range(len(numbers)), numbers)
    axes.set_ylabel("accuracy (%), with its standard error")
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure

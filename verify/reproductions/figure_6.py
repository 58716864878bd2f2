"""Novak et al., Figures 6b, 8 and 9: trained networks at growing width, and their GPs (G.1)."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from widelimit.verify.reproductions import experiment
from widelimit.verify.reproductions.classifiers import ARCHITECTURES, Split, network
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.findings import Measured, PaperFinding, beats, contrast, matches
from widelimit.verify.reproductions.trained_classifiers import (
    FITS,
    Search,
    Trained,
    Trainer,
    compared,
    underfitting,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEPTH, _NOISE = 3, 1e-10
_ROWS = {"accuracy": "accuracy (%)", "loss": "test loss", "training_loss": "training loss"}
LONG_KERNELS = False


class Figure6Size(NamedTuple):
    train_count: int
    validation_count: int
    test_count: int
    pixels: int
    widths: tuple[int, ...]
    dense_factor: int  # an FCN is so many times wider
    search: Search


# Narrow networks need the high rate to fit, and wide ones the low rate and a strong decay.
_DECAYS = 5e-4, 1.5e-3, 4e-3, 8e-3, 1.6e-2
_SHORT = Search.short((5e-3, 7e-4), _DECAYS, batch=50, steps=600, seeds=16)
DEFAULT = Figure6Size(200, 500, 4300, 8, (12, 40, 128), 5, _SHORT)
_LONG = Search.short((2e-3, 2e-4), _DECAYS, batch=100, steps=2000, seeds=16)
WIDE = Figure6Size(500, 500, 4000, 8, (32, 96, 256), 8, _LONG)
FULL = Figure6Size(
    500,
    4000,
    4000,
    8,
    tuple(2**k for k in range(13)),
    1,
    Search(
        rates=tuple(10.0**-k for k in range(16)),
        weight_decays=(0, *(10.0**-k for k in range(9))),
        batches=(10, 25, 50, 100, 200),
        steps=2**19,
        slow_after=20,
        stop_after=100,
        seeds=4,
    ),
)


def reproduce(run: Run, size: Figure6Size, split: Split) -> Reproduced:
    nets = {name: network(name, _DEPTH) for name in ARCHITECTURES}
    widths = {name: list(size.widths) for name in nets}
    widths["FCN"] = [size.dense_factor * width for width in size.widths]
    models = [(nets[name], width) for name in nets for width in widths[name]]
    results = iter(Trainer(run, split, size.search).at_their_best(models, "loss"))
    limits = run.each(
        "exact kernels", nets, lambda name: split.gp_scores(nets[name], run, [_NOISE])
    )
    findings = []
    numbers = {}
    for name, limit in limits.items():
        found = [next(results) for _ in widths[name]]
        findings += _findings(name, found, limit)
        numbers[name] = {
            "gp": {row: contrast(limit[row]).numbers() for row in ("accuracy", "loss")},
            "trained": [each.numbers() for each in found],
        }
    return Reproduced(findings, numbers, _figure(numbers))


def _findings(name: str, found: list[Trained], limit: Step) -> list[PaperFinding]:
    """G.1 keeps only the networks that fit, so the narrowest is the first that does, if any."""
    narrow = next((each for each in found[:-1] if not underfitting(each)), found[0])
    wide = found[-1]
    # Each gap to the GP's loss counts as positive, on whichever side it lies.
    gaps = [each.loss - limit["loss"] for each in (narrow, wide)]
    closer = contrast(*(gap if gap.mean() > 0 else -gap for gap in gaps))
    return [
        beats(f"{name}: accuracy rises with width", *compared(wide, narrow)),
        matches(f"{name}: the widest has its GP's accuracy", *compared(wide, limit["accuracy"])),
        PaperFinding(
            f"{name}: the loss nears its GP's",
            "fall in the gap",
            closer,
            untested=underfitting(narrow, wide),
        ),
        PaperFinding(
            f"{name}: the narrowest does not underfit",
            "training accuracy, %",
            Measured.mean(narrow.training_accuracy),
            (FITS, math.inf),
        ),
    ]


def _figure(numbers: dict[str, Any]) -> "Figure":
    figure = experiment.figure(13, 7)
    panels = figure.subplots(len(_ROWS), len(numbers), sharex="col", sharey="row")
    for column, (name, each) in zip(panels.T, numbers.items(), strict=True):
        widths = [point["width"] for point in each["trained"]]
        for axes, row in zip(column, _ROWS, strict=True):
            values = [point[row]["value"] for point in each["trained"]]
            errors = [point[row]["stderr"] for point in each["trained"]]
            axes.errorbar(widths, values, errors, fmt="o--", ms=4, capsize=2, label="trained")
            if row in each["gp"]:
                axes.axhline(each["gp"][row]["value"], color="C1", label="its GP")
            axes.set(xscale="log", yscale="log" if row == "training_loss" else "linear")
            axes.set_xticks(widths, map(str, widths))
            axes.set_xticks([], minor=True)
        column[0].set_title(name)
        column[-1].set_xlabel("width")
    for axes, label in zip(panels[:, 0], _ROWS.values(), strict=True):
        axes.set_ylabel(label)
    panels[0, 0].legend(frameon=False)
    return figure

"""Novak et al., Figures 6a, 6c and 7: the best trained networks against the best GPs (G.5)."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.verify.reproductions import experiment
from widelimit.verify.reproductions.classifiers import Split, network, units_at
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.findings import SAME_ACCURACY, PaperFinding, beats, contrast
from widelimit.verify.reproductions.trained_classifiers import (
    Search,
    Trained,
    Trainer,
    Trial,
    best,
    compared,
    of_model,
    underfitting,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ARCHITECTURES = "FCN", "CNN", "CNN, pooled"
_NOISE = 1e-10
LONG_KERNELS = True


class Figure7Size(NamedTuple):
    train_count: int
    validation_count: int
    test_count: int
    pixels: int | None
    depths: tuple[int, ...]
    variances: tuple[float, ...]  # q* for erf, and the bias variance for ReLU
    widths: tuple[int, ...]
    small_rate: float  # the largest that counts as small
    search: Search


_DECAYS = 1e-5, 1e-3, 5e-3, 1.5e-2, 3e-2
_SHORT = Search.short((3e-3, 3e-4), _DECAYS, batch=25, steps=1200, seeds=10)
DEFAULT = Figure7Size(200, 500, 4300, 8, (2,), (0.1,), (24, 64), 3e-4, _SHORT)
_LONG = Search.short((1e-3, 1e-4), _DECAYS, batch=100, steps=1500, seeds=10)
WIDE = Figure7Size(500, 500, 4000, 8, (2, 4), (0.1,), (16, 48, 128), 1e-4, _LONG)
FULL = Figure7Size(
    45_000,
    5000,
    10_000,
    None,
    (1, 2, 4, 8, 16),
    (0.1, *range(1, 9)),
    tuple(2**k for k in range(1, 10)),
    1e-5,
    Search(
        rates=tuple(10.0**-k for k in range(2, 7)),  # about the paper's at 64 channels and q* = 1
        weight_decays=(0, *(10.0**-k for k in range(6))),
        batches=(128,),
        steps=2**18,
        slow_after=2,
        stop_after=10,
        seeds=4,
    ),
)


class Design(NamedTuple):
    """All that a network shares with its GP."""

    architecture: str
    activation: str
    depth: int
    variance: float

    @property
    def net(self) -> Network:
        units = units_at(self.activation, self.variance)
        return network(self.architecture, self.depth, units, "same")


class Family(NamedTuple):
    """The best of some trained networks."""

    fitting: Trained
    of_all: Trained


def reproduce(run: Run, size: Figure7Size, split: Split) -> Reproduced:
    grid = itertools.product(_ARCHITECTURES, ("relu", "erf"), size.depths, size.variances)
    nets = {design: design.net for design in itertools.starmap(Design, grid)}
    limits = run.each("exact kernels", nets, lambda d: split.gp_scores(nets[d], run, [_NOISE]))
    trainer = Trainer(run, split, size.search)
    tried = trainer.tried(itertools.product(nets.values(), size.widths))

    def scored(*trials: Trial) -> list[Trained]:
        found = trainer.scored(trials)
        return [found[trial] for trial in trials]

    by_width = {}
    by_design = {}
    for design, net in nets.items():
        if design.architecture != "FCN":
            chosen = [best(of_model(tried, (net, width)), "accuracy") for width in size.widths]
            overall = best({trial: tried[trial] for trial in chosen}, "accuracy")
            *by_width[design], by_design[design] = scored(*chosen, overall)

    designs = {net: design for design, net in nets.items()}
    families = {}
    for name, belongs in _families(size.small_rate).items():
        members = {t: step for t, step in tried.items() if belongs(designs[t.net], t.rate)}
        chosen = [best(members, "accuracy", must_fit=must_fit) for must_fit in (True, False)]
        families[name] = Family(*scored(*chosen))

    gps = {name: _best_gp(limits, name) for name in _ARCHITECTURES}
    findings = [
        *(_gain_with_width(name, by_width) for name in _ARCHITECTURES[1:]),
        _gps_keep_up(by_design, limits),
        *_between_families(families, gps),
    ]
    numbers = {
        "designs": [
            design._asdict()
            | {
                "gp": contrast(limits[design]["accuracy"]).numbers(),
                "trained": [each.numbers() for each in found],
                "best": by_design[design].numbers(),
            }
            for design, found in by_width.items()
        ],
        "families": {
            name: {
                kind: designs[each.trial.net]._asdict() | each.numbers()
                for kind, each in family._asdict().items()
            }
            for name, family in families.items()
        },
        "gps": {name: contrast(step["accuracy"]).numbers() for name, step in gps.items()},
    }
    return Reproduced(findings, numbers, _figure(numbers))


def _families(small_rate: float) -> dict[str, Callable[[Design, float], bool]]:
    """The rows of the paper's Table 1. Each says whether a design at a rate belongs to it."""
    return {
        "FCN": lambda design, _: design.architecture == "FCN",
        "CNN, small rate": lambda design, rate: design.architecture == "CNN" and rate <= small_rate,
        "CNN, erf": lambda design, _: design[:2] == ("CNN", "erf"),
        "CNN, ReLU, large rate": lambda design, rate: (
            design[:2] == ("CNN", "relu") and rate > small_rate
        ),
        "CNN": lambda design, _: design.architecture == "CNN",
        "CNN, pooled": lambda design, _: design.architecture == "CNN, pooled",
    }


def _best_gp(limits: dict[Design, Step], architecture: str) -> Step:
    own = (step for design, step in limits.items() if design.architecture == architecture)
    return max(own, key=lambda step: float(step["validation_accuracy"]))


def _gain_with_width(architecture: str, by_width: dict[Design, list[Trained]]) -> PaperFinding:
    """Figure 6a: the widest that fits less the narrowest, on average over the designs."""
    rows = [found for design, found in by_width.items() if design.architecture == architecture]
    fitting = [[each for each in found if not underfitting(each)] for found in rows]
    usable = [found for found in fitting if len(found) > 1]
    wide, narrow = (
        np.mean([found[end].accuracy for found in usable or rows], axis=0) for end in (-1, 0)
    )
    untested = "" if usable else "no design fits the training set at two widths"
    return beats(f"6a, {architecture}: accuracy rises with width", wide, narrow, untested)


def _gps_keep_up(by_design: dict[Design, Trained], limits: dict[Design, Step]) -> PaperFinding:
    """Figure 6c: each GP less its own best network that fits, on average over the designs."""
    unpooled = [design for design in by_design if design.architecture == "CNN"]
    usable = [design for design in unpooled if not underfitting(by_design[design])]
    gps = np.mean([limits[design]["accuracy"] for design in usable or unpooled], axis=0)
    networks = np.mean([by_design[design].accuracy for design in usable or unpooled], axis=0)
    untested = "" if usable else "no design fits the training set"
    finding = beats("6c: a CNN-GP keeps up with its own CNN", gps, networks, untested)
    return finding._replace(margin=(SAME_ACCURACY[0], np.inf))


def _between_families(families: dict[str, Family], gps: dict[str, Step]) -> list[PaperFinding]:
    fcn_gp, cnn_gp, pooled_gp = (gps[name]["accuracy"] for name in _ARCHITECTURES)
    fcn, slow, _, fast, cnn, pooled = families.values()
    no_choice = "" if underfitting(slow.of_all) else "the best of them all fits the training set"
    return [
        beats("6c: the best CNN beats the best CNN-GP", *compared(cnn.fitting, cnn_gp)),
        beats("7: the CNN-GP beats a CNN with a small rate", *compared(cnn_gp, slow.fitting)),
        beats(
            "7: underfitting helps a CNN with a small rate",
            slow.of_all.accuracy,
            slow.fitting.accuracy,
            underfitting(slow.fitting) or no_choice,
        ),
        beats("7: ReLU and a large rate beat a small rate", *compared(fast.fitting, slow.fitting)),
        beats("7: the FCN-GP beats the best FCN", *compared(fcn_gp, fcn.fitting)),
        beats("7: pooling helps the best CNN", *compared(pooled.fitting, cnn.fitting)),
        beats("7: pooling helps the best CNN-GP", pooled_gp, cnn_gp),
    ]


def _figure(numbers: dict[str, Any]) -> "Figure":
    figure = experiment.figure(12, 7.5)
    panels = figure.subplot_mosaic([["CNN", "CNN, pooled", "6c"], ["7", "7", "7"]])
    _draw_widths(panels, numbers["designs"])
    _draw_against_gps(panels["6c"], numbers["designs"])
    _draw_families(panels["7"], numbers)
    return figure


def _draw_widths(panels: dict[str, Any], designs: list[dict[str, Any]]) -> None:
    for design in designs:
        axes = panels[design["architecture"]]
        widths = [point["width"] for point in design["trained"]]
        values = [point["accuracy"]["value"] for point in design["trained"]]
        label = "{activation}, depth {depth}, {variance:g}".format(**design)
        axes.semilogx(widths, values, "o-", ms=4, label=label)
        axes.set_xticks(widths, map(str, widths))
        axes.set_xticks([], minor=True)
        axes.set(title=f"6a: {design['architecture']}", xlabel="channels", ylabel="accuracy (%)")
    panels["CNN"].legend(frameon=False, fontsize=8)


def _draw_against_gps(axes: Any, designs: list[dict[str, Any]]) -> None:
    for name, marker in zip(_ARCHITECTURES[1:], "os", strict=True):
        own = [design for design in designs if design["architecture"] == name]
        trained = [design["best"]["accuracy"]["value"] for design in own]
        axes.plot(trained, [design["gp"]["value"] for design in own], marker, label=name)
    point = axes.get_xlim()[0]
    axes.axline((point, point), slope=1, color="grey", linewidth=1)
    axes.set(title="6c", xlabel="the best trained network (%)", ylabel="its GP (%)")
    axes.legend(frameon=False, fontsize=8)


def _draw_families(axes: Any, numbers: dict[str, Any]) -> None:
    families, gps = numbers["families"], numbers["gps"]
    places = np.arange(len(families) + len(gps))
    first, last = np.split(places, [len(families)])
    groups = {
        "best that fits": (first - 0.2, [f["fitting"]["accuracy"] for f in families.values()]),
        "best of all": (first + 0.2, [f["of_all"]["accuracy"] for f in families.values()]),
        "best GP": (last, list(gps.values())),
    }
    for label, (where, points) in groups.items():
        values, errors = ([point[key] for point in points] for key in ("value", "stderr"))
        bars = axes.bar(where, values, 0.4, yerr=errors, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.set_xticks(places, [*families, *(f"GP: {name}" for name in gps)], fontsize=8)
    axes.set(title="7", ylabel="accuracy (%), with its standard error")
    axes.margins(y=0.25)
    axes.legend(frameon=False, ncols=3, loc="upper left")

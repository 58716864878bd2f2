"""Matthews et al.: the maximum mean discrepancy from the GP against width."""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from widelimit.kernels.exact import nngp
from widelimit.kernels.support import hardware
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.limits.statistics import mmd
from widelimit.verify import datasets
from widelimit.verify.claims.matthews2018.mmd import estimate, rung
from widelimit.verify.reproductions import experiment
from widelimit.verify.reproductions.experiment import Reproduced, Run
from widelimit.verify.reproductions.findings import Measured, PaperFinding

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FUNCTIONS, _DEPTHS = ("identity", "largest_last", "largest_first"), (1, 2, 3)
_NARROW, _WIDE = 5, 50  # the values of H that the verdicts compare
_SAME = (-0.1, 0.1)


class Size(NamedTuple):
    largest: int  # H
    draws: int


DEFAULT, FULL = Size(500, 20_000), Size(500, 200_000)


def reproduce(run: Run, size: Size) -> Reproduced:
    stored = datasets.matthews_mmd()
    x = np.array(stored["x"])
    indices = [index for index in stored["H"] if index <= size.largest]
    curves = list(itertools.product(_FUNCTIONS, _DEPTHS))

    def one(widths: tuple[int, ...]) -> dict[str, Any]:
        net = rung("identity", len(widths), 1).network
        finite = FiniteNetwork(net, x.shape[1:], widths, span=len(x))
        # The control variates that an ensemble keeps by default are of no use here.
        ensemble = Ensemble(
            finite, x, run.seed_for(widths), statistics=lambda _, __, z: [z[:, 0, 0, 0]]
        )
        with hardware.using(None):
            kernels = ensemble.first(size.draws).kernels
        return estimate(kernels, nngp(net, x, backend="numpy"))._asdict()

    widths = {(*curve, index): rung(*curve, index).widths for index in indices for curve in curves}
    steps = run.each("networks", widths.values(), one)
    freedom = size.draws // mmd.GROUP - 1
    found = {}
    for key, layer_widths in widths.items():
        step = steps[layer_widths]
        found[key] = Measured(step["value"].item(), ((step["variance"].item(), freedom),))
    findings = []
    ratio = "log of the ratio of squared MMDs"
    for function in _FUNCTIONS:
        name = function.replace("_", " ").capitalize()
        place = stored["H"].index(_NARROW)
        shallow = found[function, 1, _NARROW].log()
        deep = found[function, 3, _NARROW].log()
        wide = found[function, 3, _WIDE].log()
        theirs, error = (stored[function][k][2][place] for k in ("mmd2_mean", "mmd2_se"))
        findings += [
            PaperFinding(
                f"{name}: the MMD falls from H = {_NARROW} to {_WIDE}", ratio, deep - wide
            ),
            PaperFinding(f"{name}: three layers are further off than one", ratio, deep - shallow),
            PaperFinding(
                f"{name}: at H = {_NARROW} it is the authors'",
                ratio,
                deep - Measured(theirs, ((error**2, 99),)).log(),  # of 100 repeats
                _SAME,
            ),
        ]
    numbers = {
        "H": indices,
        "between_two_rbf_gps": _reference(stored),
        "mmd2": {
            function: [[found[function, d, i].numbers() for i in indices] for d in _DEPTHS]
            for function in _FUNCTIONS
        },
    }
    return Reproduced(findings, numbers, _figure(numbers, stored))


def _reference(stored: Any) -> float:
    """The authors' yardstick: MMD^2 between RBF GPs of lengths sqrt(8) and 2 sqrt(8)."""
    x = np.array(stored["x"])
    squares = np.square(x[:, None] - x).sum(axis=2)
    first, second = (np.exp(-squares / (2 * length**2)) for length in (8**0.5, 2 * 8**0.5))
    return float(estimate(np.tile(first, (2 * mmd.GROUP, 1, 1)), second).value[0])


def _figure(numbers: dict[str, Any], stored: Any) -> "Figure":
    figure = experiment.figure(11, 3.8)
    indices = numbers["H"]
    panels = figure.subplots(1, len(_FUNCTIONS), sharey=True)
    for axes, (function, curves) in zip(panels, numbers["mmd2"].items(), strict=True):
        for n, (depth, curve) in enumerate(zip(_DEPTHS, curves, strict=True)):
            values, errors = np.array([(p["value"], 2 * p["stderr"]) for p in curve]).T
            label = "1 hidden layer" if depth == 1 else f"{depth} hidden layers"
            axes.errorbar(indices, values, errors, fmt=f"C{n}o", ms=3, lw=1, label=label)
            theirs, error = (np.array(stored[function][k][n]) for k in ("mmd2_mean", "mmd2_se"))
            resolved = np.logical_and.accumulate(theirs > 2 * error)
            label = "the authors', where resolved" if depth == _DEPTHS[-1] else ""
            axes.plot(np.array(stored["H"])[resolved], theirs[resolved], "0.6", lw=1, label=label)
        axes.axhline(numbers["between_two_rbf_gps"], color="k", ls="--", lw=1, label="two RBF GPs")
        axes.set(xscale="log", yscale="log", xlabel="H", title=function.replace("_", " "))
    panels[0].set_ylabel("squared MMD, with 2 standard errors")
    panels[0].legend(frameon=False, fontsize=8)
    return figure

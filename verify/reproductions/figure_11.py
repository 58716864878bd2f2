"""Novak et al., Figure 11: accuracy over weight and bias variance, by depth (Appendix G.4)."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from widelimit.kernels.analysis.phase import critical_line
from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.verify.reproductions import experiment
from widelimit.verify.reproductions.classifiers import Kernels, Task, Units, network
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.findings import beats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOISE = 1e-10  # of the mean diagonal
LONG_KERNELS = False


class Figure11Size(NamedTuple):
    train_count: int
    test_count: int
    pixels: int | None  # None leaves the images as they are
    grid: tuple[int, int]  # weight and bias variances
    cnn_depths: tuple[int, ...]
    fcn_depths: tuple[int, ...]


DEFAULT = Figure11Size(200, 400, 8, (12, 5), (1, 10, 100), (1, 10, 100, 1000))
FULL = Figure11Size(500, 1000, None, (50, 50), (1, 10, 100, 1000), (1, 10, 100, 1000))


def reproduce(run: Run, size: Figure11Size, task: Task) -> Reproduced:
    weights = np.linspace(0.1, 5, size.grid[0])
    biases = np.linspace(0, 2, size.grid[1])
    depths = {"CNN": size.cnn_depths, "FCN": size.fcn_depths}
    cells = list(itertools.product(biases.tolist(), weights.tolist()))

    def one(key: tuple[str, int, float, float]) -> Step:
        name, depth, bias_var, weight_var = key
        net = network(name, depth, Units("erf", weight_var, bias_var), "same")
        try:
            kernels = task.exact(net, run)
        except InputError as error:
            if "a variance is too small" not in str(error):
                raise
            count = len(task.train.x)  # with no bias, small weights take the variance to 0
            kernels = Kernels(np.zeros((count, count)), np.zeros((len(task.test.x), count)))
        return {"accuracy": task.gp_scores(kernels, _NOISE)["accuracy"].astype(np.uint8)}

    panels = [(name, depth) for name in depths for depth in depths[name]]
    steps = run.each("exact kernels", ((*p, *cell) for cell in cells for p in panels), one)
    right = {p: np.array([steps[(*p, *cell)]["accuracy"] for cell in cells]) for p in panels}

    # The cells beside the line come from the theory alone, one for each bias variance.
    line_weights, line_biases, _ = critical_line(nn.Activation("erf").function)
    critical = np.interp(biases, line_biases, line_weights)
    nearest = abs(weights - critical[:, None]).argmin(axis=1)
    near = (np.arange(len(weights)) == nearest[:, None]).ravel()
    findings = []
    for name, (first, *_, last) in depths.items():
        deep, shallow = (
            right[name, depth][near].mean(axis=0) - right[name, depth][~near].mean(axis=0)
            for depth in (last, first)
        )
        findings += [
            beats(f"{name}-GP: at depth {last} the critical line beats the rest", deep, 0 * deep),
            beats(f"{name}-GP: that lead is larger than at depth {first}", deep, shallow),
        ]
    grids = {key: values.mean(axis=1).reshape(len(biases), -1) for key, values in right.items()}
    numbers = {
        "weight_vars": weights,
        "bias_vars": biases,
        "critical_weight_vars": critical,
        "accuracy": [{"model": m, "depth": d, "grid": grid} for (m, d), grid in grids.items()],
    }
    return Reproduced(findings, numbers, _figure(grids, weights, biases, line_weights, line_biases))


def _figure(
    grids: dict[tuple[str, int], Array], weights: Array, biases: Array, *line: Array
) -> "Figure":
    names, depths = (sorted(set(each)) for each in zip(*grids, strict=True))
    figure = experiment.figure(1 + 2.6 * len(depths), 4.8)
    values = np.array([*grids.values()])
    panels = figure.subplots(len(names), len(depths), sharex=True, sharey=True)
    for axes, key in zip(panels.ravel(), itertools.product(names, depths), strict=True):
        if key not in grids:
            axes.set_axis_off()
            continue
        mesh = axes.pcolormesh(weights, biases, grids[key], vmin=values.min(), vmax=values.max())
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
        axes.plot(*line, color="red", linewidth=1.2)
        axes.set_title(f"{key[0]}-GP, depth {key[1]}", fontsize=10)
    figure.colorbar(mesh, ax=panels, label="accuracy (%)")
    figure.supxlabel("weight variance (red: the critical line)", fontsize=10)
    figure.supylabel("bias variance", fontsize=10)
    return figure

"""Plots and formulas, as self-contained SVG images or as numbers for the page to draw."""

import base64
import io
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.verify.engine.claim import Check, Curves, Differences, Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_REACH = 4  # margins; an interval further out is drawn at the edge
_LABELLED = 6  # inputs, up to which a matrix shows its numbers
_LEAST_SCALE = 2  # per cent, so that mere noise stays pale


class Bar(NamedTuple):
    """An estimate and its interval, on a scale where the margin runs from -1 to 1."""

    at: float
    low: float
    high: float

    @property
    def is_off_the_scale(self) -> bool:
        return abs(self.at) == _REACH


class Cell(NamedTuple):
    percent: float
    shade: float  # from 0 to 1


def bar(check: Check) -> Bar | None:
    """None for a check with no finite margin or estimate."""
    if check.estimate is None or check.margin is None:
        return None
    values = (check.estimate, *(check.interval or (check.estimate, check.estimate)))
    least, most = check.margin
    if least == most or not all(map(math.isfinite, (*values, least, most))):
        return None
    scaled = [2 * (value - least) / (most - least) - 1 for value in values]
    return Bar(*np.clip(scaled, -_REACH, _REACH).round(2).tolist())


def cells(plot: Plot) -> list[list[Cell]] | None:
    """A small matrix as the rows of a table. None for a plot that needs an image."""
    if not isinstance(plot, Differences) or len(np.asarray(plot.matrix)) > _LABELLED:
        return None
    percent, scale = _percentages(plot)
    return [
        [Cell(value, abs(value) / scale if math.isfinite(value) else 0) for value in row]
        for row in percent.tolist()
    ]


def formula(latex: str) -> str:
    figure = _figure(0.01, 0.01)
    figure.text(0, 0, f"${latex}$", fontsize=12, math_fontfamily="cm")
    return data_url(figure)


def draw(plot: Plot) -> "Figure":
    figure = _figure(4, 2.7)
    axes = figure.add_subplot()
    if isinstance(plot, Differences):
        _differences(plot, axes)
    else:
        _curves(plot, axes)
    return figure


def data_url(figure: "Figure") -> str:
    image = io.BytesIO()
    figure.savefig(
        image, format="svg", bbox_inches="tight", pad_inches=0.05, metadata={"Date": None}
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import

    return Figure((width, height))


def _curves(plot: Curves, axes: "Axes") -> None:
    for label, x, y, error, line in plot.series:
        if line:
            axes.plot(x, y, "--", color="0.35", linewidth=1, label=label)
        else:
            axes.errorbar(x, y, error, fmt="o", markersize=3.5, capsize=2, label=label)
    if plot.logarithmic:
        axes.set(xscale="log", yscale="log")
        ticks = _ticks(plot)
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set_xticks([], minor=True)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def _ticks(plot: Curves) -> list[float]:
    """At each point, and at the ends of each line."""
    ticks: set[float] = set()
    for series in plot.series:
        places = np.ravel(series.x).tolist()
        ticks.update([places[0], places[-1]] if series.line else places)
    return sorted(ticks)


def _differences(plot: Differences, axes: "Axes") -> None:
    percent, scale = _percentages(plot)
    mesh = axes.imshow(percent, cmap="RdBu_r", vmin=-scale, vmax=scale)
    axes.figure.colorbar(mesh, label="% of the diagonal")
    axes.set(xlabel="input", ylabel="input")


def _percentages(plot: Differences) -> tuple[Array, float]:
    """The entries, and the size that gets the deepest colour."""
    percent = 100 * np.asarray(plot.matrix)
    return percent, float(np.abs(percent[np.isfinite(percent)]).max(initial=_LEAST_SCALE))

"""Plots and formulas as SVG images that need nothing from outside."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from widelimit.kernels.visible import visible
from widelimit.verify.claim import Check, Curves, Differences, Plot, Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = {
    Verdict.CONFIRMED: "#1a7f37",
    Verdict.REFUTED: "#b3261e",
    Verdict.INCONCLUSIVE: "#9a6700",
}
_REACH = 4  # margins; an interval further out is drawn at the edge
_LABELLED = 6  # inputs, up to which a matrix shows its numbers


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


def intervals(rows: Sequence[tuple[str, Check]]) -> "Figure":
    """Each check's interval, on a scale where its margin runs from -1 to 1."""
    figure = _figure(4, 0.3 + 0.24 * len(rows))
    axes = figure.add_subplot()
    axes.axvspan(-1, 1, color="#e3f1e6")
    for row, (_, check) in enumerate(rows):
        assert check.margin and check.estimate is not None  # noqa: PT018
        values = np.array([check.estimate, *(check.interval or [check.estimate] * 2)])
        scaled = 2 * (values - check.margin[0]) / (check.margin[1] - check.margin[0]) - 1
        at, low, high = np.clip(scaled, -_REACH, _REACH)
        marker = "o" if abs(at) < _REACH else "<>"[int(at > 0)]
        colour = _COLOURS[check.verdict or Verdict.INCONCLUSIVE]
        axes.plot([low, high], [row, row], color=colour)
        axes.plot([at], [row], marker, color=colour, markersize=4)
    names = [visible(name) for name, _ in rows]
    axes.set_yticks(range(len(rows)), names, parse_math=False, fontsize=8)
    axes.set(xlim=(-_REACH - 0.3, _REACH + 0.3), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xticks([0], ["within the margin"])
    axes.tick_params(length=0)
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
        ends = {end for s in plot.series for end in np.ravel(s.x)[[0, -1]].tolist()}
        ticks = sorted(ends.union(*(np.ravel(s.x).tolist() for s in plot.series if not s.line)))
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set_xticks([], minor=True)
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def _differences(plot: Differences, axes: "Axes") -> None:
    percent = 100 * np.asarray(plot.matrix)
    reach = max(float(np.abs(np.nan_to_num(percent)).max()), 2)
    mesh = axes.imshow(percent, cmap="RdBu_r", vmin=-reach, vmax=reach)
    axes.figure.colorbar(mesh, label="% of the diagonal")
    if len(percent) <= _LABELLED:
        axes.set(xticks=range(len(percent)), yticks=range(len(percent)))
        for (i, j), value in np.ndenumerate(percent):
            colour = "white" if abs(value) > 0.6 * reach else "black"
            axes.text(j, i, f"{value:+.2f}", ha="center", va="center", fontsize=8, color=colour)
    axes.set(xlabel="input", ylabel="input")

"""Predictions as a summary, a table and a picture."""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widelimit.cli import files
from widelimit.cli.data.dataset import Dataset
from widelimit.kernels.inference.posterior import Posterior
from widelimit.kernels.inference.prediction import Prediction
from widelimit.kernels.inference.targets import Targets
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.visible import visible

TABLES, PICTURES = ("csv", "npz"), ("png", "svg", "pdf")
_NAMED_CLASSES, _COUNTED_CLASSES, _DRAWN_OUTPUTS = 50, 20, 6
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_CONVERTED = re.compile(rf"true|false|({_MONTHS})[a-z]*[-/ .]?\d.*", re.IGNORECASE)


class Result(NamedTuple):
    posterior: Posterior
    train: Dataset
    test: Dataset
    prediction: Prediction
    truth: Targets | None

    @property
    def mean(self) -> Array:
        return self.prediction.mean.reshape(len(self.test.x), -1)


def summary(result: Result) -> str:
    count, truth, variance = len(result.mean), result.truth, result.prediction.variance
    if truth is None:
        return f"Predicted {count:,} inputs. They have no labels, so there is no error to report"
    rate, squared = truth.losses(result.mean)
    if truth.classes is not None:
        return (
            f"Test error {rate:.2%} (standard error {np.sqrt(rate * (1 - rate) / count):.2%}): "
            f"{round(rate * count):,} of {count:,} wrong"
        )
    assert variance is not None
    spread = np.sqrt(variance + result.posterior.noise_var + result.posterior.jitter)[:, None]
    covered = np.mean(np.abs(truth.values - result.mean) <= 1.96 * spread)
    return (
        f"Test root mean squared error {np.sqrt(squared):.6g} on {count:,} inputs; {covered:.0%} "
        "of the targets lie in their 95% interval, noise included"
    )


def write(result: Result, path: Path) -> None:
    found, classes, test = result.prediction, result.posterior.classes, result.test
    assert found.variance is not None
    rows = np.arange(len(test.x)) if test.rows is None else test.rows
    with files.replacing(path) as file:
        if path.suffix.lower() == ".npz":
            arrays = {"input": rows, "mean": found.mean, "variance": found.variance}
            arrays |= {"predicted": found.labels, "classes": classes, "true": test.y}  # type: ignore[dict-item]
            kept: dict[str, Any] = {name: a for name, a in arrays.items() if a is not None}
            np.savez(file, **kept)
            return
        names = range(result.mean.shape[1]) if classes is None else classes.tolist()
        suffixes = [visible(f"_{name}") for name in names] if len(names) > 1 else [""]
        columns: dict[str, Any] = {"input": rows}
        if found.labels is not None:
            columns["predicted"] = map(as_text, found.labels.tolist())
            if test.y is not None:
                columns["true"] = map(as_text, test.y.ravel().tolist())
        elif result.truth is not None:
            columns |= dict(zip((f"true{s}" for s in suffixes), result.truth.values.T, strict=True))
        columns |= dict(zip((f"mean{s}" for s in suffixes), result.mean.T, strict=True))
        columns["sd"] = np.sqrt(found.variance)
        text = io.TextIOWrapper(file, encoding="utf-8", errors="replace", newline="")
        csv.writer(text).writerows([columns, *zip(*columns.values(), strict=True)])
        text.detach()


def as_text(label: object) -> object:
    """Without an apostrophe, a spreadsheet would run =1+1, and read 007 as 7 and 3-4 as a date."""
    if not isinstance(label, str) or re.fullmatch(r"0|[1-9]\d{0,14}", label, re.ASCII):
        return label
    text = visible(label)
    return text if text[:1].isalpha() and not _CONVERTED.fullmatch(text) else f"'{text}"


def draw(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.6), layout="constrained")
    axes = figure.subplots()
    if result.posterior.classes is not None:
        _confusion(axes, result, result.posterior.classes)
    elif result.train.x[0].size == 1:
        _fit(axes, result)
    else:
        _against_truth(axes, result)
    with files.replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def _confusion(axes: Any, result: Result, classes: Array) -> None:
    size, predicted = len(classes), result.mean.argmax(axis=1)
    if result.truth is None:
        axes.bar(range(size), np.bincount(predicted, minlength=size))
        axes.set(xlabel="predicted class", ylabel="inputs")
    else:
        counts, seen = np.zeros((size, size), int), result.truth.values.max(axis=1) > 0
        np.add.at(counts, (result.truth.values.argmax(axis=1)[seen], predicted[seen]), 1)
        axes.figure.colorbar(axes.imshow(counts, cmap="Blues"), ax=axes, label="inputs")
        for (row, column), count in np.ndenumerate(counts) if size <= _COUNTED_CLASSES else ():
            colour = "white" if 2 * count > counts.max() else "black"
            axes.text(column, row, count or "", ha="center", va="center", color=colour, size=8)
        axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_title(summary(result), size=10)
    if size <= _NAMED_CLASSES:
        names = [visible(str(name))[:24] for name in classes.tolist()]
        turned = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
        axes.set_xticks(range(size), names, parse_math=False, **turned)
        if result.truth is not None:
            axes.set_yticks(range(size), names, parse_math=False)


def _fit(axes: Any, result: Result) -> None:
    train, test = result.train.x.ravel(), result.test.x.ravel()
    low, high = float(min(train.min(), test.min())), float(max(train.max(), test.max()))
    margin = 0.15 * (high - low) or 1
    grid = np.linspace(low - margin, high + margin, 300)
    curve = result.posterior.predict(grid.reshape(-1, *result.train.x.shape[1:]))
    assert curve.variance is not None
    assert result.train.y is not None
    spread = 1.96 * np.sqrt(curve.variance)
    for n, mean in enumerate(curve.mean.reshape(len(grid), -1).T[:_DRAWN_OUTPUTS]):
        colour, hidden = f"C{n}", "_" * bool(n)  # a legend skips what starts so
        axes.plot(grid, mean, colour, label=f"{hidden}posterior mean")
        band = {"color": colour, "alpha": 0.25, "label": f"{hidden}95% interval, without noise"}
        axes.fill_between(grid, mean - spread, mean + spread, **band)
        axes.plot(train, result.train.y.reshape(len(train), -1)[:, n], "k.", label=f"{hidden}train")
        if result.truth is not None:
            axes.plot(test, result.truth.values[:, n], "rx", label=f"{hidden}test")
    axes.set(xlabel="input", ylabel="target")
    axes.legend()


def _against_truth(axes: Any, result: Result) -> None:
    assert result.prediction.variance is not None
    spread, truth = 1.96 * np.sqrt(result.prediction.variance), result.truth
    for n, mean in enumerate(result.mean.T[:_DRAWN_OUTPUTS]):
        across = np.arange(len(mean)) if truth is None else truth.values[:, n]
        axes.errorbar(across, mean, spread, fmt=".", elinewidth=0.6)
    if truth is not None:
        axes.axline((truth.values.mean(),) * 2, slope=1, color="0.5", linewidth=0.8)
    axes.set(xlabel="input" if truth is None else "target")
    axes.set(ylabel="posterior mean, with its 95% interval without noise")

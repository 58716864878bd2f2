"""Predictions as a summary, a table and a picture."""

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widelimit.cli import files
from widelimit.cli.data.dataset import Dataset
from widelimit.kernels.inference.predicting import Posterior
from widelimit.kernels.inference.prediction import Prediction
from widelimit.kernels.inference.targets import Targets
from widelimit.kernels.inference.tiles import described
from widelimit.kernels.model.inputs import is_ragged
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.visible import visible
from widelimit.kernels.training.outcome import GradientDescent
from widelimit.kernels.training.trajectory import trajectory_of

TABLES = ("csv", "npz")
PICTURES = ("png", "svg", "pdf")
_NAMED_CLASSES = 50
_COUNTED_CLASSES = 20
_DRAWN_OUTPUTS = 6
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_CONVERTED = re.compile(rf"true|false|({_MONTHS})[a-z]*[-/ .]?\d.*", re.IGNORECASE)


class Result(NamedTuple):
    """A prediction and its data. A *row* is a test input, or one of its kept `pixels`."""

    fitted: Posterior | GradientDescent
    train: Dataset
    test: Dataset
    prediction: Prediction
    truth: Targets | None
    pixels: tuple[int, ...] = ()

    @property
    def mean(self) -> Array:
        """(rows, outputs)."""
        return np.reshape(self.prediction.mean, (len(self.test.x) * math.prod(self.pixels), -1))

    @property
    def variance(self) -> Array:
        """(rows,)."""
        assert self.prediction.variance is not None
        return np.ravel(self.prediction.variance)

    @property
    def inputs(self) -> Array:
        """Where each test input is in its file."""
        return np.arange(len(self.test.x)) if self.test.rows is None else self.test.rows


def summary(result: Result) -> str:
    """The test error, in a sentence."""
    inputs = len(result.test.x)
    rows = len(result.mean)
    truth = result.truth
    if truth is None:
        return f"Predicted {inputs:,} inputs. They have no labels, so there is no error to report"
    rate, squared = truth.losses(result.mean)
    if truth.classes is not None:
        # Inputs are independent, and the pixels of one are not.
        rates = truth.misclassified(result.mean).reshape(inputs, -1).mean(axis=1)
        wrong = "pixels wrong" if result.pixels else "wrong"
        return (
            f"Test error {rate:.2%} (standard error {np.sqrt(rates.var() / inputs):.2%}): "
            f"{round(rate * rows):,} of {rows:,} {wrong}"
        )
    error = f"Test root mean squared error {np.sqrt(squared):.6g} on {described(inputs, rows)}"
    if not isinstance(result.fitted, Posterior):  # an ensemble's spread is not about the targets
        return error
    spread = np.sqrt(result.variance + result.fitted.noise_var + result.fitted.jitter)
    covered = np.mean(np.abs(truth.values - result.mean) <= 1.96 * spread[:, None])
    return f"{error}; {covered:.0%} of the targets lie in their 95% interval, noise included"


def write(results: Sequence[Result], path: Path, times: Array | None = None) -> None:
    """The predictions as .npz, or else as CSV. There is one result, or one for each of `times`."""
    with files.replacing(path) as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, **_arrays(results, times))
            return
        text = io.TextIOWrapper(file, encoding="utf-8", errors="replace", newline="")
        writer = csv.writer(text)
        for number, result in enumerate(results):
            columns = _columns(result)
            if times is not None:
                columns = {"time": np.full(len(result.mean), times[number])} | columns
            if number == 0:
                writer.writerow(columns)
            writer.writerows(zip(*columns.values(), strict=True))
        text.detach()


def _arrays(results: Sequence[Result], times: Array | None) -> dict[str, Any]:
    result = results[0]
    prediction = result.prediction
    if times is not None:
        prediction = trajectory_of([each.prediction for each in results], times)
    arrays = {
        "time": times,
        "input": result.inputs,
        "mean": prediction.mean,
        "variance": prediction.variance,
        "predicted": prediction.labels,
        "classes": result.fitted.classes,
        "true": result.test.y,
    }
    return {name: array for name, array in arrays.items() if array is not None}


def _columns(result: Result) -> dict[str, Any]:
    classes = result.fitted.classes
    names = range(result.mean.shape[1]) if classes is None else classes.tolist()
    suffixes = [visible(f"_{name}") for name in names] if len(names) > 1 else [""]
    pixel_count = math.prod(result.pixels)
    columns: dict[str, Any] = {"input": np.repeat(result.inputs, pixel_count)}
    if result.pixels:
        columns["pixel"] = np.tile(np.arange(pixel_count), len(result.inputs))
    if result.prediction.labels is not None:
        columns["predicted"] = map(as_text, np.ravel(result.prediction.labels).tolist())
        if result.test.y is not None:
            columns["true"] = map(as_text, result.test.y.ravel().tolist())
    elif result.truth is not None:
        for suffix, values in zip(suffixes, result.truth.values.T, strict=True):
            columns[f"true{suffix}"] = values
    for suffix, values in zip(suffixes, result.mean.T, strict=True):
        columns[f"mean{suffix}"] = values
    columns["sd"] = np.sqrt(result.variance)
    return columns


def as_text(label: object) -> object:
    """Without an apostrophe, a spreadsheet would run =1+1, and read 007 as 7 and 3-4 as a date."""
    if not isinstance(label, str) or re.fullmatch(r"0|[1-9]\d{0,14}", label, re.ASCII):
        return label
    text = visible(label)
    return text if text[:1].isalpha() and not _CONVERTED.fullmatch(text) else f"'{text}"


def draw(result: Result, path: Path) -> None:
    """A confusion matrix, a fit along one line, or else predictions against targets."""
    picture = figure(7, 5.6)
    axes = picture.subplots()
    if result.fitted.classes is not None:
        _confusion(axes, result, result.fitted.classes)
    elif not result.pixels and _are_numbers(result.train.x) and _are_numbers(result.test.x):
        _fit(axes, result)
    else:
        _against_truth(axes, result)
    save(picture, path)


def _are_numbers(x: Array) -> bool:
    return not is_ragged(x) and x[0].size == 1


def figure(width: float, height: float) -> Any:
    """An empty one, of so many inches."""
    from matplotlib.figure import Figure  # slow to import

    return Figure(figsize=(width, height), layout="constrained")


def save(picture: Any, path: Path) -> None:
    """In the format that the path's suffix names."""
    with files.replacing(path) as file:
        picture.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def _confusion(axes: Any, result: Result, classes: Array) -> None:
    size = len(classes)
    predicted = result.mean.argmax(axis=1)
    counted = "pixels" if result.pixels else "inputs"
    if result.truth is None:
        axes.bar(range(size), np.bincount(predicted, minlength=size))
        axes.set(xlabel="predicted class", ylabel=counted)
    else:
        counts = np.zeros((size, size), int)
        seen = result.truth.values.max(axis=1) > 0
        np.add.at(counts, (result.truth.values.argmax(axis=1)[seen], predicted[seen]), 1)
        axes.figure.colorbar(axes.imshow(counts, cmap="Blues"), ax=axes, label=counted)
        if size <= _COUNTED_CLASSES:
            for (row, column), count in np.ndenumerate(counts):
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
    low = float(min(train.min(), test.min()))
    high = float(max(train.max(), test.max()))
    margin = 0.15 * (high - low) or 1
    grid = np.linspace(low - margin, high + margin, 300)
    curve = result.fitted.predict(grid.reshape(-1, *result.train.x.shape[1:]))
    assert curve.variance is not None
    assert result.train.y is not None
    spread = 1.96 * np.sqrt(curve.variance)
    for n, mean in enumerate(curve.mean.reshape(len(grid), -1).T[:_DRAWN_OUTPUTS]):
        colour = f"C{n}"
        hidden = "_" if n else ""  # a legend skips what starts so
        axes.plot(grid, mean, colour, label=f"{hidden}posterior mean")
        band = {"color": colour, "alpha": 0.25, "label": f"{hidden}95% interval, without noise"}
        axes.fill_between(grid, mean - spread, mean + spread, **band)
        axes.plot(train, result.train.y.reshape(len(train), -1)[:, n], "k.", label=f"{hidden}train")
        if result.truth is not None:
            axes.plot(test, result.truth.values[:, n], "rx", label=f"{hidden}test")
    axes.set(xlabel="input", ylabel="target")
    axes.legend()


def _against_truth(axes: Any, result: Result) -> None:
    spread = 1.96 * np.sqrt(result.variance)
    truth = result.truth
    for n, mean in enumerate(result.mean.T[:_DRAWN_OUTPUTS]):
        across = np.arange(len(mean)) if truth is None else truth.values[:, n]
        axes.errorbar(across, mean, spread, fmt=".", elinewidth=0.6)
    if truth is not None:
        axes.axline((truth.values.mean(),) * 2, slope=1, color="0.5", linewidth=0.8)
        axes.set(xlabel="target")
    else:
        axes.set(xlabel="pixel" if result.pixels else "input")
    axes.set(ylabel="posterior mean, with its 95% interval without noise")

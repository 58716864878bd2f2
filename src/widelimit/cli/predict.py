"""`widelimit predict`."""

import contextlib
import re
import sys
import unicodedata
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from widelimit.cli import files, options, predictions, training
from widelimit.cli.data import sources
from widelimit.cli.data.dataset import Dataset
from widelimit.cli.data.options import DataOptions, with_data_options
from widelimit.cli.options import Backend, Dtype, Model, Threads
from widelimit.kernels.inference.criteria import CRITERIA
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.posterior import SOLVERS, conditioned, inducing_count
from widelimit.kernels.inference.selection import changed, select
from widelimit.kernels.inference.targets import targets_of
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.inference.tuning import tune
from widelimit.kernels.model.inputs import are_graphs, as_inputs, is_ragged
from widelimit.kernels.model.model_file import load_model
from widelimit.kernels.model.network import Network, keeps_pixels
from widelimit.kernels.runtime.covariance import Covariance
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, fraction, one_of, shown, whole_number
from widelimit.kernels.training.clock import Clock, Optimiser
from widelimit.kernels.training.gradient_descent import trained

_RELATIVE_NOISE = 1e-6
_MOST_CLASSES = 1000  # that whole numbers are taken for
_LIST = " With --choose-by, several with commas between."


@with_data_options
def predict(
    reader: DataOptions,
    model: Model,
    train: Annotated[Path, typer.Argument(help=f"Inputs with labels: {options.FORMATS}.")],
    test: Annotated[
        Path | None, typer.Argument(help="Inputs to predict; by default TRAIN's own test set.")
    ] = None,
    test_labels: Annotated[Path | None, typer.Option(help="As --labels, for TEST.")] = None,
    test_count: Annotated[int | None, typer.Option(help="As --count, for TEST.")] = None,
    holdout: Annotated[
        float, typer.Option(help="The share of TRAIN that stands in for a missing set.")
    ] = 0.2,
    task: Annotated[str, typer.Option(help="classify or regress; by the labels' type.")] = "auto",
    noise_var: Annotated[str | None, typer.Option(help=f"The targets' noise.{_LIST}")] = None,
    relative_noise: Annotated[
        str | None,
        typer.Option(
            help=f"That over the mean diagonal; 1e-6 by default, or 0 with --time.{_LIST}"
        ),
    ] = None,
    depth: Annotated[str | None, typer.Option(help=f"The times of the repeat.{_LIST}")] = None,
    weight_var: Annotated[str | None, typer.Option(help=f"For every layer.{_LIST}")] = None,
    bias_var: Annotated[str | None, typer.Option(help=f"For every layer.{_LIST}")] = None,
    choose_by: Annotated[str | None, typer.Option(help=f"{', '.join(CRITERIA)}.")] = None,
    choose_count: Annotated[
        int, typer.Option(help="Choose or tune on at most this many inputs.")
    ] = 2000,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Predictions, as .csv or .npz.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="A picture: .png, .svg or .pdf.")] = None,
    solver: Annotated[str, typer.Option(help=f"{', '.join(SOLVERS)}.")] = "auto",
    width: options.Width = None,
    draws: options.Draws = None,
    seed: options.Seed = 0,
    backend: Backend = "auto",
    dtype: Dtype = "float64",
    store: options.Store = None,
    scheduler: options.Scheduler = None,
    threads: Threads = None,
    ntk: options.Tangent = False,
    time: Annotated[
        str | None,
        typer.Option(
            help="Predict networks that are trained by gradient flow for so long, such as inf or "
            "10,100,1000. It implies --ntk, and --plot then draws the curves."
        ),
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(help="With --time; 1 by default.")] = None,
    tuned: Annotated[
        bool,
        typer.Option(
            "--tune",
            help="First fit the model's parameters, or else its variances, and the noise unless "
            "that is given. By the evidence, or by --choose-by.",
        ),
    ] = False,
    inducing: Annotated[
        int | None,
        typer.Option(
            help="Approximate the posterior on so many of the training inputs, in memory that "
            "grows with their square. --tune and --choose-by still judge exact posteriors."
        ),
    ] = None,
) -> None:
    """Predict with the network's Gaussian process, or its training, and print the error."""
    network = load_model(model)
    task = one_of("task", task, ("auto", "classify", "regress"))
    clock = _clock(time, learning_rate, solver)
    if inducing is not None:
        if clock:
            raise InputError("--inducing is for a posterior; with --time, leave it out")
        inducing_count(inducing, solver)  # before the data are read
    optimiser = Optimiser.of(1.0 if learning_rate is None else learning_rate, momentum=0)
    ntk = ntk or clock is not None
    covariance = options.covariance(network, width, draws, seed, backend, dtype, ntk=ntk)
    if tuned and (width is not None or draws is not None):
        raise InputError("--tune needs an exact kernel's gradient; leave out --width and --draws")
    for path, kinds in ((output, predictions.TABLES), (plot, predictions.PICTURES)):
        if path:
            one_of("file type", path.suffix[1:], kinds)
            files.check_writable(path, model, train, test, reader.labels, test_labels)
    texts = {
        "noise_var": noise_var,
        "relative_noise": relative_noise,
        "depth": depth,
        "weight_var": weight_var,
        "bias_var": bias_var,
    }
    grid = {name: _numbers(name, text) for name, text in texts.items() if text is not None}
    tester = replace(reader, labels=test_labels, count=test_count)
    known, new = _sets(network, train, test, reader, tester, holdout, task == "classify")
    assert known.y is not None
    if choose_by is None or tuned:  # first, as the depth can change the pixels
        covariance, noise = _given(covariance, grid, 0 if clock else _RELATIVE_NOISE)
    pixels = covariance.kept_pixels(known.x)
    rows = int(covariance.row_counts(known.x).sum())
    classify = task == "classify" or (task == "auto" and _are_classes(known.y, rows))
    targets = targets_of(known.y, len(known.x), classify=classify, pixels=pixels)
    truth = None
    if new.y is not None:
        truth = targets.like(new.y, len(new.x), "the test labels", covariance.kept_pixels(new.x))
    if targets.classes is not None:
        _warn_of_labels(targets.classes, new.y)

    resources = Resources(store, scheduler, threads)
    if choose_by is not None or tuned:
        chosen = _shuffled(len(known.x), reader)[: whole_number("choose-count", choose_count)]
        some = Dataset(known.x[chosen], known.y[chosen])
        data = _judged(some, choose_by or "evidence", holdout) | {"classify": classify}
        if tuned:
            held = {name: values[0] for name, values in grid.items() if "noise" in name}
            keys = {"kernel": "ntk" if ntk else "nngp", "backend": backend, "threads": threads}
            covariance, noise = _tuned(covariance, data | held | keys)
        else:
            covariance, noise = _chosen(covariance, data | grid, resources)
    kept = covariance.output_pixels(new.x[0].shape)
    if clock:
        descent = trained(covariance, known.x, targets, noise, optimiser, resources)
        training.report(descent, clock, (known, new), truth, kept, output, plot)
        return

    variance = output is not None or not classify
    found = conditioned(
        covariance,
        known.x,
        targets,
        noise,
        solver,
        resources,
        [new.x],
        variance=variance,
        inducing=inducing,
    )
    prediction = found.predict(new.x, variance=variance)
    result = predictions.Result(found, known, new, prediction, truth, kept)
    try:  # a full disk must not hide the error rate
        if output:
            predictions.write([result], output)
        if plot:
            predictions.draw(result, plot)
    finally:
        print(found, predictions.summary(result), sep="\n")


def _clock(time: str | None, learning_rate: float | None, solver: str) -> Clock | None:
    if time is None:
        if learning_rate is not None:
            raise InputError("--learning-rate is that of training; give --time")
        return None
    if one_of("solver", solver, SOLVERS) != "auto":
        raise InputError("--solver is for a posterior; with --time, leave it out")
    if re.search(r",0\d", time):
        raise InputError(
            f"--time takes times with commas between, as in 10,1000; got {shown(time)}"
        )
    return Clock.of(_numbers("time", time), steps=None)


def _numbers(name: str, text: str) -> list[float]:
    parts = text.split(",")
    has_decimal_comma = re.fullmatch(r"0,\d+", text)
    if not has_decimal_comma:
        with contextlib.suppress(ValueError):
            return [float(part) for part in parts]
    flag = f"--{name.replace('_', '-')}"
    raise InputError(f"{flag} takes numbers with decimal points, as in 0.0,0.5; got {shown(text)}")


def _shuffled(count: int, reader: DataOptions) -> Array:
    seed = whole_number("subset-seed", reader.subset_seed, least=0)
    return np.random.default_rng(seed).permutation(count)


def _held_out(count: int, share: float) -> int:
    if count < 2:
        raise InputError("one input is too few to hold any out; give a test set")
    return min(max(round(fraction("holdout", share) * count), 1), count - 1)


def _sets(
    net: Network,
    train: Path,
    test: Path | None,
    reader: DataOptions,
    tester: DataOptions,
    holdout: float,
    text_labels: bool,
) -> tuple[Dataset, Dataset]:
    whole = reader.read(train, labelled=True, text_labels=text_labels)
    if whole.y is None:
        raise InputError(f"{train} holds no labels or targets; give them with --labels")
    known = reader.prepared(whole, reader.chosen(whole, train), net, train)
    _check_inputs(known.x, train, net)
    assert known.y is not None
    assert known.rows is not None
    if test is None and not sources.has_test_set(train):
        if tester.labels or tester.count:
            raise InputError(
                f"{train} has no test set for --test-labels or --test-count; give TEST"
            )
        order = _shuffled(len(known.x), reader)
        held = _held_out(len(known.x), holdout)
        print(f"There is no test set, so {held:,} inputs are held out at random", file=sys.stderr)
        parts = np.sort(order[held:]), np.sort(order[:held])
        first, second = (
            Dataset(known.x[rows], known.y[rows], rows=known.rows[rows]) for rows in parts
        )
        return first, second
    test = test or train
    is_text = whole.y.dtype.kind == "U"
    other = tester.read(test, "test", labelled=True, text_labels=is_text, like=whole)
    tester = replace(tester, balanced=tester.balanced and tester.count is not None)
    new = tester.prepared(other, tester.chosen(other, test), net, test)
    as_inputs(new.x, str(test), ragged=True)
    if are_graphs(new.x) != are_graphs(known.x):
        raise InputError(f"{train} and {test} must both hold graphs, or neither")
    shape, known_shape = new.x[0].shape, known.x[0].shape
    if len(shape) != len(known_shape) or shape[-1] != known_shape[-1]:
        raise InputError(
            f"the first input in {test} has shape {shape}, and that in {train} has "
            f"{known_shape}; they must agree in their channels and their number of axes"
        )
    _check_inputs(new.x, test, net)
    if new.y is not None and is_text != (new.y.dtype.kind == "U") and new.y.dtype.kind != "f":
        return known._replace(y=known.y.astype(str)), new._replace(y=new.y.astype(str))
    return known, new


def _check_inputs(x: Array, path: Path, net: Network) -> None:
    as_inputs(x, str(path), net, ragged=True)
    if is_ragged(x) and keeps_pixels(net):
        raise InputError(
            f"the model keeps pixels, so it needs a label for each node or step, and {path} can "
            "give only one for each graph or sequence. End the model with a pool or last_step, or "
            "call widelimit.posterior from Python"
        )


def _are_classes(y: Array, rows: int) -> bool:
    """Text, and whole numbers that repeat, if there is one for each row of the kernel."""
    if y.size != rows:
        return False
    if y.dtype.kind in "iu":
        return len(np.unique(y)) <= min(rows // 2, _MOST_CLASSES)
    return y.dtype.kind in "USb"


def _warn_of_labels(classes: Array, test: Array | None) -> None:
    spellings: dict[str, Any] = {}
    for label in classes.tolist():
        plain = unicodedata.normalize("NFKC", str(label)).casefold().rstrip(". ")
        first = spellings.setdefault(plain, label)
        if first != label:
            warnings.warn(
                f"the labels {shown(first)} and {shown(label)} differ only in letter case or "
                "spelling, and count as two classes",
                stacklevel=1,
            )
    if test is None:
        return
    unseen = set(test.ravel().tolist()) - set(classes.tolist())
    if unseen:
        warnings.warn(
            f"the test labels {shown(sorted(unseen))} are not among the training set's, so those "
            "inputs count as wrong",
            stacklevel=1,
        )


def _given(
    covariance: Any, grid: dict[str, list[float]], usual_noise: float
) -> tuple[Covariance, Noise]:
    several = [name for name, values in grid.items() if len(values) > 1]
    if several:
        flag = f"--{several[0].replace('_', '-')}"
        raise InputError(f"{flag} lists several values; give --choose-by, without --tune")
    values: dict[str, Any] = {name: value for name, (value,) in grid.items()}
    absolute = values.pop("noise_var", None)
    relative = values.pop("relative_noise", usual_noise if absolute is None else None)
    return replace(covariance, net=changed(covariance.net, **values)), Noise.of(absolute, relative)


def _judged(data: Dataset, by: str, holdout: float) -> dict[str, Any]:
    """The arguments that give `select` or `tune` its data. `data` is in random order."""
    x, y = data.x, data.y
    assert y is not None
    if one_of("criterion", by, CRITERIA) != "validation":
        return {"x": x, "y": y, "by": by}
    held = _held_out(len(x), holdout)
    return {"x": x[held:], "y": y[held:], "by": by, "validation": (x[:held], y[:held])}


def _chosen(
    covariance: Covariance, keys: dict[str, Any], resources: Resources
) -> tuple[Covariance, Noise]:
    selection = select(covariance, scheduler=resources.scheduler, threads=resources.threads, **keys)
    print(selection)
    noise = selection.noise
    return selection.net, Noise.of(noise.get("noise_var"), noise.get("relative_noise"))


def _tuned(covariance: Any, keys: dict[str, Any]) -> tuple[Covariance, Noise]:
    tuning = tune(covariance.net, **keys)
    print(tuning)
    noise = Noise(tuning.noise_var, relative=False)
    if "relative_noise" in keys:  # of the whole training set's diagonal
        noise = Noise(keys["relative_noise"], relative=True)
    return replace(covariance, net=tuning.net), noise

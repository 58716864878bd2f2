"""The experiments that end in a figure, a JSON file and verdicts."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from widelimit.cli.options import Backend, Threads
from widelimit.cli.reproduce import sets
from widelimit.cli.reproduce.command import Command, Full, Plot, Report, Seed, Store
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, whole_number
from widelimit.verify.reproductions import mmd as discrepancy
from widelimit.verify.reproductions import posteriors as bayesian
from widelimit.verify.reproductions import training as descent
from widelimit.verify.reproductions.classifiers import Split, Task

Count = Annotated[int | None, typer.Option(help="Training images.")]
TestCount = Annotated[int | None, typer.Option(help="Test images.")]
Wide = Annotated[bool, typer.Option("--wide", help="Wide networks and many seeds, for a GPU.")]


def on_images(name: str, experiment: Any) -> Callable[..., None]:
    """The command of a module that has sizes DEFAULT and FULL, and `reproduce(run, size, task)`."""

    def command(
        data: sets.Data = None,
        full: Full = False,
        count: Count = None,
        test_count: TestCount = None,
        seed: Seed = 0,
        report: Report = None,
        plot: Plot = None,
        store: Store = None,
        backend: Backend = "auto",
        threads: Threads = None,
    ) -> None:
        path = sets.located(data)
        size = experiment.FULL if full else experiment.DEFAULT
        job = Command.checked(name, seed, (report, plot, store), path)
        where = devices.resolve(backend)
        size = _with_counts(size, count, test_count)
        task = sets.task(path, (size.train_count, size.test_count), size.pixels, seed)
        _carry_out(job, experiment, size, task, threads, where, full)

    return command


def with_trained_networks(name: str, experiment: Any) -> Callable[..., None]:
    """As `on_images`, for a module that also has the size WIDE, and takes a `Split`."""

    def command(
        data: sets.Data = None,
        full: Full = False,
        wide: Wide = False,
        count: Count = None,
        test_count: TestCount = None,
        seed: Seed = 0,
        report: Report = None,
        plot: Plot = None,
        store: Store = None,
        backend: Backend = "auto",
        threads: Threads = None,
    ) -> None:
        if full and wide:
            raise InputError("--full and --wide are two sizes; give one of them")
        path = sets.located(data)
        size = experiment.FULL if full else experiment.WIDE if wide else experiment.DEFAULT
        job = Command.checked(name, seed, (report, plot, store), path)
        where = devices.resolve(backend)
        size = _with_counts(size, count, test_count)
        counts = size.train_count, size.validation_count, size.test_count
        split = sets.split(path, counts, size.pixels, seed)
        size = size._replace(validation_count=len(split.validation.x))
        _carry_out(job, experiment, size, split, threads, where, full)

    return command


def _with_counts(size: Any, count: int | None, test_count: int | None) -> Any:
    if count is not None:
        size = size._replace(train_count=whole_number("count", count))
    if test_count is not None:
        size = size._replace(test_count=whole_number("test-count", test_count))
    return size


def _carry_out(
    job: Command,
    experiment: Any,
    size: Any,
    images: Task | Split,
    threads: int | None,
    backend: str,
    full: bool,
) -> None:
    size = size._replace(train_count=len(images.train.x), test_count=len(images.test.x))
    classes = np.unique(images.train.y)
    arrays = []
    for side in images:
        arrays += [side.x, np.searchsorted(classes, side.y)]
    tiles = full and experiment.LONG_KERNELS
    job.carry_out(
        lambda run: experiment.reproduce(run, size, images), size, arrays, threads, backend, tiles
    )


def mmd(
    full: Full = False,
    seed: Seed = 0,
    report: Report = None,
    plot: Plot = None,
    store: Store = None,
    threads: Threads = None,
) -> None:
    """Matthews et al.: the discrepancy from the GP against width."""
    job = Command.checked("mmd", seed, (report, plot, store))
    size = discrepancy.FULL if full else discrepancy.DEFAULT
    job.carry_out(lambda run: discrepancy.reproduce(run, size), size, [], threads)


def posteriors(
    snelson: Annotated[Path | None, typer.Option(help="Snelson's set, as a table.")] = None,
    yacht: Annotated[Path | None, typer.Option(help="The UCI yacht set, as a table.")] = None,
    full: Full = False,
    seed: Seed = 0,
    report: Report = None,
    plot: Plot = None,
    store: Store = None,
    threads: Threads = None,
) -> None:
    """Matthews et al.: a finite Bayesian network against its GP."""
    job = Command.checked("posteriors", seed, (report, plot, store), snelson, yacht)
    given = bayesian.problems(sets.table(snelson), sets.table(yacht), seed)
    absent = [flag for flag, path in (("--snelson", snelson), ("--yacht", yacht)) if not path]
    if absent:
        print(f"Some problems are left out; for them give {' and '.join(absent)}", file=sys.stderr)
    size = bayesian.FULL if full else bayesian.DEFAULT
    arrays: list[Array] = []
    for problem in given.values():
        arrays += [*problem.train, problem.test_x]
    job.carry_out(lambda run: bayesian.reproduce(run, size, given), size, arrays, threads)


def training(
    full: Annotated[bool, typer.Option("--full", help="Wider networks. It takes days.")] = False,
    seed: Seed = 0,
    report: Report = None,
    plot: Plot = None,
    store: Store = None,
) -> None:
    """Jacot et al. and Lee et al.: trained networks against their limit."""
    job = Command.checked("training", seed, (report, plot, store))
    size = descent.FULL if full else descent.DEFAULT
    job.carry_out(lambda run: descent.reproduce(run, size), size, [], threads=1)

"""The experiments that end in a figure, a JSON file and verdicts."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from widelimit.cli.options import Backend, Threads
from widelimit.cli.reproduce import sets
from widelimit.cli.reproduce.command import Command as _Command
from widelimit.cli.reproduce.command import Full, Plot, Report, Seed, Store
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import whole_number
from widelimit.verify.reproductions import mmd as discrepancy
from widelimit.verify.reproductions import posteriors as bayesian
from widelimit.verify.reproductions import training as descent


def on_images(name: str, experiment: Any) -> Callable[..., None]:
    """The command of a module that has sizes DEFAULT and FULL, and `reproduce(run, size, task)`."""

    def command(
        data: sets.Data = None,
        full: Full = False,
        count: Annotated[int | None, typer.Option(help="Training images.")] = None,
        test_count: Annotated[int | None, typer.Option(help="Test images.")] = None,
        seed: Seed = 0,
        report: Report = None,
        plot: Plot = None,
        store: Store = None,
        backend: Backend = "auto",
        threads: Threads = None,
    ) -> None:
        path = sets.located(data)
        size = experiment.FULL if full else experiment.DEFAULT
        job = _Command.checked(name, seed, (report, plot, store), path)
        where = devices.resolve(backend)
        counts = (
            size.train_count if count is None else whole_number("count", count),
            size.test_count if test_count is None else whole_number("test-count", test_count),
        )
        task = sets.task(path, counts, size.pixels, seed)
        size = size._replace(train_count=len(task.train.x), test_count=len(task.test.x))
        classes = np.unique(task.train.y)
        arrays = []
        for side in task:
            arrays += [side.x, np.searchsorted(classes, side.y)]
        tiles = full and experiment.LONG_KERNELS
        job.carry_out(
            lambda run: experiment.reproduce(run, size, task), size, arrays, threads, where, tiles
        )

    return command


def mmd(
    full: Full = False,
    seed: Seed = 0,
    report: Report = None,
    plot: Plot = None,
    store: Store = None,
    threads: Threads = None,
) -> None:
    """Matthews et al.: the discrepancy from the GP against width."""
    job = _Command.checked("mmd", seed, (report, plot, store))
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
    job = _Command.checked("posteriors", seed, (report, plot, store), snelson, yacht)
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
    job = _Command.checked("training", seed, (report, plot, store))
    size = descent.FULL if full else descent.DEFAULT
    job.carry_out(lambda run: descent.reproduce(run, size), size, [], threads=1)

"""`widelimit reproduce lee-2018`."""

from pathlib import Path
from typing import Annotated

import typer

from widelimit.cli.options import Backend, Threads
from widelimit.cli.reproduce import sets
from widelimit.cli.reproduce.command import Command, Plot, Report, Store
from widelimit.kernels.support import devices
from widelimit.kernels.support.errors import InputError, one_of
from widelimit.verify.reproductions import lee_2018 as experiment


def lee_2018(
    data: Annotated[Path, typer.Option(help="MNIST in its own order: IDX files, or an .npz.")],
    count: Annotated[
        list[int] | None,
        typer.Option(help="Training images: 1000, 10000 or 50000. Repeatable; the first two."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="All three. It needs 12 GB.")] = False,
    only: Annotated[str | None, typer.Option(help="relu or tanh; both by default.")] = None,
    test_count: sets.TestCount = None,
    report: Report = None,
    plot: Plot = None,
    store: Store = None,
    backend: Backend = "auto",
    threads: Threads = None,
) -> None:
    """Lee et al. 2018, Table 1: the accuracy of dense GPs on MNIST."""
    job = Command.checked("lee-2018", 0, (report, plot, store), data)
    counts = sets.among("count", count or experiment.COUNTS[: 3 if full else 2], experiment.COUNTS)
    activations = experiment.ACTIVATIONS
    chosen = (one_of("activation", only, activations),) if only else activations
    where = devices.resolve(backend)
    task = sets.as_stored(data, test_count, experiment.CLASSES)
    if len(task.train.x) != experiment.TRAINING_SET:
        raise InputError(
            f"the authors' subsets are rows of MNIST's {experiment.TRAINING_SET:,} training "
            f"images, and {data} has {len(task.train.x):,}"
        )
    size = experiment.LeeSize(counts, chosen, len(task.test.x))
    job.carry_out(
        lambda run: experiment.reproduce(run, size, task),
        size,
        [*task.train, *task.test],
        threads,
        where,
        common=(),
    )

"""`widelimit reproduce cntk`."""

from pathlib import Path
from typing import Annotated

import typer

from widelimit.cli.options import Backend, Threads
from widelimit.cli.reproduce import sets
from widelimit.cli.reproduce.command import Command, Plot, Report, Store
from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.support import devices
from widelimit.kernels.support.errors import InputError, whole_number
from widelimit.verify.reproductions import cntk as experiment


def cntk(
    data: Annotated[Path, typer.Option(help="CIFAR-10 in its own order: batches, or an .npz.")],
    count: Annotated[int, typer.Option(help="Training images.")] = experiment.COUNT,
    depth: Annotated[
        list[int] | None,
        typer.Option(help="Of a flattened network: 3, 4, 6, 11 or 21. Repeatable; all."),
    ] = None,
    pooled_count: Annotated[
        int, typer.Option(help="Training images with pooling, which costs 1,000 times more.")
    ] = 0,
    pooled_depth: Annotated[
        list[int] | None, typer.Option(help="Of a pooled network. Repeatable; 3.")
    ] = None,
    test_count: sets.TestCount = None,
    dtype: Annotated[str, typer.Option(help="Of the kernels: float64 or float32.")] = "float64",
    report: Report = None,
    plot: Plot = None,
    store: Store = None,
    backend: Backend = "auto",
    threads: Threads = None,
) -> None:
    """Arora et al. 2019: the accuracy of convolutional NTKs on 2,000 images of CIFAR-10."""
    job = Command.checked("cntk", 0, (report, plot, store), data)
    depths = sets.among("depth", depth or experiment.FLATTENED, experiment.FLATTENED)
    pooled_depths = sets.among("pooled-depth", pooled_depth or [3], experiment.POOLED)
    count = whole_number("count", count)
    pooled_count = whole_number("pooled-count", pooled_count, least=0)
    if pooled_depth and not pooled_count:
        raise InputError("with --pooled-depth, give the training images as --pooled-count")
    dtype = real_type(dtype).name
    where = devices.resolve(backend)
    task = sets.as_stored(data, test_count, experiment.CLASSES)
    size = experiment.CntkSize(
        min(count, len(task.train.x)),
        depths,
        min(pooled_count, len(task.train.x)),
        pooled_depths if pooled_count else (),
        len(task.test.x),
        dtype,
    )
    job.carry_out(
        lambda run: experiment.reproduce(run, size, task),
        size,
        [*task.train, *task.test],
        threads,
        where,
        common=dtype,
    )

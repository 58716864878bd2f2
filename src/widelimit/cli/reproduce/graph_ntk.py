"""`widelimit reproduce graph-ntk`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from widelimit.cli.options import Backend, Threads
from widelimit.cli.reproduce.command import Command, Plot, Report, Store
from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, whole_number
from widelimit.verify.datasets import tu_files
from widelimit.verify.datasets.graphs import read_set
from widelimit.verify.reproductions import graph_ntk as experiment
from widelimit.verify.reproductions import svm_folds
from widelimit.verify.reproductions.graph_ntk import GraphTask


def graph_ntk(
    mutag: Annotated[Path | None, typer.Option(help="MUTAG, in the TU format.")] = None,
    ptc: Annotated[Path | None, typer.Option(help="PTC, which is also called PTC_MR.")] = None,
    proteins: Annotated[Path | None, typer.Option(help="PROTEINS.")] = None,
    blocks: Annotated[
        list[int] | None, typer.Option(help="Aggregations to try. Repeatable; the authors'.")
    ] = None,
    layers: Annotated[
        list[int] | None, typer.Option(help="Layers in a block. Repeatable; 1, 2 and 3.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="120 values of C, in place of 25.")] = False,
    seed: Annotated[int, typer.Option(help="Picks the folds of a set with no NAME_folds.txt.")] = 0,
    report: Report = None,
    plot: Plot = None,
    store: Store = None,
    backend: Backend = "auto",
    threads: Threads = None,
) -> None:
    """Du et al. 2019: the ten-fold accuracy of an SVM on the graph NTK."""
    given = zip(experiment.TABLE, (mutag, ptc, proteins), strict=True)
    paths = {name: path for name, path in given if path}
    if not paths:
        raise InputError("give at least one of --mutag, --ptc and --proteins")
    job = Command.checked("graph-ntk", seed, (report, plot, store), *paths.values())
    svm_folds.svm()  # found out before the kernels, which take minutes
    where = devices.resolve(backend)
    size = experiment.GraphSize(
        {name: _rising("blocks", blocks) or experiment.TABLE[name].blocks for name in paths},
        _rising("layers", layers) or experiment.LAYERS,
        experiment.FULL_COSTS if full else experiment.COSTS,
    )
    tasks = {name: _task(name, path, seed) for name, path in paths.items()}
    job.carry_out(
        lambda run: experiment.reproduce(run, size, tasks), size, [], threads, where, common=()
    )


def _rising(option: str, values: list[int] | None) -> tuple[int, ...]:
    return tuple(sorted({whole_number(option, value, most=20) for value in values or ()}))


def _task(name: str, path: Path, seed: int) -> GraphTask:
    """The graphs with their nodes' labels alone, as the authors have them."""
    graphs, y, channels, _ = read_set(path)
    count = experiment.TABLE[name].graphs
    if len(graphs) != count:
        raise InputError(f"{name} has {count:,} graphs, and {path} has {len(graphs):,}")
    if y is None or y.ndim != 1 or len(np.unique(y)) != experiment.CLASSES or not channels.labels:
        raise InputError(f"{path} needs labels for its nodes, and two classes of graphs")
    graphs = [Graph(each.features[:, channels.attributes :], each.adjacency) for each in graphs]
    y = np.unique(y, return_inverse=True)[1]
    folds = _folds(path, count)
    if folds is None:
        print(f"{path} has no NAME_folds.txt, so its folds are random", file=sys.stderr)
        folds = svm_folds.stratified(y, seed)
    if any(len(np.unique(folds[y == label])) < 3 for label in range(experiment.CLASSES)):
        raise InputError(f"each class of {path} must be in three folds, since two are left out")
    return GraphTask(graphs, y, folds)


def _folds(path: Path, count: int) -> Array | None:
    with tu_files.opened(path) as parts:
        edges: Any = parts["a"]  # on disk, or in a zip
        file = edges.parent / f"{edges.name[: -len('A.txt')]}folds.txt"
        if not file.exists():
            return None
        folds = tu_files.numbers_in(file, columns=1).whole("a fold must be a whole number")[:, 0]
        if len(folds) != count or set(folds) - {0} != set(range(1, svm_folds.FOLDS + 1)):
            raise InputError(
                f"{file} must give each of the {count:,} graphs its test fold, from 1 to "
                f"{svm_folds.FOLDS} or 0 for none, and leave no fold empty"
            )
    return folds

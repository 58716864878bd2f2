"""`widelimit reproduce table-1`."""

import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from widelimit.cli import files, options
from widelimit.cli.data.options import DataOptions
from widelimit.cli.options import Backend, Threads
from widelimit.cli.reproduce import sets
from widelimit.kernels.inference.store import local_folder, require_zarr
from widelimit.kernels.inference.targets import labels_of
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.support.errors import InputError, one_of, whole_number
from widelimit.verify.report.terminal import PlainConsole, table
from widelimit.verify.reproductions import table_1
from widelimit.verify.reproductions.experiment import LabelledInputs

FORMAT = 1
_SHORT_COUNT = 5000
_SHORT_SEARCH = 2000
_FULL_SEARCH = 5000


def table_one(
    data: sets.Data = None,
    dataset: Annotated[
        str | None,
        typer.Option(help=f"To show the paper's figures: {', '.join(table_1.PUBLISHED)}."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="The paper's size and grid.")] = False,
    count: Annotated[int | None, typer.Option(help="Training inputs; 5,000 unless --full.")] = None,
    test_count: Annotated[int | None, typer.Option(help="Test inputs; all by default.")] = None,
    search_count: Annotated[
        int | None, typer.Option(help="Training and validation inputs to choose on; 2,000 each.")
    ] = None,
    only: Annotated[str | None, typer.Option(help="fcn or cnn; both by default.")] = None,
    report: Annotated[Path | None, typer.Option("--json", help="Also write the numbers.")] = None,
    store: options.Store = None,
    scheduler: options.Scheduler = None,
    backend: Backend = "auto",
    threads: Threads = None,
) -> None:
    """Novak et al., Table 1: the test error of FCN-GP and CNN-GP."""
    if not dataset and not data:
        dataset = "fashion-mnist"
    data = sets.located(data)
    published = table_1.PUBLISHED[one_of("dataset", dataset, table_1.PUBLISHED)] if dataset else {}
    families = [one_of("model", only, table_1.DTYPES)] if only else list(table_1.DTYPES)
    if report:
        files.check_writable(report, data)
    folder = None if store is None else local_folder(store)
    if folder:  # found out before the search, which takes minutes
        require_zarr()
    if search_count is None:
        search_count = _FULL_SEARCH if full else _SHORT_SEARCH
    if count is None and not full:
        count = _SHORT_COUNT
    train, some, validation, test = _sets(data, count, test_count, search_count)
    where = Resources(folder, scheduler, threads)
    grid = table_1.PAPER if full else table_1.SHORT
    results = {}
    for family in families:
        name = f"{family.upper()}-GP"
        key = table_1.search_key(family, grid, some, validation)
        saved = folder / f"search-{key}.json" if folder else None
        trials = _saved(saved)
        if not trials:
            print(f"{name}: choosing on {len(some.x):,} training inputs", file=sys.stderr)
            trials = table_1.search(family, grid, some, validation, backend, where)
            if saved:
                files.make_folder(saved.parent)
                with files.replacing(saved) as file:
                    file.write(json.dumps(trials).encode())
        print(f"{name}: {_described(trials[0])}, on {len(train.x):,} inputs", file=sys.stderr)
        found = table_1.evaluate(family, trials[0], train, test, backend, where)
        results[name] = found | {"published_percent": published.get(family), "search": trials}
    try:
        if report:
            sizes = {"search_inputs": len(some.x), "validation_inputs": len(validation.x)}
            content = {"format": FORMAT, "experiment": "table-1", "dataset": dataset} | sizes
            with files.replacing(report) as file:
                file.write(json.dumps(content | {"results": results}, indent=1).encode())
    finally:
        _show(results)


@sets.without_options()
def _sets(
    data: Path, count: int | None, test_count: int | None, searched: int
) -> list[LabelledInputs]:
    """For training, for training in the search, for validation and for the test."""
    reader = DataOptions(standardise=True)
    whole, other = sets.both_sets(data, reader)
    assert whole.y is not None
    assert other.y is not None
    most, _ = table_1.sizes(len(whole.x))
    count = most if count is None else min(whole_number("count", count), most)
    tested = None if test_count is None else whole_number("test-count", test_count)
    searched = whole_number("search-count", searched)
    net = table_1.network("cnn", "relu", 1, 1)
    parts = slice(count), slice(min(searched, most)), slice(most, most + searched), slice(tested)
    names = np.unique(np.concatenate([whole.y.ravel(), other.y.ravel()]))
    found = []
    for source, rows in zip((whole, whole, whole, other), parts, strict=True):
        x, y, *_ = reader.prepared(source, rows, net, data)
        assert y is not None
        found.append(LabelledInputs(x, np.searchsorted(names, labels_of(y, len(x), "y"))))
    _, search, validation, _ = found
    missing = set(validation.y) - set(search.y)
    if missing:
        raise InputError(
            f"the class {names[min(missing)]} is among the last inputs of {data}, which validate, "
            "and not among the first. Shuffle the training set, or raise --search-count"
        )
    return found


def _saved(path: Path | None) -> Any:
    """A damaged search is done again."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes()) if path else None
    return None


def _described(best: dict[str, Any]) -> str:
    variance = "q*" if best["activation"] == "erf" else "bias_var"
    return (
        f"{best['activation']}, depth {best['depth']}, {variance} {best['variance']:g}, relative "
        f"noise {best['relative_noise']:g}"
    )


def _show(results: dict[str, dict[str, Any]]) -> None:
    rows = table("model", "chosen", "training inputs", "test error", "the paper's, at full size")
    for name, found in results.items():
        rate = found["wrong"] / found["test_inputs"]
        paper = found["published_percent"]
        error = math.sqrt(rate * (1 - rate) / found["test_inputs"])
        cells = f"{found['training_inputs']:,}", f"{rate:.2%} +- {error:.2%}"
        rows.add_row(name, _described(found), *cells, "" if paper is None else f"{paper:.2f}%")
    PlainConsole(120).print(rows)

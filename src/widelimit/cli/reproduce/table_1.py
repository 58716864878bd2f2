"""`widelimit reproduce table-1`."""

import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from widelimit._version import __version__
from widelimit.cli import files, options
from widelimit.cli.data.dataset import Dataset
from widelimit.cli.data.options import DataOptions
from widelimit.cli.options import Backend, Threads
from widelimit.cli.reproduce import command, sets
from widelimit.cli.reproduce.steps import Steps
from widelimit.kernels.inference.store import local_folder, require_zarr
from widelimit.kernels.inference.targets import labels_of
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.support.errors import InputError, one_of, variance, whole_number
from widelimit.verify.report.terminal import PlainConsole, table
from widelimit.verify.reproductions import findings, table_1, table_1_search
from widelimit.verify.reproductions.experiment import LabelledInputs, Run
from widelimit.verify.reproductions.table_1_search import Search, Setting, Trial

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
    validation_count: Annotated[
        int | None, typer.Option(help="Validation inputs to choose on; as --search-count.")
    ] = None,
    final_count: Annotated[
        int | None, typer.Option(help="Training inputs on which the best are compared again.")
    ] = None,
    finalists: Annotated[int, typer.Option(help="Networks in that second round.")] = 4,
    depth: Annotated[list[int] | None, typer.Option(help="A depth to try. Repeatable.")] = None,
    relative_noise: Annotated[
        list[float] | None, typer.Option(help="A noise to try. Repeatable.")
    ] = None,
    steps: Annotated[
        Path | None, typer.Option(help="A folder for finished steps; it needs no extra.")
    ] = None,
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
    grid = table_1.PAPER if full else table_1.SHORT
    if depth:
        grid = grid._replace(depths=tuple(sorted({whole_number("depth", each) for each in depth})))
    tried = relative_noise or table_1_search.RELATIVE_NOISES
    noises = tuple(sorted({variance("relative-noise", each) for each in tried}))
    finalists = whole_number("finalists", finalists)
    asked = {"count": count, "search-count": search_count, "final-count": final_count}
    asked |= {"validation-count": validation_count, "test-count": test_count}
    split = _split(data, {key: whole_number(key, n) for key, n in asked.items() if n is not None})
    where = Resources(folder, scheduler, threads)
    run = Run(0, backend, lambda _, compute: compute())
    if steps:
        run = Run(0, backend, Steps(steps, f"table-1 {__version__}").remembered)

    results = {}
    claims = []
    for family in families:
        name = f"{family.upper()}-GP"
        search = Search(family, noises, split.search, split.validation)
        first = last = _trials(search, grid, run, where)
        if split.final:
            best = list(table_1_search.by_network(first))[:finalists]
            last = _trials(search._replace(train=split.final), best, run, where)
        print(f"{name}: {_described(last[0])}, on {len(split.train.x):,} inputs", file=sys.stderr)
        found = table_1.evaluate(family, last[0], split.train, split.held, split.test, run, where)
        results[name] = found | {
            "published_percent": published.get(family),
            "search": first,
            "final_search": last if split.final else None,
            "choice": table_1_search.clarity(last, len(split.validation.x)),
        }
        if dataset:
            claims.append(table_1.finding(dataset, family, found))
    checks = findings.judged(claims) if claims else []
    growths = findings.growth_to_decide(claims) if claims else []
    try:
        if report:
            content = {
                "format": FORMAT,
                "experiment": "table-1",
                "dataset": dataset,
                "search_inputs": len(split.search.x),
                "validation_inputs": len(split.validation.x),
                "final_inputs": len(split.final.x) if split.final else None,
                "claims": [*map(command.as_json, checks, growths)],
                "results": results,
            }
            with files.replacing(report) as file:
                file.write(json.dumps(command.plain(content), indent=1).encode())
    finally:
        _show(results)
        if checks:
            command.show(checks)


class _Split(NamedTuple):
    train: LabelledInputs
    search: LabelledInputs  # the search's training set
    final: LabelledInputs | None  # and its second round's
    validation: LabelledInputs  # the search's part of `held`
    held: LabelledInputs
    test: LabelledInputs


@sets.without_options()
def _split(data: Path, counts: dict[str, int]) -> _Split:
    """`counts` has the options that were given."""
    reader = DataOptions(standardise=True)
    whole, other = sets.both_sets(data, reader)
    assert whole.y is not None
    assert other.y is not None
    most, held = table_1.sizes(len(whole.x))
    net = table_1.network("cnn", "relu", 1, 1)
    names = np.unique(np.concatenate([whole.y.ravel(), other.y.ravel()]))

    def part(source: Dataset, rows: slice) -> LabelledInputs:
        x, y, *_ = reader.prepared(source, rows, net, data)
        assert y is not None
        return LabelledInputs(x, np.searchsorted(names, labels_of(y, len(x), "y")))

    trained = [counts.get("count", most), counts["search-count"], counts.get("final-count", 0)]
    validated = [counts.get("validation-count", trained[1]), counts.get("test-count", held)]
    training = part(whole, slice(min(max(trained), most)))
    validation = part(whole, slice(most, most + max(validated)))
    train, search, final = (LabelledInputs(training.x[:n], training.y[:n]) for n in trained)
    some, every = (LabelledInputs(validation.x[:n], validation.y[:n]) for n in validated)
    test = part(other, slice(counts.get("test-count")))
    split = _Split(train, search, final if len(final.x) else None, some, every, test)
    for option, side in (("search-count", split.search), ("final-count", split.final)):
        if side and (missing := set(split.validation.y) - set(side.y)):
            raise InputError(
                f"the class {names[min(missing)]} is among the last inputs of {data}, which "
                f"validate, and not among the first. Shuffle the training set, or raise --{option}"
            )
    return split


def _trials(
    search: Search, candidates: table_1.Grid | list[Setting], run: Run, where: Resources
) -> list[Trial]:
    """From the store, if it has this search whole. A damaged one is done again."""
    saved = Path(where.store) / f"search-{search.key(candidates)}.json" if where.store else None
    trials: list[Trial] = []
    with contextlib.suppress(OSError, ValueError):
        trials = json.loads(saved.read_bytes()) if saved else []
    if trials:
        return trials
    name = f"{search.family.upper()}-GP"
    print(f"{name}: choosing on {len(search.train.x):,} training inputs", file=sys.stderr)
    if isinstance(candidates, table_1.Grid):
        candidates = table_1_search.settings_of(candidates)
    trials = search.trials(candidates, run, where)
    if saved:
        files.make_folder(saved.parent)
        with files.replacing(saved) as file:
            file.write(json.dumps(trials).encode())
    return trials


def _described(best: dict[str, Any]) -> str:
    variance = "q*" if best["activation"] == "erf" else "bias_var"
    return (
        f"{best['activation']}, depth {best['depth']}, {variance} {best['variance']:g}, relative "
        f"noise {best['relative_noise']:g}"
    )


def _show(results: dict[str, dict[str, Any]]) -> None:
    errors = "validation error", "test error", "the paper's, at full size"
    rows = table("model", "chosen", "training inputs", *errors)
    for name, found in results.items():
        paper = found["published_percent"]
        rows.add_row(
            name,
            _described(found),
            f"{found['training_inputs']:,}",
            _rate(found["validation_wrong"], found["validation_inputs"]),
            _rate(found["wrong"], found["test_inputs"]),
            "" if paper is None else f"{paper:.2f}%",
        )
    console = PlainConsole(140)
    console.print(rows)
    for name, found in results.items():
        if choice := found["choice"]:
            console.print(
                f"{name}: the choice is {'beyond' if choice['beyond_noise'] else 'within'} its "
                f"noise. It leads by {choice['lead']['value']:.2%} +- "
                f"{choice['lead']['stderr']:.2%}, and clearly beats "
                f"{choice['rivals'] - choice['rivals_within_noise']} of {choice['rivals']} rivals."
            )


def _rate(wrong: int, count: int) -> str:
    rate = wrong / count
    return f"{rate:.2%} +- {math.sqrt(rate * (1 - rate) / count):.2%}"

"""What the experiments' commands share: their options, their files and their verdicts."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from widelimit._version import __version__
from widelimit.cli import files
from widelimit.cli.reproduce.steps import Steps
from widelimit.kernels.inference.store import fingerprint, local_folder
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import one_of, whole_number
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Verdict
from widelimit.verify.report import terminal
from widelimit.verify.reproductions import findings
from widelimit.verify.reproductions.experiment import Reproduced, Run

FORMAT = 1

Full = Annotated[bool, typer.Option("--full", help="The paper's size. It can take days or more.")]
Seed = Annotated[int, typer.Option(help="Picks the subsets and the networks.")]
Report = Annotated[Path | None, typer.Option("--json", help="The numbers; NAME.json by default.")]
Plot = Annotated[Path | None, typer.Option(help="The figure, as .png, .svg or .pdf; NAME.png.")]
Store = Annotated[
    str | None, typer.Option(help="Finished steps, from which it resumes; NAME.store by default.")
]


class Command(NamedTuple):
    name: str
    seed: int
    report: Path
    plot: Path
    store: Path

    @classmethod
    def checked(
        cls,
        name: str,
        seed: int,
        outputs: tuple[Path | None, Path | None, str | None],
        *inputs: Path | None,
    ) -> "Command":
        """`outputs` are the report, the plot and the store."""
        report = outputs[0] or Path(f"{name}.json")
        plot = outputs[1] or Path(f"{name}.png")
        store = local_folder(outputs[2] or f"{name}.store")
        one_of("plot format", plot.suffix[1:], ("png", "svg", "pdf"))
        for path in (report, plot):
            files.check_writable(path, *inputs)
        return cls(name, whole_number("seed", seed, least=0), report, plot, store)

    def carry_out(
        self,
        reproduce: Callable[[Run], Reproduced],
        size: Any,
        data: Iterable[Array],
        threads: int | None,
        backend: str = "numpy",
        tiles: bool = False,
        common: Any = None,
    ) -> None:
        """Run the experiment, write its files, and exit with the status of its verdicts.

        If each step's key has its own size, `common` is the rest of what the steps depend on.
        Runs of different sizes then share them.
        """
        start = time.monotonic()
        hashes = [fingerprint(array) for array in data]
        common = size if common is None else common
        steps = Steps(self.store, repr((self.name, __version__, self.seed, common, hashes)))
        run = Run(self.seed, backend, steps.remembered, steps.folder / "tiles" if tiles else None)
        with hardware.algebra(threads):
            outcome = reproduce(run)
        checks = findings.judged(outcome.findings)
        growths = findings.growth_to_decide(outcome.findings)
        show(checks)
        content = {
            "format": FORMAT,
            "experiment": self.name,
            "version": __version__,
            "seed": self.seed,
            "size": size,
            "data": hashes,
            "error_rate": findings.ERROR_RATE,
            "seconds": round(time.monotonic() - start, 1),
            "claims": [*map(as_json, checks, growths)],
            "numbers": outcome.numbers,
        }
        with files.replacing(self.report) as file:
            file.write(json.dumps(plain(content), indent=1).encode())
        with files.replacing(self.plot) as file:
            outcome.figure.savefig(file, format=self.plot.suffix[1:].lower(), dpi=100)
        print(f"Wrote {self.plot} and {self.report}", file=sys.stderr)
        verdicts = ((check.verdict or Verdict.INCONCLUSIVE, Verdict.CONFIRMED) for check in checks)
        raise typer.Exit(decide.exit_status(verdicts))


def as_json(check: Check, growth: float) -> dict[str, Any]:
    return {
        "statement": check.name,
        "verdict": check.verdict or findings.UNTESTED,
        "quantity": check.detail,
        "estimate": check.estimate,
        "interval": check.interval,
        "margin": check.margin,
        "growth_to_decide": growth if check.verdict is Verdict.INCONCLUSIVE else None,
    }


def show(checks: list[Check]) -> None:
    rows = terminal.table("claim", "verdict", "estimate", "interval", "holds if", "quantity")
    for check in checks:
        assert check.margin
        low, high = check.margin
        if low == -math.inf:
            rule = f"< {high:g}"
        elif high == math.inf:
            rule = f"> {low:g}"
        else:
            rule = terminal.margin(check.margin)
        rows.add_row(
            check.name,
            terminal.coloured(check.verdict) if check.verdict else findings.UNTESTED,
            f"{check.estimate:.3g}",
            " .. ".join(f"{end:.3g}" for end in check.interval or ()),
            rule,
            check.detail,
        )
    console = terminal.PlainConsole(140)
    console.print(rows)
    console.print(f"The chance that any verdict is wrong is {findings.ERROR_RATE:.0%}.")


def plain(value: Any) -> Any:
    """What JSON can hold. A number that is not finite becomes null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value

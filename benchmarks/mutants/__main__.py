"""Apply bugs one at a time to a copy of the checkout, and report what catches each."""

import argparse
import functools
import hashlib
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import bugs, jobs, sandbox, stages, table
from .jobs import PASSED, SILENT, UNCHANGED, Outcome
from .stages import STDERR, Stage

STEPS = ("battery", "suite", "tests")
_BATTERY = "benchmarks/mutants/battery/*.py"


class Log:
    """The latest outcome of each step. An edit to a mutant's file voids its outcomes."""

    def __init__(self, path):
        self._path, self._outcomes = path, {}
        for line in path.read_text().splitlines() if path.exists() else []:
            entry = json.loads(line)
            self._outcomes[tuple(entry["id"])] = Outcome(**entry["outcome"])

    @staticmethod
    def _id(step, mutant):
        return step, mutant.key, hashlib.sha256(mutant.source.encode()).hexdigest()[:16]

    def get(self, step, mutant):
        return self._outcomes.get(self._id(step, mutant))

    def result(self, step, mutant):
        outcome = self.get(step, mutant)
        return outcome.result if outcome else None

    def add(self, step, mutant, outcome):
        self._outcomes[self._id(step, mutant)] = outcome
        entry = {"id": self._id(step, mutant), "bug": mutant.shown, "outcome": outcome._asdict()}
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


def carry_out(step, judge, mutants, log, pool, progress=None):
    def one(mutant):
        return mutant, judge(mutant)

    for done, (mutant, outcome) in enumerate(pool.map(one, mutants), 1):
        log.add(step, mutant, outcome)
        STDERR.print(
            f"{step} {progress or f'{done}/{len(mutants)}'}: {mutant.file}:{mutant.line}:",
            f"{outcome.result} ({outcome.by or '-'}, {outcome.seconds:.1f} s)",
        )


def draw(options, clean, battery, log, pool):
    """Random mutants, up to the one that makes `--count` silent. Also says what is in scope."""
    sites = [site for file in bugs.targets(clean.root) for site in bugs.sites(clean.root, file)]
    reached = [site for site in sites if battery.reach.jobs(site.file, site.line)]
    lines, all_lines = (len({(site.file, site.line) for site in some}) for some in (reached, sites))
    print(
        f"Seed {options.seed}. The battery's {len(battery.traces)} calls reach {lines:,} of the "
        f"{all_lines:,} lines that can be mutated ({lines / all_lines:.0%}), with {len(reached):,} "
        "sites."
    )
    stream = bugs.drawn(clean.root, reached, options.seed)
    mutants, silent = [], 0
    while silent < options.count:
        # No more than could still be needed, so that the processes do not change the sample.
        batch = list(itertools.islice(stream, min(options.count - silent, 4 * options.processes)))
        new = [mutant for mutant in batch if not log.get("battery", mutant)]
        if not batch or (new and "battery" not in options.steps):
            break
        carry_out("battery", battery.judge, new, log, pool, f"{silent}/{options.count} silent")
        mutants += batch
        silent += sum(log.result("battery", mutant) == SILENT for mutant in batch)
    return mutants


def battery_of(options, clean, pool):
    own = [str(path.relative_to(clean.root)) for path in clean.root.glob(_BATTERY)]
    path = options.folder / "battery.pickle"
    battery = Stage(jobs.Battery, clean, path, pool, slack=8, also=own)
    if "battery" in options.steps:
        control = battery.judge_no_bug()
        STDERR.print(f"battery with no bug: {control.result} ({control.seconds:.1f} s)")
        if control.result != UNCHANGED:
            raise SystemExit(f"'{control.by}' does not give its kept result. Delete {path}")
    return battery


def measure(options, clean, pool):
    log = Log(options.folder / "log.jsonl")
    battery = battery_of(options, clean, pool)
    mutants = list(bugs.named(clean.root))
    if "battery" in options.steps:
        new = [mutant for mutant in mutants if not log.get("battery", mutant)]
        carry_out("battery", battery.judge, new, log, pool)
    mutants += draw(options, clean, battery, log, pool)

    def due(step, candidates):
        states = (None, PASSED) if options.survivors else (None,)
        wanted = (m for m in candidates if options.only in f"{m.file}:{m.line} {m.shown}")
        return [m for m in wanted if step in options.steps and log.result(step, m) in states]

    harmful = [m for m in mutants if m.named or log.result("battery", m) == SILENT]
    if waiting := due("suite", harmful):
        if options.plain:
            judge = functools.partial(stages.plain_suite, clean)
        else:
            judge = Stage(jobs.Suite, clean, options.folder / "suite.pickle", pool, slack=60).judge
        carry_out("suite", judge, waiting, log, pool)
    survivors = [mutant for mutant in harmful if log.result("suite", mutant) == PASSED]
    carry_out("tests", functools.partial(stages.tests, clean), due("tests", survivors), log, pool)
    print(table.markdown(mutants, log))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutants", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="of the random mutants")
    add("--count", type=int, default=60, help="of those that silently change a result")
    add("--processes", type=int, default=2)
    add("--steps", nargs="*", choices=STEPS, default=STEPS, help="with none, only the table")
    add("--survivors", action="store_true", help="try again those that a step has let through")
    add("--only", default="", metavar="TEXT", help="try those whose FILE:LINE or name has this")
    add("--plain", action="store_true", help="run the whole of `widelimit verify --effort quick`")
    add("--folder", type=Path, default=Path(".mutants"), help="for the log, traces and copies")
    options = parser.parse_args()
    if options.count < 0 or options.processes < 1:
        parser.error("--count must be at least 0, and --processes at least 1")
    options.folder = options.folder.resolve()

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the fork server must have no threads
    with sandbox.clean_copy(options.folder) as clean:
        pool = ThreadPoolExecutor(options.processes)
        try:
            measure(options, clean, pool)
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()

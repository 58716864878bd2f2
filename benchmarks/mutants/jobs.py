"""What runs inside a copy: the battery's calls or the suite's claims, traced or on trial."""

import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import coverage

from . import sandbox
from .reach import COMPILED

IMPORT = "import"
UNCHANGED, BITS_ONLY, SILENT, PASSED = "unchanged", "bits only", "silent", "passed"


class Outcome(NamedTuple):
    result: str
    by: str = ""  # the call, claim or test that noticed
    detail: str = ""
    seconds: float = 0  # of CPU


class Trace(NamedTuple):
    lines: dict[str, set[int]]
    seconds: float
    expected: Any


class Battery:
    """Decides whether a mutant changes a result."""

    unnoticed = UNCHANGED

    def __init__(self):
        from .battery import CALLS

        self.jobs = CALLS
        self.slow = {name for name, call in CALLS.items() if call.is_slow}

    def expect(self, name):
        """Only the first seed, since the others run the same lines."""
        with warnings.catch_warnings(action="error"):
            return self.jobs[name].observe()

    def complete(self, name, first):
        return first, self.jobs[name].replicate()

    def judge(self, name, expected):
        call, (first, replicates) = self.jobs[name], expected
        with warnings.catch_warnings(record=True, action="always") as caught:
            differs = call.differs(first)
            result = SILENT if differs else UNCHANGED
            if differs and call.seeds and not call.differs_in_law(replicates):
                result = BITS_ONLY
        if caught:
            return "warned", str(caught[0].message)
        return result, ""


class Suite:
    """Runs one claim as `widelimit verify --effort quick` does."""

    unnoticed = PASSED
    slow = frozenset()  # no claim is ever skipped

    def __init__(self):
        from widelimit.verify.suite.catalog import catalog
        from widelimit.verify.suite.run import run

        self.jobs, self._run = catalog(), run

    def expect(self, name):
        result, detail = self.judge(name, None)
        if result != PASSED:
            raise SystemExit(f"{name} fails with no bug: {result} {detail}")

    def complete(self, name, first):
        return None

    def judge(self, name, expected):
        with warnings.catch_warnings(action="ignore"):
            report = self._run([name], effort="quick", threads=2)
        (outcome,) = report.outcomes
        if report.exit_status == 0:
            return PASSED, ""
        if outcome.crash:
            return "crashed", outcome.crash
        # An erratum that is confirmed counts as refuted: it too is a verdict against the truth.
        return "inconclusive" if outcome.verdict == "inconclusive" else "refuted", ""


def load(kind, root):
    """The names of the jobs and of the slow ones, and the lines that importing them runs."""
    tracer = _tracer(root)
    with tracer.collect():
        judge = kind()
    if not Path(sys.modules["widelimit.kernels"].__file__).resolve().is_relative_to(root):
        raise SystemExit("widelimit was not imported from the copy")
    yield list(judge.jobs), judge.slow, _lines(tracer, root)


def trace(kind, root, names):
    """A trace of each job, or None if it fails. Each starts with empty caches."""
    judge = kind()
    for name in names:
        messages, _ = sandbox.in_fork(_trace, judge, root, name)
        yield messages[0] if messages else None


def _trace(judge, root, name):
    opened = set()

    def note(event, arguments):
        if event == "open" and str(arguments[0]).endswith(COMPILED):
            opened.update(file for file in COMPILED if str(arguments[0]).endswith(file))

    sys.addaudithook(note)
    tracer = _tracer(root)
    with tracer.collect():
        start = time.process_time()
        first = judge.expect(name)
        seconds = time.process_time() - start
    lines = _lines(tracer, root) | {file: set() for file in opened}
    yield Trace(lines, seconds, judge.complete(name, first))


def _tracer(root):
    return coverage.Coverage(data_file=None, config_file=False, include=f"{root}/*")


def _lines(tracer, root):
    with warnings.catch_warnings(action="ignore"):
        data = tracer.get_data()
    return {
        str(Path(file).relative_to(root)): set(data.lines(file))
        for file in data.measured_files()
        if data.lines(file)
    }


def trial(kind, planned):
    """Run jobs, given as (name, time limit, expected), until one notices.

    The last outcome counts. Before each job comes the one that holds if the process dies in it.
    """
    name, unnoticed = IMPORT, Outcome(kind.unnoticed)
    try:
        sandbox.limit_time(20)
        yield Outcome("crashed", name, "the process died")
        judge = kind()
        for name, limit, expected in planned:
            sandbox.limit_time(limit)
            yield Outcome("crashed", name, "the process died", time.process_time())
            result, detail = judge.judge(name, expected)
            if result == BITS_ONLY:
                unnoticed = Outcome(result, name)
            elif result != kind.unnoticed:
                yield Outcome(result, name, detail[:200], time.process_time())
                return
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        yield Outcome("crashed", name, detail[:200], time.process_time())
    else:
        yield unnoticed._replace(seconds=time.process_time())

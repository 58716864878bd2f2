"""The three judges of a mutant: the battery, the quick suite and the tests."""

import collections
import hashlib
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import track

from . import jobs, sandbox
from .jobs import PASSED, Outcome
from .reach import COMPILED, Reach

STDERR = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_TRACED_AT_ONCE = 8
_SLOW_ALIKE = 2
_COMMAND_SECONDS = 3600
# A named bug takes its own `old` text out of the source, which this file would report.
_OWN_TESTS = "property_tests/test_mutants.py"


def digest(root, files):
    contents = (path.read_bytes() for file in sorted(files) if (path := root / file).exists())
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


class Stage:
    """Runs only the jobs that a mutant can reach, the cheapest first, until one notices.

    `kind` is jobs.Battery or jobs.Suite. A job may take `slack` seconds more than ten times its
    usual. Its trace is kept in `path` until a file that it ran, or one of `also`, changes.
    """

    def __init__(self, kind, clean, path, pool, slack, also=()):
        self._kind, self._clean, self._slack, self._also = kind, clean, slack, also
        messages, _ = sandbox.in_copy(clean, jobs.load, kind, clean.root)
        if not messages:
            raise SystemExit("the checkout cannot be imported")
        names, self._slow, imported = messages[0]
        self.traces = self._traced(names, path, pool)
        lines = {name: trace.lines for name, trace in self.traces.items()}
        self.reach = Reach(clean.root, lines, imported)

    def _traced(self, names, path, pool):
        kept = pickle.loads(path.read_bytes()) if path.exists() else {}
        kept = {name: pair for name, pair in kept.items() if pair[0] == self._version(pair[1])}
        missing = [name for name in names if name not in kept]
        groups = [
            missing[at : at + _TRACED_AT_ONCE] for at in range(0, len(missing), _TRACED_AT_ONCE)
        ]
        traced = pool.map(self._trace, groups)
        title = f"Tracing the {self._kind.__name__.lower()}"
        for traces in track(traced, title, len(groups), console=STDERR, disable=not groups):
            kept |= {name: (self._version(trace), trace) for name, trace in traces if trace}
            path.write_bytes(pickle.dumps(kept))
        if failed := [name for name in names if name not in kept]:
            raise SystemExit(f"these fail with no bug: {', '.join(failed)}")
        return {name: kept[name][1] for name in names}

    def _trace(self, names):
        traces, _ = sandbox.in_copy(self._clean, jobs.trace, self._kind, self._clean.root, names)
        return zip(names, traces, strict=False)

    def _version(self, trace):
        return digest(self._clean.root, {*trace.lines, *self._also})

    def judge(self, mutant):
        names = self._thinned(self.reach.jobs(mutant.file, mutant.line), mutant.file)
        slack = self._slack + (120 if mutant.file in COMPILED else 0)
        with sandbox.mutated_copy(self._clean, mutant) as copy:
            return self._run(copy, names, slack)

    def _thinned(self, names, file):
        """Of the slow jobs that run the very same lines of `file`, only the cheapest few."""
        alike = collections.defaultdict(list)
        for name in sorted(names & self._slow, key=lambda name: self.traces[name].seconds):
            alike[frozenset(self.traces[name].lines.get(file, ()))].append(name)
        return names - {name for group in alike.values() for name in group[_SLOW_ALIKE:]}

    def judge_no_bug(self):
        """The control: all the jobs, in one process, on the clean copy."""
        return self._run(self._clean, self.traces, self._slack)

    def _run(self, copy, names, slack):
        traces = self.traces
        names = sorted(names, key=lambda name: traces[name].seconds)
        limits = {name: slack + 10 * traces[name].seconds for name in names}
        planned = [(name, limits[name], traces[name].expected) for name in names]
        (*_, last), exit_code = sandbox.in_copy(copy, jobs.trial, self._kind, planned)
        if sandbox.timed_out(exit_code):
            return Outcome("timed out", last.by, seconds=last.seconds + limits.get(last.by, 0))
        return last


def plain_suite(clean, mutant):
    """The whole command, with no tracing. It costs far more, and should notice the same."""
    with sandbox.mutated_copy(clean, mutant) as copy:
        status, output = _command(copy, "widelimit", "verify", "--effort", "quick")
    if status == 1 and "Traceback" in output:  # Python's own status for an exception
        return Outcome("crashed", "widelimit verify")
    results = {0: PASSED, 1: "refuted", 3: "inconclusive", None: "timed out"}
    return Outcome(results.get(status, "crashed"), "widelimit verify" if status != 0 else "")


def tests(clean, mutant):
    """A test that also fails with no bug does not count."""
    arguments = ["pytest", "-x", "-q", "-rfE", *_likeliest_first(clean.root, mutant)]
    with sandbox.mutated_copy(clean, mutant) as copy:
        while True:
            status, output = _command(copy, *arguments)
            if status == 0:
                return Outcome(PASSED)
            failure = re.search(r"^(?:FAILED|ERROR) (.+?)(?: - .*)?$", output, re.MULTILINE)
            if not failure:
                return Outcome("timed out" if status is None else "crashed", "pytest")
            if _command(clean, "pytest", "-q", failure[1])[0] == 0:
                return Outcome("failed", failure[1])
            if f"--deselect={failure[1]}" in arguments:
                raise SystemExit(f"{failure[1]} fails with no bug")
            arguments.append(f"--deselect={failure[1]}")


def _likeliest_first(root, mutant):
    """By whether a file's name, its folder and its text have the mutated module's."""
    module = Path(mutant.file)

    def likeness(path):
        folder = path.parent.relative_to(root / "property_tests")
        is_near = bool(folder.parts) and module.is_relative_to(folder)
        return module.stem in path.stem, is_near, path.read_text().count(module.stem)

    paths = sorted(sorted(root.glob("property_tests/**/test_*.py")), key=likeness, reverse=True)
    files = [str(path.relative_to(root)) for path in paths]
    return [file for file in files if file != _OWN_TESTS] + ["src/widelimit"]


def _command(copy, *arguments):
    """The exit status of `python -m`, or None if it has no end, and what it printed."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", *arguments],
            cwd=copy.root,
            env=os.environ | copy.environment,
            capture_output=True,
            text=True,
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return None, ""
    return done.returncode, done.stdout + done.stderr

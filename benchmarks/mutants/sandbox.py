"""Copies of the checkout, and processes that run one of them within limits."""

import compileall
import contextlib
import io
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
_MEMORY = 4 * 2**30
_PATIENCE = 20  # seconds on the clock for each second of CPU, on a busy machine


class Copy(NamedTuple):
    root: Path
    cache: Path  # of compiled code

    @property
    def environment(self):
        """`src` comes before the editable install, which points to the checkout."""
        return {"PYTHONPATH": str(self.root / "src"), "WIDELIMIT_CACHE": str(self.cache)}


@contextlib.contextmanager
def clean_copy(folder):
    """The working tree as it is now. Its compiled code stays in `folder` for the next run."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=CHECKOUT, text=True).split("\0")
    (folder / "cache").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        root = Path(scratch)
        for name in names:
            if (CHECKOUT / name).is_file() or (CHECKOUT / name).is_symlink():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                # The links in src/widelimit are relative, so they lead into the copy.
                shutil.copy2(CHECKOUT / name, root / name, follow_symlinks=False)
        for package in ("src", "kernels", "limits", "verify"):
            compileall.compile_dir(root / package, quiet=1)
        yield Copy(root, folder / "cache")


@contextlib.contextmanager
def mutated_copy(clean, mutant):
    """It has a cache of its own, which starts as the clean one and ends with it.

    That hides no bug, because the cache names each module by a hash of all that it is made from.
    """
    with tempfile.TemporaryDirectory(dir=clean.root.parent) as scratch:
        copy = Copy(Path(scratch) / "checkout", Path(scratch) / "cache")
        shutil.copytree(clean.root, copy.root, symlinks=True)
        # Files in the cache are replaced and never written in place, so they can be shared.
        shutil.copytree(clean.cache, copy.cache, copy_function=os.link)
        path = copy.root / mutant.file
        path.write_text(mutant.source)
        for stale in path.parent.glob(f"__pycache__/{path.stem}.*"):
            stale.unlink()
        yield copy


def in_copy(copy, work, *arguments):
    """What the generator `work` yields in a process that imports the copy, and its exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.warm"])
    return _in_process(context, _entering, copy, work, *arguments)


def in_fork(work, *arguments):
    """The same in a fork of this process, whose caches stay as they are."""
    return _in_process(multiprocessing.get_context("fork"), work, *arguments)


def _in_process(context, work, *arguments):
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_sending, args=(sender, work, *arguments))
    process.start()
    sender.close()
    messages = []
    with receiver, contextlib.suppress(EOFError):
        while True:
            messages.append(receiver.recv())
    process.join()
    return messages, process.exitcode


def _sending(sender, work, *arguments):
    sys.stderr = io.StringIO()  # widelimit's own progress bars would clutter ours
    try:
        for message in work(*arguments):
            sender.send(message)
    finally:
        sys.stderr = sys.__stderr__


def _entering(copy, work, *arguments):
    assert "widelimit" not in sys.modules
    os.environ.update(copy.environment)
    sys.path.insert(0, copy.environment["PYTHONPATH"])
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # widelimit limits SymPy by the clock, so a busy machine would pass for a bug.
    timer = threading.Timer
    threading.Timer = lambda seconds, function: timer(_PATIENCE * seconds, function)
    yield from work(*arguments)


def limit_time(seconds):
    """End this process after that much more CPU time, even in compiled code, or in a deadlock."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, _PATIENCE * seconds)


def timed_out(exit_code):
    return -exit_code in (signal.SIGPROF, signal.SIGALRM)

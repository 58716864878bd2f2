"""Processes for the claims that bring their own networks. Threads would wait on SymPy and Numba."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from widelimit.kernels.support import hardware

_MOST_PROCESSES = 8  # each derives and compiles for itself, so more gain little
_TASKS_FOR_A_PROCESS = 8


@contextlib.contextmanager
def pool(tasks: int, *, uses_gpu: bool) -> Iterator[ProcessPoolExecutor | None]:
    """A process for each core, or None where so few tasks would not repay starting them.

    Enter it before any thread is started, since a process may be forked.
    """
    processes = _processes(tasks)
    if processes < 2:
        yield None
        return
    # A fork saves importing everything again, but CUDA, macOS and threads do not survive one.
    may_fork = sys.platform == "linux" and not uses_gpu and threading.active_count() == 1
    method = "fork" if may_fork else "spawn"
    executor = ProcessPoolExecutor(processes, multiprocessing.get_context(method), _start)
    try:
        executor.submit(os.getpid).result()  # forks them all
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def spare_threads(tasks: int) -> int:
    """For work beside the pool."""
    return max(hardware.cores() - _processes(tasks), 1)


def _processes(tasks: int) -> int:
    return min(hardware.cores(), _MOST_PROCESSES, tasks // _TASKS_FOR_A_PROCESS)


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker at once, and quietly
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

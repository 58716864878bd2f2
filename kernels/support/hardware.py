"""Cores and memory."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

import psutil

from widelimit.kernels.support import allowances, blas, full_gpu
from widelimit.kernels.support.errors import InputError, whole_number

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_THREADS = 4096
MAX_WORK = 2**60  # operations in one call: decades of a core
FEW_BYTES = 2**20  # looking up the free memory takes longer than filling these

_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_OPENMP_THREADS = allowances.OPENMP_THREADS or MAX_THREADS


def cores() -> int:
    """How many threads to run: as many as were asked for, or one for each core that we may use."""
    if threads := _threads.get():
        return threads
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(visible or 1, _OPENMP_THREADS, *allowances.cores())


@contextlib.contextmanager
def using(threads: int | None) -> Iterator[None]:
    """Within it, `cores()` is `threads` in the calling thread. None changes nothing.

    Every job runs within it, so this is also where a full GPU is explained.
    """
    # BLAS's own threads would compete with ours.
    with _choosing(threads), blas.limited(1), full_gpu.explained():
        yield


@contextlib.contextmanager
def algebra(threads: int | None) -> Iterator[None]:
    """For large products and solves, which BLAS's own threads share best.

    Unless a number was asked for, BLAS runs no more of them than the user had it run.
    """
    with _choosing(threads), blas.limited(cores(), may_raise=bool(_threads.get())):
        yield


@contextlib.contextmanager
def _choosing(threads: int | None) -> Iterator[None]:
    if threads is None:
        yield
        return
    token = _threads.set(whole_number("threads", threads, most=MAX_THREADS))
    try:
        yield
    finally:
        _threads.reset(token)


def in_parallel(
    work: Callable[[Task], Result], tasks: Iterable[Task], threads: int
) -> Iterator[Result]:
    """`map` on threads, to be called within `using`.

    Few tasks are in flight, so memory is bounded and Ctrl-C is prompt.
    """
    tasks = iter(tasks)
    first = list(itertools.islice(tasks, 2))
    if threads == 1 or len(first) < 2:
        yield from map(work, itertools.chain(first, tasks))
        return
    pool = ThreadPoolExecutor(threads, initializer=blas.limit_new_thread)
    pending: deque[Future[Result]] = deque()
    try:
        for task in itertools.chain(first, tasks):
            pending.append(pool.submit(work, task))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def free_memory() -> int:
    """The bytes that this process can still allocate, on this machine and under its caps."""
    return max(min([psutil.virtual_memory().available, *allowances.memory_left()]), 0)


def require_memory(size: int, what: str, alternatives: str) -> None:
    """Refuse work that cannot fit, before any of it is allocated."""
    available = free_memory()
    if size > available:
        raise InputError(
            f"{what} needs {size:,} bytes of memory, and {available:,} are free. {alternatives}"
        )

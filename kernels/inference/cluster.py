"""Run tasks on a Dask distributed cluster, whose scheduler repeats those of a worker that dies."""

import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from widelimit.kernels.support import devices, extras, hardware
from widelimit.kernels.support.errors import InputError, shown

Result = TypeVar("Result")
Scheduler: TypeAlias = Any  # an address, a distributed.Client, or None for this machine

SECONDS_TO_CONNECT = 10
SECONDS_BETWEEN_COUNTS = 5  # of the workers, while a job runs

_NO_WORKERS = (
    "the Dask scheduler has no workers, so the job waits for one. Start it with `dask worker "
    "ADDRESS`"
)
_own = threading.local()  # on a worker, each thread's `number`
_thread_numbers = itertools.count()


@contextlib.contextmanager
def connected(scheduler: Scheduler) -> Iterator[Any]:
    """A client. One that the user made is left open."""
    distributed = extras.imported("distributed", "scale", "a scheduler")
    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    if not (isinstance(scheduler, str) and scheduler.strip()):
        raise InputError(
            "scheduler must be an address such as tcp://127.0.0.1:8786, or a distributed.Client; "
            f"got {shown(scheduler)}"
        )
    try:
        client = distributed.Client(scheduler, timeout=SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {scheduler}: {error}. Start one with `dask "
            "scheduler`, and its workers with `dask worker ADDRESS`"
        ) from None
    with client:
        yield client


def threads(client: Any) -> int:
    """How many the cluster's workers have in all."""
    return sum(client.nthreads().values())


def workers_that_see(client: Any, path: Path) -> list[str]:
    """The addresses of those that have a file there."""
    with _explained():
        found = client.run(os.path.exists, str(path), on_error="ignore")
    return sorted(address for address, exists in found.items() if exists)


def from_each_worker(scheduler: Scheduler, work: Callable[[], Result]) -> list[Result]:
    """`work()` on each, with its own GPU. Another answers for one that dies."""
    with connected(scheduler) as client, _explained():
        workers = list(client.nthreads())
        if not workers:
            return []
        call = _Call(work, (), workers)
        futures = [_submitted(client, _on_a_worker, call, prefer=[one]) for one in workers]
        with _watched(client):
            return [future.result() for future in futures]


def in_order(
    scheduler: Scheduler,
    work: Callable[..., Result],
    tasks: Iterable[tuple[Any, ...]],
    *,
    send_once: bool = False,
    prefer: list[str] | None = None,
) -> Iterator[Result]:
    """`work(*task)` for each task. Few are in flight, so memory is bounded.

    Arguments travel with their task, since scattered data would die with its worker.

    Args:
        scheduler: The cluster.
        work: What to call.
        tasks: Its arguments.
        send_once: For a `work` that holds large arrays. It becomes the result of a task, which
            workers copy from each other and the scheduler can repeat.
        prefer: The workers that get the tasks, as long as one of them lives.
    """
    with connected(scheduler) as client, _explained(), _watched(client):
        pending: deque[Any] = deque()
        workers = client.nthreads()
        sent = []
        if send_once:
            sent = [_submitted(client, _work_of, _Call(work, (), []), prefer=prefer)]
        try:
            for number, task in enumerate(tasks):
                call = _Call(None if sent else work, task, list(workers))
                # Left to itself, Dask would queue them all on the worker that holds `sent`.
                where = _in_turn(number, workers, prefer) if sent else prefer
                pending.append(_submitted(client, _on_a_worker, call, *sent, prefer=where))
                if len(pending) > 2 * sum(workers.values()):
                    yield pending.popleft().result()
                    workers = client.nthreads()  # they come and go
            while pending:
                yield pending.popleft().result()
        finally:
            for future in (*pending, *sent):
                future.release()


def _in_turn(number: int, workers: dict[str, int], prefer: list[str] | None) -> list[str]:
    """The worker of that task, if there is any. Each has a turn for each of its threads."""
    chosen = [address for address in prefer or [] if address in workers] or workers
    turns = sorted((thread, address) for address in chosen for thread in range(workers[address]))
    return [turns[number % len(turns)][1]] if turns else []


def _submitted(client: Any, *call: Any, prefer: list[str] | None) -> Any:
    where = {"workers": prefer, "allow_other_workers": True} if prefer else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(*call, pure=False, **where)


class _Call:
    """Dask would search tuples and lists for tasks of its own, and leaves this alone."""

    def __init__(self, work: Any, arguments: tuple[Any, ...], workers: list[str]) -> None:
        self.work = work
        self.arguments = arguments
        self.workers = workers  # their addresses


def _work_of(call: _Call) -> Any:
    return call.work


def _on_a_worker(call: _Call, sent: Callable[..., Any] | None = None) -> Any:
    # The worker runs a task on each of its threads.
    with hardware.using(1), devices.on_gpu(_gpu_number(call.workers)):
        return (sent or call.work)(*call.arguments)


def _gpu_number(workers: list[str]) -> int:
    """A host's GPUs are dealt to its workers in turn, and then to their further threads."""
    if "dask_cuda" in sys.modules:  # it has put each worker's own GPU first
        return 0
    distributed = extras.imported("distributed", "scale", "a scheduler")
    address = distributed.get_worker().address
    host = distributed.comm.get_address_host
    neighbours = sorted({other for other in (address, *workers) if host(other) == host(address)})
    if not hasattr(_own, "number"):
        _own.number = next(_thread_numbers)
    return int(neighbours.index(address) + len(neighbours) * _own.number)


@contextlib.contextmanager
def _watched(client: Any) -> Iterator[None]:
    """Warns if there are no workers, and again whenever the last one goes.

    A thread counts them, since the job's own waits inside Dask.
    """
    finished = threading.Event()

    def watch(had_workers: bool) -> None:
        while not finished.wait(SECONDS_BETWEEN_COUNTS):
            try:
                has_workers = threads(client) > 0
            except Exception:  # the scheduler has gone, which the job itself reports
                return
            if had_workers and not has_workers and not finished.is_set():
                warnings.warn(_NO_WORKERS, stacklevel=1)
            had_workers = has_workers

    at_first = threads(client) > 0
    if not at_first:
        warnings.warn(_NO_WORKERS, stacklevel=1)
    threading.Thread(target=watch, args=(at_first,), daemon=True).start()
    try:
        yield
    finally:
        finished.set()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    distributed = extras.imported("distributed", "scale", "a scheduler")
    try:
        yield
    except (distributed.KilledWorker, CancelledError, OSError, ImportError, RuntimeError) as error:
        raise InputError(
            f"the Dask cluster could not finish the job ({type(error).__name__}: "
            f"{' '.join(str(error).split())[:300]}). Check that the scheduler is running, and that "
            "every worker has this release of widelimit and enough memory"
        ) from None

"""Run tasks on a Dask distributed cluster, whose scheduler repeats those of a worker that dies."""

import contextlib
import itertools
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeAlias, TypeVar

from widelimit.kernels.support import devices, extras, hardware
from widelimit.kernels.support.errors import InputError, shown

Result = TypeVar("Result")
Scheduler: TypeAlias = Any  # an address, a distributed.Client, or None for this machine

SECONDS_TO_CONNECT = 10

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


def in_order(
    scheduler: Scheduler, work: Callable[..., Result], tasks: Iterable[tuple[Any, ...]]
) -> Iterator[Result]:
    """`work(*task)` for each task. Few are in flight, so memory is bounded.

    Arguments travel with their task, since scattered data would die with its worker.
    """
    with connected(scheduler) as client, _explained():
        pending: deque[Any] = deque()
        workers = client.nthreads()
        if not workers:
            warnings.warn(
                "the Dask scheduler has no workers, so the job waits for one. Start it with `dask "
                "worker ADDRESS`",
                stacklevel=2,
            )
        try:
            for task in tasks:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    call = _Call(work, task, list(workers))
                    pending.append(client.submit(_on_a_worker, call, pure=False))
                if len(pending) > 2 * sum(workers.values()):
                    yield pending.popleft().result()
                    workers = client.nthreads()  # they come and go
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.release()


class _Call:
    """Dask would search tuples and lists for tasks of its own, and leaves this alone."""

    def __init__(
        self, work: Callable[..., Any], arguments: tuple[Any, ...], workers: list[str]
    ) -> None:
        self.work = work
        self.arguments = arguments
        self.workers = workers  # their addresses


def _on_a_worker(call: _Call) -> Any:
    # The worker runs a task on each of its threads.
    with hardware.using(1), devices.on_gpu(_gpu_number(call.workers)):
        return call.work(*call.arguments)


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

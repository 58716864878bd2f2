"""Stop SymPy when it takes too long."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from widelimit.kernels.support.errors import InputError


class OutOfTime(BaseException):
    """Not an Exception, because SymPy catches those and carries on."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise OutOfTime in the block. Unlike an alarm signal, this works on any thread."""
    thread = ctypes.c_ulong(threading.get_ident())
    lock = threading.Lock()
    running = True

    def interrupt() -> None:
        with lock:
            if running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(OutOfTime))

    timer = threading.Timer(seconds, interrupt)
    timer.start()
    try:
        yield
    finally:
        with lock:
            running = False
        timer.cancel()


@contextlib.contextmanager
def within(seconds: float, task: str) -> Iterator[None]:
    """A time limit on work that has no other route, and so ends in a refusal."""
    try:
        with time_limit(seconds):
            yield
    except OutOfTime:
        raise InputError(f"SymPy could not {task} within {seconds} s; simplify it") from None

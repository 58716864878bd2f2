"""Locks that a forked child finds free, with what they guard in a finished state.

A child has only the thread that forked, so a lock that another held would stay held for good.
Here `fork` waits until it has every lock, and both processes then release them.
"""

import contextlib
import os
import sys
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

_locks: list[Any] = []
_forking = threading.local()


def fork_safe_lock() -> AbstractContextManager[bool]:
    """A re-entrant lock for a module to keep. `fork` waits while another thread holds it."""
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def _take_all() -> None:
    _forking.held = held = ExitStack()
    # Threads may nest the locks in any order, so none is held while waiting for another.
    while (busy := _first_busy(held)) is not None:
        held.close()
        held.enter_context(busy)
    # Numba also compiles at a function's first call. It takes no lock of ours, so it comes last.
    with contextlib.suppress(KeyError, AttributeError):  # it is not imported yet
        held.enter_context(sys.modules["numba.core.compiler_lock"].global_compiler_lock)


def _first_busy(held: ExitStack) -> Any:
    """Take the locks in turn, as far as the first that another thread holds."""
    for lock in _locks:
        if not lock.acquire(blocking=False):
            return lock
        held.callback(lock.release)
    return None


def _release_all() -> None:
    _forking.held.close()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)

"""The number of BLAS's threads, which in most builds is one setting for the whole process.

Calls overlap on threads and in generators, and end in any order. So each files a request, the
lowest of the threads' latest requests holds, and the user's own setting returns after the last.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from widelimit.kernels.support.locks import fork_safe_lock


class _Request(NamedTuple):
    thread: int
    threads: int
    may_raise: bool


_lock = fork_safe_lock()
_requests: dict[object, _Request] = {}  # oldest first
# While there are requests: by library, and by thread if the library's setting is each thread's own.
_user_settings: dict[tuple[Any, int | None], int] = {}


@contextlib.contextmanager
def limited(threads: int, *, may_raise: bool = False) -> Iterator[None]:
    """At most `threads`. Only with `may_raise` can that be more than the user had set."""
    key = object()
    try:
        with _lock:
            _requests[key] = _Request(threading.get_ident(), threads, may_raise)
            _apply()
        yield
    finally:
        with _lock:
            _requests.pop(key, None)
            _apply()


def limit_new_thread() -> None:
    """For a thread of our pools, which would not inherit a setting that is each thread's own."""
    for library in filter(_is_per_thread, _libraries()):
        library.set_num_threads(1)


@functools.cache
def _libraries() -> list[Any]:
    """Finding them takes milliseconds."""
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in found if library.num_threads]


def _is_per_thread(library: Any) -> bool:
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return "MKL_Set_Num_Threads_Local" in getattr(library, "check_symbols", ())


def _apply() -> None:
    latest = {request.thread: request for request in _requests.values()}
    for library in _libraries():
        thread = threading.get_ident() if _is_per_thread(library) else None
        requests = [request for request in latest.values() if thread in (None, request.thread)]
        own = _user_settings.pop((library, thread), None) or library.num_threads
        if requests:
            _user_settings[library, thread] = own
        allowed = (each.threads if each.may_raise else min(each.threads, own) for each in requests)
        library.set_num_threads(min(allowed, default=own))
        # Since 3.8, threadpoolctl ignores all threads but the first to set, until that one lets go.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


def _forget_other_threads() -> None:
    """A forked child has none of them, so their calls never end."""
    gone = [key for key, request in _requests.items() if request.thread != threading.get_ident()]
    for key in gone:
        del _requests[key]
    if gone:
        _apply()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)

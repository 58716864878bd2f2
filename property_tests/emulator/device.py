"""The emulated GPUs: their limits and memory, and the one that each thread is using."""

import threading
from types import SimpleNamespace

# Few threads, and no power of 2, so that tests are quick and every loop has a remainder.
attributes = {
    "MaxThreadsPerBlock": 3,
    "MaxSharedMemoryPerBlockOptin": 2**16,
    "MultiProcessorCount": 1,
}
GPUS = 4
# `free` is what the driver reports. The pool has a `limit` unless that is 0, and has `used` some.
memory = SimpleNamespace(free=2**31, limit=0, used=0)
places = set()  # each (GPU, stream) on which an array was made


class OutOfMemoryError(MemoryError):
    pass


class Stream:
    ptr = property(id)

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *error):
        _current.streams.pop()

    def synchronize(self):
        pass


class Device:
    def __init__(self, number=None):
        self.id = _current.gpus[-1] if number is None else number
        self.attributes = dict(attributes)
        assert 0 <= self.id < GPUS

    def __enter__(self):
        _current.gpus.append(self.id)
        return self

    def __exit__(self, *error):
        _current.gpus.pop()


DEFAULT_STREAM = Stream()


class _Current(threading.local):
    """As in CuPy, every thread starts on GPU 0 and the default stream."""

    def __init__(self):
        self.gpus, self.streams = [0], [DEFAULT_STREAM]


_current = _Current()


def get_current_stream():
    return _current.streams[-1]


def allocate(size):
    """Each array is weighed alone, since none is ever counted as freed."""
    if size > memory.free or (memory.limit and size > memory.limit - memory.used):
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")
    places.add((_current.gpus[-1], _current.streams[-1]))


pool = SimpleNamespace(
    free_bytes=lambda: 0, get_limit=lambda: memory.limit, used_bytes=lambda: memory.used
)
runtime = SimpleNamespace(
    getDeviceCount=lambda: GPUS, memGetInfo=lambda: (memory.free, memory.free)
)

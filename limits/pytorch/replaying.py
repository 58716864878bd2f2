"""Steps of training on a GPU, recorded once as a CUDA graph and then replayed.

A small network's step is dozens of short kernels, and launching them from Python takes far
longer than running them.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

Step = Callable[[Any], Any]  # from the rows of a batch to its loss

_PLAIN_STEPS = 2  # in which the optimiser and the libraries allocate what they keep
_recording = threading.Lock()  # PyTorch records one graph at a time
_own = threading.local()  # each thread's `stream`


@contextlib.contextmanager
def on_this_threads_stream(device: Any) -> Iterator[None]:
    """Within it, the networks that different threads train share a GPU side by side."""
    if device.type != "cuda":
        yield
        return
    if not hasattr(_own, "stream"):
        _own.stream = torch.cuda.Stream(device)
    _own.stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(_own.stream):
        yield
    _own.stream.synchronize()


class Replayed:
    """`step`, with a graph for each size of batch. Call it within `on_this_threads_stream`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._calls: collections.Counter[int] = collections.Counter()
        self._recorded: dict[int, tuple[Any, Any, Any]] = {}

    def __call__(self, rows: Any) -> Any:
        """The loss, in a tensor that the next call overwrites."""
        size = len(rows)
        self._calls[size] += 1
        if self._calls[size] <= _PLAIN_STEPS:
            return self._step(rows)
        if size not in self._recorded:
            self._recorded[size] = self._record(rows.clone())
        graph, recorded_rows, loss = self._recorded[size]
        recorded_rows.copy_(rows)
        graph.replay()
        return loss

    def _record(self, rows: Any) -> tuple[Any, Any, Any]:
        graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(graph, stream=_own.stream, capture_error_mode="thread_local")
        with _recording, recording:
            loss = self._step(rows)
        return graph, rows, loss

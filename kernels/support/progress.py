"""Progress on standard error: a bar on a terminal or in a notebook, plain lines in a log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType

from rich import progress
from rich.console import Console

from widelimit.kernels.support.visible import visible

_SECONDS_BETWEEN_LINES = 10

Report = Callable[[float], None]  # is told each further share of some work that is done


class Progress:
    """Shows how much of `total` is done, once the work has lasted `delay` seconds."""

    def __init__(
        self, text: str, total: float, *, show: bool, delay: float = 2, report: Report | None = None
    ) -> None:
        self._report = report
        self._text = visible(text)
        self._total = total
        self._done = 0.0
        self._ceiling = total
        self._due = time.monotonic() + delay if show else float("inf")
        self._bar: progress.Progress | None = None
        self._lock = threading.Lock()

    def advance(self, amount: float) -> None:
        """Count that much more of the total as done. Any thread may call it."""
        with self._lock:
            before = self._done
            self._done = min(before + amount, self._ceiling)
            if self._report:
                self._report((self._done - before) / self._total)
            if time.monotonic() >= self._due:
                self._draw()

    @contextlib.contextmanager
    def stage(self, text: str) -> Iterator[None]:
        """One unit of the total, which is complete at the end however far it has advanced."""
        self._text = visible(text)
        self._ceiling = self._done + 1
        self.advance(0)
        yield
        self._done = self._ceiling

    def _draw(self) -> None:
        if self._bar is None:
            console = Console(stderr=True)
            if not (console.is_interactive or console.is_jupyter):
                console.out(f"{self._done / self._total:4.0%} {self._text}", highlight=False)
                self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
                return
            self._bar = progress.Progress(
                progress.BarColumn(20),
                progress.TaskProgressColumn(),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console,
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task(self._text, total=self._total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done, description=self._text)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._bar is not None:
            self._bar.stop()

"""Standard output and error, on which a file's name or a label cannot command the terminal."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from rich.console import Console

from widelimit.kernels.support.visible import visible


class _Spelled:
    """A stream that spells out control characters."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        if Console(file=stream).is_terminal:
            self.rich_proxied_file = stream  # where Rich sends its own colours and bars

    def write(self, text: str) -> int:
        self._stream.write(visible(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    print(f"warning: {visible(str(message))}", file=sys.stderr)  # Rich's stream, under a bar


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Within it, whatever is printed or warned of stays text."""
    with warnings.catch_warnings(), contextlib.ExitStack() as streams:
        warnings.showwarning = _show_warning
        if sys.stdout:  # None if it was closed
            streams.enter_context(contextlib.redirect_stdout(_Spelled(sys.stdout)))
        if sys.stderr:
            streams.enter_context(contextlib.redirect_stderr(_Spelled(sys.stderr)))
        yield

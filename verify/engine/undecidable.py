"""How an experiment says that it cannot be run."""

import contextlib
from collections.abc import Iterator

from widelimit.verify.engine.preconditions.firing import Need


class UndecidableError(Exception):
    """The experiment cannot be run. The message says why, and `advice` what may help."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


@contextlib.contextmanager
def blaming(need: Need) -> Iterator[None]:
    """Where networks turn out too wide to draw, say what made them so."""
    try:
        yield
    except UndecidableError as error:
        if error.advice or not need.width:
            raise
        raise UndecidableError(f"{need.cause}. As a result, {error}", need.advice) from None

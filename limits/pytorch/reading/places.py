"""Where in a model an operation is, for messages."""

import inspect
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from widelimit.kernels.support.errors import InputError

WAY_ON = "widelimit.torch.monte_carlo(factory, x) estimates the kernel of any model"

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class Place(NamedTuple):
    """An operation, the module that runs it, and the line of the model's source if there is one."""

    module: str = "the model"
    line: str = ""
    operation: str = "its output"
    in_hook: bool = False

    def __str__(self) -> str:
        return f"{self.module}, at {self.line}" if self.line else self.module

    def refusal(self, cause: object) -> InputError:
        return InputError(f"{self}: {self.operation} cannot be read: {cause}. {WAY_ON}")


def title(name: str, module: object) -> str:
    """What a message calls the module of that name."""
    kind = type(module).__name__
    return f"module {name} ({kind})" if name else f"the model ({kind})"


class Places:
    """Finds the place of the operation under way from Python's stack, so the model needs no hooks.

    Args:
        model: The module that is run.
        caller: The frame that runs it.
    """

    def __init__(self, model: Any, caller: FrameType | None) -> None:
        self._titles = {id(module): title(name, module) for name, module in model.named_modules()}
        self._whole = title("", model)
        self._caller = caller

    def here(self, operation: str) -> Place:
        return self._place(operation, self._frames())

    def of_error(self, error: Exception) -> Place:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return self._place("", reversed(frames))._replace(line="")

    def _place(self, operation: str, frames: Iterable[FrameType]) -> Place:
        module = line = ""
        in_hook = False
        for frame in frames:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARIES):
                line = line or f"{file}:{frame.f_lineno}"
            elif frame.f_code.co_name == "inner":  # of Module.__call__, if there are hooks
                in_hook = in_hook or (not module and "hook" in frame.f_locals)
            if not module and frame.f_code.co_name in ("forward", "_call_impl"):
                module = self._titles.get(id(frame.f_locals.get("self")), "")
            if module and line:
                break
        return Place(module or self._whole, line, operation, in_hook)

    def _frames(self) -> Iterator[FrameType]:
        frame = inspect.currentframe()
        while frame is not None and frame is not self._caller:
            yield frame
            frame = frame.f_back

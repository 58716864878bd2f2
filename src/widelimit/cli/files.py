"""Read the arrays that users name, and write results whole or not at all."""

import contextlib
import os
import secrets
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from widelimit.kernels.errors import InputError
from widelimit.kernels.inputs import Array


def read_array(path: Path) -> Array:
    """A `.npy` file, mapped rather than read, and never unpickled."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise InputError(
            f"{path} is not a whole .npy array of numbers ({' '.join(str(error).split())[:120]}). "
            "Write it with numpy.save"
        ) from None


def check_writable(path: Path, *inputs: Path | None) -> None:
    """Refuse a bad destination before the work, not after it."""
    with _explained(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.exists() and any(p and p.exists() and path.samefile(p) for p in inputs):
            raise InputError(f"{path} is also an input; choose another name for the output")
        if not _is_stream(path):
            draft = _draft(path)
            draft.touch()
            draft.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    with _explained(path):
        if _is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        draft = _draft(path)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path.resolve())
        finally:
            draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/stdout, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def _draft(path: Path) -> Path:
    return path.resolve().with_name(f".widelimit-{secrets.token_hex(8)}.part")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None

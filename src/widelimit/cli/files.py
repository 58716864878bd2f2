"""Write results whole or not at all."""

import contextlib
import os
import secrets
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from widelimit.cli.data.sources import file_of
from widelimit.kernels.inference import drafts
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError


def check_writable(path: Path, *inputs: Path | None) -> None:
    """Refuse a bad destination before the work, not after it."""
    with _explained(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        read = [file_of(named)[0] for named in inputs if named]
        if path.exists() and any(other.exists() and path.samefile(other) for other in read):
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
            with draft.open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path.resolve())
        finally:
            draft.unlink(missing_ok=True)


def write_mapped(
    path: Path, shape: tuple[int, int], dtype: np.dtype, fill: Callable[[Array], object]
) -> None:
    """A `.npy` file that `fill` fills in, for a matrix that is larger than memory."""
    with replacing(path) as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        for _ in range(shape[0]):  # a full disk is an error now, and a crash once it is mapped
            file.write(bytes(shape[1] * dtype.itemsize))
        file.flush()
        matrix = np.memmap(file, dtype, "r+", start, shape)
        try:
            fill(matrix)
            matrix.flush()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the matrix too
            raise
        finally:
            del matrix  # Windows cannot rename or remove a file that is still mapped


def create_once(path: Path, content: bytes) -> None:
    """A file of a store, which jobs may share. What a killed attempt left is removed."""
    with _explained(path):
        drafts.create_once(path, content)


def make_folder(path: Path) -> None:
    """With its parents, unless it exists."""
    with _explained(path):
        path.mkdir(parents=True, exist_ok=True)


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

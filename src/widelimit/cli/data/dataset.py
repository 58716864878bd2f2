"""What every reader returns."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from widelimit.cli.data.columns import Columns
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError


class Dataset(NamedTuple):
    x: Array
    y: Array | None = None
    images: bool = False  # the format itself says that x is (count, height, width, channels)
    columns: Columns | None = None  # of a table
    rows: Array | None = None  # of a subset, where its inputs are in the file
    white: int | None = None  # its value in a folder of images


@contextlib.contextmanager
def reading(path: Path, kind: str, advice: str = "") -> Iterator[None]:
    """Turns what a library raises for a bad file into a message."""
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        OverflowError,
        SyntaxError,
        NotImplementedError,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        cause = " ".join(str(error).split())[:120]
        raise InputError(f"{path} is not {kind} ({cause}){advice}") from None

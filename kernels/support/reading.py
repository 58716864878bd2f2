"""One message for a file that cannot be read, whatever its format."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from widelimit.kernels.support.errors import InputError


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

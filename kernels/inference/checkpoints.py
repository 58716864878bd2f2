"""The state of a long computation, kept in a store so that the same call goes on from it."""

import hashlib
import io
import json
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference import drafts
from widelimit.kernels.inference.store import CHECKPOINTS, Store, fingerprint
from widelimit.kernels.support.arrays import Array

_DIGEST_BYTES = 32


class Checkpoint:
    """One file: a SHA-256 of its key and its content, and then arrays in NumPy's format.

    Args:
        store: Where it is kept. With None, nothing is.
        kind: What is being computed.
        depends_on: All that fixes the state, beside the store's own kernel and inputs.
    """

    def __init__(self, store: Store | None, kind: str, *depends_on: ArrayLike) -> None:
        self._store = store
        if store is not None:
            hashes = [fingerprint(np.atleast_1d(each)) for each in depends_on]
            self._key = json.dumps([kind, store.identity, hashes], sort_keys=True).encode()
            name = f"{kind}-{hashlib.sha256(self._key).hexdigest()[:32]}"
            self._path = store.folder / CHECKPOINTS / name

    def load(self) -> list[Array] | None:
        """What was last saved, or None if that is nothing or is damaged."""
        if self._store is None:
            return None
        try:
            with self._path.open("rb") as file:
                if file.read(_DIGEST_BYTES) == self._digest(file):
                    file.seek(_DIGEST_BYTES)
                    return [np.load(file) for _ in range(np.load(file))]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:  # a bad sector
            pass
        warnings.warn(
            f"the checkpoint {self._path} is damaged, so its work is done again", stacklevel=1
        )
        return None

    def save(self, arrays: Sequence[ArrayLike]) -> None:
        """Replace it in one step. A store that is read-only, or full, does not stop the job."""
        if self._store is None:
            return
        self._store.require_unchanged()
        draft = drafts.draft_of(self._path)
        try:
            self._path.parent.mkdir(exist_ok=True)
            with draft.open("w+b") as file:
                file.seek(_DIGEST_BYTES)
                for array in (len(arrays), *arrays):
                    np.save(file, array)
                digest = self._digest(file)
                file.seek(0)
                file.write(digest)
            draft.replace(self._path)
        except FileNotFoundError:  # a job that started has removed the draft; the next one serves
            pass
        except OSError as error:
            self._store = None
            warnings.warn(
                f"cannot write the checkpoint {self._path}: {error.strerror or error}. The job "
                "goes on, but would lose its work from here if it were interrupted",
                stacklevel=1,
            )
        finally:
            drafts.remove([draft])

    def _digest(self, file: io.BufferedReader | io.BufferedRandom) -> bytes:
        file.seek(_DIGEST_BYTES)
        return hashlib.file_digest(file, lambda: hashlib.sha256(self._key)).digest()

"""An experiment's finished steps, each in a file that is named by all it depends on."""

import hashlib
import io
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from widelimit.cli import files
from widelimit.kernels.inference import drafts
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.reading import reading
from widelimit.verify.reproductions.experiment import Step

FORMAT = 1


class Steps:
    """`identity` describes the experiment, its size, its seed and its data."""

    def __init__(self, store: Path, identity: str) -> None:
        self.folder = store / _name(f"{FORMAT} {identity}")
        files.make_folder(self.folder)
        files.check_writable(self.folder / "step.npz")

    def remembered(self, key: str, compute: Callable[[], Step]) -> Step:
        """The step of that key, from its file or else from `compute`."""
        path = self.folder / f"{_name(key)}.npz"
        if path.exists():
            try:
                with reading(path, "whole"), path.open("rb") as file:
                    return dict(np.lib.npyio.NpzFile(file))  # the archive has checksums
            except InputError:
                warnings.warn(f"the step {path} is damaged, so it is done again", stacklevel=1)
                drafts.remove([path])
        step = compute()
        archive = io.BytesIO()
        np.savez_compressed(archive, **step)  # type: ignore[arg-type]
        files.create_once(path, archive.getvalue())
        return step


def _name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

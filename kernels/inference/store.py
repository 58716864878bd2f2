"""Finished tiles on disk, as Zarr arrays whose chunks carry checksums."""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from widelimit.kernels import extras
from widelimit.kernels.errors import InputError, shown
from widelimit.kernels.inference.covariance import Covariance
from widelimit.kernels.inputs import Array

FORMAT = 1
KERNEL = "kernel"
_DIFFERENCES = {
    "model": "another model",
    "x1": "other inputs",
    "x2": "other inputs as x2",
    "dtype": "another dtype",
    "settings": "another kind of kernel",
}

Folder = str | os.PathLike[str]


def require_zarr() -> Any:
    return extras.imported("zarr", "scale", "a store")


def fingerprint(x: Array) -> str:
    """SHA-256 of the shape and the values, whatever their dtype and order in memory."""
    digest, step = hashlib.sha256(str(x.shape).encode()), max(2**20 // x[0].size, 1)
    for start in range(0, len(x), step):
        digest.update(np.ascontiguousarray(x[start : start + step], "<f8").data)
    return digest.hexdigest()


class Store:
    """A Zarr group that belongs to one kernel of one set of inputs."""

    def __init__(self, folder: Folder, covariance: Covariance, x1: Array, x2: Array | None) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"store must name a folder; got {shown(folder)}")
        zarr = require_zarr()
        self.folder, layers = Path(folder).absolute(), covariance.net.to_dict()["layers"]
        identity = {
            "format": FORMAT,
            "model": hashlib.sha256(json.dumps(layers, sort_keys=True).encode()).hexdigest(),
            "x1": fingerprint(x1),
            "x2": None if x2 is None else fingerprint(x2),
            "dtype": np.dtype(covariance.dtype).name,
            "settings": covariance.settings(),
        }
        with self.explained():
            if not (self.folder / "zarr.json").exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                # A first run that was killed may have left a draft of the metadata.
                if any(not path.name.endswith(".partial") for path in self.folder.iterdir()):
                    raise self._refusal("holds other files, and is not a tile store")
                attributes = {"widelimit": identity, "layers": layers}
                zarr.create_group(self.folder, zarr_format=3, attributes=attributes)
            try:
                self._group = zarr.open_group(self.folder, mode="r+")
            except (ValueError, KeyError, TypeError, AttributeError):
                raise self._refusal("has a zarr.json that is damaged or not ours") from None
        self._require(identity, self._group.attrs.get("widelimit"))

    def _require(self, identity: dict[str, Any], found: Any) -> None:
        if not isinstance(found, dict):
            raise self._refusal("is a Zarr store of something else")
        if found.get("format") != FORMAT:
            version = shown(found.get("format"))
            raise self._refusal(f"has format {version}, and this release reads format {FORMAT}")
        for key, difference in _DIFFERENCES.items():
            if found.get(key) != identity[key]:
                which = f" ({found.get(key)})" * (key in ("dtype", "settings"))
                raise self._refusal(f"was made for {difference}{which}")

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"the store {self.folder} {cause}. It is unchanged; name another folder")

    def matrix(self, name: str, shape: tuple[int, int], tile: int, dtype: Any) -> "StoredMatrix":
        """An array that exists keeps its own tile size."""
        zarr = require_zarr()
        with self.explained():
            if not (self.folder / name / "zarr.json").exists():
                self._group.create_array(
                    name,
                    shape=shape,
                    chunks=tuple(min(tile, size) for size in shape),
                    dtype=dtype,
                    fill_value=np.nan,
                    compressors=[zarr.codecs.Crc32cCodec()],
                )
            try:
                array = self._group[name]
            except (ValueError, KeyError, TypeError, AttributeError):
                array = None
        if not (isinstance(array, zarr.Array) and (array.shape, array.dtype) == (shape, dtype)):
            raise InputError(
                f"{self.folder / name / 'zarr.json'} is damaged. Delete that file and run the "
                "same command: the tiles are kept"
            )
        return StoredMatrix(self, name, array)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot write to the store {self.folder}: {error.strerror or error}. Finished "
                "tiles are kept: mend that, and the same command goes on from them"
            ) from None


class StoredMatrix:
    """A tile is one chunk, and Zarr puts a chunk's file in place only once it is written."""

    def __init__(self, store: Store, name: str, array: Any) -> None:
        self.store, self._folder, self._array = store, store.folder / name, array
        self.tile: int = max(array.chunks)
        self.bytes_in_a_tile: int = array.chunks[0] * array.chunks[1] * array.dtype.itemsize

    def _path(self, rows: slice, columns: slice) -> Path:
        return self._folder / "c" / str(rows.start // self.tile) / str(columns.start // self.tile)

    def has(self, rows: slice, columns: slice) -> bool:
        return self._path(rows, columns).is_file()

    def read(self, rows: slice, columns: slice) -> Array | None:
        """None if the tile is damaged."""
        with contextlib.suppress(ValueError, OSError):  # a wrong checksum or size, or a bad sector
            values: Array = self._array[rows, columns]
            if np.isfinite(values).all():
                return values
        path = self._path(rows, columns)
        warnings.warn(f"the tile {path} is damaged, so it is computed again", stacklevel=1)
        with self.store.explained():
            path.unlink(missing_ok=True)
        return None

    def write(self, rows: slice, columns: slice, values: Array) -> None:
        with self.store.explained():
            self._array[rows, columns] = values

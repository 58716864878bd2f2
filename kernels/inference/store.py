"""Finished tiles on disk, as Zarr arrays whose chunks carry checksums."""

import contextlib
import errno
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from widelimit.kernels.inference import drafts
from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.inputs import is_ragged
from widelimit.kernels.model.network import without_parameters
from widelimit.kernels.runtime.covariance import Covariance, TileSource
from widelimit.kernels.support import extras
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown

FORMAT = 1
KERNEL = "kernel"
AGAINST = "against-"  # and then the hash of a test set
INDUCING = "inducing-"  # and then the hash of the inducing inputs
CHECKPOINTS = "checkpoints"
PROBE = "probe"
_METADATA = "zarr.json"
_MOST_WRITES = 100  # of one tile, while other jobs start and remove its draft
# A `Path` keeps one slash of "s3://". One letter is a drive, and "::" chains fsspec's protocols.
_URL = re.compile(r"\s*((?:[a-z][\w+.-]*::)*[a-z][\w+.-]+):(?:[/\\]|$)", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE)
_DIFFERENCES = {
    "model": "another model",
    "x1": "other inputs",
    "x2": "other inputs as x2",
    "dtype": "another dtype",
    "settings": "another kind of kernel",
}

Folder = str | os.PathLike[str]


def require_zarr() -> Any:
    """The module, or an error that names the extra."""
    return extras.imported("zarr", "scale", "a store")


def local_folder(store: Folder) -> Path:
    """The folder that a path or a file:// URL names. Any other URL is refused."""
    text = os.fspath(store) if isinstance(store, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"store must name a folder; got {shown(store)}")
    file = _FILE_URL.fullmatch(text)
    if file:
        from urllib.request import url2pathname  # slow to import

        return Path(url2pathname(file[1]))
    url = _URL.match(text)
    if url:  # only its protocol is quoted, since the rest may hold a password
        raise InputError(
            f"the store is a URL ({url[1]}://), and a store must be a folder on a local or mounted "
            "disk. Give its path, or file:///its/path, and copy it elsewhere when the job is done. "
            "If a folder really has such a name, give its absolute path"
        )
    return Path(text)


def fingerprint(x: Array | Graph) -> str:
    """SHA-256 of the shape and the values, whatever their dtype and order in memory.

    Of graphs, or of inputs whose shapes differ, it is SHA-256 of their own fingerprints, one after
    another. A graph's covers its features and the three arrays of its adjacency's sparse rows.
    """
    if isinstance(x, Graph):
        digest = hashlib.sha256(fingerprint(x.features).encode())
        for array in (x.adjacency.indptr, x.adjacency.indices, x.adjacency.data):
            digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.hexdigest()
    if is_ragged(x):
        return hashlib.sha256("".join(map(fingerprint, x)).encode()).hexdigest()
    digest = hashlib.sha256(str(x.shape).encode())
    step = max(2**20 // x[0].size, 1)
    for start in range(0, len(x), step):
        digest.update(np.ascontiguousarray(x[start : start + step], "<f8").data)
    return digest.hexdigest()


class Store:
    """A Zarr group that belongs to one kernel of one set of inputs.

    Jobs may open it together. The first decides which kernel that is, and the others share the
    store or are refused.
    """

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """Open one that exists, and change nothing in it."""
        self.folder = folder
        self.identity = identity
        with self.explained():
            self._open()

    @classmethod
    def of(cls, store: Folder, covariance: TileSource, x1: Array, x2: Array | None) -> "Store":
        """That of K(x1, x2), which is created if the folder is new or empty."""
        if not isinstance(covariance, Covariance):
            raise InputError(
                "a store cannot tell whether a kernel that you computed is the one that it holds; "
                "leave it out"
            )
        folder = local_folder(store).absolute()
        zarr = require_zarr()
        layers = without_parameters(covariance.net).to_dict()["layers"]  # the values are in them
        identity = {
            "format": FORMAT,
            "model": hashlib.sha256(json.dumps(layers, sort_keys=True).encode()).hexdigest(),
            "x1": fingerprint(x1),
            "x2": None if x2 is None else fingerprint(x2),
            "dtype": np.dtype(covariance.dtype).name,
            "settings": covariance.settings(),
        }
        attributes = {"widelimit": identity, "layers": layers}
        with _explained(folder):
            if not (folder / _METADATA).exists():
                _require_no_other_files(folder)
                _create(folder, zarr.create_group, zarr_format=3, attributes=attributes)
        opened = cls(folder, identity)
        opened._remove_drafts()
        return opened

    def _open(self) -> None:
        metadata = (self.folder / _METADATA).read_bytes()
        try:
            group = require_zarr().open_group(self.folder, mode="r+")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._refusal("has a zarr.json that is damaged or not ours") from None
        self._require_identity(group.attrs.get("widelimit"))
        self._group = group
        self._metadata = metadata

    def require_unchanged(self) -> None:
        """The folder may have been deleted under this job, and made again for another kernel."""
        with self.explained():
            try:
                if (self.folder / _METADATA).read_bytes() != self._metadata:
                    self._open()
            except FileNotFoundError:
                raise InputError(
                    f"the store {self.folder} was deleted or moved while in use. Run the job again"
                ) from None

    def _remove_drafts(self) -> None:
        """Those of killed jobs. A job that is alive, and loses one, writes its tile again."""
        for start in ("zarr.", f"{PROBE}.", f"{CHECKPOINTS}/"):
            drafts.remove(self.folder.glob(f"{start}*{drafts.SUFFIX}"))
        others = [*self.folder.glob(f"{AGAINST}*"), *self.folder.glob(f"{INDUCING}*")]
        for array in (self.folder / KERNEL, *others):
            if (array / _METADATA).exists():  # until then, its drafts decide who creates it
                drafts.remove(array.glob(f"*{drafts.SUFFIX}"))
                drafts.remove(array.glob(f"c/*/*{drafts.SUFFIX}"))

    def _require_identity(self, found: Any) -> None:
        if not isinstance(found, dict):
            raise self._refusal("is a Zarr store of something else")
        if found.get("format") != FORMAT:
            version = shown(found.get("format"))
            raise self._refusal(f"has format {version}, and this release reads format {FORMAT}")
        for key, difference in _DIFFERENCES.items():
            if found.get(key) != self.identity[key]:
                which = f" ({found.get(key)})" if key in ("dtype", "settings") else ""
                raise self._refusal(f"was made for {difference}{which}")

    def _refusal(self, cause: str) -> InputError:
        return _refusal(self.folder, cause)

    def has(self, name: str) -> bool:
        """Whether an array of that name has been created."""
        with self.explained():
            return (self.folder / name / _METADATA).exists()

    def existing(self, name: str) -> "StoredMatrix":
        """The array that a job has created, and checked, with `matrix`."""
        return StoredMatrix(self, name, self._group[name])

    def matrix(
        self, name: str, shape_with: Callable[[int], tuple[int, ...]], tile: int, dtype: Any
    ) -> "StoredMatrix":
        """The array of that name, which is made with tiles of `tile` rows if it is new.

        One that exists keeps its own tile size. `shape_with` gives its shape for any such size.
        """
        zarr = require_zarr()
        shape = shape_with(tile)
        self.require_unchanged()
        with self.explained():
            _create(
                self.folder / name,
                zarr.create_array,
                zarr_format=3,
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
        is_sound = (
            isinstance(array, zarr.Array)
            and array.ndim == 2
            and array.shape == shape_with(max(array.chunks))
            and array.dtype == dtype
        )
        if not is_sound:
            raise InputError(
                f"{self.folder / name / _METADATA} is damaged. Delete that file and run the "
                "same command: the tiles are kept"
            )
        return StoredMatrix(self, name, array)

    def explained(self) -> contextlib.AbstractContextManager[None]:
        """Turns an error of the file system into a message."""
        return _explained(self.folder)


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to the store {folder}: {error.strerror or error}. Finished "
            "tiles are kept: mend that, and the same command goes on from them"
        ) from None


def _refusal(folder: Path, cause: str) -> InputError:
    return InputError(f"the store {folder} {cause}. It is unchanged; name another folder")


def _require_no_other_files(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    others = any(path.suffix != drafts.SUFFIX for path in folder.iterdir())
    if others and not (folder / _METADATA).exists():  # another job may just have made it
        raise _refusal(folder, "holds other files, and is not a tile store")


def _create(folder: Path, create: Callable[..., Any], **options: Any) -> None:
    """A group or an array, unless the folder has one.

    Zarr describes it in memory. On disk it would look and then write, which lets two jobs both
    create it, and it would need hard links.
    """
    files: dict[str, Any] = {}
    create(files, **options)
    drafts.create_once(folder / _METADATA, files[_METADATA].to_bytes())


class StoredMatrix:
    """A tile is one chunk, and Zarr puts a chunk's file in place only once it is written."""

    def __init__(self, store: Store, name: str, array: Any) -> None:
        self.store = store
        self.name = name
        self._folder = store.folder / name
        self._array = array
        self.tile: int = max(array.chunks)
        self.bytes_in_a_tile: int = array.chunks[0] * array.chunks[1] * array.dtype.itemsize

    def _path(self, rows: slice, columns: slice) -> Path:
        return self._folder / "c" / str(rows.start // self.tile) / str(columns.start // self.tile)

    def has(self, rows: slice, columns: slice) -> bool:
        """Whether the tile has been written."""
        return self._path(rows, columns).is_file()

    def if_sound(self, rows: slice, columns: slice) -> Array | None:
        """The tile, or None if it is missing or damaged."""
        values: Array | None = None
        with contextlib.suppress(ValueError, OSError):  # a wrong checksum or size, or a bad sector
            values = self._array[rows, columns]
        self.store.require_unchanged()
        return values if values is not None and np.isfinite(values).all() else None

    def read(self, rows: slice, columns: slice) -> Array | None:
        """The tile. If it is damaged, it is reported and removed, and the result is None."""
        values = self.if_sound(rows, columns)
        if values is not None:
            return values
        path = self._path(rows, columns)
        warnings.warn(f"the tile {path} is damaged, so it is computed again", stacklevel=1)
        with self.store.explained():
            path.unlink(missing_ok=True)
        return None

    def write(self, rows: slice, columns: slice, values: Array) -> None:
        """Keep a finished tile."""
        with self.store.explained():
            for writes in range(1, _MOST_WRITES + 1):
                self.store.require_unchanged()
                try:
                    self._array[rows, columns] = values
                    return
                except OSError as error:
                    if self.has(rows, columns):  # from a job that shares the store
                        return
                    draft_is_gone = error.errno in (errno.ENOENT, errno.ESTALE)
                    if not draft_is_gone or writes == _MOST_WRITES:
                        raise

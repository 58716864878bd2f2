"""Tell what a path holds, and read it."""

import re
import sys
from pathlib import Path

from widelimit.cli.data import archives, arrays, images, tables
from widelimit.cli.data.columns import Choice
from widelimit.cli.data.dataset import Dataset
from widelimit.kernels.model.inputs import as_object_array
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.reading import reading
from widelimit.verify.datasets import graphs, tu_files

_TABLES = (".csv", ".tsv", ".txt", ".data", ".dat")
_IDX = {"train": r"(.*-)?train-images.idx\d.*", "test": r"(.*-)?(t10k|test)-images.idx\d.*"}
_CIFAR = {"train": r"(data_batch_\d+|train)\.bin", "test": r"test(_batch)?\.bin"}


def file_of(path: Path) -> tuple[Path, str | None]:
    """data.npz:name is one array of an archive."""
    match = re.fullmatch(r"(.*\.npz):(.+)", str(path), re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else (path, None)


def _named(folder: Path, pattern: str) -> list[Path]:
    return [path for path in images.entries(folder) if re.fullmatch(pattern, path.name.lower())]


def has_test_set(path: Path) -> bool:
    if path.is_dir():
        folders = _named(path, "test") and _named(path, "train")
        return bool(folders or _named(path, f"{_IDX['test']}|{_CIFAR['test']}"))
    return path.suffix.lower() == ".npz" and archives.has_test_set(path)


def read(
    path: Path, split: str, wanted: tables.Wanted, pixels: tuple[int, ...] | None = None
) -> Dataset:
    """Of a source that has both, `split` picks "train" or "test"."""
    path, name = file_of(path)
    with reading(path, "readable"):
        if path.is_dir():
            return _read_folder(path, split, wanted, pixels)
        if not wanted.labels_only and tu_files.holds_graphs(path):
            return _read_graphs(path, wanted.like)
        with path.open("rb") as file:
            start = file.read(6)
            suffix = path.suffix.lower()
    if start == b"\x93NUMPY" or suffix == ".npy":
        return Dataset(arrays.read_npy(path))
    if start.startswith(b"PK\x03\x04") or suffix == ".npz":
        return archives.read_npz(path, split, name)
    if suffix in _TABLES:
        return tables.read_table(path, wanted)
    if suffix == ".bin":
        return arrays.read_cifar([path])
    if start.startswith((arrays.GZIP, b"\0\0")):
        x = _read_idx(path)
        labels = arrays.idx_labels(path) if "images" in path.name else None
        y = None if labels is None else _read_idx(labels)
        return Dataset(x[..., None], y, images=True) if x.ndim == 3 else Dataset(x, y)
    if start.startswith(b"\x80"):
        raise InputError(
            f"{path} is a pickle, which could run code, so it is never read. Save it with "
            "numpy.save; for CIFAR, get the binary version"
        )
    raise InputError(
        f"{path} is in no format that widelimit reads: .npy, .npz, IDX, CIFAR .bin, a folder of "
        f"images, graphs in the TU format, or a table ({' '.join(_TABLES)})"
    )


def _read_idx(path: Path) -> Array:
    with reading(path, "readable"), path.open("rb") as file:
        return arrays.read_idx(path, gzipped=file.read(2) == arrays.GZIP)


def _read_folder(
    folder: Path, split: str, wanted: tables.Wanted, pixels: tuple[int, ...] | None
) -> Dataset:
    if found := _named(folder, _IDX[split]):
        if len({path.name.removesuffix(".gz") for path in found}) > 1:
            raise InputError(f"{folder} holds several data sets; name a file, such as {found[0]}")
        return read(found[0], split, wanted)
    if found := _named(folder, _CIFAR[split]):
        return arrays.read_cifar(found)
    if found := _named(folder, r"data_batch_\d+"):
        return read(found[0], split, wanted)  # which explains about pickles
    if _named(folder, "train") and _named(folder, "test"):
        return read(_named(folder, split)[0], split, wanted, pixels)
    if tu_files.holds_graphs(folder):
        return _read_graphs(folder, wanted.like)
    return images.read_images(folder, pixels, wanted.like)


def _read_graphs(path: Path, like: Dataset | None) -> Dataset:
    found = graphs.read_set(path, like.channels if like else None)
    note = f"The graphs of {path}: {len(found.graphs):,}. Each node has {found.channels}"
    if found.unread:
        note += f". Not used: {', '.join(found.unread)}"
    print(note, file=sys.stderr)
    return Dataset(as_object_array(found.graphs), found.y, channels=found.channels)


def read_labels(path: Path, wanted: tables.Wanted) -> Array:
    """A table's last column, or else the file's one array."""
    found = read(path, "train", wanted._replace(choice=Choice(""), like=None, labels_only=True))
    return found.x if found.y is None else found.y

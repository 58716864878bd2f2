"""The binary formats: NumPy's, IDX and CIFAR's. Nothing is ever unpickled."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from widelimit.cli.data.dataset import Dataset, reading
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown

GZIP = b"\x1f\x8b"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CIFAR_PIXELS = 3 * 32 * 32
_NAMES = {"x": ("x", "images", "inputs", "data"), "y": ("y", "labels", "targets", "target")}
_SMALLER = "Save a part of it"


def read_npy(path: Path) -> Array:
    """Mapped rather than read."""
    with reading(path, "a whole .npy array of numbers", ". Write it with numpy.save"):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


def npz_names(path: Path) -> list[str]:
    with reading(path, "a whole .npz archive"), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise InputError(f"{path} holds no NumPy array. If it is a spreadsheet, save it as CSV")
    return names


def npz_name(names: Sequence[str], kind: str, split: str) -> str | None:
    """Such as x_train, train_images or, with no split, X."""
    wanted = [{word, split} - {""} for word in _NAMES[kind]]
    return next((name for name in names if set(name.lower().split("_")) in wanted), None)


def read_npz(path: Path, split: str, name: str | None) -> Dataset:
    names = npz_names(path)
    if name is None:
        for part in (split, ""):
            if x := npz_name(names, "x", part):
                y = npz_name(names, "y", part)
                return Dataset(_member(path, x), _member(path, y) if y else None)
    name = names[0] if name is None and len(names) == 1 else name
    if name not in names:
        raise InputError(
            f"{path} holds the arrays {shown(names)}. Name one, as in {path}:{names[0]}, or save "
            f"them as x and y, or as x_{split} and y_{split}"
        )
    assert name is not None
    return Dataset(_member(path, name))


def _member(path: Path, name: str) -> Array:
    with reading(path, "a whole .npz archive of numbers"), zipfile.ZipFile(path) as archive:
        hardware.require_memory(archive.getinfo(f"{name}.npy").file_size, str(path), _SMALLER)
        with archive.open(f"{name}.npy") as file:
            try:
                return np.lib.format.read_array(file, allow_pickle=False)
            except MemoryError:
                raise ValueError(f"{name} claims more values than it holds") from None


def read_idx(path: Path, *, gzipped: bool) -> Array:
    with reading(path, "a whole IDX file"), gzip.open(path) if gzipped else path.open("rb") as file:
        zero, kind, axes = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
        if zero or kind not in _IDX_TYPES or not 1 <= axes <= 10:
            raise ValueError("its first bytes are not IDX's. Unpack any other archive first")
        shape = np.frombuffer(file.read(4 * axes), ">u4", axes).tolist()
        dtype = _IDX_TYPES[kind]
        size = math.prod(shape) * np.dtype(dtype).itemsize
        hardware.require_memory(2 * size, f"{path}, of shape {tuple(shape)},", _SMALLER)
        content = file.read(size + 1)
        if len(content) != size:
            ends = "is cut short" if len(content) < size else "goes on"
            raise ValueError(f"its header gives the shape {tuple(shape)}, and it {ends}")
        values = np.frombuffer(content, dtype).reshape(shape)
        return values.astype(values.dtype.newbyteorder("="), copy=False)


def idx_labels(images: Path) -> Path | None:
    """The file beside it that is named as MNIST names its labels."""
    name = re.sub(r"images(.)idx\d", r"labels\1idx1", images.name).removesuffix(".gz")
    paths = (images.with_name(name + suffix) for suffix in ("", ".gz"))
    return next((path for path in paths if "labels" in name and path.is_file()), None)


def read_cifar(paths: Sequence[Path]) -> Dataset:
    """A record is one label (CIFAR-10) or two (CIFAR-100, the fine one last), and three planes."""
    xs = []
    ys = []
    for path in paths:
        with reading(path, "a CIFAR binary batch"):
            size = path.stat().st_size
            lengths = [n for n in (_CIFAR_PIXELS + 1, _CIFAR_PIXELS + 2) if size and size % n == 0]
            if not lengths:
                raise ValueError(f"its {size:,} bytes are not whole records of 3,073 or 3,074")
            hardware.require_memory(2 * size, str(path), _SMALLER)
            records = np.fromfile(path, np.uint8).reshape(-1, lengths[0])
            if len(lengths) > 1 and records[:, 0].max() > 9:  # the size fits both
                records = records.reshape(-1, lengths[1])
        xs.append(records[:, -_CIFAR_PIXELS:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        ys.append(records[:, -_CIFAR_PIXELS - 1])
    return Dataset(np.concatenate(xs), np.concatenate(ys), images=True)

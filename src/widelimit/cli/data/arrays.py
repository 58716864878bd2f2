"""The binary formats of one array: .npy, IDX and CIFAR's. Nothing is ever unpickled."""

import contextlib
import gzip
import math
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from widelimit.cli.data.dataset import Dataset
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.reading import reading

GZIP = b"\x1f\x8b"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CIFAR_PIXELS = 3 * 32 * 32
SMALLER = "Save a part of it"


def read_npy(path: Path) -> Array:
    """Mapped rather than read."""
    advice = ". Write it with numpy.save"
    with reading(path, "a whole .npy array of numbers", advice), without_objects(str(path)):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


@contextlib.contextmanager
def without_objects(name: str) -> Iterator[None]:
    """Turns NumPy's refusal to unpickle into advice."""
    try:
        yield
    except ValueError as error:
        if not re.search("Object arrays|Python objects", str(error)):
            raise
        raise InputError(
            f"{name} is an array of Python objects. Reading those could run code, so it is never "
            'done. Save sequences of different lengths with np.savez("data.npz", *sequences, '
            "y=labels), and other arrays after .astype(float) or .astype(str)"
        ) from None


def read_idx(path: Path, *, gzipped: bool) -> Array:
    with reading(path, "a whole IDX file"), gzip.open(path) if gzipped else path.open("rb") as file:
        zero, kind, axes = struct.unpack(">HBB", file.read(4).ljust(4, b"\xff"))
        if zero or kind not in _IDX_TYPES or not 1 <= axes <= 10:
            raise ValueError("its first bytes are not IDX's. Unpack any other archive first")
        shape = np.frombuffer(file.read(4 * axes), ">u4", axes).tolist()
        dtype = _IDX_TYPES[kind]
        size = math.prod(shape) * np.dtype(dtype).itemsize
        hardware.require_memory(2 * size, f"{path}, of shape {tuple(shape)},", SMALLER)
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
            hardware.require_memory(2 * size, str(path), SMALLER)
            records = np.fromfile(path, np.uint8).reshape(-1, lengths[0])
            if len(lengths) > 1 and records[:, 0].max() > 9:  # the size fits both
                records = records.reshape(-1, lengths[1])
        xs.append(records[:, -_CIFAR_PIXELS:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        ys.append(records[:, -_CIFAR_PIXELS - 1])
    return Dataset(np.concatenate(xs), np.concatenate(ys), images=True)

"""An .npz archive: which of its arrays are the inputs, their labels and their lengths."""

import re
import sys
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from widelimit.cli.data import arrays, sequences
from widelimit.cli.data.dataset import Dataset
from widelimit.kernels.model.inputs import as_object_array
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown
from widelimit.kernels.support.reading import reading

_NAMES = {
    "x": ("x", "images", "inputs", "data", "sequences"),
    "y": ("y", "labels", "targets", "target"),
}
_LENGTHS = {"lengths", "length", "lens", "len"}
_SPLITS = {"train", "test", "val", "valid", "validation", "dev"}


def has_test_set(path: Path) -> bool:
    names = _names(path)
    return _named([*names, *_series(names)], "x", "test") is not None


def read_npz(path: Path, split: str, name: str | None) -> Dataset:
    """The array `name`, or else the inputs and labels of the `split`."""
    names = _names(path)
    series = _series(names)
    labels = None
    if name is None:
        name, labels = _inputs_and_labels(names, series, split)
    if name in names:
        (x,) = _members(path, [name])
        if _words(name) & {*_NAMES["x"]} or name == "arr_0":
            x = _without_padding(x, name, path, names)
    elif name in series:
        x = _one_input_each(path, series[name])
    else:
        raise InputError(
            f"{path} holds the arrays {shown(names)}. Name one, as in {path}:{names[0]}, or save "
            f"them as x and y, or as x_{split} and y_{split}"
        )
    return Dataset(x, _members(path, [labels])[0] if labels else None)


def _names(path: Path) -> list[str]:
    with reading(path, "a whole .npz archive"), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise InputError(f"{path} holds no NumPy array. If it is a spreadsheet, save it as CSV")
    return names


def _words(name: str) -> set[str]:
    return set(name.lower().split("_"))


def _named(names: Iterable[str], kind: str, split: str) -> str | None:
    """Such as x_train, train_images or, with no split, X."""
    wanted = [{word, split} - {""} for word in _NAMES[kind]]
    return next((name for name in names if _words(name) in wanted), None)


def _series(names: Sequence[str]) -> dict[str, list[str]]:
    """By their stem, names that count up from 0 or 1, as arr_0, arr_1, ... do."""
    numbered: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        if match := re.fullmatch(r"(|.*?[^\d_])_?(\d{1,9})", name):
            numbered.setdefault(match[1], []).append((int(match[2]), name))
    series = {}
    for stem, members in numbered.items():
        numbers, ordered = zip(*sorted(members), strict=True)
        if len(numbers) > 1 and numbers[0] <= 1 and (np.diff(numbers) == 1).all():
            series[stem] = list(ordered)
    return series


def _inputs_and_labels(
    names: Sequence[str], series: dict[str, list[str]], split: str
) -> tuple[str | None, str | None]:
    for part in (split, ""):
        if x := _named([*names, *series], "x", part):
            return x, _named(names, "y", part)
    y = _named(names, "y", "")
    if len(series) == 1:
        return next(iter(series)), y
    if len(names) == 1:
        return names[0], None
    return ("arr_0", y) if "arr_0" in names and "arr_1" not in names else (None, None)


def _members(path: Path, names: Sequence[str]) -> list[Array]:
    found = []
    with reading(path, "a whole .npz archive of numbers"), zipfile.ZipFile(path) as archive:
        size = sum(archive.getinfo(f"{name}.npy").file_size for name in names)
        hardware.require_memory(size, str(path), arrays.SMALLER)
        for name in names:
            with archive.open(f"{name}.npy") as file, arrays.without_objects(f"{path}:{name}"):
                try:
                    found.append(np.lib.format.read_array(file, allow_pickle=False))
                except MemoryError:
                    raise ValueError(f"{name} claims more values than it holds") from None
    return found


def _one_input_each(path: Path, names: Sequence[str]) -> Array:
    members = _members(path, names)
    for name, member in zip(names, members, strict=True):
        if not member.ndim or member.ndim != members[0].ndim:
            raise InputError(
                f"in {path}, {names[0]} has shape {members[0].shape} and {name} has shape "
                f"{member.shape}, so they are not one sequence each. Name one, as in "
                f"{path}:{names[0]}, or save inputs and labels as x and y"
            )
    note = f"Reading {names[0]} to {names[-1]} of {path} as one input each"
    if len(names) == 2:
        note += ". If they are inputs and labels, save them as x and y"
    print(note, file=sys.stderr)
    return as_object_array(members)


def _without_padding(x: Array, name: str, path: Path, names: Sequence[str]) -> Array:
    """Its sequences, if the archive has lengths for it."""
    split = _words(name) & _SPLITS
    others = [other for other in names if other != name]
    unused = []
    for other in others:
        words = _words(other)
        is_lengths = bool(words & _LENGTHS)
        is_mask = "mask" in words and x.ndim <= 3
        if not (is_lengths or is_mask):
            continue
        (values,) = _members(path, [other])
        if is_lengths and values.ndim and words & _SPLITS == split:  # a scalar is the longest
            return sequences.cut(x, values, str(path))
        if values.ndim and (is_lengths or values.shape == x.shape[:2]):
            unused.append(other)
    if unused:
        warnings.warn(
            f"{path}:{unused[0]} is not used for {name}, so any padding counts as steps. To "
            f"leave it out, save each sequence's length as {'_'.join(['lengths', *split])}",
            stacklevel=1,
        )
    return x

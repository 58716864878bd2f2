"""Find the files of a set in the TU text format (Morris et al. 2020), and read their numbers."""

import contextlib
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown
from widelimit.kernels.support.reading import reading

File: TypeAlias = Path | zipfile.Path
Parts: TypeAlias = dict[str, File]  # by what follows the set's name: "a", "node_labels", ...

_NAME = re.compile(
    r"([^.].*)_(a|graph_indicator|(?:graph|node|edge)_(?:labels|attributes))\.txt", re.IGNORECASE
)
_BYTES_FOR_A_CHARACTER = 32  # while each line is a Python string
_ENCRYPTED = 1  # the flag of an entry in a zip
_LARGEST_WHOLE = 2**53  # that a float holds exactly


class Numbers(NamedTuple):
    """A file's contents, with a row for each line that is not blank."""

    file: File
    values: Array  # (rows, columns), finite
    lines: Array  # (rows,), counted from 1

    def refuse(self, is_wrong: Array, fault: str) -> None:
        """Name the first wrong row, if there is one. `is_wrong` is for each row or each value."""
        for row in np.nonzero(is_wrong)[0][:1]:
            written = ", ".join(f"{value:.15g}" for value in self.values[row, :8])
            raise InputError(f"{self.file}, line {self.lines[row]} ({written}): {fault}")

    def are_whole(self) -> Array:
        """For each value."""
        return np.asarray((self.values % 1 == 0) & (abs(self.values) < _LARGEST_WHOLE))

    def whole(self, fault: str) -> Array:
        """The values as integers."""
        self.refuse(~self.are_whole(), fault)
        return self.values.astype(np.int64)


def holds_graphs(path: Path) -> bool:
    """Whether it names a set, even one that lacks a file. A lone group_A.txt is only a table."""
    with _sets_at(path) as sets:
        return any("graph_indicator" in parts or len(parts) > 1 for parts in sets.values())


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Parts]:
    """The files of the one set that it names."""
    with _sets_at(path) as sets:
        if not sets:
            raise InputError(
                f"{path} names no graphs in the TU format. Give a folder or a zip that holds "
                "NAME_A.txt and NAME_graph_indicator.txt, or one of those files"
            )
        name = min(sets)
        if len(sets) > 1:
            raise InputError(
                f"{path} holds {len(sets)} sets of graphs. Name one, such as {name}; a zip must "
                "be unpacked for that"
            )
        for part in ("A", "graph_indicator"):
            if part.lower() not in sets[name]:
                raise InputError(f"{name}_{part}.txt is missing, and the TU format needs it")
        yield sets[name]


@contextlib.contextmanager
def _sets_at(path: Path) -> Iterator[dict[str, Parts]]:
    with reading(path, "a whole set of graphs"):
        if path.is_dir():
            # Unpacking adds a folder, and PyTorch Geometric keeps the files in raw/.
            yield _by_set(path.iterdir()) or _by_set(path.glob("*/*.[tT][xX][tT]"))
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield _by_set(zipfile.Path(archive, name) for name in archive.namelist())
        else:
            match = _NAME.fullmatch(path.name)
            if path.exists() != bool(match):  # neither one of a set's files nor its prefix
                yield {}
                return
            prefix = str(path.with_name(match[1]) if match else path)
            sets = _by_set(path.parent.iterdir() if path.parent.is_dir() else ())
            yield {name: parts for name, parts in sets.items() if name == prefix}


def _by_set(files: Iterable[File]) -> dict[str, Parts]:
    sets: dict[str, Parts] = {}
    for file in files:
        if match := _NAME.fullmatch(file.name):
            prefix = str(file).removesuffix(file.name) + match[1]
            sets.setdefault(prefix, {})[match[2].lower()] = file
    return sets


def numbers_in(file: File, columns: int | None = None) -> Numbers:
    """Commas separate the numbers of a line or, in a file that has none, spaces do."""
    size = _BYTES_FOR_A_CHARACTER * _size(file)
    hardware.require_memory(size, f"reading {file}", "Save a part of it")
    with reading(Path(str(file)), "whole, or not UTF-8 text"):
        text = file.read_text(encoding="utf-8-sig")
    separator = "," if "," in text else None
    every_line = [line.strip().rstrip(",") for line in text.split("\n")]
    lines = np.flatnonzero([bool(line) for line in every_line]) + 1
    rows = [line for line in every_line if line]
    if not rows:
        return Numbers(file, np.empty((0, columns or 1)), lines)
    try:
        values = _parsed(rows, separator)
    except ValueError:
        _explain(file, rows, lines, separator, columns)
    if columns not in (None, values.shape[1]):
        _explain(file, rows, lines, separator, columns)
    numbers = Numbers(file, values, lines)
    numbers.refuse(~np.isfinite(values), "every number must be finite")
    return numbers


def _size(file: File) -> int:
    if isinstance(file, Path):
        return file.stat().st_size
    entry = file.root.getinfo(file.at)
    if entry.flag_bits & _ENCRYPTED:
        raise InputError(f"{file} needs a password; unpack the zip first")
    return entry.file_size


def _parsed(rows: list[str], separator: str | None) -> Array:
    return np.loadtxt(rows, delimiter=separator, comments=None, quotechar='"', ndmin=2)


def _explain(
    file: File, rows: list[str], lines: Array, separator: str | None, columns: int | None
) -> NoReturn:
    """Name the first line at fault, which NumPy would number without the blank ones."""
    for line, row in zip(lines, rows, strict=True):
        place = f"{file}, line {line} ({shown(row)})"
        try:
            count = _parsed([row], separator).shape[1]
        except ValueError:
            raise InputError(
                f"{place}: the TU format has only numbers with decimal points, commas between "
                "them, and no header"
            ) from None
        columns = columns or count
        if count != columns:
            raise InputError(f"{place}: its count of numbers is {count}, and must be {columns}")
    raise InputError(f"{file} has a quotation mark that is not closed")

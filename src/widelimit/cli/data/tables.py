"""CSV tables as spreadsheets and people save them: a row for each input."""

import array
import csv
import itertools
import math
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from widelimit.cli.data.dataset import Dataset, reading
from widelimit.cli.data.table_layout import (
    INDEX,
    MISSING,
    Row,
    delimiter_of,
    is_number,
    layout_of,
    rows_of,
)
from widelimit.kernels import machine
from widelimit.kernels.errors import InputError, shown
from widelimit.kernels.inputs import Array

_ROWS_IN_THE_HEAD = 200  # from which the layout is read
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Wanted(NamedTuple):
    target: str | None = None  # a column's name, or its number from 1; "" is the last
    header: bool | None = None
    text_labels: bool = False
    like: Dataset | None = None  # the training set, whose columns these are


def read_table(path: Path, wanted: Wanted) -> Dataset:
    with reading(path, "a CSV table"), path.open(encoding="utf-8-sig", newline="") as file:
        machine.require_memory(4 * path.stat().st_size, str(path), "Save a part of it")
        try:
            lines = list(itertools.islice(file, _ROWS_IN_THE_HEAD))
            delimiter = delimiter_of(lines)
            rows = rows_of(itertools.chain(lines, file), delimiter)
            head = list(itertools.islice(rows, _ROWS_IN_THE_HEAD))
            names, used, start = layout_of(head, wanted.header)
            table = _Table(names, used, delimiter, wanted)
            if table.inputs and not any(is_number(cell) for row in head for cell in row.cells):
                line, cells = head[-1]
                raise InputError(
                    f"no row holds a number; line {line} is {shown(delimiter.join(cells))}"
                )
            return table.read(itertools.chain(head[start:], rows))
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except (InputError, csv.Error) as error:
            raise InputError(f"{path}: {error}") from None


class _Table:
    def __init__(
        self, names: list[str] | None, used: list[int], delimiter: str, wanted: Wanted
    ) -> None:
        self._names, self._used, self._delimiter, self._wanted = names, used, delimiter, wanted
        self._marks: dict[str, tuple[int, str]] = {}  # the first cell with a point, and a comma
        self._may_be_thousands = True
        self._target, self.inputs = self._columns()

    def _name(self, column: int) -> str:
        return self._names[column].casefold() if self._names else ""

    def _columns(self) -> tuple[int | None, list[int]]:
        used, (target, _, _, like) = self._used, self._wanted
        names = [*map(self._name, used)]
        if like and like.columns and self._names and len(set(like.columns)) == len(like.columns):
            if missing := [name for name in like.columns if name not in names]:
                raise InputError(f"the training set's column {shown(missing[0])} is missing")
            inputs = [used[names.index(name)] for name in like.columns]
            rest = [column for column in used if column not in inputs]
            if target and not target.isdigit():
                rest = [column for column in rest if self._name(column) == target.casefold()]
            return rest[-1] if rest else None, inputs
        if target is None or (like and like.x[0].size == len(used)):
            return None, used
        if target and (found := names.count(target.strip().casefold())):
            if found > 1:
                raise InputError(f"{found} columns are named {shown(target)}; give its number")
            chosen = used[names.index(target.strip().casefold())]
        elif not target or (target.isdecimal() and 1 <= int(target[:9]) <= len(used)):
            chosen = used[int(target or 0) - 1]
            if not (target or like) and self._names and len(used) > 1:
                name = shown(self._names[chosen])
                print(f"The target is the last column, {name}; see --target", file=sys.stderr)
        else:
            listed = f"one of {shown([self._names[n] for n in used])}, or " if self._names else ""
            raise InputError(
                f"there is no column {shown(target)}. Give {listed}a number from 1 to {len(used)}"
            )
        return chosen, [column for column in used if column != chosen]

    def read(self, rows: Iterable[Row]) -> Dataset:
        values, labels, width = array.array("d"), [], self._used[-1] + 1
        index = bool(self._names and self._names[0] in INDEX)
        unused, count = sorted(set(range(index, width)) - set(self._used)), 0
        for count, (line, cells) in enumerate(rows, 1):  # noqa: B007
            if len(cells) < width or any(cells[width:]) or any(cells[n] for n in unused):
                raise InputError(
                    f"line {line} has {sum(map(bool, cells))} values where the table has "
                    f"{len(self._used)} columns: {shown(self._delimiter.join(cells))}"
                )
            values.extend(self._numbers(line, [cells[n] for n in self.inputs]))
            if self._target is not None:
                labels.append((line, cells[self._target]))
        if not count:
            raise InputError("the table has no rows of data")
        y = self._labels(labels) if labels else None
        self._check_marks()
        columns = tuple(map(self._name, self.inputs)) if self._names else None
        return Dataset(np.array(values).reshape(count, len(self.inputs)), y, columns=columns)

    def _numbers(self, line: int, cells: Sequence[str]) -> list[float]:
        if "." not in self._marks and (cell := next((c for c in cells if "." in c), None)):
            self._marks["."] = line, cell
        try:
            values = [*map(float, cells)]
            if math.isfinite(sum(values)) and "_" not in "".join(cells):
                return values
        except ValueError:
            pass
        return [self._number(line, cell, at) for cell, at in zip(cells, self.inputs, strict=True)]

    def _number(self, line: int, cell: str, column: int) -> float:
        if not (is_number(cell) and math.isfinite(value := float(cell.replace(",", ".")))):
            name = f" ({self._names[column]})" if self._names else ""
            if cell.lower() in MISSING:
                advice = "Fill it in, or delete the row"
            elif column == self._target:
                advice = "If this column holds class names, give --task classify"
            else:
                advice = (
                    "Write it without units or separators; labels belong in the --target column"
                )
            raise InputError(
                f"line {line}, column {column + 1}{name}: {shown(cell)} is not a finite number. "
                f"{advice}"
            )
        for mark in set(cell) & {".", ","}:
            self._marks.setdefault(mark, (line, cell))
        self._may_be_thousands &= "," not in cell or bool(_THOUSANDS.fullmatch(cell))
        return value

    def _labels(self, cells: list[tuple[int, str]]) -> Array:
        assert self._target is not None
        texts = [unicodedata.normalize("NFC", cell) for _, cell in cells]
        if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", cell, re.ASCII) for cell in texts):
            return np.array([*map(int, texts)])
        if self._wanted.text_labels or 2 * sum(map(is_number, texts)) < len(texts):
            if not all(texts):
                raise InputError(f"line {cells[texts.index('')][0]} has no label")
            return np.array(texts)
        return np.array([self._number(line, cell, self._target) for line, cell in cells])

    def _check_marks(self) -> None:
        if "," not in self._marks:
            return
        line, cell = self._marks[","]
        if "." in self._marks:
            raise InputError(
                f"line {line} has {shown(cell)} and line {self._marks['.'][0]} has "
                f"{shown(self._marks['.'][1])}. Use one decimal mark, and no thousands separators"
            )
        if self._may_be_thousands and self._delimiter != ";":
            raise InputError(
                f"line {line}: the comma in {shown(cell)} may mark decimals or thousands. Save the "
                "table with decimal points and no thousands separators"
            )

"""CSV tables as spreadsheets and people save them: a row for each input."""

import contextlib
import itertools
import math
import re
import string
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from widelimit.cli.data import columns
from widelimit.cli.data.columns import Choice, Columns
from widelimit.cli.data.dataset import Dataset
from widelimit.cli.data.table_layout import (
    MISSING,
    Layout,
    TableRows,
    is_number,
    layout_of,
    read_rows,
)
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown
from widelimit.kernels.support.reading import reading

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Wanted(NamedTuple):
    choice: Choice = Choice()
    header: bool | None = None
    like: Dataset | None = None  # the training set, whose columns these are
    labelled: bool = False  # the command is `predict`
    text_labels: bool = False
    labels_only: bool = False  # the file is that of --labels
    has_options: bool = True  # the command has --target, --drop and --header, so errors name them


def read_table(path: Path, wanted: Wanted) -> Dataset:
    with reading(path, "a CSV table"):
        try:
            return _read(path, wanted)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _read(path: Path, wanted: Wanted) -> Dataset:
    separator, chunks = read_rows(path, labels_only=wanted.labels_only)
    head = next(chunks, None)
    if head is None:
        raise InputError("the table is empty")
    if not (wanted.labels_only or any(map(is_number, head.cells.flat))):
        raise InputError(
            f"no row holds a number; line {head.lines[-1]} is "
            f"{shown(separator.join(head.cells[-1]))}. A header needs rows of data under it"
        )
    advice = (
        "Say which with --header or --no-header" if wanted.has_options else "Name them in words"
    )
    layout = layout_of(head, wanted.header, advice)
    if layout.start == len(head.lines) or not layout.used:
        raise InputError("the table has no rows of data")
    table = _columns(Columns(len(layout.used), layout.names), wanted)
    first = TableRows(*(field[layout.start :] for field in head))
    data = _Reader(layout, table, separator, wanted).read(itertools.chain([first], chunks))
    if wanted.has_options and not (wanted.like or wanted.labels_only):
        for place in filter(table.is_id, table.inputs):
            warnings.warn(
                f"{path}: {table.title(place)} counts as an input. To leave it out, give --drop "
                f"{table.word(place)}",
                stacklevel=1,
            )
    return data


def _columns(table: Columns, wanted: Wanted) -> Columns:
    like = wanted.like
    choice = wanted.choice
    if like and like.columns:
        if found := columns.by_name(table, like.columns, required=wanted.labelled):
            unnamed = choice.target is not None and not choice.target.strip(string.digits)
            if found.target is None and unnamed:
                return columns.with_spare_target(found, like.columns)
            return found
        if found := columns.by_place(table, like.columns):
            return found
    if like and like.x[:1].size == table.count:
        choice = Choice()
    return columns.chosen(table, choice, announce=like is None)


def _float(cell: str) -> float:
    return float(cell.replace(",", ".")) if is_number(cell) else math.nan


def _floats(cells: Array, text: str) -> Array:
    """NaN where a cell is no number. `text` is all of them, joined."""
    if "," not in text and "_" not in text:  # Python would read 1_0
        with contextlib.suppress(ValueError):
            return cells.astype(float)
    return np.asarray(np.vectorize(_float, otypes=[float])(cells))


class _Reader:
    def __init__(self, layout: Layout, table: Columns, separator: str, wanted: Wanted) -> None:
        self._layout = layout
        self._table = table
        self._wanted = wanted
        self._marks: dict[str, str] = {}  # the first cell with a point, and with a comma
        self._may_be_thousands = separator != ";"

    def read(self, chunks: Iterable[TableRows]) -> Dataset:
        table = self._table
        x = []
        lines = []
        labels = []
        for rows in chunks:
            self._check_lengths(rows)
            cells = rows.cells[:, self._layout.used]
            x.append(self._numbers(rows.lines, cells[:, table.inputs], table.inputs))
            if table.target is not None:
                lines += rows.lines.tolist()
                labels += cells[:, table.target].tolist()
        y = self._labels(np.array(lines), labels) if labels else None
        if len(self._marks) > 1:
            raise InputError(
                f"{self._marks[',']} and {self._marks['.']}. Use one decimal mark, and no "
                "thousands separators"
            )
        if "," in self._marks and self._may_be_thousands:
            raise InputError(
                f"{self._marks[',']}, whose comma may mark decimals or thousands. Save the table "
                "with decimal points and no thousands separators"
            )
        return Dataset(np.concatenate(x), y, columns=self._table)

    def _check_lengths(self, rows: TableRows) -> None:
        filled = rows.cells.astype(bool)
        table = self._table
        last = max([*table.inputs, table.target or 0])
        long = np.asarray(filled[:, self._layout.blank].any(axis=1))
        short = ~filled[:, self._layout.used[last] :].any(axis=1)
        for row in np.flatnonzero(long | short):
            lack = "" if long[row] else f", and none in {table.title(last)}"
            values = rows.cells[row, filled[row]].tolist()
            raise InputError(
                f"line {rows.lines[row]} has {len(values)} values where the table has "
                f"{table.count} columns{lack}: {columns.listed(values)}"
            )

    def _numbers(self, lines: Array, cells: Array, places: Sequence[int]) -> Array:
        text = "".join(cells.ravel().tolist())
        values = _floats(cells, text)
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            cell = cells[row, column]
            place = places[column]
            mostly = 2 * np.isnan(values[:, column]).sum() > len(values)
            is_text = mostly and any(map(str.isalpha, cell))
            raise InputError(f"line {lines[row]}, {self._fault(cell, place, is_text)}")
        for mark in ".,":
            if mark in text and mark not in self._marks:
                row, cell = next((at[0], c) for at, c in np.ndenumerate(cells) if mark in c)
                self._marks[mark] = f"line {lines[row]} has {shown(cell)}"
        if "," in text and self._may_be_thousands:
            self._may_be_thousands = all(_THOUSANDS.fullmatch(c) for c in cells.flat if "," in c)
        return values

    def _fault(self, cell: str, place: int, is_text: bool) -> str:
        wanted = self._wanted
        word = self._table.word(place)
        missing = cell.lower() in MISSING
        is_target = place == self._table.target
        advice = "Fill it in, or delete the row" if missing else "Write it as a plain number"
        if is_target and wanted.labelled and not missing:
            advice += ". If this column holds class names, give --task classify"
        if wanted.has_options and not (is_target or wanted.labels_only):
            if is_text and not missing:
                return (
                    f"{self._table.title(place)}: {shown(cell)} is text, and inputs are numbers. "
                    f"If this column holds the labels, give --target {word}; to leave it out, "
                    f"give --drop {word}"
                )
            advice += f"; to leave the column out, give --drop {word}"
        elif is_text and not is_target:
            advice += ", or delete the column"
        return f"{self._table.title(place)}: {shown(cell)} is not a finite number. {advice}"

    def _labels(self, lines: Array, cells: list[str]) -> Array:
        assert self._table.target is not None
        texts = [unicodedata.normalize("NFC", cell) for cell in cells]
        if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", cell, re.ASCII) for cell in texts):
            return np.array([*map(int, texts)])
        others = [text for text in texts if not is_number(text)]
        # Only `predict` has a use for numbers, among which a word is a slip.
        has_names = not self._wanted.labelled and any(t.lower() not in MISSING for t in others)
        if self._wanted.text_labels or has_names or 2 * len(others) > len(texts):
            if not all(texts):
                raise InputError(f"line {lines[texts.index('')]} has no label")
            return np.array(texts)
        return self._numbers(lines, np.array(cells, object)[:, None], [self._table.target])[:, 0]

"""A CSV file's cells, as pandas reads them, and which of them are titles, names and data."""

import io
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf")
_INDEX = ("", "Unnamed: 0")  # the names that pandas gives to its row numbers
_HEAD = 200  # rows, from which the layout is read
_CELLS_AT_ONCE = 2**19
_NULL = "\uffff"  # stands for a null character, at which pandas would end the cell
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)


class TableRows(NamedTuple):
    lines: Array  # their numbers in the file, from 1
    cells: Array  # text: (rows, columns)
    widths: Array  # how many cells each has in the file


class Layout(NamedTuple):
    names: tuple[str, ...] | None  # of the columns in `used`
    used: list[int]
    blank: list[int]  # the columns that must stay empty
    start: int  # the first row of data


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def read_rows(path: Path, *, labels_only: bool) -> tuple[str, Iterator[TableRows]]:
    """The separator, and the rows that are not blank, some at a time."""
    import pandas as pd  # every command would wait for it

    hardware.require_memory(6 * path.stat().st_size, str(path), "Save a part of it")
    text = path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-")
    separator = _separator(text, labels_only)
    if separator == " ":
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    masked = _masked_lines(text, separator)
    widths = np.array([line.count(separator) + 1 for line in masked])
    width = int(widths.max())
    cleaned = _with_nulls if "\0" in text else str.strip
    what = f"a table of {len(widths):,} lines of up to {width:,} cells"
    hardware.require_memory(16 * len(widths) * width, what, "Save a part of it")
    # Titles and short rows are filled out, since pandas 2 can overrun its buffer on them.
    even = io.BytesIO()
    start = 0
    for line, missing in zip(masked, (width - widths).tolist(), strict=True):
        row = text[start : start + len(line)].replace("\0", _NULL)
        even.write(f"{row}{separator * missing}\n".encode())
        start += len(line) + 1
    even.seek(0)
    frames = pd.read_csv(
        even,
        sep=separator,
        names=range(width),
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        chunksize=max(_CELLS_AT_ONCE // width, _HEAD),
    )

    def chunks() -> Iterator[TableRows]:
        for frame in frames:
            cells = np.frompyfunc(cleaned, 1, 1)(frame.to_numpy())
            filled = cells.astype(bool).any(axis=1)
            if filled.any():
                places = frame.index.to_numpy()[filled]
                yield TableRows(places + 1, cells[filled], widths[places])

    return separator, chunks()


def _with_nulls(cell: str) -> str:
    return cell.strip().replace(_NULL, "\0")


def _masked_lines(text: str, separators: str) -> list[str]:
    """Each as long as it is in `text`, but with no separator or line break inside quotes."""
    if '"' in text:
        quoted = rf'(?<![^\n{separators}]) {{0,99}}+(?:"[^"]*")+'
        text = re.sub(quoted, lambda found: "x" * len(found[0]), text)
    return text.split("\n")


def _separator(text: str, labels_only: bool) -> str:
    """The first that most lines have. Commas come late, since they also mark decimals."""
    lines = (line for line in _masked_lines(text, " \t;|,") if line.strip(" \t;|,"))
    head = list(itertools.islice(lines, _HEAD))[::-1] or [""]  # a tie goes against the titles
    for separator in "\t;|,":
        if statistics.mode(line.count(separator) for line in head):
            return separator
    words = head[0].split()
    numbers = words[:1] if labels_only else words  # "class 1" is one label
    return " " if len(words) > 1 and any(map(is_number, numbers)) else "\t"


def _first_true(flags: Array) -> int:
    """Its place, or their number if none is true."""
    return int(np.append(flags, True).argmax())


def layout_of(rows: TableRows, header: bool | None, advice: str) -> Layout:
    """`advice` says how to settle whether a row holds names."""
    head = rows.cells[:_HEAD]
    filled = head.astype(bool)
    numbers = np.vectorize(is_number)(head)
    body = slice(-max((len(head) - 1) // 2, 1), None)
    used = (filled[body].mean(axis=0) > 0.5) | (filled.mean(axis=0) > 0.5)
    numeric: Array = numbers[body].mean(axis=0) > 0.5
    corner = 1 if used.sum() > 1 else 0  # which pandas leaves blank
    full: Array = np.asarray(filled[:, used][:, corner:].all(axis=1))
    first = _first_true(full & numbers[:, numeric].all(axis=1))
    if not numeric.any():  # labels alone
        first = 0

    def counts_up(row: int, least: int) -> bool:
        found = head[row, numbers[row]].tolist()
        runs = ([str(n + start) for n in range(len(found))] for start in (0, 1))
        return len(found) >= least and found in runs

    def is_words(row: int) -> bool:
        """Where the data have numbers, but for the blank corner."""
        cells = head[row, numeric].tolist()
        words = any(cell.lower() not in MISSING for cell in cells)
        return not numbers[row].any() and (words or (cells == [""] and numeric[0]))

    above = np.flatnonzero(full[:first]).tolist()
    named = [row for row in above if is_words(row)]
    if not named:
        named = [row for row in above if counts_up(row, 2 if head[row, 0] else 1)][:1]
    if header and not named:  # some names are numbers
        named = [first - 1] if first - 1 in above else [min(first, len(head) - 1)]
    if named and header is not False:
        names = head[named[-1]]
        used |= filled[named[-1]]
        blank = np.flatnonzero(~used).tolist()
        if used.sum() > 1 and names[0] in _INDEX:
            used[0] = False
            blank = [column for column in blank if column]
        return Layout(tuple(names[used]), np.flatnonzero(used).tolist(), blank, named[-1] + 1)
    below = head[first + 1 :][numbers[first + 1 :]]
    suspect = header is None and len(head) > first + 2 and counts_up(first, 3)
    if suspect and not all(map(str.isdigit, below)):
        raise InputError(
            f"line {rows.lines[first]} counts up, so it may be column names or data. {advice}"
        )
    titles = _first_true(numbers[:first].any(axis=1))
    halves = used.sum() == 2 and all(c.lstrip("-").isdigit() for c in head[body, used].flat)
    if titles and halves and rows.widths[titles - 1] == 1:
        raise InputError(
            f"line {rows.lines[titles - 1]} names one column and the rows have two. If the commas "
            "mark decimals, save the table with decimal points; if not, name both"
        )
    return Layout(None, np.flatnonzero(used).tolist(), np.flatnonzero(~used).tolist(), titles)

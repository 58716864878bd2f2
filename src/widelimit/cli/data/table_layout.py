"""Where a CSV table's data are: its delimiter, title lines, column names and row numbers."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from widelimit.kernels.errors import InputError

INDEX = ("", "Unnamed: 0")  # the names that pandas gives to its row numbers
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)


class Row(NamedTuple):
    line: int
    cells: list[str]


def rows_of(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Without blank rows."""
    if delimiter == " ":
        lines = (" ".join(line.split()) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
        if any(cells):
            yield Row(reader.line_num, cells)


def delimiter_of(lines: list[str]) -> str:
    """Commas come after the others, since they also mark decimals."""
    for delimiter in "\t;|,":
        widths = [len(row.cells) for row in rows_of(lines, delimiter)]
        if widths and _most_common(widths) > 1:
            return delimiter
    last = next((line.split() for line in reversed(lines) if line.strip()), [])
    return " " if len(last) > 1 and is_number(last[0]) else "\t"


def _most_common(values: list[int]) -> int:
    """Of two that are as common, the later, since titles come first."""
    return Counter(reversed(values)).most_common(1)[0][0]


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def layout_of(head: list[Row], header: bool | None) -> tuple[list[str] | None, list[int], int]:
    """The columns' names, the columns that hold anything, and the first row of data."""
    if not head:
        raise InputError("the table is empty")
    width, body = (
        _most_common([len(row.cells) for row in head]),
        head[-max((len(head) - 1) // 2, 1) :],
    )
    cells = [[row.cells[n] for row in body if n < len(row.cells)] for n in range(width)]
    numeric = [n for n, some in enumerate(cells) if 2 * sum(map(is_number, some)) > len(some)]
    used = [n for n, some in enumerate(cells) if any(some)]

    def is_full(row: Row) -> bool:  # but for the corner, which pandas leaves blank
        return all(n < len(row.cells) and row.cells[n] for n in used[1:] or used)

    def is_data(row: Row) -> bool:
        return is_full(row) and all(is_number(row.cells[n]) for n in numeric)

    def numbers(row: Row) -> list[str]:
        return [cell for cell in row.cells if is_number(cell)]

    def counts_up(row: Row) -> bool:
        found = numbers(row)
        return any(found == [str(n + first) for n in range(len(found))] for first in (0, 1))

    def is_header(row: Row) -> bool:
        words = [c for c in row.cells if not is_number(c) and c.lower() not in MISSING]
        if not numbers(row):
            return is_full(row) and bool(words)
        return is_full(row) and counts_up(row) and (len(numbers(row)) > 1 or not row.cells[0])

    first = next((at for at, row in enumerate(head) if is_data(row)), len(head))
    if not numeric:  # labels alone
        first = 0
    named = [at for at in range(first) if is_header(head[at]) and header is not False]
    named = [at for at in named if not numbers(head[at])] or named[:1]
    if not named and first < len(head) and header is not False:
        others = head[first + 1 :]
        suspect = len(numbers(head[first])) > 2 and counts_up(head[first]) and len(others) > 1
        if header:
            named = [first]
        elif suspect and not all(c.isdigit() for row in others for c in numbers(row)):
            raise InputError(
                f"line {head[first].line} counts up, so it may be column names or data. Say which "
                "with --header or --no-header"
            )
    if named:
        names = head[named[-1]].cells
        used = [n for n in range(max(width, len(names))) if n in used or any(names[n : n + 1])]
        names = names + [""] * (width - len(names))
        index = used[:1] == [0] and names[0] in INDEX and len(used) > 1
        return names, used[index:], named[-1] + 1
    titles = sum(1 for _ in itertools.takewhile(lambda row: not numbers(row), head[:first]))
    halves = width == 2 and all(cell.lstrip("-").isdigit() for row in body for cell in row.cells)
    if titles and halves and len(head[titles - 1].cells) == 1:
        raise InputError(
            f"line {head[titles - 1].line} names one column and the rows have two. If the commas "
            "mark decimals, save the table with decimal points; if not, name both"
        )
    return None, used, titles

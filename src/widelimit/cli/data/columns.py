"""Which of a table's columns are inputs, which is the target, and which are left out."""

import re
import shlex
import sys
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from widelimit.kernels.support.errors import InputError, shown

_LISTED = 12
_ID = re.compile(r"(.*[ _.])?(?i:id)|.*[a-z]I[dD]")  # such as ID, row_id and PassengerId


@dataclass(frozen=True)
class Columns:
    """Places count from 0, without blank columns and the row numbers of pandas."""

    count: int
    names: tuple[str, ...] | None
    inputs: Sequence[int] = ()
    target: int | None = None

    @cached_property
    def _by_folded_name(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.names or ()):
            places[_folded(name)].append(place)
        return places

    def named(self, name: str) -> list[int]:
        """The columns with just this name or, failing that, with it in another letter case."""
        alike = self._by_folded_name.get(_folded(name), [])
        return [place for place in alike if self.names and self.names[place] == name] or alike

    def place_of(self, word: str) -> int:
        """Of a name, or of a number from 1."""
        found = self.named(word.strip())
        if len(found) > 1:
            raise InputError(f"{len(found)} columns are named {shown(word)}; give its number")
        if found:
            return found[0]
        if word.strip().isdecimal() and 1 <= int(word[:9]) <= self.count:
            return int(word[:9]) - 1
        choices = f"one of {listed(self.names)}, or " if self.names else ""
        raise InputError(
            f"there is no column {shown(word)}. Give {choices}a number from 1 to {self.count}"
        )

    def is_id(self, place: int) -> bool:
        return bool(self.names and _ID.fullmatch(self.names[place]))

    def word(self, place: int) -> str:
        """What to type after --target or --drop."""
        name = self.names[place] if self.names else ""
        usable = name and name.isprintable() and len(name) < 60 and self.named(name) == [place]
        return shlex.quote(name) if usable else str(place + 1)

    def title(self, place: int) -> str:
        name = self.names[place][:60] if self.names else ""
        return f"column {place + 1} ({name})" if name else f"column {place + 1}"


class Choice(NamedTuple):
    """What the command line says of the columns."""

    target: str | None = None  # a column's name, or its number from 1; "" is the last
    drop: Sequence[str] = ()


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:_LISTED])) + (", ..." if len(names) > _LISTED else "")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def chosen(table: Columns, choice: Choice, *, announce: bool) -> Columns:
    words = []
    for given in choice.drop:  # a name may hold a comma
        words += [given] if table.named(given) else given.split(",")
    dropped = set(map(table.place_of, words))
    kept = [place for place in range(table.count) if place not in dropped]
    target = table.place_of(choice.target) if choice.target else None
    if target in dropped:
        raise InputError(f"--target and --drop both name {table.title(target)}")
    if choice.target == "" and kept:
        target = kept[-1]
        if announce and table.names and len(kept) > 1:
            name = shown(table.names[target])
            print(
                f"The target is the last column, {name}; see --target and --drop", file=sys.stderr
            )
    inputs = [place for place in kept if place != target]
    if dropped and not inputs:
        raise InputError("--drop leaves no column of inputs")
    return replace(table, inputs=inputs, target=target)


def by_name(table: Columns, like: Columns, *, required: bool) -> Columns | None:
    """The training set's columns, wherever they are. None if names cannot tell."""
    if not (table.names and like.names) or table.names == like.names:
        return None
    wanted = [like.names[place] for place in like.inputs]
    if len(set(wanted)) < len(wanted):
        return None
    inputs = []
    for name in wanted:
        found = table.named(name)
        if len(found) > 1:
            raise InputError(f"{len(found)} columns are named {shown(name)}; rename all but one")
        if not (found or required):
            message = f"the second table has no column {shown(name)}, so columns match by place"
            warnings.warn(message, stacklevel=1)
            return None
        if not found:
            word = like.word(like.names.index(name))
            raise InputError(
                f"the training set's column {shown(name)} is missing. If it holds the labels, give "
                f"--target {word}; to leave it out, give --drop {word}"
            )
        inputs.append(found[0])
    rest = sorted(set(range(table.count)) - set(inputs))
    same = [] if like.target is None else table.named(like.names[like.target])
    target = next((place for place in rest if place in same), None)
    return replace(table, inputs=inputs, target=target)


def by_place(table: Columns, like: Columns) -> Columns | None:
    """The training set's columns in their order, with or without the target."""
    if table.count == like.count:
        return replace(table, inputs=like.inputs, target=like.target)
    if like.target is not None and table.count == like.count - 1:
        inputs = [place - 1 if place > like.target else place for place in like.inputs]
        return replace(table, inputs=inputs)
    return None


def with_spare_target(table: Columns, like: Columns) -> Columns:
    """The last column that the training set lacks is its target under another name, or an ID."""
    assert table.names
    rest = set(range(table.count)) - set(table.inputs)
    spare = [n for n in sorted(rest) if not (like.named(table.names[n]) or table.is_id(n))]
    if not spare:
        return table
    warnings.warn(
        f"the test set's {table.title(spare[-1])} is not in the training set, and is taken for its "
        "target. If it is none, name the training set's with --target",
        stacklevel=1,
    )
    return replace(table, target=spare[-1])

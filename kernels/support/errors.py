"""The exception and the warning that users catch, and checks on single values."""

import contextlib
import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterator

_LARGEST_COUNT = 2**63 - 1  # that NumPy can hold
_LARGEST_SEED = 2**1000  # it may be a hash


class InputError(ValueError):
    """Bad input. The message names the argument or layer, the value and the fix."""


class AccuracyWarning(UserWarning):
    """A result was computed, but its error may be larger than usual."""


@contextlib.contextmanager
def blamed_on(label: str) -> Iterator[None]:
    """Start the message of any InputError with the label of the layer that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print an integer of thousands of digits."""
        if abs(x) < 10**self.maxlong:
            return super().repr_int(x, level)
        return f"about {'-' if x < 0 else ''}1e{round(math.log10(abs(x)))}"


def shown(value: object) -> str:
    """A value as a message quotes it: on one line, and cut short if it is long."""
    return " ".join(_Brief().repr(value).split())


def shown_for_a_number(value: object) -> str:
    """Quotes are easy to overlook, so text is called that."""
    return f"the text {shown(value)}" if isinstance(value, str) else shown(value)


def by(sizes: Collection[int]) -> str:
    """Sizes as people write them: 28x28."""
    return "x".join(map(str, sizes))


def one_of(what: str, value: object, choices: Collection[str]) -> str:
    """The choice that `value` names in any letter case, or an error that suggests the nearest."""
    name = value.strip().lower() if isinstance(value, str) else ""
    if name in choices:
        return name
    nearest = difflib.get_close_matches(name[:100], choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    raise InputError(f"unknown {what} {shown(value)}.{hint} Choose from: {', '.join(choices)}")


def whole_number(name: str, value: object, *, least: int = 1, most: float | None = None) -> int:
    """`value` as an int. 3.0 is accepted, because JSON writers often save 3 that way."""
    if most is None:
        most = _LARGEST_SEED if name == "seed" else _LARGEST_COUNT
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(
            f"{name} must be a whole number, {least} or more; got {shown_for_a_number(value)}"
        )
    if int(value) > most:
        limit = f"{most:,}" if most <= _LARGEST_COUNT else shown(most)
        raise InputError(f"{name} is {shown(value)}; the limit is {limit}")
    return int(value)


def variance(name: str, value: object) -> float:
    """`value` as a finite, non-negative float."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            if 0 <= float(value) < math.inf:
                return float(value)
        except OverflowError:
            pass
    raise InputError(
        f"{name} is a variance, so it must be a finite number, 0 or more; "
        f"got {shown_for_a_number(value)}"
    )


def fraction(name: str, value: object) -> float:
    """`value` as a float from 1e-12 to just under 1."""
    with contextlib.suppress(OverflowError):
        if isinstance(value, numbers.Real) and 1e-12 <= float(value) < 1:
            return float(value)
    raise InputError(
        f"{name} must be a fraction between 1e-12 and 1, such as 0.05; got {shown(value)}"
    )

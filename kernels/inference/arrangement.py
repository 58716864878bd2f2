"""Between the rows of a kernel and the arrays in which users hold targets and predictions.

A kernel has a row for each input or, with `keep_pixels`, for each output pixel of each input.
"""

import math
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.model.inputs import check_convertible
from widelimit.kernels.runtime.covariance import KeptPixels
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by

Arranged: TypeAlias = Array | Any  # an array, or a list that has one for each input

_ONLY_SOME = "If only some have one, posterior takes labelled= to say which"


class Arrangement(Enum):
    """How values are held. In each way, an axis of outputs may follow."""

    ROWS = auto()  # (rows,)
    PIXELS = auto()  # (inputs, *pixels)
    LIST = auto()  # (*pixels,) for each input


def as_rows(y: ArrayLike, count: int, pixels: KeptPixels, name: str) -> tuple[Array, Arrangement]:
    """The values of `count` inputs as (rows,) or (rows, outputs), and how they were held."""
    if pixels is None:
        return _of_whole_inputs(as_array(y, name), count, name), Arrangement.ROWS
    if len(set(pixels)) == 1:
        return _of_equal_pixels(y, count, pixels[0], name)
    return _of_different_pixels(y, pixels, name)


def arranged(rows: Array, arrangement: Arrangement, pixels: KeptPixels) -> Arranged:
    """The reverse of `as_rows`. Inputs whose pixels differ cannot share an array, so get a list."""
    if pixels is None or arrangement is Arrangement.ROWS:
        return rows
    outputs = rows.shape[1:]
    if arrangement is Arrangement.PIXELS and len(set(pixels)) == 1:
        return rows.reshape(len(pixels), *pixels[0], *outputs)
    parts = np.split(rows, _first_rows(pixels)[1:-1])
    return [part.reshape(*shape, *outputs) for part, shape in zip(parts, pixels, strict=True)]


def index_of(row: int, arrangement: Arrangement, pixels: KeptPixels) -> str:
    """Where the user's array has that row, such as "[3]" or "[0, 1, 1]"."""
    if pixels is None or arrangement is Arrangement.ROWS:
        return f"[{row}]"
    first_rows = _first_rows(pixels)
    number = int(np.searchsorted(first_rows, row, side="right")) - 1
    pixel = [int(at) for at in np.unravel_index(row - first_rows[number], pixels[number])]
    if arrangement is Arrangement.PIXELS:
        return str([number, *pixel])
    return f"[{number}]{pixel}"


def _first_rows(pixels: list[tuple[int, ...]]) -> Array:
    """Of each input, and then the number of rows."""
    return np.cumsum([0, *map(math.prod, pixels)])


def as_array(y: Any, name: str) -> Array:
    """On the host, with whatever shape and dtype it has."""
    check_convertible(y, name)
    try:
        return np.asarray(devices.on_host(y))
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from None


def _has_axes(array: Array, leading: tuple[int, ...]) -> bool:
    """Whether it has these axes, and at most one more, of outputs."""
    return array.size > 0 and leading in (array.shape, array.shape[:-1])


def _with_or_without_outputs(leading: tuple[int, ...]) -> str:
    return f"{leading} or ({', '.join(map(str, leading))}, outputs)"


def _of_whole_inputs(array: Array, count: int, name: str) -> Array:
    if _has_axes(array, (count,)):
        return array
    advice = ""
    if array.ndim > 2 and len(array) == count:
        advice = ". For a target at each pixel, make keep_pixels the network's readout"
    raise InputError(
        f"{name} has shape {array.shape}, but there are {count:,} inputs: it must be "
        f"{_with_or_without_outputs((count,))}{advice}"
    )


def _of_equal_pixels(
    y: Any, count: int, pixels: tuple[int, ...], name: str
) -> tuple[Array, Arrangement]:
    """The two arrangements share a shape only at one pixel an input, where they mean the same."""
    if isinstance(y, np.ndarray) and y.dtype == object and y.ndim == 1:
        y = list(y)  # it may hold an array for each input
    array = as_array(y, name)
    rows = count * math.prod(pixels)
    if _has_axes(array, (count, *pixels)):
        outputs = array.shape[1 + len(pixels) :]
        return array.reshape(rows, *outputs), Arrangement.PIXELS
    if _has_axes(array, (rows,)):
        return array, Arrangement.ROWS
    raise InputError(
        f"{name} has shape {array.shape}, but the network keeps {by(pixels)} pixels of each of "
        f"{count:,} inputs, and each pixel needs a target. It must be "
        f"{_with_or_without_outputs((count, *pixels))}, or flat in C order as "
        f"{_with_or_without_outputs((rows,))}. {_ONLY_SOME}"
    )


def _of_different_pixels(
    y: Any, pixels: list[tuple[int, ...]], name: str
) -> tuple[Array, Arrangement]:
    """Some input has several pixels, so the length of `y` tells how it is held."""
    if not isinstance(y, list | tuple):
        y = as_array(y, name)
    given = len(y) if isinstance(y, list | tuple) or y.ndim else 0
    if given == len(pixels):
        return _joined(y, pixels, name), Arrangement.LIST
    rows = sum(map(math.prod, pixels))
    if given == rows:
        array = as_array(y, name)
        if _has_axes(array, (rows,)):
            return array, Arrangement.ROWS
    raise InputError(
        f"{name} has {given:,} items, but the network keeps {rows:,} pixels of {len(pixels):,} "
        "inputs, and each pixel needs a target. Give a list with an array for each input, or all "
        f"of them flat in C order as {_with_or_without_outputs((rows,))}. {_ONLY_SOME}"
    )


def _joined(y: Any, pixels: list[tuple[int, ...]], name: str) -> Array:
    parts: list[Array] = []
    for number, (values, shape) in enumerate(zip(y, pixels, strict=True)):
        label = f"{name}[{number}]"
        array = as_array(values, label)
        if not _has_axes(array, shape):
            raise InputError(
                f"{label} has shape {array.shape}, but the network keeps {by(shape)} pixels of "
                f"that input: it must be {_with_or_without_outputs(shape)}"
            )
        part = array.reshape(-1, *array.shape[len(shape) :])
        first = parts[0] if parts else part
        if part.shape[1:] != first.shape[1:]:
            raise InputError(
                f"{label} has shape {array.shape} and {name}[0] has shape "
                f"{(*pixels[0], *first.shape[1:])}; after their pixels, they must agree"
            )
        parts.append(part)
    is_text = {part.dtype.kind in "US": n for n, part in enumerate(parts) if part.dtype != object}
    if len(is_text) > 1:  # NumPy would make all text
        one, other = sorted(is_text.values())
        raise InputError(
            f"of {name}[{one}] and {name}[{other}], one holds text and the other does not"
        )
    return np.concatenate(parts)

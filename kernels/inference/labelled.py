"""Which of a kernel's rows have a target, as when only some of a graph's nodes are labelled."""

import math
import numbers
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference.arrangement import Arrangement, as_array, as_rows, index_of
from widelimit.kernels.model.inputs import require_room_as_array
from widelimit.kernels.model.layers.arguments import MAX_PIXEL_AXES
from widelimit.kernels.runtime.covariance import KeptPixels
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown

_MOST_AXES = MAX_PIXEL_AXES + 2


class GivenRows(NamedTuple):
    """A user's values, with a first axis of rows.

    Attributes:
        values: Of the rows that have any.
        arrangement: How they were held.
        pixels: Those of each input.
        labelled: Which of the kernel's rows those are, in rising order. None if they are all.
        places: Which of the user's rows they are, likewise.
    """

    values: Array
    arrangement: Arrangement
    pixels: KeptPixels
    labelled: Array | None = None
    places: Array | None = None

    def index_of(self, row: int) -> str:
        """Where the user's array has that row of `values`."""
        place = row if self.places is None else int(self.places[row])
        return index_of(place, self.arrangement, self.pixels)


def every_row(y: ArrayLike, count: int, pixels: KeptPixels, name: str) -> GivenRows:
    """Of `count` inputs, of which the network keeps these `pixels`."""
    return GivenRows(*as_rows(y, count, pixels, name), pixels)


def labelled_rows(
    y: ArrayLike, count: int, pixels: KeptPixels, name: str, labelled: ArrayLike | None
) -> GivenRows:
    """The rows that `labelled` names. Without it, the pixels that are not masked, NaN or None."""
    if labelled is None and pixels is None:
        return every_row(y, count, pixels, name)
    require_room_as_array(y, name)
    y = _with_none_for_missing(y, _MOST_AXES)
    total = count if pixels is None else sum(map(math.prod, pixels))
    chosen = None if labelled is None else _chosen(labelled, count, total, pixels)

    if chosen is not None and _is_of_chosen_only(y, chosen, count, total, pixels):
        values, arrangement = as_rows(y, len(chosen), None, name)
        places = np.argsort(chosen)
    else:
        values, arrangement = as_rows(y, count, pixels, name)
        places = np.flatnonzero(~_missing(values).all(1)) if chosen is None else np.sort(chosen)
    if not len(places):
        raise InputError(f"{name} is masked, NaN or None everywhere; give one target or more")

    rows = places if chosen is None else np.sort(chosen)
    found = GivenRows(
        values[places], arrangement, pixels, None if len(rows) == total else rows, places
    )
    for row in np.flatnonzero(_missing(found.values).any(axis=1))[:1]:
        if chosen is None:
            cause = "has only some of its outputs. They share one covariance, so give all or none"
        else:
            cause = "is masked, NaN or None, but labelled names its row"
        raise InputError(f"{name}{found.index_of(row)} {cause}")
    return found._replace(values=_as_numbers_if_all_are(found.values))


def _with_none_for_missing(y: Any, depth: int) -> Any:
    """None can stand among numbers and among text, where NumPy would make NaN the word "nan"."""
    holds_objects = isinstance(y, np.ndarray) and y.dtype == object and y.ndim
    if isinstance(y, list | tuple) or holds_objects:
        return [_with_none_for_missing(each, depth - 1) for each in y] if depth else y
    if isinstance(y, str | int):
        return y
    if isinstance(y, float | np.floating):
        return None if np.isnan(y) else y
    pandas = sys.modules.get("pandas")  # whoever has its NA has imported it
    if y is np.ma.masked or (pandas and y is pandas.NA):
        return None
    if not hasattr(y, "shape"):
        return y

    values = np.asarray(devices.on_host(y))
    if values.dtype == object and values.ndim:  # as pandas holds text
        return _with_none_for_missing(values, depth)
    missing = np.ma.getmaskarray(y) if np.ma.isMaskedArray(y) else np.zeros(values.shape, bool)
    if values.dtype.kind == "f":
        missing = missing | np.isnan(values)
    return np.where(missing, np.array(None), values) if missing.any() else values


def _missing(values: Array) -> Array:
    """A Boolean array (rows, outputs)."""
    flat = values.reshape(len(values), -1)
    if values.dtype != object:
        return np.zeros(flat.shape, bool)
    return np.array([value is None for value in flat.flat]).reshape(flat.shape)


def _as_numbers_if_all_are(values: Array) -> Array:
    if values.dtype == object and all(isinstance(v, numbers.Real | np.bool_) for v in values.flat):
        return np.array(values.tolist())
    return values


def _chosen(labelled: Any, count: int, total: int, pixels: KeptPixels) -> Array:
    """The numbers of the rows, in the user's order."""
    if _is_mask(labelled):
        mask, _ = as_rows(labelled, count, pixels, "labelled")
        if mask.dtype != bool or mask.size != total:
            raise InputError("a mask in labelled must have one Boolean for each row, and no more")
        indices = np.flatnonzero(mask)
    else:
        indices = as_array(labelled, "labelled")
    if count == 1 and indices.ndim == 2 and len(indices) == 1:  # held as the one input is
        indices = indices[0]
    if not indices.size:
        raise InputError("labelled names no row; give one or more")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise InputError(
            "labelled must be a flat list of the numbers of rows, counted through all the inputs, "
            f"or a Boolean mask that is held as the targets are; got {shown(labelled)}"
        )
    for index in indices[(indices < -total) | (indices >= total)][:1]:
        raise InputError(f"labelled has the row {index}, but the rows are 0 to {total - 1:,}")
    rows: Array = indices.astype(int) % total
    distinct, times = np.unique(rows, return_counts=True)
    if len(distinct) < len(rows):
        raise InputError(
            f"labelled names the row {distinct[times.argmax()]} more than once. If it is a mask of "
            "0 and 1, give it as Booleans"
        )
    return rows


def _is_mask(labelled: Any) -> bool:
    first = labelled
    for _ in range(_MOST_AXES):
        holds_objects = isinstance(first, np.ndarray) and first.dtype == object and first.ndim
        if (isinstance(first, list | tuple) or holds_objects) and len(first):
            first = first[0]
    return bool(as_array(first, "labelled").dtype == bool)


def _is_of_chosen_only(y: Any, chosen: Array, count: int, total: int, pixels: KeptPixels) -> bool:
    """Whether `y` has just those rows. If it can be read as having every row, it is."""
    if not (isinstance(y, list | np.ndarray) and np.iterable(y)) or len(y) != len(chosen):
        return False
    if len(chosen) == total:
        if (np.diff(chosen) < 0).any():
            raise InputError(
                "labelled names every row, in another order, so it is unclear which order the "
                "targets are in. Give them in the order of the rows, and leave labelled out"
            )
        return False
    if pixels is None or len(y) != count:
        return True
    shapes = (as_array(each, "y").shape for each in y)
    return not all(own in (shape, shape[:-1]) for shape, own in zip(shapes, pixels, strict=True))

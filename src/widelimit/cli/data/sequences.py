"""Sequences of different lengths, from one array and their `lengths`."""

import sys
import warnings

import numpy as np

from widelimit.kernels.model.inputs import as_object_array
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown


def cut(x: Array, lengths: Array, name: str) -> Array:
    """An object array of the sequences, which `x` holds end to end or padded to one length."""
    lengths = _checked(lengths, name)
    count = len(lengths)
    total = sum(lengths.tolist())
    if x.shape[:1] == (total,) and (total > count or x.ndim < 3):
        return as_object_array(np.split(x, np.cumsum(lengths)[:-1]))

    # PyTorch pads with the steps first, and Keras pads at the start.
    layouts = [
        (axis, at_start)
        for axis in (0, 1)
        for at_start in (False, True)
        if x.ndim > 1 and x.shape[axis] == count and x.shape[1 - axis] >= lengths.max()
    ]
    if not layouts:
        raise InputError(
            f"{name} has {count:,} lengths, which sum to {total:,} and go up to {lengths.max():,}, "
            f"and its inputs have shape {x.shape}. Save those end to end, as ({total}, channels), "
            f"or padded, as ({count}, {lengths.max()} or more, channels)"
        )
    likeness = [_likeness_to_padding(x.swapaxes(0, axis), lengths, end) for axis, end in layouts]
    axis, at_start = layouts[np.argmax(likeness)]
    if axis or at_start:
        order = "(steps, count, ...)" if axis else "(count, steps, ...)"
        end = "start" if at_start else "end"
        print(f"Reading {name} as {order}, padded at the {end}", file=sys.stderr)
    if not max(likeness):
        warnings.warn(
            f"the steps of {name} that lie past its lengths differ, so they do not look like "
            "padding. They are left out",
            stacklevel=1,
        )
    rows = zip(x.swapaxes(0, axis), lengths, strict=True)
    return as_object_array([row[-length:] if at_start else row[:length] for row, length in rows])


def _checked(lengths: Array, name: str) -> Array:
    is_list = lengths.size and lengths.shape[1:] in ((), (1,))
    if not is_list or lengths.dtype.kind not in "iuf":
        raise InputError(
            f"the lengths in {name} must be one whole number for each sequence; they have shape "
            f"{lengths.shape} and dtype {lengths.dtype}"
        )
    lengths = lengths.ravel()
    is_length = (lengths >= 1) & (lengths.astype(float) < 2**53) & (lengths == np.floor(lengths))
    for index in np.flatnonzero(~is_length)[:1]:
        raise InputError(
            f"in {name}, lengths[{index}] is {shown(lengths[index].item())}; a sequence has a "
            "whole number of steps, 1 or more"
        )
    return lengths.astype(np.int64)


def _likeness_to_padding(x: Array, lengths: Array, at_start: bool) -> int:
    """Of the steps that would be left out: 2 if all are 0 or NaN, 1 if they are equal, or 0."""
    steps = np.arange(x.shape[1])
    padding = x[(steps[::-1] if at_start else steps) >= lengths[:, None]]
    if ((padding == 0) | (padding != padding)).all():
        return 2
    return int((padding == padding[0]).all())

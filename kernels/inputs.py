"""Check the arrays that users pass in, without copying them."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from widelimit.kernels import devices
from widelimit.kernels.errors import InputError, shown, whole_number
from widelimit.kernels.layers import MAX_PIXEL_AXES, MAX_PIXELS
from widelimit.kernels.network import Network, check_input_shape

Array: TypeAlias = NDArray[Any]


def as_inputs(x: ArrayLike, name: str, network: Network | None = None) -> Array:
    """`x` as a finite, real array of shape (count, *pixels, channels) that suits the network.

    A CuPy array stays where it is.
    """
    if np.ma.is_masked(x):
        raise InputError(f"{name} has masked entries; fill them or drop those inputs")
    try:
        array: Array = devices.of(x).asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers; its dtype is {array.dtype}")
    if array.size == 0:
        raise InputError(f"{name} is empty: its shape is {array.shape}")
    if not 2 <= array.ndim <= MAX_PIXEL_AXES + 2:
        raise InputError(
            f"{name} has shape {array.shape}, but inputs are (count, *pixels, channels) with 0 to "
            f"{MAX_PIXEL_AXES} pixel axes. One vector is {name}[None]; scalars are {name}[:, None]"
        )
    if math.prod(array.shape[1:-1]) > MAX_PIXELS:
        raise InputError(f"{name} has shape {array.shape}; the limit is {MAX_PIXELS:,} pixels")
    if network is not None:
        check_input_shape(network, array.shape, name)
    if array.dtype.kind == "f":
        _check_finite(array, name)
    return array


def as_input_shape(input_shape: Any, network: Network | None = None) -> tuple[int, ...]:
    """The shape of one input."""
    sizes = input_shape if isinstance(input_shape, Sequence | np.ndarray) else [input_shape]
    shape = tuple(whole_number("each size in input_shape", size, most=2**20) for size in sizes)
    if not shape:
        raise InputError(f"input_shape must be (*pixels, channels); got {shown(input_shape)}")
    if network is not None:
        check_input_shape(network, (2, *shape), "a pair of inputs")
    return shape


def real_type(dtype: DTypeLike) -> np.dtype:
    try:
        if np.dtype(dtype) in (np.float64, np.float32):
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise InputError(f"dtype must be 'float64' or 'float32'; got {shown(dtype)}")


def _check_finite(array: Array, name: str) -> None:
    xp = devices.of(array)
    step = max(1, 2**20 * devices.shares(xp) // array[0].size)
    for start in range(0, len(array), step):
        finite = xp.isfinite(array[start : start + step])
        if not finite.all():
            first, *rest = map(int, np.unravel_index(int(finite.argmin()), finite.shape))
            index = [start + first, *rest]
            value = "NaN" if xp.isnan(array[tuple(index)]) else "infinite"
            raise InputError(f"{name}{index} is {value}; inputs must be finite")


def like_training(x: ArrayLike, name: str, training: Array) -> Array:
    inputs, shape = as_inputs(devices.on_host(x), name), training.shape
    if inputs.shape[1:] != shape[1:]:
        raise InputError(
            f"{name} has shape {inputs.shape} and the training inputs have shape {shape}; they "
            "must agree after the first axis"
        )
    return inputs

"""Check the arrays that users pass in, without copying them."""

import copy
import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import sparse

from widelimit.kernels.model.graphs import Graph, arrays_in, features_of, is_networkx
from widelimit.kernels.model.layers.arguments import MAX_PIXEL_AXES, MAX_PIXELS
from widelimit.kernels.model.network import Network, check_input_shape, refuse_if_for_graphs
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, pieces
from widelimit.kernels.support.errors import InputError, shown, whole_number

MAX_REPEATED_VALUES = 2**36  # in a view; reading them once takes minutes
_MOST_AXES = MAX_PIXEL_AXES + 2
_SCALARS = (numbers.Number, np.generic, str, bytes)

# What users may give as x.
InputsLike: TypeAlias = ArrayLike | Graph | Sequence[Graph]


def as_inputs(
    x: InputsLike, name: str, network: Network | None = None, *, ragged: bool = False
) -> Array:
    """Finite, real inputs that suit the network.

    Args:
        x: An array (count, *pixels, channels), or a list of inputs, each (*pixels, channels). With
            `ragged`, also a list of graphs, or one graph.
        name: What errors call it.
        network: If it is given, inputs with the wrong number of axes for it are refused.
        ragged: Whether the inputs of a list may differ in their pixels.

    Returns:
        An array (count, *pixels, channels); a CuPy array stays where it is. If the inputs differ in
        their pixels, an object array (count,) of host arrays: see `is_ragged` and `by_shape`.
        Graphs always come in such an object array: see `are_graphs`.
    """
    given: Any = [x] if isinstance(x, Graph) else x
    if is_ragged(given):
        given = list(given)
    if _has_graphs(given, name):
        if not ragged:
            raise InputError(f"{name} holds graphs, but this function takes only arrays")
        return _as_graphs(given, name, network)
    if network is not None and _shape_of(given) != (0,):  # an empty list is refused as such
        refuse_if_for_graphs(network, name)
    if not ragged:
        require_one_shape(given, name)
    if _is_nested(given) and _first_of_other_pixels(given) is not None:
        return _as_ragged(given, name, network)
    if ragged:
        _refuse_sequences_without_channels(given, name)
    return _as_one_array(given, name, network)


def _refuse_sequences_without_channels(x: Any, name: str) -> None:
    if not isinstance(x, list | tuple) or len(_shape_of(x)) != 2:
        return
    for index, one in enumerate(x):
        if len(shape := _shape_of(one)) == 1 and shape != _shape_of(x[0]):
            raise InputError(
                f"{name} is not a rectangular array: {name}[0] has {len(x[0])} numbers and "
                f"{name}[{index}] has {len(one)}. If they are sequences, each must be (steps, "
                "channels): for one number at each step, give sequence[:, None]"
            )


def _has_graphs(x: Any, name: str) -> bool:
    """A list has only graphs or none."""
    items = x if isinstance(x, list | tuple) else [x]
    one_of_each_type = {type(one): one for one in items}.values()
    if any(is_networkx(one) or sparse.issparse(one) for one in one_of_each_type):
        raise InputError(
            f"{name} holds a NetworkX graph or a sparse matrix. Give each graph as widelimit.Graph"
            "(features, adjacency), where that may be the adjacency, and other inputs as dense "
            "arrays"
        )
    if not any(isinstance(one, Graph) for one in one_of_each_type):
        return False
    is_graph = [isinstance(one, Graph) for one in items]
    if not all(is_graph):
        raise InputError(
            f"{name}[{is_graph.index(True)}] is a Graph and {name}[{is_graph.index(False)}] is "
            "not. Give all the inputs as graphs, or none"
        )
    return True


def _as_graphs(x: Sequence[Graph], name: str, network: Network | None) -> Array:
    for index, graph in enumerate(x):
        if graph.shape[1] != x[0].shape[1]:
            raise InputError(
                f"{name}[0] has {x[0].shape[1]} features at each node and {name}[{index}] has "
                f"{graph.shape[1]}. Graphs may differ in their nodes, but not in their channels"
            )
    if network is not None:
        check_input_shape(network, (len(x), *x[0].shape), name)
    return as_object_array(x)


def are_graphs(x: Array) -> bool:
    """Whether these checked inputs are `Graph`s."""
    return is_ragged(x) and isinstance(x[0], Graph)


def adjacencies(x: Array, indices: Array) -> list[Any] | None:
    """The sparse matrices of some of these checked inputs, or None if they are not graphs."""
    if not are_graphs(x):
        return None
    return [graph.adjacency for graph in x[indices]]


def require_one_shape(x: Any, name: str) -> None:
    """Refuse a list of inputs whose pixels differ."""
    other = _first_of_other_pixels(list(x) if is_ragged(x) else x)
    if other is not None:
        raise InputError(
            f"{name}[0] has shape {_shape_of(x[0])} and {name}[{other}] has shape "
            f"{_shape_of(x[other])}, but this function needs inputs of one shape"
        )


def is_ragged(x: object) -> TypeGuard[Array]:
    """Whether it is an object array with one input in each place, as `as_inputs` may give.

    A part of such an array is ragged too, even if its own inputs have one shape.
    """
    return isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1 and _holds_arrays(x)


def by_shape(x: Array) -> list[tuple[Array, Array]]:
    """The inputs in groups of one shape, in the order in which the shapes first occur.

    Args:
        x: What `as_inputs` gave, or a part of it.

    Returns:
        For each group, its rising indices in `x`, and its inputs (count, *pixels, channels). An
        ordinary array is one group, and is not copied. Of graphs these are the features alone: see
        `adjacencies`.
    """
    if not is_ragged(x):
        require_room_for_numbers(len(x))
        return [(np.arange(len(x)), x)]
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, one in enumerate(x):
        groups.setdefault(one.shape, []).append(index)
    return [
        (np.array(indices), np.stack([features_of(one) for one in x[indices]]))
        for indices in groups.values()
    ]


def shapes_of(*sets: Array) -> list[tuple[int, ...]]:
    """Each shape (*pixels, channels) that these checked inputs have, in order of occurrence."""
    shapes: list[tuple[int, ...]] = []
    for x in sets:
        if is_ragged(x):
            shapes.extend(one.shape for one in x)
        else:
            shapes.append(x.shape[1:])
    return list(dict.fromkeys(shapes))


def copy_of(x: Array, name: str) -> Array:
    """Checked inputs, in memory of their own."""
    parts = list(x) if is_ragged(x) else [x]
    size = sum(array.nbytes for part in parts for array in arrays_in(part))
    hardware.require_memory(size, f"a copy of {name}", "Use fewer or smaller inputs")
    if not is_ragged(x):
        return x.copy()
    return as_object_array([*map(copy.deepcopy, parts)])


def require_room_for_numbers(count: int) -> None:
    """A broadcast array may have more inputs than there is memory to number."""
    if 8 * count > hardware.FEW_BYTES:
        hardware.require_memory(8 * count, f"numbering {count:,} inputs", "Use fewer inputs")


def as_object_array(arrays: Sequence[Array | Graph]) -> Array:
    """An array (count,) of arrays. `np.array` would merge the axes on which they agree."""
    held = np.empty(len(arrays), object)
    for index, array in enumerate(arrays):
        held[index] = array
    return held


def _holds_arrays(x: Array) -> bool:
    return len(x) > 0 and bool(_shape_of(x[0]))


def _shape_of(values: object) -> tuple[int, ...]:
    """The shape of an array, or that which nested lists have if they are rectangular."""
    sizes: list[int] = []
    while _is_nested(values) and len(sizes) <= _MOST_AXES:
        sizes.append(len(values))
        values = values[0] if len(values) else None
    return (*sizes, *getattr(values, "shape", ()))


def _first_of_other_pixels(x: object) -> int | None:
    """In a list of inputs with pixels, the index of the first that is not shaped like x[0]."""
    if not isinstance(x, list | tuple) or not x:
        return None
    first = _shape_of(x[0])
    if len(first) < 2:
        return None
    for index, one in enumerate(x):
        if _shape_of(one) != first:
            return index
    return None


def _as_ragged(x: Sequence[Any], name: str, network: Network | None) -> Array:
    checked: list[Array] = []
    for index, one in enumerate(x):
        label = f"{name}[{index}]"
        array = as_real_array(devices.on_host(one), label)
        first = checked[0] if checked else array
        if array.ndim != first.ndim or array.shape[-1:] != first.shape[-1:]:
            raise InputError(
                f"{name}[0] has shape {first.shape} and {label} has shape {array.shape}. The "
                "inputs of a list are each (*pixels, channels): they may differ in their pixels, "
                "but not in their channels or their number of axes"
            )
        if array.ndim > MAX_PIXEL_AXES + 1:
            raise InputError(
                f"{label} has shape {array.shape}, but an input is (*pixels, channels) with at "
                f"most {MAX_PIXEL_AXES} pixel axes"
            )
        if network is not None and index == 0:  # the others have as many axes
            check_input_shape(network, (1, *array.shape), f"{name}[:1]")
        _check_values(array, label, pixels=array.shape[:-1])
        checked.append(array)
    return as_object_array(checked)


def _as_one_array(x: ArrayLike, name: str, network: Network | None) -> Array:
    array = as_real_array(x, name)
    if not 2 <= array.ndim <= _MOST_AXES:
        raise InputError(
            f"{name} has shape {array.shape}, but inputs are (count, *pixels, channels) with 0 to "
            f"{MAX_PIXEL_AXES} pixel axes. One vector is {name}[None]; scalars are {name}[:, None]"
        )
    if network is not None:
        check_input_shape(network, array.shape, name)
    _check_values(array, name, pixels=array.shape[1:-1])
    return array


def as_real_array(x: ArrayLike, name: str) -> Array:
    """An array of real numbers, of any shape that is not empty."""
    check_convertible(x, name)
    try:
        array: Array = devices.of(x).asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers; its dtype is {array.dtype}")
    if array.size == 0:
        raise InputError(f"{name} is empty: its shape is {array.shape}")
    return array


def _check_values(array: Array, name: str, pixels: tuple[int, ...]) -> None:
    if math.prod(pixels) > MAX_PIXELS:
        raise InputError(f"{name} has shape {array.shape}; the limit is {MAX_PIXELS:,} pixels")
    if array.size > MAX_REPEATED_VALUES and _repeats_values(array):
        raise InputError(
            f"{name} is a view that repeats its values, {array.size:,} in all; the limit for such "
            f"a view is {MAX_REPEATED_VALUES:,}. Give each input and each channel once"
        )
    if array.dtype.kind == "f":
        _check_finite(array, name)


def check_convertible(values: object, name: str) -> None:
    """Refuse what `asarray` would strip of a mask, or could not hold."""
    require_room_as_array(values, name)
    if _has_masked(values, _MOST_AXES):
        raise InputError(f"{name} has masked entries; fill them or drop those inputs")


def require_room_as_array(values: object, name: str) -> None:
    """Lists may share their rows, and so take far less memory than their array would."""
    count = 1
    first = values
    for _ in range(_MOST_AXES):
        if _is_nested(first) and len(first):
            count *= len(first)
            first = first[0]
    size = count * getattr(first, "nbytes", 8)
    if first is not values and size > hardware.FEW_BYTES:
        hardware.require_memory(size, f"{name}, as an array,", "Give fewer or smaller rows")


def _is_nested(values: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(values, Sequence) and not isinstance(values, str | bytes | memoryview)


def _has_masked(values: object, depth: int) -> bool:
    if not (depth and _is_nested(values)):
        return bool(np.ma.is_masked(values))
    if all(issubclass(kind, _SCALARS) for kind in set(map(type, values))):
        return False
    return any(_has_masked(row, depth - 1) for row in values)


def _repeats_values(array: Array) -> bool:
    """Whether it is larger than the memory that it spans, as after `broadcast_to`."""
    axes = zip(array.shape, array.strides, strict=True)
    return array.nbytes > array.itemsize + sum((size - 1) * abs(step) for size, step in axes)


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
    """The dtype of a kernel: float64 or float32."""
    try:
        if np.dtype(dtype) in (np.float64, np.float32):
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise InputError(f"dtype must be 'float64' or 'float32'; got {shown(dtype)}")


def _check_finite(array: Array, name: str) -> None:
    xp = devices.of(array)
    if xp is np and 0 in array.strides:  # a broadcast value is read once
        array = array[tuple(slice(None if step else 1) for step in array.strides)]
    for piece in pieces(array.shape, 2**20 * devices.shares(xp)):
        finite = xp.isfinite(array[piece])
        if not finite.all():
            within = np.unravel_index(int(finite.argmin()), finite.shape)
            index = [span.start + int(at) for span, at in zip(piece, within, strict=True)]
            value = "NaN" if xp.isnan(array[tuple(index)]) else "infinite"
            raise InputError(f"{name}{index} is {value}; inputs must be finite")


def like_training(x: InputsLike, name: str, training: Array, *, ragged: bool = False) -> Array:
    """New inputs on the host, shaped like the training inputs but, with `ragged`, for pixels."""
    inputs = as_inputs(devices.on_host(x), name, ragged=ragged)
    if are_graphs(inputs) != are_graphs(training):
        raise InputError(f"{name} and the training inputs must both be graphs, or neither")
    new, known = inputs[0].shape, training[0].shape
    if ragged and len(new) > 1:
        if len(new) != len(known) or new[-1] != known[-1]:
            raise InputError(
                f"{name}[0] has shape {new} and the first training input has shape {known}; they "
                "must agree in their channels and their number of axes"
            )
    elif new != known:
        raise InputError(
            f"{name} has shape {inputs.shape} and the training inputs have shape "
            f"{(len(training), *known)}; they must agree after the first axis"
        )
    return inputs

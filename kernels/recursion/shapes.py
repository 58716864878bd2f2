"""The pixels of each value, on inputs of one shape."""

import math
from collections.abc import Mapping, Sequence

from widelimit.kernels.model.layers.arguments import MAX_PIXELS
from widelimit.kernels.model.primitives import (
    Embedding,
    Filter,
    Flattened,
    Mix,
    OwnMap,
    Projection,
    Sizes,
    Value,
    Weights,
)
from widelimit.kernels.recursion import geometry
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import Contraction
from widelimit.kernels.support.errors import InputError, by, whole_number


def pixel_shapes(recursion: Recursion, pixels: Sizes) -> dict[Value, Sizes]:
    """For the program and its normal form. A layer that does not fit is refused."""
    program = recursion.program
    shapes: dict[Value, Sizes] = {program.input: pixels}
    values = iter(program.values)
    for built in program.layers:
        label = built.site.label
        built.layer.check_fits(label, shapes[built.site.source])
        built.layer.check_branches(label, [shapes[end] for end in built.site.ends])
        while built.output not in shapes:
            _add(shapes, next(values), pixels)
        whole_number(
            f"{label}: its number of pixels", math.prod(shapes[built.output]), most=MAX_PIXELS
        )
    for value in recursion.values:
        _add(shapes, value, pixels)
    _require_same_pixels_for_ties(program.values, shapes)
    return shapes


def _add(shapes: dict[Value, Sizes], value: Value, pixels: Sizes) -> None:
    before = shapes[value.sources[0]] if value.sources else pixels
    match value:
        case Weights() if value.filter:
            shapes[value] = tuple(w.outputs for w in geometry.windows(value.filter, before))
        case Flattened():
            shapes[value] = ()
        case Mix(pixel_map=pixel_map) if not isinstance(pixel_map, OwnMap):
            maps = (
                () if isinstance(pixel_map, Projection) else geometry.axis_maps(pixel_map, before)
            )
            shapes[value] = tuple(axis.window.outputs for axis in maps)
        case _:
            shapes[value] = before


def _own_pixels(value: Value, shapes: Mapping[Value, Sizes]) -> Sizes | None:
    """The sizes that the shape of its weights depends on, or None if that depends on none."""
    if isinstance(value, Embedding):  # a longer input takes more of them
        return shapes[value][1:]
    if isinstance(value, Weights) and value.filter and not value.filter.shared:
        return shapes[value]
    return None


def _require_same_pixels_for_ties(values: Sequence[Value], shapes: Mapping[Value, Sizes]) -> None:
    first_use: dict[object, Value] = {}
    for value in values:
        if not isinstance(value, Weights):
            continue
        first = first_use.setdefault(value.identity, value)
        if _own_pixels(value, shapes) != _own_pixels(first, shapes):
            raise InputError(
                f"{value.label} has the weights of {first.label}, which belong to its pixels, but "
                f"one has {by(shapes[value])} pixels and the other {by(shapes[first])}"
            )


def require_same_pixels(
    recursion: Recursion, shapes: Mapping[tuple[int, ...], Mapping[Value, Sizes]]
) -> None:
    """Weights that belong to one pixel need all inputs to have that pixel."""
    for equation in recursion.equations:
        if equation.reads is Contraction.TRACE:
            value = equation.values[0].source
        elif isinstance(equation.reads, Filter) and not equation.reads.shared:
            value = equation.values[0]
        elif isinstance(equation.weights, Embedding):
            _require_same_later_axes(equation.weights, shapes)
            continue
        else:
            continue
        found = {pixels[value]: shape for shape, pixels in shapes.items()}
        if len(found) > 1:
            (first, shape), (second, other), *_ = found.items()
            raise InputError(
                f"{equation.label} needs the same pixels for all inputs, but inputs of shape "
                f"{shape} give it {by(first)} and those of shape {other} give it {by(second)}; "
                "they must agree. Put a resize before it, or use conv layers and a global pooling "
                "readout"
            )


def _require_same_later_axes(
    value: Embedding, shapes: Mapping[tuple[int, ...], Mapping[Value, Sizes]]
) -> None:
    found = {_own_pixels(value, pixels): pixels[value] for pixels in shapes.values()}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise InputError(
            f"{value.label} gets {by(first)} pixels from some inputs and {by(second)} from others; "
            "they may differ only along the first axis. Put a resize before it"
        )

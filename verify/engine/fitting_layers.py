"""Whether layers fit inputs of some size, for the tests that make layers from their trials."""

from collections.abc import Sequence
from typing import TypeAlias

from widelimit.kernels.model import primitives
from widelimit.kernels.model.layers.declaration import Layer, written_out
from widelimit.kernels.model.program import Program
from widelimit.kernels.support.errors import InputError

Pixels: TypeAlias = tuple[int, ...]


def pixels_after(layers: Sequence[Layer], pixels: Pixels) -> Pixels | None:
    """The pixels that the layers give, or None if they do not fit an input with these."""
    program = Program(list(written_out(layers)))
    known: dict[primitives.Value, Pixels] = {program.input: pixels}
    for built in program.layers:
        label, source, ends = built.site
        try:
            built.layer.check_fits(label, known[source])
            if ends:
                built.layer.check_branches(label, [known[end] for end in ends])
        except InputError:
            return None
        known[built.output] = _after(built.output, known[built.output.sources[0]])
    return known[program.output]


def _after(value: primitives.Value, pixels: Pixels) -> Pixels:
    match value:
        case primitives.Weights(filter=primitives.Filter() as f):
            spans = [(size - 1) * d + 1 for size, d in zip(f.size, f.dilations, strict=True)]
            axes = zip(pixels, spans, f.strides, strict=True)
            if f.transposed and f.padding == "valid":
                return tuple(n * stride + max(span - stride, 0) for n, span, stride in axes)
            if f.transposed:
                return tuple(n * stride for n, _, stride in axes)
            return tuple(_positions(*axis, f.padding) for axis in axes)
        case primitives.Mix(pixel_map=primitives.Pooling() as pool):
            windows = zip(pixels, pool.size, pool.strides, strict=True)
            return tuple(_positions(*axis, pool.padding) for axis in windows)
        case primitives.Mix(pixel_map=primitives.Interpolation(shape=shape)):
            return shape
        case primitives.Mix() | primitives.Flattened() | primitives.Rows():
            return ()
    return pixels


def _positions(side: int, span: int, stride: int, padding: str) -> int:
    starts = side - span + 1 if padding == "valid" else side
    return len(range(0, starts, stride))

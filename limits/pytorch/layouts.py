"""The orders in which a model may take the axes of a batch of (count, *pixels, channels)."""

from typing import Any

from widelimit.kernels.support.errors import one_of

LAYOUTS = ("channels_first", "channels_last", "sequence_first")


def layouts_to_try(layout: str | None, axes: int) -> tuple[str, ...]:
    """The one that is given, or all that suit a batch with so many axes."""
    if layout is not None:
        return (one_of("layout", layout, LAYOUTS),)
    if axes < 3:
        return ("channels_last",)
    return LAYOUTS if axes == 3 else LAYOUTS[:2]


def laid_out(batch: Any, layout: str) -> Any:
    """A copy of the tensor in that layout, which a model may change in place."""
    if layout == "channels_first" and batch.ndim > 1:
        batch = batch.movedim(-1, 1)
    elif layout == "sequence_first" and batch.ndim > 1:
        batch = batch.transpose(0, 1)
    return batch.new_empty(batch.shape).copy_(batch)

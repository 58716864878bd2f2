"""How a computation's memory grows with a size. Bytes are counted, so the machine plays no part."""

import math
import tracemalloc
from collections.abc import Callable

from widelimit.kernels.runtime import kept
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check

# Of an exponent. Fixed costs can only lower it, and below 1/2 they are most of what was counted.
LINEAR, CONSTANT = (0.5, 1.1), (-0.1, 0.1)


def growth(
    name: str,
    work: Callable[[int], object],
    sizes: tuple[int, int],
    margin: tuple[float, float],
) -> Check:
    """That the exponent of the peak in the size is in `margin`. `work` must run on the host."""
    small, large = sizes
    work(small)  # fills the caches
    ratio = _peak(work, large) / _peak(work, small)
    exponent = math.log(ratio) / math.log(large / small)
    # The interpreter's own small objects differ a little between runs, and evidence must not.
    rounded = round(exponent * 10) / 10
    return decide.between(
        name, rounded, margin, f"peak bytes allocated, at {small:,} and {large:,}"
    )


def _peak(work: Callable[[int], object], size: int) -> int:
    kept.forget()  # a plan counts too, at both sizes
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        before, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        work(size)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    return peak - before

"""Limits on an exact kernel's work, past which it would have no end in practice.

Work is counted in values that a layer reads or writes. A core does about 10^9 in a second.
"""

import math

from widelimit.kernels.backends.runner import Runner
from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.compiler.stages import Stage
from widelimit.kernels.support.errors import InputError, by
from widelimit.kernels.support.hardware import MAX_WORK

MAX_WORK_IN_A_PAIR = 2**46
MAX_WORK_IN_A_PLANE = 2**39  # it can be neither shared among threads nor interrupted
MAX_TABLE_SLOTS = 2**34  # for one pair. One thread makes them, a few million in a second
_POSITIONS_IN_A_VALUE = 4  # a filter position is one addition

_FEWER_PAIRS = (
    "A pooled kernel sums over all pairs of pixels. Use smaller inputs, a stride, a flatten "
    "readout, or widelimit.monte_carlo"
)


def require_end(graph: Graph, pairs: int) -> None:
    """Judged on the least that `pairs` pairs of inputs can take, before any plane is laid out."""
    work = math.prod(graph.input_shape) // 32 + len(graph.head)
    levels = 1
    if graph.body:
        last = graph.body[-1]
        # Before weights that are not shared, only a pixel with itself counts.
        local = (node.level for node in graph.body if not all(w.shared for w in node.windows))
        levels += last.level - max(local, default=0)
        if graph.crosses_pixels:
            pixels = math.prod(last.shape)
            work += levels * pixels**2
            # An axis's strands are made again for each offset of the axes before it.
            slots = (size * math.prod(last.shape[:n]) for n, size in enumerate(last.shape, 1))
            _require_pair(graph, work, levels * max(slots))
    if pairs * work > MAX_WORK:
        what = f"the kernel of {pairs:,} pairs of inputs"
        raise _refusal(what, pairs * work, MAX_WORK, "Use fewer or smaller inputs")


def require_end_of_pair(graph: Graph, runner: Runner) -> None:
    """Judged on the planes that the back end will run."""
    stages = runner.route.stages
    in_a_plane = [_in_a_plane(stage, gaps=runner.computes_gaps) for stage in stages]
    work = sum(each * stage.planes.count for each, stage in zip(in_a_plane, stages, strict=True))
    if max(in_a_plane, default=0) > MAX_WORK_IN_A_PLANE:
        what = f"one offset between the pixels of inputs of {by(graph.input_shape)}"
        ways = "Use smaller inputs, filters or pooling windows, or widelimit.monte_carlo"
        raise _refusal(what, max(in_a_plane), MAX_WORK_IN_A_PLANE, ways)
    _require_pair(graph, work, sum(stage.planes.built_slots for stage in stages))


def _in_a_plane(stage: Stage, *, gaps: bool) -> int:
    first, *others = stage.planes.typical
    axes = [first.used, *(axis.lengths if gaps else axis.used for axis in others)]
    slots = [math.prod(level) for level in zip(*axes, strict=True)]
    work = 0
    for node, step, _ in stage.steps:
        positions = math.prod(window.positions for window in node.windows)
        work += slots[node.level] * (1 + step.terms + positions // _POSITIONS_IN_A_VALUE)
    return work


def _require_pair(graph: Graph, work: int, table_slots: int) -> None:
    what = f"one pair of inputs of {by(graph.input_shape)}"
    if work > MAX_WORK_IN_A_PAIR:
        raise _refusal(what, work, MAX_WORK_IN_A_PAIR, _FEWER_PAIRS)
    if table_slots > MAX_TABLE_SLOTS:
        raise _refusal(f"indexing the pixels of {what}", table_slots, MAX_TABLE_SLOTS, _FEWER_PAIRS)


def _refusal(what: str, work: int, limit: int, alternatives: str) -> InputError:
    return InputError(
        f"{what} takes {work:.2e} operations or more; the limit is {limit:.2e}. {alternatives}"
    )

"""What the 1/n theory would take in time and memory, so that too large a job is refused at once."""

from collections.abc import Sequence

from widelimit.kernels.corrections import derivatives, nodes
from widelimit.kernels.corrections.expansion import COMPRESSED, VALUES_IN_A_BATCH
from widelimit.kernels.corrections.pixel_pairs import PairStep
from widelimit.kernels.corrections.stages import (
    Activated,
    Affine,
    Measured,
    Mixed,
    Normalised,
    Stage,
    Stream,
)
from widelimit.kernels.model.primitives import Projection
from widelimit.kernels.support.errors import InputError

MAX_OPERATIONS = 2e12  # about half an hour of one core
MAX_DIMENSION = 21_201  # of SciPy's Sobol sequences
SMALLER = "Downsample the inputs or use fewer of them, or estimate the bias with monte_carlo"


def require_operations(operations: float, what: str) -> None:
    if operations > MAX_OPERATIONS:
        raise InputError(
            f"{what} takes {operations:.0e} operations or more; the limit is "
            f"{MAX_OPERATIONS:.0e}. {SMALLER}"
        )


def bytes_of_maps(steps: Sequence[PairStep]) -> int:
    """To hold all the matrices, and to build the largest."""
    sizes = [step.most_entries for step in steps]
    return 32 * sum(sizes) + 64 * max(sizes, default=0)


def require_dimensions(streams: Sequence[Stream], what: str) -> None:
    dimension = max((stream.dimension for stream in streams), default=0)
    if dimension > MAX_DIMENSION:
        raise InputError(
            f"{what} takes an integral in {dimension:,} dimensions; the limit is "
            f"{MAX_DIMENSION:,}. {SMALLER}"
        )


def bytes_of_worker(stages: Sequence[Stage], streams: Sequence[Stream], pairs: int) -> int:
    """For one thread, which expands so many pairs of inputs at once."""
    kept = sum(stage.pixels**2 for stage in stages if not isinstance(stage, Measured))
    for stage in stages:
        if isinstance(stage, Activated | Normalised):
            kept += (32 if stage.sources[0].has_mean else 14) * len(stage.entries)
    roots = max((sum(4 * s.pixels**2 for s in stream.drawn) for stream in streams), default=0)
    # A batch has at least one node, and a stream holds a term for each of its layers.
    terms = max((len(stream.drawn) for stream in streams), default=1)
    batch = max(VALUES_IN_A_BATCH, 3 * pairs * terms * max(len(s.entries) for s in stages))
    most_pixels = max(stage.pixels for stage in stages)
    return pairs * (24 * kept + 8 * roots) + 400 * most_pixels**2 + 160 * batch


def fewest_operations(steps: Sequence[PairStep], points: int) -> float:
    """The terms of `operations` that the shapes alone give."""
    per_pair = 1 / 5
    if any(map(_sums_all_pixels, steps)):
        per_pair += 24
    activations = [step for step in steps if step.equation.functions and step.after]
    return points * per_pair * sum(step.pixels**2 for step in activations)


def _sums_all_pixels(step: PairStep) -> bool:
    readout = step.projection
    return readout in (Projection(), Projection(mean=True))


def operations(stages: Sequence[Stage], streams: Sequence[Stream], points: int) -> float:
    """For one pair of inputs, in units of about a nanosecond."""
    total = sum(map(_for_the_limit, stages))
    to_the_output = {}  # to carry one probe there
    later = 0.0
    for stage in reversed(stages):
        to_the_output[stage] = later
        later += _for_a_probe(stage)

    for stream in streams:
        measured, *others = stream.measured
        size = 3 * len(measured.entries)
        count = nodes.USUAL if stream.is_bivariate else points
        for stage in stream.drawn:  # the covariance's root, and the rule's points
            total += 2 * stage.pixels**3 + count * (stage.pixels**2 / 5 + 50 * stage.pixels)
        total += count * sum(24 * len(stage.entries) for stage in stream.measured)
        total += (count if others or size > COMPRESSED else size) * to_the_output[measured]

        terms = -1  # whose covariance the channel has moved
        for stage in stream.stages:
            terms += stage in stream.drawn
            if isinstance(stage, Activated | Normalised | Mixed):
                total += count * max(terms, 0) * _for_a_probe(stage) / 2
    return total


def _for_the_limit(stage: Stage) -> float:
    """An activation's kernel and derivatives."""
    if not isinstance(stage, Activated):
        return 0
    closed = derivatives.usable_form(stage.function) is not None
    kernel = 3 * stage.pixels**2 * (40 if closed else 2000)
    each = 120 if closed and not stage.sources[0].has_mean else 50 * nodes.USUAL
    return kernel + 3 * len(stage.entries) * each


def _for_a_probe(stage: Stage) -> float:
    size = 3 * len(stage.entries)
    if isinstance(stage, Affine):
        return sum(3 * matrix.nnz for matrix in stage.linear)
    if isinstance(stage, Activated | Normalised):
        has_mean = isinstance(stage, Normalised) or stage.sources[0].has_mean
        return (24 if has_mean else 12) * size + 1e4 / max(size, 1) ** 2
    return size

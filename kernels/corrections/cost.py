"""What the 1/n theory would take in time and memory, so that too large a job is refused at once."""

from collections.abc import Sequence

from widelimit.kernels.corrections import derivatives, nodes
from widelimit.kernels.corrections.chain import AffineLink, HiddenLink, Link
from widelimit.kernels.corrections.expansion import COMPRESSED, VALUES_IN_A_BATCH
from widelimit.kernels.corrections.pixel_pairs import PairStep
from widelimit.kernels.support.errors import InputError

MAX_OPERATIONS = 2e12  # about half an hour of one core
SMALLER = "Downsample the inputs or use fewer of them, or estimate the bias with monte_carlo"


def require_operations(operations: float, what: str) -> None:
    if operations > MAX_OPERATIONS:
        raise InputError(
            f"{what} takes {operations:.0e} operations or more; the limit is "
            f"{MAX_OPERATIONS:.0e}. {SMALLER}"
        )


def bytes_of_links(steps: Sequence[PairStep]) -> int:
    """To hold all the matrices, and to build the largest."""
    sizes = [step.most_entries for step in steps]
    return 32 * sum(sizes) + 64 * max(sizes, default=0)


def bytes_of_worker(hidden: Sequence[HiddenLink], pairs: int, most_pixels: int) -> int:
    """For one thread, which expands so many pairs of inputs at once."""
    kept = sum(link.pixels**2 + 14 * len(link.entries) for link in hidden)
    return 24 * pairs * kept + 400 * most_pixels**2 + 80 * VALUES_IN_A_BATCH


def fewest_operations(steps: Sequence[PairStep], points: int) -> float:
    """The terms of `operations` that the shapes alone give."""
    per_pair = 1 / 5
    if any(map(_sums_all_pixels, steps)):
        per_pair += 24
    activations = [step for step in steps if step.equation.functions and step.after]
    return points * per_pair * sum(step.pixels**2 for step in activations)


def _sums_all_pixels(step: PairStep) -> bool:
    readout = step.projection
    return readout is not None and readout.weights is None and readout.index is None


def operations(links: Sequence[Link], points: int) -> float:
    """For one pair of inputs, in units of about a nanosecond."""
    total = 0.0
    to_the_output = 0.0  # to carry one probe there
    for link in reversed(links):
        if isinstance(link, AffineLink):
            to_the_output += 3 * link.linear.nnz
            continue
        size = 3 * len(link.entries)
        count = points if link.pixels > 1 else nodes.USUAL
        probes = count if size > COMPRESSED else size
        closed = derivatives.usable_form(link.function) is not None

        total += 3 * link.pixels**2 * (40 if closed else 2000)  # the kernel
        total += size * (120 if closed else 50 * nodes.USUAL)  # its derivatives
        total += count * (link.pixels**2 / 5 + 50 * link.pixels + 8 * size)  # the rule's points
        total += 2 * link.pixels**3  # the covariance's root
        total += probes * to_the_output
        to_the_output += 12 * size + 1e4 / max(size, 1)
    return total

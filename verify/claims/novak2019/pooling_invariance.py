"""Global average pooling makes the kernel, and each finite network, blind to shifts."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels.inputs import Array
from widelimit.kernels.layer_order import Labelled
from widelimit.kernels.network import Network, unrolled
from widelimit.limits.monte_carlo import sample
from widelimit.verify import decide
from widelimit.verify.claim import Check, Claim, Findings, Verdict
from widelimit.verify.lab import Lab
from widelimit.verify.subjects import Subject

_RANDOM_SHIFTS = 3
_WIDTH, _DRAWS = 16, 8  # invariance holds for every network, so few and narrow ones serve


def _periods(subject: Subject) -> Array:
    """The product of the strides on each axis. Only shifts by its multiples commute with them."""

    def along(layers: Sequence[Labelled]) -> Array:
        periods = np.ones(subject.images.ndim - 2, object)
        for _, layer, branches in layers:
            if isinstance(layer, nn.Filtered | nn.Pool):
                periods *= layer.strides
            elif branches:
                periods *= np.lcm(*map(along, branches))
        return periods

    return along(unrolled(subject.network))


def _size(subject: Subject) -> tuple[int, ...]:
    """The size for exact checks, made a whole number of periods."""
    pairs = zip(subject.large(), _periods(subject), strict=True)
    return tuple(size // period * period or size for size, period in pairs)


def objection(subject: Subject) -> str | None:
    if subject.readout is None:
        return "the inputs have no pixels to shift"
    if not (subject.built_in or isinstance(subject.readout, nn.GlobalAvgPool)):
        return "the model has no global_avg_pool layer"
    if any(isinstance(layer, nn.Local) for layer in subject.layers):
        return "the model has a local layer, and those do not commute with shifts"
    if any(isinstance(layer, nn.Dropout) for layer in subject.layers):
        return "the model has dropout, which treats a shifted image as another input"
    if (_size(subject) < 2 * _periods(subject)).all():
        return "the model's strides leave no shift smaller than the images"
    return None


def _shifts(lab: Lab, pixels: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The smallest shift along each axis, and some at random."""
    periods = np.minimum(_periods(lab.subject), pixels).astype(int)
    generator = np.random.default_rng(lab.seed_for("shifts"))
    random = generator.integers(pixels // periods, size=(_RANDOM_SHIFTS, len(pixels)))
    shifts = np.vstack([np.diag(periods), random * periods]) % pixels
    return list(dict.fromkeys(tuple(shift) for shift in shifts.tolist() if any(shift)))


def _shifted(x: Array, shift: tuple[int, ...]) -> Array:
    return np.roll(x, shift, tuple(range(1, x.ndim - 1)))


def _kernel_changes(lab: Lab, net: Network, x: Array, shifts: list[tuple[int, ...]]) -> list[float]:
    """For each shift, the largest change when the first or the second image is shifted."""
    kernel, changes = lab.kernel(net, x), []
    for moved in (_shifted(x, shift) for shift in shifts):
        both = lab.kernel(net, moved, x), lab.kernel(net, x, moved)
        changes.append(max(decide.relative_difference(kernel, other) for other in both))
        lab.bar.advance(0)
    return changes


def _output_change(lab: Lab, net: Network, x: Array, shifts: list[tuple[int, ...]]) -> float:
    """The largest change in a finite network's output, relative to the outputs' size."""
    inputs = np.concatenate([x, *(_shifted(x, shift) for shift in shifts)])
    seed = lab.seed_for("finite pooling")
    outputs = sample(
        net, inputs, width=_WIDTH, draws=_DRAWS, seed=seed, backend=lab.backend, progress=False
    )
    outputs = outputs.reshape(_DRAWS, -1, len(x))
    return float(np.abs(outputs - outputs[:, :1]).max() / (np.abs(outputs).max() or 1))


def examine(lab: Lab) -> Findings:
    subject = lab.subject.with_readout(nn.GlobalAvgPool())
    x = subject.at(_size(subject))[:2]
    shifts = _shifts(lab, x.shape[1:-1])
    detail = f"{len(shifts)} shifts of {subject.describe(x)}, circular padding"
    on_networks = f"{_DRAWS} networks of width {_WIDTH}; {detail}"

    circular = subject.with_padding("circular")
    pooled, flattened = circular.network, circular.flattened().network
    unpooled = decide.equal(
        "unpooled kernel", max(_kernel_changes(lab, flattened, x, shifts)), detail
    )
    evidence = [
        decide.equal("pooled kernel: change", max(_kernel_changes(lab, pooled, x, shifts)), detail),
        decide.equal(
            "finite pooled networks: change", _output_change(lab, pooled, x, shifts), on_networks
        ),
        # One change proves that the flatten kernel is not invariant; none proves nothing.
        dataclasses.replace(
            unpooled,
            name="flatten kernel: change",
            verdict=Verdict.CONFIRMED if decide.caught(unpooled) else Verdict.INCONCLUSIVE,
            margin=(decide.ROUNDING, math.inf),
        ),
    ]

    # The paper's "modulo edge effects", which it does not quantify.
    zero_padded = subject.with_padding("same").network
    smallest = shifts[0]
    sizes = itertools.takewhile(lambda n: 2 * n * max(smallest) <= max(x.shape[1:-1]), (1, 4))
    edge_shifts = [tuple(n * step for step in smallest) for n in sizes]
    for shift, change in zip(
        edge_shifts, _kernel_changes(lab, zero_padded, x, edge_shifts), strict=True
    ):
        name = f"zero padding: change at shift {max(shift)}"
        evidence.append(Check(name, "exact", None, change, detail=subject.describe(x)))

    finite_unpooled = decide.equal(
        "unpooled finite networks", _output_change(lab, flattened, x, shifts), on_networks
    )
    return Findings(evidence, [unpooled, finite_unpooled])


CLAIM = Claim(
    id="pooling-invariance",
    order=4,
    source="Novak et al. 2019, Sections 3.2 and 5.2, Eq. 19",
    statement="With circular padding and global average pooling, the kernel and each finite "
    "network are unchanged when an image is shifted. The flatten kernel is not.",
    formula=r"K^{\mathrm{pool}}(\mathrm{shift}\, x, y) = K^{\mathrm{pool}}(x, y)",
    methods=("exact",),
    objection=objection,
    examine=examine,
)

"""Global average pooling makes the kernel, and each finite network, blind to shifts."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network, unrolled
from widelimit.kernels.model.primitives import Sizes
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import by
from widelimit.limits.sampling.monte_carlo import sample
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import changes, decide, experiments, in_words, rewriting, structure
from widelimit.verify.engine.claim import Change, Check, Claim, Findings, Verdict
from widelimit.verify.engine.examined_networks import (
    ExaminedNetwork,
    capped,
    lack_of_formula,
    readout_pixels,
)
from widelimit.verify.engine.statistical_tests import Examiner
from widelimit.verify.engine.undecidable import UndecidableError

_WIDTH, _DRAWS = 16, 4  # invariance holds for every network, so few and narrow ones serve
_COARSE = 10  # times the usual margin of a covariance, since pooled networks are noisy
_FEW_PIXELS = 4  # along an axis, where every shift is made
_POOLED, _FLATTEN = "pooled kernel: change", "flatten kernel: change"
_FINITE = "finite pooled networks: change"

_Shift = tuple[int, ...]


def objection(examined: ExaminedNetwork) -> str | None:
    if not any(layer.has_weights for layer in examined.on_pixels):
        return "no layer with weights sees pixels, so there is no image for the network to shift"
    invariant, swaps = _invariant(examined)
    if label := structure.obstacle_to_invariance(invariant.network):
        return f"{label} is not known to commute with shifts"
    if reason := lack_of_formula(invariant.network):
        return f"with {changes.listed(swaps)}, {reason}"
    size = _shiftable(invariant, examined.large())
    if size is None:
        return "with circular padding, the branches of a join end at different sizes"
    if invariant.shift_periods(size) == size:
        return "the model's strides leave no shift smaller than the images"
    return None


def examine(examiner: Examiner) -> Findings:
    examined, swaps = _invariant(examiner.examined)
    size = _shiftable(examined, examiner.examined.large())
    assert size is not None  # or there was an objection
    findings = changes.to_run_on(examiner.examined, examiner.backend, examiner.x.shape[1:-1], size)
    if swaps:
        findings.changes.insert(0, Change(", ".join(swaps), _effect_as_written(examiner)))
    findings += _invariance(examiner, examined, size)
    findings += _mean_over_shifts(examiner, examined, size)
    return findings + examiner.attempt(lambda _: _value(examiner, examined))


def _invariant(examined: ExaminedNetwork) -> tuple[ExaminedNetwork, list[str]]:
    """The network that the claim is about, and what was swapped to get it."""
    swaps = []
    paddings = {layer.settings().get("padding") for layer in examined.on_pixels}
    others = [word for key, word in (("same", "zeros"), ("valid", "valid")) if key in paddings]
    if others:
        swaps.append(f"circular padding in place of {' and '.join(others)}")
    swaps += changes.readouts_swapped(examined, nn.GlobalAvgPool())
    examined = examined.with_padding("circular").with_readout(nn.GlobalAvgPool())
    examined, stand_ins = examined.with_stand_ins(lambda layer: layer.equivariant())
    return examined, swaps + stand_ins


def _effect_as_written(examiner: Examiner) -> str:
    pixels = examiner.examined.large()
    network = examiner.examined.fitted(pixels).network
    x = examiner.examined.at(pixels)[:2]
    shifts = [tuple(shift) for shift in np.eye(len(pixels), dtype=int).tolist()]
    change = changes.percent(max(_kernel_changes(examiner, network, x, shifts)))
    return f"as written, a shift of 1 pixel changes the kernel by {change}"


def _shiftable(examined: ExaminedNetwork, most: Sizes) -> Sizes | None:
    """The largest size up to `most` that fits, with each axis cut to one that has a shift.

    An axis stays as it is if no length has one. The result is None if no size fits.
    """
    sizes = capped(most, range(max(most), 0, -1))
    size = next((size for size in sizes if examined.shift_periods(size)), None)
    if size is None:
        return None
    for axis in range(len(size)):
        lengths = range(size[axis], 1, -1)
        size = _with_a_shift(examined, size, axis, lengths)
    return size


def _with_a_shift(examined: ExaminedNetwork, size: Sizes, axis: int, lengths: range) -> Sizes:
    """`size` with the first of `lengths` along that axis that can be shifted, if any can."""
    for length in lengths:
        tried = (*size[:axis], length, *size[axis + 1 :])
        periods = examined.shift_periods(tried)
        if periods and periods[axis] < length:
            return tried
    return size


def _shifts(examiner: Examiner, periods: Array, pixels: Sizes) -> list[_Shift]:
    """The smallest shift along each axis, and one at random."""
    generator = np.random.default_rng(examiner.seed_for("shifts"))
    random = generator.integers((pixels // periods).astype(int))
    shifts = np.vstack([np.diag(periods), random * periods]) % pixels
    return list(dict.fromkeys(tuple(shift) for shift in shifts.tolist() if any(shift)))


def _shifted(x: Array, shifts: Sequence[_Shift]) -> Array:
    """All of `x` under the first shift, then under the second, and so on."""
    return np.concatenate([np.roll(x, shift, tuple(range(1, x.ndim - 1))) for shift in shifts])


def _kernel_changes(
    examiner: Examiner, net: Network, x: Array, shifts: list[_Shift]
) -> list[float]:
    """For each shift, the largest change. They move the first and the second image in turn."""
    kernel = examiner.kernel(net, x)
    found = []
    for number, shift in enumerate(shifts):
        moved = _shifted(x, [shift])
        other = examiner.kernel(net, x, moved) if number % 2 else examiner.kernel(net, moved, x)
        found.append(decide.relative_difference(kernel, other))
        examiner.bar.advance(0)
    return found


def _output_change(examiner: Examiner, net: Network, x: Array, shifts: list[_Shift]) -> float:
    """The largest change in a finite network's output, relative to the outputs' size."""
    inputs = np.concatenate([x, _shifted(x, shifts)])
    seed = examiner.seed_for("finite pooling")
    outputs = sample(
        net, inputs, width=_WIDTH, draws=_DRAWS, seed=seed, backend=examiner.backend, progress=False
    )
    outputs = outputs.reshape(_DRAWS, -1, len(x))
    return float(np.abs(outputs - outputs[:, :1]).max() / (np.abs(outputs).max() or 1))


def _invariance(examiner: Examiner, examined: ExaminedNetwork, size: Sizes) -> Findings:
    x = examined.at(size)[:2]
    shifts = _shifts(examiner, np.array(examined.shift_periods(size)), size)
    fitted = examined.fitted(size)
    detail = f"{len(shifts)} shifts of {examined.describe(x)}, circular padding"
    on_networks = f"{_DRAWS} networks of width {_WIDTH}; {detail}"

    pooled = fitted.network
    flattened = fitted.flattened().network
    unpooled = decide.equal(
        "unpooled kernel", max(_kernel_changes(examiner, flattened, x, shifts)), detail
    )
    evidence = [
        decide.equal(_POOLED, max(_kernel_changes(examiner, pooled, x, shifts)), detail),
        decide.equal(_FINITE, _output_change(examiner, pooled, x, shifts), on_networks),
        # One change proves that the flatten kernel is not invariant; none proves nothing.
        dataclasses.replace(
            unpooled,
            name=_FLATTEN,
            verdict=Verdict.CONFIRMED if decide.caught(unpooled) else Verdict.INCONCLUSIVE,
            margin=(decide.ROUNDING, math.inf),
        ),
    ]

    # The paper's "modulo edge effects", which it does not quantify.
    zero_padded = fitted.with_padding("same").network
    smallest = shifts[0]
    sizes = itertools.takewhile(lambda n: 2 * n * max(smallest) <= max(size), (1, 4))
    edge_shifts = [tuple(n * step for step in smallest) for n in sizes]
    for shift, change in zip(
        edge_shifts, _kernel_changes(examiner, zero_padded, x, edge_shifts), strict=True
    ):
        name = f"zero padding: change at shift {max(shift)}"
        evidence.append(Check(name, "exact", None, change, detail=examined.describe(x)))

    finite_unpooled = decide.equal(
        "unpooled finite networks", _output_change(examiner, flattened, x, shifts), on_networks
    )
    return Findings(evidence, [unpooled, finite_unpooled])


def _mean_over_shifts(examiner: Examiner, examined: ExaminedNetwork, most: Sizes) -> Findings:
    """Any multiple of an invariant kernel is invariant too, so its value needs checks of its own.

    At the readout it is the flatten kernel, averaged over all shifts of one image.
    """
    size = most
    for axis, length in enumerate(most):
        size = _with_a_shift(examined, size, axis, range(min(_FEW_PIXELS, length), length))
    x = examined.at(size)[:2]
    periods = np.array(examined.shift_periods(size))
    along_axes = [range(0, length, period) for length, period in zip(size, periods, strict=True)]
    shifts = list(itertools.product(*along_axes))

    body = rewriting.up_to_a_readout(unrolled(examined.fitted(size).network))
    network = Network(*body, nn.GlobalAvgPool())
    # After upsampling, one shift moves the last image by several pixels, which are pooled first.
    steps = np.array(readout_pixels(network, size)) * periods // size
    if steps.max() > 1:
        body.append(nn.AvgPool(steps.tolist()))

    pooled = examiner.kernel(network, x)
    flattened = examiner.kernel(Network(*body, nn.Flatten()), _shifted(x, shifts), x)
    mean = flattened.reshape(len(shifts), len(x), len(x)).mean(axis=0)
    detail = f"all {len(shifts)} shifts of {examined.describe(x)}, at the readout"
    name = "pooled kernel - flatten kernel's mean over shifts"
    return Findings([decide.equal(name, decide.relative_difference(pooled, mean), detail)])


def _value(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    """That the pooled kernel is the limit of finite pooled networks."""
    pixels = examiner.x.shape[1:-1]
    if examined.reaching(pixels) is None:
        raise UndecidableError(
            f"with circular padding the model does not fit images of {by(pixels)}; give --pixels"
        )
    network = examined.fitted(pixels).network
    limit = examiner.limit(network)
    ladder = examiner.ladder(network, limit)
    ends = [dataclasses.replace(rung, in_span=True) for rung in (ladder[0], ladder[-1])]
    test = experiments.kernel_test(examiner, "finite pooled networks - pooled kernel", ends, limit)
    test = dataclasses.replace(test, margin=_COARSE * test.margin)
    return examiner.run([test, experiments.just_past(test)])


def _confirmed(findings: Findings) -> str:
    return (
        "With circular padding and global average pooling, shifting an image changes neither the "
        "kernel nor any finite network's output, beyond rounding of "
        f"{in_words.largest(findings, _POOLED, _FINITE):.0e}. With a flatten in place of the "
        f"pooling, it changes the kernel by up to {in_words.each(findings, _FLATTEN, '.1%')}."
    )


CLAIM = Claim(
    id="pooling-invariance",
    order=4,
    source="Novak et al. 2019, Sections 3.2 and 5.2, Eq. 19",
    section=sections.EQUIVARIANCE,
    statement="With circular padding and global average pooling, the kernel and each finite "
    "network are unchanged when an image is shifted. The flatten kernel is not.",
    formula=r"K^{\mathrm{pool}}(\mathrm{shift}\, x, y) = K^{\mathrm{pool}}(x, y)",
    methods=("exact", "statistical"),
    calls=("nngp", "sample"),
    in_words=in_words.by_verdict(
        "the pooled kernel is that of finite networks, and blind to shifts", _confirmed
    ),
    objection=objection,
    examine=examine,
)

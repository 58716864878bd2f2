"""Global average pooling makes the kernel, and each finite network, blind to shifts."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers import Labelled
from widelimit.kernels.model.network import Network, unrolled
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import sample
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import changes, decide, experiments, in_words
from widelimit.verify.engine.claim import Change, Check, Claim, Findings, Verdict
from widelimit.verify.engine.examined_networks import Subject
from widelimit.verify.engine.statistical_tests import Lab

_WIDTH, _DRAWS = 16, 4  # invariance holds for every network, so few and narrow ones serve
_COARSE = 10  # times the usual margin of a covariance, since pooled networks are noisy
_POOLED, _FLATTEN = "pooled kernel: change", "flatten kernel: change"
_FINITE = "finite pooled networks: change"

_Shift = tuple[int, ...]


def objection(subject: Subject) -> str | None:
    if not any(isinstance(layer, nn.WithWeights) for layer in subject.before_readout):
        return "no layer with weights sees pixels, so there is no image for the network to shift"
    invariant, _ = _invariant(subject)
    size = _whole_periods(subject, subject.large())
    if (size < 2 * _periods(subject)).all():
        return "the model's strides leave no shift smaller than the images"
    if invariant.reaching(size) is None:
        return "with circular padding, the branches of a residual end at different sizes"
    return None


def examine(lab: Lab) -> Findings:
    subject, swaps = _invariant(lab.subject)
    size = _whole_periods(subject, lab.subject.large())
    findings = changes.to_run_on(lab.subject, lab.backend, lab.x.shape[1:-1], size)
    if swaps:
        findings.changes.insert(0, Change(", ".join(swaps), _effect_as_written(lab)))
    findings += _invariance(lab, subject, size) + _mean_over_shifts(lab, subject)
    return findings + lab.attempt(lambda _: _value(lab, subject.network))


def _invariant(subject: Subject) -> tuple[Subject, list[str]]:
    """The subject that the claim is about, and what was swapped to get it."""
    layers, readout, swaps = subject.layers, subject.readout, []
    paddings = {layer.padding for layer in layers if isinstance(layer, nn.Filtered | nn.Pool)}
    others = [word for key, word in (("same", "zeros"), ("valid", "valid")) if key in paddings]
    if others:
        swaps.append(f"circular padding in place of {' and '.join(others)}")
    if readout and not isinstance(readout, nn.GlobalAvgPool):
        swaps.append(f"global_avg_pool in place of {readout.type_name}")
    if any(isinstance(layer, nn.Local) for layer in layers):
        swaps.append("conv in place of local")
    if any(isinstance(layer, nn.Dropout) and layer.rate for layer in layers):
        swaps.append("no dropout")
    subject = subject.with_padding("circular").with_filters(nn.Conv)
    subject = subject.changed(lambda old: nn.Dropout(0) if isinstance(old, nn.Dropout) else old)
    return subject.with_readout(nn.GlobalAvgPool()), swaps


def _effect_as_written(lab: Lab) -> str:
    pixels = lab.subject.large()
    network, x = lab.subject.fitted(pixels).network, lab.subject.at(pixels)[:2]
    shifts = [tuple(shift) for shift in np.eye(len(pixels), dtype=int).tolist()]
    change = changes.percent(max(_kernel_changes(lab, network, x, shifts)))
    return f"as written, a shift of 1 pixel changes the kernel by {change}"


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


def _whole_periods(subject: Subject, pixels: tuple[int, ...]) -> tuple[int, ...]:
    pairs = zip(pixels, _periods(subject), strict=True)
    return tuple(size // period * period or size for size, period in pairs)


def _shifts(lab: Lab, pixels: tuple[int, ...]) -> list[_Shift]:
    """The smallest shift along each axis, and one at random."""
    periods = np.minimum(_periods(lab.subject), pixels).astype(int)
    generator = np.random.default_rng(lab.seed_for("shifts"))
    random = generator.integers(pixels // periods)
    shifts = np.vstack([np.diag(periods), random * periods]) % pixels
    return list(dict.fromkeys(tuple(shift) for shift in shifts.tolist() if any(shift)))


def _shifted(x: Array, shifts: Sequence[_Shift]) -> Array:
    """All of `x` under the first shift, then under the second, and so on."""
    return np.concatenate([np.roll(x, shift, tuple(range(1, x.ndim - 1))) for shift in shifts])


def _kernel_changes(lab: Lab, net: Network, x: Array, shifts: list[_Shift]) -> list[float]:
    """For each shift, the largest change. They move the first and the second image in turn."""
    kernel, found = lab.kernel(net, x), []
    for number, shift in enumerate(shifts):
        moved = _shifted(x, [shift])
        other = lab.kernel(net, x, moved) if number % 2 else lab.kernel(net, moved, x)
        found.append(decide.relative_difference(kernel, other))
        lab.bar.advance(0)
    return found


def _output_change(lab: Lab, net: Network, x: Array, shifts: list[_Shift]) -> float:
    """The largest change in a finite network's output, relative to the outputs' size."""
    inputs = np.concatenate([x, _shifted(x, shifts)])
    seed = lab.seed_for("finite pooling")
    outputs = sample(
        net, inputs, width=_WIDTH, draws=_DRAWS, seed=seed, backend=lab.backend, progress=False
    )
    outputs = outputs.reshape(_DRAWS, -1, len(x))
    return float(np.abs(outputs - outputs[:, :1]).max() / (np.abs(outputs).max() or 1))


def _invariance(lab: Lab, subject: Subject, size: tuple[int, ...]) -> Findings:
    x, shifts = subject.at(size)[:2], _shifts(lab, size)
    detail = f"{len(shifts)} shifts of {subject.describe(x)}, circular padding"
    on_networks = f"{_DRAWS} networks of width {_WIDTH}; {detail}"

    pooled, flattened = subject.network, subject.flattened().network
    unpooled = decide.equal(
        "unpooled kernel", max(_kernel_changes(lab, flattened, x, shifts)), detail
    )
    evidence = [
        decide.equal(_POOLED, max(_kernel_changes(lab, pooled, x, shifts)), detail),
        decide.equal(_FINITE, _output_change(lab, pooled, x, shifts), on_networks),
        # One change proves that the flatten kernel is not invariant; none proves nothing.
        dataclasses.replace(
            unpooled,
            name=_FLATTEN,
            verdict=Verdict.CONFIRMED if decide.caught(unpooled) else Verdict.INCONCLUSIVE,
            margin=(decide.ROUNDING, math.inf),
        ),
    ]

    # The paper's "modulo edge effects", which it does not quantify.
    zero_padded = subject.with_padding("same").network
    smallest = shifts[0]
    sizes = itertools.takewhile(lambda n: 2 * n * max(smallest) <= max(size), (1, 4))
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


def _mean_over_shifts(lab: Lab, subject: Subject) -> Findings:
    """Any multiple of an invariant kernel is invariant too, so its value needs checks of its own.

    At the readout it is the flatten kernel, averaged over all shifts of one image.
    """
    periods, full = _periods(subject), subject.images.shape[1:-1]
    size = _whole_periods(subject, tuple(np.minimum(full, np.maximum(2 * periods, 4)).tolist()))
    x = subject.at(size)[:2]
    shifts = list(itertools.product(*map(range, [0] * len(size), size, periods)))
    body = subject.network.layers[: subject.network.layers.index(nn.GlobalAvgPool())]

    pooled = lab.kernel(Network(*body, nn.GlobalAvgPool()), x)
    flattened = lab.kernel(Network(*body, nn.Flatten()), _shifted(x, shifts), x)
    mean = flattened.reshape(len(shifts), len(x), len(x)).mean(axis=0)
    detail = f"all {len(shifts)} shifts of {subject.describe(x)}, at the readout"
    name = "pooled kernel - flatten kernel's mean over shifts"
    return Findings([decide.equal(name, decide.relative_difference(pooled, mean), detail)])


def _value(lab: Lab, network: Network) -> Findings:
    """That the pooled kernel is the limit of finite pooled networks."""
    limit = lab.limit(network)
    ladder = lab.ladder(network, limit)
    ends = [dataclasses.replace(rung, in_span=True) for rung in (ladder[0], ladder[-1])]
    test = experiments.kernel_test(lab, "finite pooled networks - pooled kernel", ends, limit)
    test = dataclasses.replace(test, margin=_COARSE * test.margin)
    return lab.run([test, experiments.just_past(test)])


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

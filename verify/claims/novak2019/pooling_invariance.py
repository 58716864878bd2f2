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
from widelimit.verify.engine.examined_networks import ExaminedNetwork
from widelimit.verify.engine.statistical_tests import Examiner

_WIDTH, _DRAWS = 16, 4  # invariance holds for every network, so few and narrow ones serve
_COARSE = 10  # times the usual margin of a covariance, since pooled networks are noisy
_POOLED, _FLATTEN = "pooled kernel: change", "flatten kernel: change"
_FINITE = "finite pooled networks: change"

_Shift = tuple[int, ...]


def objection(examined: ExaminedNetwork) -> str | None:
    if not any(isinstance(layer, nn.WithWeights) for layer in examined.before_readout):
        return "no layer with weights sees pixels, so there is no image for the network to shift"
    invariant, _ = _invariant(examined)
    size = _whole_periods(examined, examined.large())
    if (size < 2 * _periods(examined)).all():
        return "the model's strides leave no shift smaller than the images"
    if invariant.reaching(size) is None:
        return "with circular padding, the branches of a residual end at different sizes"
    return None


def examine(examiner: Examiner) -> Findings:
    examined, swaps = _invariant(examiner.examined)
    size = _whole_periods(examined, examiner.examined.large())
    findings = changes.to_run_on(examiner.examined, examiner.backend, examiner.x.shape[1:-1], size)
    if swaps:
        findings.changes.insert(0, Change(", ".join(swaps), _effect_as_written(examiner)))
    findings += _invariance(examiner, examined, size) + _mean_over_shifts(examiner, examined)
    return findings + examiner.attempt(lambda _: _value(examiner, examined.network))


def _invariant(examined: ExaminedNetwork) -> tuple[ExaminedNetwork, list[str]]:
    """The subject that the claim is about, and what was swapped to get it."""
    layers, readout, swaps = examined.layers, examined.readout, []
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
    examined = examined.with_padding("circular").with_filters(nn.Conv)
    examined = examined.changed(lambda old: nn.Dropout(0) if isinstance(old, nn.Dropout) else old)
    return examined.with_readout(nn.GlobalAvgPool()), swaps


def _effect_as_written(examiner: Examiner) -> str:
    pixels = examiner.examined.large()
    network, x = examiner.examined.fitted(pixels).network, examiner.examined.at(pixels)[:2]
    shifts = [tuple(shift) for shift in np.eye(len(pixels), dtype=int).tolist()]
    change = changes.percent(max(_kernel_changes(examiner, network, x, shifts)))
    return f"as written, a shift of 1 pixel changes the kernel by {change}"


def _periods(examined: ExaminedNetwork) -> Array:
    """The product of the strides on each axis. Only shifts by its multiples commute with them."""

    def along(layers: Sequence[Labelled]) -> Array:
        periods = np.ones(examined.images.ndim - 2, object)
        for _, layer, branches in layers:
            if isinstance(layer, nn.Filtered | nn.Pool):
                periods *= layer.strides
            elif branches:
                periods *= np.lcm(*map(along, branches))
        return periods

    return along(unrolled(examined.network))


def _whole_periods(examined: ExaminedNetwork, pixels: tuple[int, ...]) -> tuple[int, ...]:
    pairs = zip(pixels, _periods(examined), strict=True)
    return tuple(size // period * period or size for size, period in pairs)


def _shifts(examiner: Examiner, pixels: tuple[int, ...]) -> list[_Shift]:
    """The smallest shift along each axis, and one at random."""
    periods = np.minimum(_periods(examiner.examined), pixels).astype(int)
    generator = np.random.default_rng(examiner.seed_for("shifts"))
    random = generator.integers(pixels // periods)
    shifts = np.vstack([np.diag(periods), random * periods]) % pixels
    return list(dict.fromkeys(tuple(shift) for shift in shifts.tolist() if any(shift)))


def _shifted(x: Array, shifts: Sequence[_Shift]) -> Array:
    """All of `x` under the first shift, then under the second, and so on."""
    return np.concatenate([np.roll(x, shift, tuple(range(1, x.ndim - 1))) for shift in shifts])


def _kernel_changes(
    examiner: Examiner, net: Network, x: Array, shifts: list[_Shift]
) -> list[float]:
    """For each shift, the largest change. They move the first and the second image in turn."""
    kernel, found = examiner.kernel(net, x), []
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


def _invariance(examiner: Examiner, examined: ExaminedNetwork, size: tuple[int, ...]) -> Findings:
    x, shifts = examined.at(size)[:2], _shifts(examiner, size)
    detail = f"{len(shifts)} shifts of {examined.describe(x)}, circular padding"
    on_networks = f"{_DRAWS} networks of width {_WIDTH}; {detail}"

    pooled, flattened = examined.network, examined.flattened().network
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
    zero_padded = examined.with_padding("same").network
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


def _mean_over_shifts(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    """Any multiple of an invariant kernel is invariant too, so its value needs checks of its own.

    At the readout it is the flatten kernel, averaged over all shifts of one image.
    """
    periods, full = _periods(examined), examined.images.shape[1:-1]
    size = _whole_periods(examined, tuple(np.minimum(full, np.maximum(2 * periods, 4)).tolist()))
    x = examined.at(size)[:2]
    shifts = list(itertools.product(*map(range, [0] * len(size), size, periods)))
    body = examined.network.layers[: examined.network.layers.index(nn.GlobalAvgPool())]

    pooled = examiner.kernel(Network(*body, nn.GlobalAvgPool()), x)
    flattened = examiner.kernel(Network(*body, nn.Flatten()), _shifted(x, shifts), x)
    mean = flattened.reshape(len(shifts), len(x), len(x)).mean(axis=0)
    detail = f"all {len(shifts)} shifts of {examined.describe(x)}, at the readout"
    name = "pooled kernel - flatten kernel's mean over shifts"
    return Findings([decide.equal(name, decide.relative_difference(pooled, mean), detail)])


def _value(examiner: Examiner, network: Network) -> Findings:
    """That the pooled kernel is the limit of finite pooled networks."""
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

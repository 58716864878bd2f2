"""Without pooling, weight sharing makes no difference to the GP."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import sympy as sp

from widelimit.kernels.analysis import symbolic
from widelimit.kernels.analysis.symbolic_kernel import SymbolicKernel, symbolic_kernel
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by
from widelimit.limits.sampling.monte_carlo import sample
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import changes, decide, experiments, in_words, structure
from widelimit.verify.engine.claim import Change, Check, Claim, Findings, Verdict
from widelimit.verify.engine.examined_networks import (
    IMAGES,
    ExaminedNetwork,
    lack_of_formula,
    readout_pixels,
)
from widelimit.verify.engine.statistical_tests import Examiner

_SYMBOLIC_PIXELS, _SYMBOLIC_CHANNELS = 3, 2
_WIDTH = 4  # sharing shows in every network, so one narrow one serves
_PAIRS_TRIED = 4
_WRONG_BY = 0.03  # the error planted in a formula or an exact kernel
_KERNELS = "CNN kernel - LCN kernel"
_FINITE = ("finite CNNs - LCN kernel", "finite LCNs - CNN kernel")


def objection(examined: ExaminedNetwork) -> str | None:
    if not any(layer.has_weights for layer in examined.on_pixels):
        return "no layer with weights sees pixels, so there are no weights to share between them"
    if structure.shares_weights(examined.network):
        return "some of its layers are tied, and the claim is about layers with their own weights"
    try:
        unpooled, swaps = _without_pooling(_with_a_filter(examined))
    except InputError as error:
        return f"the model is not valid without its pooling: {error}"
    if not _has_a_local_form(unpooled):
        return "none of the layers that see pixels has a locally connected form"
    if structure.mixes_pixels(unpooled.network):
        return "the model adds different pixels of one channel, which is pooling by another name"
    if reason := lack_of_formula(unpooled.network):
        return f"with {changes.listed(swaps)}, {reason}"
    return None


def examine(examiner: Examiner) -> Findings:
    written = _with_a_filter(examiner.examined)
    examined, swaps = _without_pooling(written)
    findings = changes.to_run_on(
        examiner.examined, examiner.backend, examiner.x.shape[1:-1], examined.large()
    )
    if swaps:
        difference = changes.percent(decide.relative_difference(*_kernels(examiner, written)))
        effect = f"as written, the CNN's and LCN's kernels differ by {difference}"
        findings.changes.insert(0, Change(", ".join(swaps), effect))
    findings += _symbolic(examiner, examined)
    findings += _numeric(examiner, examined)
    findings += _sharing(examiner, examined)
    return findings + examiner.attempt(lambda _: _finite(examiner, examined))


def _cnn_and_lcn(examined: ExaminedNetwork) -> list[Network]:
    return [examined.with_weight_sharing(shared).network for shared in (True, False)]


def _has_a_local_form(examined: ExaminedNetwork) -> bool:
    cnn, lcn = _cnn_and_lcn(examined)
    return cnn != lcn


def _with_a_filter(examined: ExaminedNetwork) -> ExaminedNetwork:
    """If there is no other filter, dense layers on pixels are written as filters of one pixel."""
    if _has_a_local_form(examined):
        return examined
    return examined.changed(lambda layer: layer.as_filter(len(examined.full_size)))


def _without_pooling(examined: ExaminedNetwork) -> tuple[ExaminedNetwork, list[str]]:
    """The network that the claim is about, and what was swapped to get it."""
    examined, swaps = examined.with_stand_ins(lambda layer: layer.unpooled())
    if structure.mixes_pixels(examined.network):
        swaps = [*changes.readouts_swapped(examined, nn.Flatten()), *swaps]
        examined = examined.flattened()
    return examined, swaps


def _symbolic(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    pixels = examined.smallest(_SYMBOLIC_PIXELS)
    fitted = examined.fitted(pixels)
    shape = (*pixels, _SYMBOLIC_CHANNELS)
    name = "CNN = LCN, as formulas"

    def formulas(examined: ExaminedNetwork) -> list[SymbolicKernel]:
        networks = _cnn_and_lcn(examined)
        return [symbolic_kernel(net, shape, symbolic_variances=True) for net in networks]

    try:
        cnn, lcn = formulas(fitted)
    except InputError as too_large:
        return Findings([Check(name, "symbolic", Verdict.INCONCLUSIVE, detail=str(too_large))])

    # The last layer's, since depth can make the kernel forget an earlier one.
    weight_var, _ = symbolic.scales(sum(layer.has_weights for layer in fitted.layers))
    off = {weight_var: weight_var * (1 - sp.nsimplify(_WRONG_BY))}
    wrong = dataclasses.replace(lcn, steps={k: v.xreplace(off) for k, v in lcn.steps.items()})
    controls = [_identity(examiner, f"formulas, one variance {_WRONG_BY:.0%} off", cnn, wrong)]

    control = "formulas, two pixels pooled"
    for pooled in _with_two_pixels_pooled(fitted, examined.reaching(pixels) or (), pixels):
        try:
            check = _identity(examiner, control, *formulas(pooled))
        except InputError as too_large:
            controls[1:] = [Check(control, "symbolic", Verdict.INCONCLUSIVE, detail=str(too_large))]
            break
        controls[1:] = [check]
        if decide.caught(check):
            break
    return Findings([_identity(examiner, name, cnn, lcn)], controls)


def _with_two_pixels_pooled(
    fitted: ExaminedNetwork, reaching: tuple[int, ...], pixels: tuple[int, ...]
) -> Iterator[ExaminedNetwork]:
    """The first pixel with each of the next few, as long as that has a formula.

    After upsampling, neighbours come from one pixel, and pooling them shows nothing of sharing.
    """
    for second in range(1, math.prod(reaching))[:_PAIRS_TRIED]:
        two_pixels = np.zeros(reaching)
        two_pixels.flat[[0, second]] = 0.5
        pooled = fitted.with_readout(nn.Project(two_pixels))
        if readout_pixels(pooled.network, pixels) is not None:
            yield pooled


def _identity(examiner: Examiner, name: str, cnn: SymbolicKernel, lcn: SymbolicKernel) -> Check:
    """Formulas with the same steps are equal for all inputs and variances, by induction."""
    inputs = f"two symbolic {by(cnn.x.shape)} inputs"
    detail = f"{len(cnn.steps):,} steps in symbolic variances and {inputs}"
    if cnn.result == lcn.result and cnn.steps == lcn.steps:
        return Check(name, "symbolic", Verdict.CONFIRMED, detail=detail)

    # Different formulas may still be equal, so refuting takes a point where they are not.
    generator = np.random.default_rng(examiner.seed_for("counterexample"))
    x, y = generator.uniform(0.5, 1.5, (2, *cnn.x.shape))
    steps = [*cnn.steps.values(), *lcn.steps.values()]
    symbols = {symbol for step in steps for symbol in step.free_symbols}
    variances = symbols - {*cnn.steps, *lcn.steps, *cnn.x.flat, *cnn.y.flat}
    values = {symbol: generator.uniform(0.5, 1.5) for symbol in sorted(variances, key=str)}
    a, b = (formula.evaluate(x, y, values) for formula in (cnn, lcn))
    difference = abs(a - b) / abs(a)
    verdict = Verdict.REFUTED if difference > decide.ROUNDING else Verdict.INCONCLUSIVE
    return Check(name, "symbolic", verdict, difference, detail=detail)


def _kernels(examiner: Examiner, examined: ExaminedNetwork) -> list[Array]:
    """The CNN's and the LCN's, at the size for exact checks."""
    pixels = examined.large()
    x = examined.at(pixels)[:IMAGES]
    return [examiner.kernel(network, x) for network in _cnn_and_lcn(examined.fitted(pixels))]


def _numeric(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    pixels = examined.large()
    detail = examined.describe(examined.at(pixels)[:IMAGES])

    def compare(name: str, cnn: Array, lcn: Array) -> Check:
        return decide.equal(name, decide.relative_difference(cnn, lcn), detail)

    cnn, lcn = _kernels(examiner, examined)
    pooled = examined.with_readout(nn.GlobalAvgPool())
    if math.prod(pooled.reaching(pixels) or ()) > 1:
        control = compare("kernels with pooling", *_kernels(examiner, pooled))
    else:
        control = compare(f"kernels, one {_WRONG_BY:.0%} too small", cnn, lcn * (1 - _WRONG_BY))
    return Findings([compare(_KERNELS, cnn, lcn)], [control])


def _sharing(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    """What tells the two kinds apart at finite width: a CNN answers equal patches equally."""
    cnn_layers = dict.fromkeys(examined.with_weight_sharing(True).on_pixels)
    convolutions = [layer for layer in cnn_layers if layer.with_weight_sharing(False) != layer]

    def differences(*, shared: bool) -> list[float]:
        return [
            _at_equal_patches(examiner, layer.with_weight_sharing(shared), axis)
            for layer in convolutions
            for axis in range(len(examined.full_size))
        ]

    detail = f"each kind of filter in the model, along each axis, at width {_WIDTH}"
    name = "outputs' difference at equal patches"
    return Findings(
        [decide.equal(f"finite CNNs: {name}", max(differences(shared=True)), detail)],
        [decide.equal(f"finite LCNs: {name}", min(differences(shared=False)), detail)],
    )


def _at_equal_patches(examiner: Examiner, layer: nn.Layer, axis: int) -> float:
    """The relative difference between neighbouring outputs of one layer, on a constant image."""
    # With a variance of 0, weights would be equal whether or not they are shared.
    layer = layer.from_keys(layer.type_name, layer.settings() | {"weight_var": 1.0})
    network = Network(layer, nn.Flatten())
    (filter_,) = structure.filters(network)
    # Along `axis` the image is so long that the two middle patches meet no padding.
    pixels = ((np.array(filter_.size) - 1) * filter_.dilations + 1).tolist()
    pixels[axis] = 2 * pixels[axis] + 4 * filter_.strides[axis]
    outputs = sample(
        network,
        np.ones((1, *pixels, 1)),
        width=_WIDTH,
        draws=1,
        seed=examiner.seed_for("equal patches"),
        backend=examiner.backend,
        progress=False,
    )
    shape = readout_pixels(network, tuple(pixels)) or ()
    along = np.moveaxis(outputs.reshape(*shape, _WIDTH), axis, 0)
    middle = len(along) // 2
    return float(np.abs(along[middle] - along[middle - 1]).max() / np.abs(along).max())


def _finite(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    """Each kind of finite network against the other kind's kernel."""
    cnn, lcn = _cnn_and_lcn(examined.fitted(examiner.x.shape[1:-1]))
    tests = []
    for name, finite, exact in zip(_FINITE, (cnn, lcn), (lcn, cnn), strict=True):
        ladder = examiner.ladder(finite, examiner.limit(finite))
        test = experiments.kernel_test(examiner, name, ladder, examiner.limit(exact))
        tests += [test, experiments.just_past(test)]
    return examiner.run(tests)


def _confirmed(findings: Findings) -> str:
    return (
        "Without pooling, sharing weights makes no difference to the limit: the convolutional and "
        "the locally connected network have the same formula, and their computed kernels differ by "
        f"{changes.percent(in_words.largest(findings, _KERNELS))}. Finite networks of each kind, "
        f"which do differ, tend to within {changes.percent(in_words.largest(findings, *_FINITE))} "
        "of the other kind's kernel."
    )


CLAIM = Claim(
    id="cnn-equals-lcn",
    order=3,
    source="Novak et al. 2019, Section 5.1, Eq. 7 and 16",
    section=sections.EQUIVARIANCE,
    statement="Without pooling, a convolutional network and a locally connected one have the "
    "same GP.",
    formula=r"K^{\mathrm{CNN}}_{\alpha\alpha}(x, y) = K^{\mathrm{LCN}}_{\alpha\alpha}(x, y)",
    methods=("symbolic", "exact", "statistical"),
    calls=("nngp", "sample", "symbolic_kernel"),
    in_words=in_words.by_verdict(
        "a convolutional and a locally connected network have the same limit", _confirmed
    ),
    objection=objection,
    examine=examine,
)

"""Without pooling, weight sharing makes no difference to the GP."""

import dataclasses
import math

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
from widelimit.verify.engine import changes, decide, experiments, in_words
from widelimit.verify.engine.claim import Change, Check, Claim, Findings, Verdict
from widelimit.verify.engine.examined_networks import IMAGES, ExaminedNetwork, readout_pixels
from widelimit.verify.engine.statistical_tests import Examiner

_SYMBOLIC_PIXELS, _SYMBOLIC_CHANNELS = 3, 2
_WIDTH = 4  # sharing shows in every network, so one narrow one serves
_WRONG_BY = 0.03  # the error planted in a formula or an exact kernel
_KINDS = (nn.Conv, nn.Local)
_KERNELS = "CNN kernel - LCN kernel"
_FINITE = ("finite CNNs - LCN kernel", "finite LCNs - CNN kernel")


def objection(examined: ExaminedNetwork) -> str | None:
    if any(isinstance(layer, nn.WithWeights) for layer in examined.before_readout):
        return None
    return "no layer with weights sees pixels, so there are no weights to share between them"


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
    findings += (
        _symbolic(examiner, examined) + _numeric(examiner, examined) + _sharing(examiner, examined)
    )
    return findings + examiner.attempt(lambda _: _finite(examiner, examined))


def _with_a_filter(examined: ExaminedNetwork) -> ExaminedNetwork:
    """If there is no other filter, dense layers on pixels are written as filters of one pixel."""
    if any(isinstance(layer, nn.Filtered) for layer in examined.layers):
        return examined
    one_pixel = (1,) * (examined.images.ndim - 2)
    on_pixels = sum(isinstance(layer, nn.Dense) for layer in examined.before_readout)

    def as_conv(layer: nn.Layer) -> nn.Layer:
        nonlocal on_pixels
        if not (isinstance(layer, nn.Dense) and on_pixels):
            return layer
        on_pixels -= 1
        return nn.Conv(one_pixel, **vars(layer))

    return examined.changed(as_conv)


def _without_pooling(examined: ExaminedNetwork) -> tuple[ExaminedNetwork, list[str]]:
    """The subject that the claim is about, and what was swapped to get it."""

    def as_filter(layer: nn.Layer) -> nn.Layer:
        if isinstance(layer, nn.Pool):
            return nn.Conv(layer.window, stride=layer.strides, padding=layer.padding)
        return layer

    swaps = []
    if isinstance(examined.readout, nn.GlobalAvgPool | nn.Project):
        swaps.append(f"flatten in place of {examined.readout.type_name}")
        examined = examined.flattened()
    if any(isinstance(layer, nn.Pool) for layer in examined.layers):
        swaps.append("filters in place of avg_pool")
        examined = examined.changed(as_filter)
    return examined, swaps


def _symbolic(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    pixels = examined.smallest(_SYMBOLIC_PIXELS)
    examined, shape = examined.fitted(pixels), (*pixels, _SYMBOLIC_CHANNELS)
    name = "CNN = LCN, as formulas"

    def formulas(examined: ExaminedNetwork) -> list[SymbolicKernel]:
        networks = (examined.with_filters(kind).network for kind in _KINDS)
        return [symbolic_kernel(net, shape, symbolic_variances=True) for net in networks]

    try:
        cnn, lcn = formulas(examined)
    except InputError as too_large:
        return Findings([Check(name, "symbolic", Verdict.INCONCLUSIVE, detail=str(too_large))])

    # The last layer's, since depth can make the kernel forget an earlier one.
    weight_var, _ = symbolic.scales(
        sum(isinstance(layer, nn.WithWeights) for layer in examined.layers)
    )
    off = {weight_var: weight_var * (1 - sp.nsimplify(_WRONG_BY))}
    wrong = dataclasses.replace(lcn, steps={k: v.xreplace(off) for k, v in lcn.steps.items()})
    controls = [_identity(examiner, f"formulas, one variance {_WRONG_BY:.0%} off", cnn, wrong)]

    final = examined.reaching(pixels) or ()
    if math.prod(final) > 1:  # pooling one pixel is no pooling
        two_pixels = np.zeros(final)
        two_pixels.flat[:2] = 0.5
        pooled = "formulas, two pixels pooled"
        try:
            pair = formulas(examined.with_readout(nn.Project(two_pixels)))
            controls.append(_identity(examiner, pooled, *pair))
        except InputError as too_large:
            controls.append(Check(pooled, "symbolic", Verdict.INCONCLUSIVE, detail=str(too_large)))
    return Findings([_identity(examiner, name, cnn, lcn)], controls)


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
    examined, x = examined.fitted(pixels), examined.at(pixels)[:IMAGES]
    return [examiner.kernel(examined.with_filters(kind).network, x) for kind in _KINDS]


def _numeric(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    pixels = examined.large()
    detail = examined.describe(examined.at(pixels)[:IMAGES])

    def compare(name: str, cnn: Array, lcn: Array) -> Check:
        return decide.equal(name, decide.relative_difference(cnn, lcn), detail)

    cnn, lcn = _kernels(examiner, examined)
    if math.prod(examined.reaching(pixels) or ()) > 1:
        pooled = _kernels(examiner, examined.with_readout(nn.GlobalAvgPool()))
        control = compare("kernels with pooling", *pooled)
    else:
        control = compare(f"kernels, one {_WRONG_BY:.0%} too small", cnn, lcn * (1 - _WRONG_BY))
    return Findings([compare(_KERNELS, cnn, lcn)], [control])


def _sharing(examiner: Examiner, examined: ExaminedNetwork) -> Findings:
    """What tells the two kinds apart at finite width: a CNN answers equal patches equally."""

    def differences(kind: type[nn.Conv | nn.Local]) -> list[float]:
        layers = dict.fromkeys(examined.with_filters(kind).layers)
        return [
            _at_equal_patches(examiner, layer, axis)
            for layer in layers
            if isinstance(layer, nn.Filtered)
            for axis in range(len(layer.filter))
        ]

    detail = f"each kind of filter in the model, along each axis, at width {_WIDTH}"
    name = "outputs' difference at equal patches"
    return Findings(
        [decide.equal(f"finite CNNs: {name}", max(differences(nn.Conv)), detail)],
        [decide.equal(f"finite LCNs: {name}", min(differences(nn.Local)), detail)],
    )


def _at_equal_patches(examiner: Examiner, layer: nn.Conv | nn.Local, axis: int) -> float:
    """The relative difference between neighbouring outputs of one layer, on a constant image."""
    # Along `axis` the image is so long that the two middle patches meet no padding.
    pixels = list(layer.extent)
    pixels[axis] = 2 * layer.extent[axis] + 4 * layer.strides[axis]
    # With a variance of 0, weights would be equal whether or not they are shared.
    network = Network(dataclasses.replace(layer, weight_var=1.0), nn.Flatten())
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
    examined = examined.fitted(examiner.x.shape[1:-1])
    cnn, lcn = (examined.with_filters(kind).network for kind in _KINDS)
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

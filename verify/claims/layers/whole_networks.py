"""What no one layer shows: nested joins, composed activations, ragged lists, the standard NTK."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.model.inputs import as_object_array
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork, Pass, on_every_shape
from widelimit.limits.sampling import cubature
from widelimit.verify.claims.layers import by_cubature, by_sampling, cases
from widelimit.verify.claims.layers.by_cubature import MARGINS, Averaged
from widelimit.verify.claims.layers.cases import Case, Table
from widelimit.verify.claims.layers.polynomial_cases import DENSE, OTHER_QUADRATIC, QUADRATIC, blur
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.statistical_tests import Examiner

_claim = functools.partial(
    Claim, source="widelimit's model files", section="Whole networks", formula="", order=1
)

_STEM = cases.stem(1)
_HALVE: Table = {"type": "avg_pool", "window": [2]}
_DOUBLE: Table = {"type": "conv_transpose", "filter": [3], "stride": 2, "bias_var": 0.2}
_NOMINAL_WIDTH = 7
# By the number of axes. Two signals have one length, and the images have one number of pixels.
_RAGGED_PIXELS: dict[int, list[tuple[int, ...]]] = {1: [(7,), (4,), (7,)], 2: [(3, 4), (4, 3)]}


def _join(name: str, *branches: Sequence[Table]) -> Table:
    return {"type": name, "branches": branches}


def _case(*layers: Table, readout: str = "project") -> Case:
    *before, last = layers
    return Case(last, before, [], readout)


def _held_exactly(lab: Examiner, every_case: Sequence[Case]) -> Findings:
    generator = np.random.default_rng(lab.seed_for("inputs"))
    all_averaged = [by_cubature.averaged(case, 1, generator) for case in every_case]
    return _findings(lab, 1, all_averaged)


def _findings(lab: Examiner, axes: int, all_averaged: Sequence[Averaged]) -> Findings:
    evidence = list(by_cubature.evidence(lab, axes, all_averaged))
    return Findings(evidence, [by_cubature.just_past(lab, all_averaged[-1])])


def _nested(lab: Examiner) -> Findings:
    eight_pixels: Table = {"type": "resize", "shape": [8], "method": "linear"}
    u_net = _join("concat", [], [_HALVE, QUADRATIC, _DOUBLE])
    blocks = _join("concat", [], [blur(1)])
    # The blocks of its two branches end at different channels.
    uneven = _join(
        "sum",
        [_join("concat", [], [QUADRATIC], [DENSE]) | {"shares": [1, 1, 2]}],
        [_join("concat", [blur(1)], [DENSE]) | {"shares": [1, 3]}],
    )
    every_case = [
        _case(_STEM, eight_pixels, u_net),
        _case(_STEM, blocks, _join("sum", [], [QUADRATIC, DENSE]), readout="flatten"),
        _case(_STEM, blocks, _join("sum", [QUADRATIC], [blur(1)])),
        _case(_STEM, uneven),
        _case(_STEM, _join("sum", [_join("sum", [], [blur(1)]), QUADRATIC], [])),
        _case(_join("sum", [_join("product", [_STEM], [DENSE])], [DENSE])),
    ]
    return _held_exactly(lab, every_case)


NESTED_JOINS = _claim(
    id="nested-joins",
    statement="Joins inside joins, sums after concats and a U-Net have the NNGP and the NTK of "
    "their finite networks.",
    methods=("exact",),
    calls=("nngp", "ntk"),
    examine=_nested,
)


def _composed(lab: Examiner) -> Findings:
    """The exact cases compose to quadratics, and no two of their functions commute."""
    shifted: Table = {"type": "activation", "expr": "1 + 2*x"}
    halved: Table = {"type": "scale", "factor": 0.5}
    exact = [
        _case(_STEM, shifted, QUADRATIC),
        _case(_STEM, QUADRATIC, halved, shifted, readout="flatten"),
        _case(_STEM, _join("product", [], [shifted])),
    ]
    pairs = [("leaky_relu", "abs")]
    if lab.effort.name != "quick":  # this has no closed form, and SymPy takes seconds to say so
        pairs.append(("relu", "erf"))
    sampled = [
        (0, Case({"type": second}, [cases.stem(0), {"type": first}], [], None))
        for first, second in pairs
    ]
    return _held_exactly(lab, exact) + by_sampling.examine_cases(lab, sampled)


COMPOSED_ACTIVATIONS = _claim(
    id="composed-activations",
    statement="Two activations in a row, and a product of two of one value, have the NNGP and the "
    "NTK of their finite networks.",
    methods=("exact", "statistical"),
    calls=("nngp", "ntk"),
    examine=_composed,
)


class _OnEachInput(FiniteNetwork):
    """A network of width 1 that runs the same weights on each input of a ragged list."""

    def __init__(self, network: Network, x: Array) -> None:
        self._by_input = on_every_shape(network, [each.shape for each in x], width=1)
        super().__init__(network, x[0].shape, width=1, positions=self._by_input[0].positions)

    def forward(self, x: Array, normals: Array, *_: Any, **__: Any) -> Pass:
        inputs = zip(self._by_input, x[:, None], strict=True)
        passes = [network.forward(each, normals) for network, each in inputs]
        return _one_after_another(passes)

    def tangent_pass(
        self, x: Array, normals: Array, direction: Array, *_: Any, **__: Any
    ) -> tuple[Pass, Pass]:
        inputs = zip(self._by_input, x[:, None], strict=True)
        passes = [network.tangent_pass(each, normals, direction) for network, each in inputs]
        values, slopes = zip(*passes, strict=True)
        return _one_after_another(values), _one_after_another(slopes)


def _one_after_another(passes: Sequence[Pass]) -> Pass:
    return Pass(*(np.concatenate(parts, axis=1) for parts in zip(*passes, strict=True)))


def _ragged(lab: Examiner) -> Findings:
    generator = np.random.default_rng(lab.seed_for("inputs"))
    findings = Findings()
    for axes, sizes in _RAGGED_PIXELS.items():
        x = as_object_array([generator.normal(size=(*pixels, 1)) for pixels in sizes])
        all_averaged = []
        for case in _cases_for_any_size(axes):
            network = case.network(sizes[0])
            assert network is not None
            own = cases.inputs_for(network, x)
            kernel, tangent = cubature.mean_kernels(_OnEachInput(network, own), own, 1)
            all_averaged.append(Averaged(case, network, own, {nngp: kernel, ntk: tangent}))
        findings += _findings(lab, axes, all_averaged)
    return findings


def _cases_for_any_size(axes: int) -> Iterator[Case]:
    before = [cases.stem(axes), QUADRATIC]
    strided = {"type": "conv", "filter": [3, 2][:axes], "stride": 2, "bias_var": 0.2}
    resized = {"type": "resize", "shape": [4] * axes, "method": "linear"}
    yield Case(strided, before, [], "global_avg_pool")
    yield Case(strided | {"padding": "circular"}, before, [], "global_sum_pool")
    yield Case(strided, before, [], "last_step")
    if axes == 1:
        yield Case({"type": "position_embedding"}, before, [], "global_avg_pool")
        yield Case({"type": "aggregate", "normalize": "symmetric"}, before, [], "keep_pixels")
        yield Case({"type": "aggregate"}, before[:1], [QUADRATIC], "global_sum_pool")
    yield Case(resized, before, [], "flatten")
    yield Case(_join("sum", [QUADRATIC], [blur(axes), OTHER_QUADRATIC]), before[:1], [], "pixel")


RAGGED_INPUTS = _claim(
    id="ragged-inputs",
    statement="On a list of arrays or of graphs whose sizes differ, the NNGP and the NTK are those "
    "of finite networks that run the same weights on each.",
    methods=("exact",),
    calls=("nngp", "ntk"),
    examine=_ragged,
)


def _standard(lab: Examiner) -> Findings:
    generator = np.random.default_rng(lab.seed_for("inputs"))
    no_bias: Table = {"type": "dense", "weight_var": 1.4}
    unequal: Table = {"type": "local", "filter": [2], "stride": 3, "filter_var": [0.3, 0.7]}
    every_case = [
        _case(no_bias, QUADRATIC, _STEM, readout="flatten"),
        _case(_STEM, QUADRATIC, unequal | {"bias_var": 0.2}),
        _case(_STEM | {"trainable": False}, QUADRATIC, _DOUBLE),
        _case(_STEM, {"type": "position_embedding", "embedding_var": 0.6}, QUADRATIC),
        _case(_STEM, _join("concat", [], [QUADRATIC]), DENSE),
    ]
    findings = Findings()
    for case in every_case:
        each = by_cubature.averaged(case, 1, generator, nominal_width=_NOMINAL_WIDTH)
        name = f"{case}: ntk - the networks' mean"
        findings.evidence.append(_standard_check(lab, name, each, _NOMINAL_WIDTH))
    findings.controls.append(_standard_check(lab, "a width of one more", each, _NOMINAL_WIDTH + 1))
    findings.controls.append(
        _standard_check(lab, "an NTK just past the margin", each, _NOMINAL_WIDTH, margins_off=1.5)
    )
    return findings


def _standard_check(
    lab: Examiner, name: str, each: Averaged, width: int, margins_off: float = 0
) -> Check:
    claimed = ntk(
        each.network,
        each.x,
        parameterization="standard",
        width=width,
        backend=lab.backend,
        progress=False,
    )
    margin = MARGINS[ntk]
    difference = decide.relative_difference(each.means[ntk], (1 + margins_off * margin) * claimed)
    return decide.between(name, difference, (0, margin), f"at width {_NOMINAL_WIDTH}")


STANDARD_PARAMETERIZATION = _claim(
    id="standard-parameterization",
    statement="In the standard parameterisation, `ntk` is the mean NTK of finite networks whose "
    "parameters are the weights and biases themselves.",
    methods=("exact",),
    calls=("ntk",),
    examine=_standard,
)

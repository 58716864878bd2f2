"""The gradients of networks for sequences and graphs, against differences of their kernels.

The kernels run on code of their own, from networks that are built from numbers. The layers' claims
hold those to finite networks.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.functions.comparison import Comparison, compared, is_quick, normals
from widelimit.verify.claims.functions.gradients import GRADIENT, richardson
from widelimit.verify.claims.functions.routes import ERF, RELU, SECTION
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

_VALUES = {"w": 1.3, "b": 0.4, "s": 0.8, "c": 1.6, "a": 0.3}  # none is 1
_SYMBOLS = {name: sp.Symbol(name, real=True) for name in _VALUES}
_LENGTHS = (4, 2, 4, 1, 3)  # two share a batch, and one has no earlier step
_CHANNELS = 3
_WIDTH = 5

_Values = Mapping[str, Any]  # numbers or symbols
_Build = Callable[[_Values], Network]


def _dense(values: _Values) -> nn.Dense:
    return nn.Dense(weight_var=values["w"], bias_var=values["b"])


def _recurrent(activation: Any, values: _Values) -> nn.Recurrent:
    variances = {"input_var": values["w"], "state_var": values["s"], "bias_var": values["b"]}
    return nn.Recurrent(activation, **variances)


def _transformer(values: _Values) -> Network:
    dense = _dense(values)
    first = nn.Attention(score_var=values["c"], weight_var=values["w"])
    return Network(
        dense,
        nn.PositionEmbedding(embedding_var=values["s"]),
        nn.Residual(nn.LayerNorm(), first, dense),
        RELU,
        nn.Attention(score_var=values["c"] / 2, causal=True),
        nn.GlobalAvgPool(),
    )


def _last_state(values: _Values) -> Network:
    leaky = nn.Activation("leaky_relu", slope=values["a"])
    return Network(_recurrent(leaky, values), nn.LastStep(), nn.Dense())


def _stacked(values: _Values) -> Network:
    return Network(_recurrent(RELU, values), _recurrent(ERF, values), nn.KeepPixels())


def _series(values: _Values) -> Network:
    return Network(_recurrent("tanh", values), nn.Attention(score_var=values["c"]), nn.LastStep())


def _tied(values: _Values) -> Network:
    block = nn.Residual(_recurrent(ERF, values), nn.Attention(score_var=values["c"]))
    return Network(_dense(values), nn.Repeat(2, block, tied=True), nn.GlobalAvgPool())


def _on_graphs(values: _Values) -> Network:
    """The means of the two branches' activations are correlated, and one is aggregated."""
    dense = _dense(values)
    branches = [RELU, nn.Aggregate(normalize="mean")], [dense, RELU]
    return Network(nn.Aggregate(), dense, nn.Sum(*branches), dense, ERF, nn.GlobalSumPool())


_NETWORKS: dict[str, _Build] = {
    "a transformer": _transformer,
    "the last state, with a leaky slope": _last_state,
    "all states of two recurrent layers": _stacked,
    "tied blocks of recurrence and attention": _tied,
    "a graph network": _on_graphs,
}
_SLOW: dict[str, _Build] = {"a recurrent series, and attention": _series}


def _inputs(features: Array, *, graphs: bool) -> list[Any]:
    """From the pixels of all. Graphs are directed and weighted, so a transpose shows."""
    parts = np.split(features, np.cumsum(_LENGTHS)[:-1])
    if not graphs:
        return parts
    edges = np.maximum(normals(len(parts), max(_LENGTHS), max(_LENGTHS)), 0)
    return [Graph(x, own[: len(x), : len(x)]) for x, own in zip(parts, edges, strict=True)]


def _compared(name: str, build: _Build, *, tangent: bool, width: int | None) -> Comparison:
    """Each parameter is varied alone, and the inputs along one direction with no symmetries."""
    net = build(_SYMBOLS)
    values = {parameter: _VALUES[parameter] for parameter in net.parameters}
    features, direction = normals(2, sum(_LENGTHS), _CHANNELS)
    inputs = functools.partial(_inputs, graphs=build is _on_graphs)
    keys: dict[str, Any] = {"parameterization": "standard", "width": width} if width else {}

    def kernel(varied: str, step: float) -> Array:
        at = {each: value + step * (each == varied) for each, value in _VALUES.items()}
        x = inputs(features + step * (varied == "x") * direction)
        function = ntk if tangent else nngp
        return function(build(at), x, backend="numpy", progress=False, **keys)

    true = kernel("x", 0)
    cotangent = normals(*true.shape)  # not symmetric
    slopes: Sequence[Array] = [richardson(functools.partial(kernel, v)) for v in (*values, "x")]
    terms = cotangent * np.array(slopes)
    scale = (np.abs(terms) + np.abs(cotangent * true)).sum(axis=(1, 2))

    x = inputs(features)
    found = pullback(net, values, x, None, cotangent, tangent=tangent, standard_width=width)
    assert found.x1 is not None
    derivatives = [*found.parameters.values(), np.vdot(np.concatenate([*found.x1]), direction)]
    kind = "nngp" if not tangent else "standard ntk" if width else "ntk"
    what = f"{name}: the {kind}'s gradient, in {', '.join(values)} and the inputs"
    return Comparison(what, derivatives, terms.sum(axis=(1, 2)), GRADIENT, scale)


@compared
def _of_sequences_and_graphs(examiner: Examiner) -> Iterator[Comparison]:
    quick = is_quick(examiner)
    for name, build in (_NETWORKS if quick else _NETWORKS | _SLOW).items():
        yield _compared(name, build, tangent=False, width=None)
        yield _compared(name, build, tangent=True, width=None)
        if not quick or build is _stacked:
            yield _compared(name, build, tangent=True, width=_WIDTH)


OF_SEQUENCES_AND_GRAPHS = Claim(
    id="gradients-of-sequences-and-graphs",
    source="docs/gradients.md",
    statement="With attention, positions, recurrence, graphs and tied weights, on inputs whose "
    "sizes differ, the gradients of both kernels are their differences, to 1e-7.",
    formula=r"\nabla K \cdot v = \lim_{h \to 0}\, (K(p + h v) - K(p - h v)) / 2h",
    methods=("exact",),
    examine=_of_sequences_and_graphs,
    calls=("nngp", "ntk"),
    section=SECTION,
    order=9.5,
)

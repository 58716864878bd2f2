"""The kernels' gradients, against differences of kernels that were found by other routes.

`pullback` is the backward pass of `widelimit.torch.nngp` and `ntk`, and the gradient that `tune`
follows. These claims call it on arrays, so they need no PyTorch.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.gradients.pullback import Gradients, pullback
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.graphs import features_of
from widelimit.kernels.model.layer_tables import from_tables, to_table
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.functions.comparison import (
    NNGP,
    NTK,
    Comparison,
    compared,
    compiled_backends,
    is_quick,
    kernels,
    normals,
)
from widelimit.verify.claims.functions.plain_recursion import State
from widelimit.verify.claims.functions.routes import ERF, RELU, SECTION
from widelimit.verify.claims.layers import by_cubature, cases, polynomial_cases
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

GRADIENT = 1e-7  # of the sum of the sizes of a derivative's terms
_STEP = 2.0**-10  # Richardson's rule then errs by about 1e-12, and by 1e3 times the rounding
# None is 1, at which a factor could be left out unseen.
_VALUES = {"w": 1.3, "b": 0.8, "c": 0.6, "a": 0.7}
_SYMBOLS = {name: sp.Symbol(name, real=True) for name in _VALUES}
_SCALED_BY = {"weight_var": "w", "bias_var": "b", "embedding_var": "b", "factor": "c"}
# A series. Its poles are twice as far out as those of tanh, as the recursion's nodes need.
_SIGMOID = nn.Activation("sigmoid")

_Values = Mapping[str, Any]  # numbers or symbols
_Route = Callable[[Network, Array], Sequence[Array]]  # to the NNGP kernel and the NTK


class _Family(NamedTuple):
    """A network as a function of its parameters, and inputs.

    The other routes get it built from numbers, so they do not depend on how symbols are bound.
    """

    name: str
    at: Callable[[_Values], Network]
    x: Array  # if the network needs graphs, their features


def richardson(function: Callable[[float], Array]) -> Array:
    """The derivative at 0, from two central differences whose errors in step^2 cancel."""
    fine, coarse = ((function(h) - function(-h)) / (2 * h) for h in (_STEP, 2 * _STEP))
    return np.asarray((4 * fine - coarse) / 3)


def _against(route: _Route, family: _Family, backends: Sequence[str]) -> Iterator[Comparison]:
    """Both kernels' gradients, of all the inputs together and of the last against the others.

    Each parameter is varied alone. The last input moves along one direction that has no zeros or
    symmetries, and the others along another.
    """
    net = family.at(_SYMBOLS)
    values = {name: _VALUES[name] for name in net.parameters}
    x = family.x
    given = cases.inputs_for(net, x)
    direction = normals(*x.shape, 1)[..., 0]
    of_others, of_last = direction.copy(), direction.copy()
    of_others[-1] = of_last[:-1] = 0

    def in_parameter(name: str, step: float) -> Array:
        return np.array(route(family.at(_VALUES | {name: values[name] + step}), given))

    def in_inputs(change: Array, step: float) -> Array:
        return np.array(route(at_values, cases.inputs_for(net, x + step * change)))

    at_values = family.at(_VALUES)
    curves = [functools.partial(in_parameter, name) for name in values]
    curves += [functools.partial(in_inputs, change) for change in (of_others, of_last)]
    slopes = np.stack([richardson(curve) for curve in curves], axis=1)
    true_kernels = route(at_values, given)

    for function, true, slope in zip((nngp, ntk), true_kernels, slopes, strict=True):
        what = f"{family.name}: {function.__name__}"
        found = function(net.bind(**values), given, backend="numpy", progress=False)
        yield kernels(what, found, true, NTK if function is ntk else NNGP)

        cotangent = normals(*true.shape)  # not symmetric
        rows = len(true) // len(x)  # of each input
        terms = cotangent * slope
        scale = (np.abs(terms) + np.abs(cotangent * true)).sum(axis=(1, 2))
        expected = [terms.sum(axis=(1, 2)), terms[:, :-rows, -rows:].sum(axis=(1, 2))]
        for backend in backends:
            gradient = functools.partial(
                pullback, net, values, tangent=function is ntk, backend=backend
            )
            together = gradient(given, None, cotangent)
            apart = gradient(given[:-1], given[-1:], cotangent[:-rows, -rows:])
            derivatives = [_along(each, values, (of_others, of_last)) for each in (together, apart)]
            name = f"{what}'s gradient by {backend}, in {', '.join(values)} and the inputs"
            yield Comparison(name, derivatives, expected, GRADIENT, scale)


def _along(found: Gradients, names: Iterable[str], changes: Sequence[Array]) -> list[float]:
    """The derivatives in these parameters, and then along these changes of all the inputs."""
    in_x = np.array([one for side in (found.x1, found.x2) if side is not None for one in side])
    in_parameters = [found.parameters[name] for name in names]
    return in_parameters + [float(np.vdot(in_x, change)) for change in changes]


def _with_parameters(part: Any, values: _Values) -> Any:
    """Tables of layers, with a parameter times each variance, factor and x**2."""
    if isinstance(part, list):
        return [_with_parameters(each, values) for each in part]
    if not isinstance(part, dict):
        return part
    table = {key: _with_parameters(value, values) for key, value in part.items()}
    for key in _SCALED_BY.keys() & table.keys():
        table[key] *= values[_SCALED_BY[key]]
    if "expr" in table:
        table["expr"] = table["expr"].replace("x**2", f"{values['a']}*x**2")
    return table


def _family_of(case: cases.Case, axes: int) -> _Family:
    fitted = by_cubature.averaged(case, axes, np.random.default_rng(axes), small=True)
    tables = [to_table(layer) for layer in fitted.network.layers]

    def at(values: _Values) -> Network:
        return Network(*from_tables(_with_parameters(tables, values), parameters=list(values)))

    return _Family(f"{case}, on {axes} pixel axes", at, np.array([*map(features_of, fitted.x)]))


def _polynomial_cases(*, quick: bool) -> Iterator[tuple[cases.Case, int]]:
    """Cases of the layers' own claims, each with its number of pixel axes."""
    names = [name for name, kind in LAYER_TYPES.items() if kind.trials.polynomial]
    for turn, name in enumerate(names):
        every_axes = cases.axes_of(name)
        for axes in [min(1 + turn % 2, every_axes[-1])] if quick else every_axes:
            yield polynomial_cases.fullest(name, axes), axes
    # Correlated branches bring in the activations' means, which have gradients of their own.
    for case in polynomial_cases.around("sum", 1):
        if case.readout == "project":
            yield case, 1


@compared
def _of_finite_networks(examiner: Examiner) -> Iterator[Comparison]:
    for case, axes in _polynomial_cases(quick=is_quick(examiner)):
        yield from _against(by_cubature.exact_means, _family_of(case, axes), ["numpy"])


OF_FINITE_NETWORKS = Claim(
    id="gradients-match-finite-networks",
    source="docs/gradients.md",
    statement="With every polynomial type of layer, the gradients of both kernels, in the inputs "
    "and in the parameters, are those of the finite networks' exact means.",
    formula=r"\nabla K = \nabla\, \mathrm{E} K_n, \quad \nabla \Theta = \nabla\, \mathrm{E} "
    r"\Theta_n",
    methods=("exact",),
    examine=_of_finite_networks,
    calls=("nngp", "ntk"),
    section=SECTION,
    order=8,
)


def _scales(values: _Values) -> dict[str, Any]:
    return {"weight_var": values["w"], "bias_var": values["b"] / 4}


def _vectors(activation: nn.Activation, values: _Values) -> Network:
    dense = nn.Dense(**_scales(values))
    branch = nn.Residual(activation, nn.Dense(weight_var=values["c"] ** 2))
    return Network(dense, branch, activation, dense)


def _flattened(activation: nn.Activation, values: _Values) -> Network:
    block = nn.Conv((3, 2), **_scales(values)), activation
    return Network(nn.Repeat(2, *block), nn.Flatten(), nn.Dense(weight_var=values["c"]))


def _pooled(activation: nn.Activation, values: _Values) -> Network:
    first = nn.Conv((3,), padding="circular", **_scales(values))
    pool = nn.AvgPool((2,), padding="same")
    second = nn.Conv((2,), **_scales(values))
    return Network(first, activation, pool, second, activation, nn.GlobalAvgPool(), nn.Dense())


def _normalised(activation: nn.Activation, values: _Values) -> Network:
    local = nn.Local((2,), **_scales(values))
    dropout = nn.Dropout(values["c"] / 2)
    dense = nn.Dense(**_scales(values))
    return Network(local, nn.LayerNorm(), activation, dropout, dense, ERF, nn.GlobalAvgPool())


_ARCHITECTURES = {
    "vectors, with a skip connection": (_vectors, (4, 5)),
    "images, flattened": (_flattened, (2, 3, 2, 3)),
    "signals, pooled twice": (_pooled, (2, 5, 3)),
    "signals, with a local layer, layer norm and dropout": (_normalised, (3, 3, 3)),
}
_COMPILED = (_flattened, RELU), (_pooled, RELU)  # even at quick effort


def _by_recursion(net: Network, x: Array) -> tuple[Array, Array]:
    state = State.of(x).through(net.layers)
    return state.nngp, state.ntk


@compared
def _of_the_recursion(examiner: Examiner) -> Iterator[Comparison]:
    for name, (build, shape) in _ARCHITECTURES.items():
        for activation in (RELU, ERF, _SIGMOID):
            backends = ["numpy"]
            if not is_quick(examiner) or (build, activation) in _COMPILED:
                backends += compiled_backends()
            at = functools.partial(build, activation)
            family = _Family(f"{name}, {activation.name}", at, normals(*shape))
            yield from _against(_by_recursion, family, backends)


OF_THE_RECURSION = Claim(
    id="gradients-match-differences",
    source="docs/gradients.md",
    statement="For ReLU, erf and a series, the gradients of both kernels in deep networks are the "
    "differences of a plain recursion, to 1e-7.",
    formula=r"\nabla K \cdot v = \lim_{h \to 0}\, (K(p + h v) - K(p - h v)) / 2h",
    methods=("exact",),
    examine=_of_the_recursion,
    calls=("nngp", "ntk"),
    section=SECTION,
    order=9,
)

"""The same kernel by each back end, in each dtype, and in pieces."""

import importlib.util
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.functions.comparison import (
    FLOAT32,
    NNGP,
    NTK,
    Comparison,
    compared,
    compiled_backends,
    diagonal_scale,
    is_quick,
    kernels,
    normals,
)
from widelimit.verify.claims.functions.plain_recursion import State
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

SECTION = "Kernels"
RELU, ERF = nn.Activation("relu"), nn.Activation("erf")
DENSE = nn.Dense(weight_var=1.7, bias_var=0.13)
_SHARES = [[0.05, 0.2, 0.1], [0.3, 0.12, 0.23]]


def conv(*sizes: int, bias_var: float = 0.07, **keys: Any) -> nn.Conv:
    return nn.Conv(sizes, weight_var=1.9, bias_var=bias_var, **keys)


class RouteCase(NamedTuple):
    """A network, the shape of its inputs, and the kernels that even quick effort compiles.

    Each kind of step takes a fraction of a second to compile, so the cases share a few.
    """

    name: str
    shape: tuple[int, ...]
    layers: tuple[nn.Layer, ...]
    compiled: tuple[str, ...] = ("nngp",)

    @property
    def net(self) -> Network:
        return Network(*self.layers)

    @property
    def x(self) -> Array:
        return normals(*self.shape)


VECTORS = RouteCase(
    "vectors",
    (37, 5),
    (DENSE, nn.Residual(RELU, nn.Dense(weight_var=0.6)), RELU, DENSE),
)
FLATTENED = RouteCase(
    "images, flattened",
    (3, 11, 13, 2),
    (nn.Repeat(3, conv(3, 3), RELU), nn.Flatten(), DENSE),
    compiled=("nngp", "ntk"),
)
POOLED = RouteCase(
    "images, pooled twice",
    (3, 7, 6, 2),
    (
        *(conv(3, 3, padding="circular"), RELU, nn.AvgPool((2, 2), padding="same")),
        *(conv(3, 3), RELU, nn.GlobalAvgPool(), DENSE, RELU),
    ),
)
CASES = (
    VECTORS,
    FLATTENED,
    POOLED,
    RouteCase(
        "images, with strides, dilation and a weighted filter",
        (3, 9, 8, 2),
        (
            *(conv(2, 3, stride=(2, 1), dilation=(1, 2), filter_var=_SHARES), RELU),
            *(conv(2, 3, stride=(1, 3), padding="valid", filter_var=_SHARES), RELU),
            nn.Project(normals(4, 2)),
        ),
    ),
    RouteCase(
        "signals, with a long filter, a skip connection and overlapping pools",
        (3, 41, 2),
        (
            *(conv(67, padding="circular"), nn.Residual(RELU, conv(67))),
            *(nn.AvgPool((3,), stride=2), RELU, nn.GlobalAvgPool()),
        ),
    ),
    RouteCase(
        "signals, with windows longer than they are",
        (3, 5, 3),
        (conv(20), RELU, nn.AvgPool((19,), stride=2, padding="same"), conv(2), nn.Pixel((1,))),
        compiled=(),
    ),
    RouteCase(
        "images, linear",
        (3, 5, 4, 2),
        (conv(3, 3), nn.AvgPool((2, 2)), conv(3, 3), nn.GlobalAvgPool(), DENSE),
        compiled=("ntk",),
    ),
    RouteCase("images, as vectors", (3, 2, 3, 2), (nn.Flatten(), DENSE, RELU)),
    RouteCase(
        "volumes, with a local layer, layer norm, dropout and a strided shortcut",
        (3, 4, 3, 5, 2),
        (
            nn.Local((2, 1, 3), weight_var=1.4, bias_var=0.2),
            nn.Residual(ERF, conv(2, 2, 2, stride=2), shortcut=conv(1, 1, 1, stride=2)),
            *(nn.LayerNorm(), RELU, nn.Dropout(0.3), nn.GlobalAvgPool(), DENSE),
        ),
        compiled=(),
    ),
)


def _against_the_recursion(case: RouteCase, dtype: str, examiner: Examiner) -> Iterator[Comparison]:
    true = State.of(case.x).through(case.layers)
    for function, kernel, margin in ((nngp, true.nngp, NNGP), (ntk, true.ntk, NTK)):
        backends = ["numpy"]
        if not is_quick(examiner) or function.__name__ in case.compiled:
            backends += compiled_backends()
        for backend in backends:
            found = function(case.net, case.x, backend=backend, dtype=dtype, progress=False)
            name = f"{function.__name__} by {backend} in {dtype}: {case.name}"
            yield kernels(name, found, kernel, margin if dtype == "float64" else FLOAT32)


@compared
def _layers(examiner: Examiner) -> Iterator[Comparison]:
    for case in CASES:
        yield from _against_the_recursion(case, "float64", examiner)
    yield from _against_the_recursion(POOLED, "float32", examiner)


BACK_ENDS = Claim(
    id="back-ends-match-the-recursion",
    source="Novak et al. 2019, Eq. 7 to 12; docs/python.md",
    statement="NumPy, Numba and, where a GPU works, CuPy give the NNGP kernel and the NTK of a "
    "plain recursion on all pairs of pixels, on 0 to 3 pixel axes.",
    formula=r"K^{l+1} = (C \circ A)(K^l)",
    methods=("exact",),
    examine=_layers,
    calls=("nngp", "ntk"),
    section=SECTION,
    order=4,
)


@compared
def _compiled_maps(_: Examiner) -> Iterator[Comparison]:
    # Compiled code has its own exp, erf and asin, each in several ranges of its argument.
    sizes = {"erf": 2.6, "exp": 1.0, "erf(x) + exp(x)": 2.0, "hard_tanh": 0.5}
    vectors = normals(23, 2) * np.geomspace(0.2, 1, 23)[:, None]
    cases = {
        text: (Network(nn.Dense(weight_var=1.7), nn.Activation(text)), size * vectors)
        for text, size in sizes.items()
    }
    # A short series compiles quickly, and many layers make its terms outweigh the registers.
    block = nn.Conv((3, 3), weight_var=1.7), nn.Activation("tanh")
    deep = Network(nn.Repeat(9, *block), nn.GlobalAvgPool())
    cases["a tanh CNN"] = deep, normals(7, 2, 3, 4) / 12

    for (name, (net, x)), backend in itertools.product(cases.items(), compiled_backends()):
        found, true = (nngp(net, x, backend=each, progress=False) for each in (backend, "numpy"))
        yield kernels(f"{backend}: {name}", found, true, decide.ROUNDING)


COMPILED_MAPS = Claim(
    id="compiled-activations-match-numpy",
    source="docs/architecture.md",
    statement="Compiled closed forms, with their polynomials for exp, erf and asin, and compiled "
    "series give NumPy's values to rounding.",
    formula=r"K_{\mathrm{compiled}} = K_{\mathrm{NumPy}}",
    methods=("exact",),
    examine=_compiled_maps,
    calls=("nngp",),
    section=SECTION,
    order=5,
)


def _in_tiles(case: RouteCase, count: int, backend: str) -> Iterator[Comparison]:
    """Each of many inputs is a multiple of one of a few, so the plain recursion stays small."""
    few = case.x[:3]
    generator = np.random.default_rng(count)
    which = generator.integers(len(few), size=count)
    sizes = generator.uniform(0.5, 2, count)
    x = few[which] * sizes.reshape(-1, *[1] * (few.ndim - 1))
    true = State.of(few).through(case.layers).nngp[which][:, which] * np.outer(sizes, sizes)

    keys: dict[str, Any] = {"backend": backend, "threads": 3, "progress": False}
    what = f"{count:,} {case.name} by {backend}, on 3 threads"
    yield kernels(what, nngp(case.net, x, **keys), true, NNGP)
    rows = slice(count // 9)
    columns = slice(count // 9, None)
    found = nngp(case.net, x[rows], x[columns], **keys)
    scale = diagonal_scale(true)
    yield Comparison(f"{what}, as two sets", found, true[rows, columns], NNGP, scale[rows, columns])


@compared
def _pieces(examiner: Examiner) -> Iterator[Comparison]:
    # With ReLU and no biases, the kernel is proportional to the size of each input.
    dense = nn.Dense(weight_var=1.7)
    filtered = conv(3, 3, bias_var=0)
    vectors = RouteCase("vectors", (3, 5), (dense, RELU, dense))
    images = RouteCase("images", (3, 3, 2, 2), (filtered, RELU, nn.GlobalAvgPool(), dense, RELU))
    yield from _in_tiles(vectors, 2100, "numba")
    yield from _in_tiles(images, 141, "numba")
    yield from _in_tiles(images, 141, "numpy")

    if importlib.util.find_spec("zarr"):  # the extra `scale`
        x = normals(5 if is_quick(examiner) else 2100, 3)
        with tempfile.TemporaryDirectory() as store:
            keys: dict[str, Any] = {"backend": "numpy", "store": store, "progress": False}
            for what in ("written to", "read from"):
                found = nngp(Network(dense), x, **keys)
                yield kernels(f"tiles {what} a store", found, 1.7 * x @ x.T / 3, NNGP)

    net = Network(dense, RELU, nn.Dropout(0.3), dense)
    x = normals(5, 3)
    true = State.of(x).through(net.layers).ntk
    found = ntk(net, x[:2], x[2:], backend="numpy", progress=False)
    yield Comparison("the NTK between two sets, with dropout", found, true[:2, 2:], NTK)


PIECES = Claim(
    id="tiles-make-the-whole-kernel",
    source="docs/python.md",
    statement="A kernel of many inputs, computed in blocks and tiles on several threads or between "
    "two sets, has each pair's own value.",
    formula=r"K(a x, b x') = a b \, K(x, x')",
    methods=("exact",),
    examine=_pieces,
    calls=("nngp", "ntk"),
    section=SECTION,
    order=6,
)

"""Calls with no randomness, each held to its accuracy in docs/accuracy.md, or else to 1e-9."""

import dataclasses
import warnings
from functools import partial

import numpy as np

import widelimit as wl
from benchmarks.mutants.changes import Call, kernel, numbers, words

from .models import (
    DENSE,
    ERF,
    FLAT,
    IMAGES,
    MODELS,
    POOLED,
    RELU,
    SIGNALS,
    VECTORS,
    conv,
    hidden,
    inputs,
)

_CLOSED_FORMS = "leaky_relu abs sign step identity gelu sin cos exp gaussian"
_SERIES = "tanh sigmoid softplus elu hard_tanh"
_JUMPS = ("sign", "step")
_SERIES_CNN = wl.Network(conv([3]), wl.Activation("tanh"), *POOLED)
_X, _NEW = inputs(12, 3), inputs(5, 3)
_Y = np.sin(_X[:, :2])
_LABELS = np.arange(12) % 3


def kernels(net, x, *, ntk=True, dtype="float64", **options):
    """Both kernels, of `x` with itself and with its last two inputs."""
    results = []
    for function, accuracy in ((wl.nngp, 1e-9), (wl.ntk, 1e-7))[: 2 if ntk else 1]:
        accuracy = 1e-4 if dtype == "float32" else accuracy
        whole = kernel(function(net, x, dtype=dtype, **options), accuracy)
        cross = function(net, x, x[-2:], dtype=dtype, **options)
        results += [whole, numbers(cross, accuracy, whole.sizes[:, -2:])]
    return results


def activation(name, backend):
    x = VECTORS * np.array([[0.2], [1], [1], [1.5]])
    return kernels(hidden(name, depth=1), x, ntk=name not in _JUMPS, backend=backend)


def tiles(net, x, backend):
    return [kernel(wl.nngp(net, x, backend=backend, threads=2))]


def derive(expression):
    found, module = wl.derive(expression), {}
    point = 0.8, -0.5, 1.7
    values = [found.quadrature(*point).value]
    if found.closed_form is not None:
        values.append(found.closed_form.subs(zip(found.symbols, point, strict=True)))
        exec(found.code(), module)
        values.append(module["expectation"](*map(np.array, point)))
    conditions = found.linear_envelope, found.exponentially_bounded_derivative
    return [numbers(values), words(*conditions)]


def symbolic(name, **options):
    net, x = MODELS[name]
    return [numbers(wl.symbolic_kernel(net, x.shape[1:], **options).evaluate(x[0], x[1]))]


def fixed_point(name, weight_var):
    found = wl.fixed_point(name, weight_var=weight_var, bias_var=0.1)
    scales = np.array([found.variance_depth_scale, found.correlation_depth_scale])
    shares = numbers([found.correlation, *np.exp(-1 / scales)], 1e-6, sizes=1)
    return [words(found.phase), numbers(found.variance, 1e-6), numbers(found.chi, 1e-6), shares]


def critical_point(name):
    found = wl.critical_point(name, fixed_variance=1.3)
    return [words(found.stable), numbers([found.weight_var, found.bias_var], 1e-6)]


def finite_width(net, x, accuracy, **options):
    found = wl.finite_width(net, x, **options)
    advice = dataclasses.astuple(found.advice(0.02))
    return [
        kernel(found.kernel, 1e-5),
        kernel(found.bias, accuracy, like=found.kernel),
        kernel(found.variance, accuracy),
        numbers(advice, max(accuracy, 0.01), sizes=advice),  # rounded up to whole numbers
    ]


def posterior(y, **options):
    found = wl.posterior(hidden("relu"), _X, y, backend="numpy", **options)
    apart, jointly = found.predict(_NEW), found.predict(_NEW, covariance=True)
    values = found.log_evidence, apart.mean, apart.variance, jointly.mean, jointly.covariance
    return [*(numbers(each, 1e-6) for each in values), words(apart.labels, found.jitter)]


def singular_posterior():
    with warnings.catch_warnings(action="ignore"):
        found = wl.posterior(hidden("relu"), _X[[0, 0, 1]], _Y[[0, 0, 1]], noise_var=0)
    return [numbers(found.jitter, 1e-6), numbers(found.predict(_NEW).mean, 1e-4)]


def select(y, **options):
    choices = {"depth": [1, 2], "bias_var": [0.1, 1], "relative_noise": [0.01, 0.3]}
    found = wl.select(hidden("relu"), _X, y, backend="numpy", **choices, **options)
    figures = [(t.log_evidence, t.error_rate, t.mean_squared_error) for t in found.trials]
    return [words(found.net.to_dict(), found.noise), numbers(figures, 1e-6)]


def _is_slow(run):
    return isinstance(run, partial) and run.func in (activation, derive, symbolic)


_calls = {}
for backend in ("numpy", "numba"):
    for name, model in MODELS.items():
        _calls[f"kernels: {name}, {backend}"] = partial(kernels, *model, backend=backend)
    for name in ("dense", "global pooling"):
        call = partial(kernels, *MODELS[name], backend=backend, dtype="float32")
        _calls[f"kernels: {name}, {backend}, float32"] = call
    call = partial(kernels, _SERIES_CNN, SIGNALS, backend=backend, dtype="float32")
    _calls[f"kernels: tanh CNN, {backend}, float32"] = call
    many = {"vectors": (hidden("relu"), inputs(520, 3))}
    many["signals"] = MODELS["stride"][0], inputs(140, 4, 1)
    many["large images"] = MODELS["global pooling"][0], inputs(2, 12, 12, 1)
    for name, model in many.items():
        _calls[f"kernels: tiles of {name}, {backend}"] = partial(tiles, *model, backend)
for name in f"{_CLOSED_FORMS} {_SERIES}".split():
    _calls[f"kernels: {name}, numpy"] = partial(activation, name, "numpy")
for name in ("gelu", "sin", "tanh", "elu"):
    _calls[f"kernels: {name}, numba"] = partial(activation, name, "numba")
for expression in ("relu", "x**2 + sin(x)", "x*erf(x)", "tanh"):
    _calls[f"derive: {expression}"] = partial(derive, expression)

_cnn = partial(wl.Network, conv((2, 2)), ERF, conv((2, 2)), RELU)
_small = IMAGES[:2, :3, :2]
_calls |= {
    "symbolic_kernel: by norms": partial(symbolic, "dense", by_norms=True),
    "symbolic_kernel: stride": partial(symbolic, "stride"),
    "symbolic_kernel: dropout": partial(symbolic, "dropout"),
    "fixed_point: ordered": partial(fixed_point, "relu", 1.2),
    "fixed_point: chaotic": partial(fixed_point, "erf", 3),
    "critical_point: erf": partial(critical_point, "erf"),
    "critical_point: tanh": partial(critical_point, "tanh"),
    "finite_width: dense": partial(
        finite_width, MODELS["dense"][0], VECTORS[:2], 1e-5, relative_widths=[1, 2]
    ),
    "finite_width: tanh": partial(finite_width, hidden("tanh"), VECTORS[:2], 1e-5),
    "finite_width: flatten": partial(finite_width, _cnn(*FLAT), _small, 0.1),
    "finite_width: pooling": partial(finite_width, _cnn(*POOLED, RELU, DENSE), _small, 0.1),
    "posterior: one output": partial(posterior, _Y[:, 0], noise_var=0.1),
    "posterior: relative noise": partial(posterior, _Y, relative_noise=0.05, solver="cholesky"),
    "posterior: classes": partial(posterior, _LABELS, noise_var=0.1, classify=True),
    "posterior: jitter": singular_posterior,
    "select: leave-one-out": partial(select, _LABELS, classify=True),
    "select: evidence": partial(select, _Y, by="evidence"),
    "select: validation": partial(select, _Y, by="validation", validation=(_NEW, _NEW[:, :2])),
}
CALLS = {name: Call(run, is_slow=_is_slow(run)) for name, run in _calls.items()}

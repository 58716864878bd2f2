import json
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.runtime import evaluation, gram
from widelimit.kernels.support import hardware
from widelimit.verify.checks.strategies import EXTRAS, generators, networks_with_inputs

from helpers import assert_close, cnn, edited, normal

KERNELS = st.sampled_from([wl.nngp, wl.ntk])
# Dropout tells an input from its copy, so a kernel is not a function of the two values alone.
NO_DROPOUT = [extra for extra in EXTRAS if extra != "dropout"]


@given(networks_with_inputs(extras=NO_DROPOUT))
def test_swapping_the_inputs_transposes(backend, problem):
    net, x = problem
    forward = wl.nngp(net, x, x[:-1], backend=backend)
    assert_close(wl.nngp(net, x[:-1], x, backend=backend).T, forward, 1e-12)
    square = wl.nngp(net, x, backend=backend)
    assert (square == square.T).all()
    assert_close(square[:, :-1], forward, 1e-12)


@given(networks_with_inputs(extras=EXTRAS), KERNELS)
def test_positive_semi_definite_and_cauchy_schwarz(backend, problem, function):
    kernel, rounding = function(*problem, backend=backend), 1e-12 if function is wl.nngp else 1e-6
    assert np.linalg.eigvalsh(kernel).min() >= -rounding * kernel.max()
    assert (kernel**2 <= np.outer(*[np.diag(kernel)] * 2) + rounding * kernel.max() ** 2).all()


@given(
    networks_with_inputs(extras=[e for e in EXTRAS if e != "layer_norm"], activations=["identity"])
)
def test_a_linear_networks_ntk_is_the_kernels_derivative_in_all_variances(problem):
    net, x = problem

    def scaled(factor):
        keys = "weight_var", "bias_var"
        return edited(net, lambda t: t | {key: t[key] * factor for key in keys if key in t})

    slope = (wl.nngp(scaled(1 + 1e-5), x) - wl.nngp(scaled(1 - 1e-5), x)) / 2e-5
    assert_close(wl.ntk(net, x), slope, 1e-7)


@given(networks_with_inputs(activations=["relu"], biases=False), generators)
def test_relu_kernels_are_homogeneous(backend, problem, generator):
    net, x = problem
    factors = 10 ** generator.uniform(-60, 60, len(x))
    scaled = wl.nngp(net, (x.T * factors).T, backend=backend)
    assert_close(scaled / factors / factors[:, None], wl.nngp(net, x, backend=backend), 1e-12)


@given(
    networks_with_inputs(
        extras=EXTRAS, activations=["relu", "erf", "gelu", "sin", "tanh", "hard_tanh"]
    )
)
def test_back_ends_agree(backend, problem):
    reference = wl.nngp(*problem, backend="numpy")
    if backend != "numpy":
        assert_close(wl.ntk(*problem, backend=backend), wl.ntk(*problem, backend="numpy"), 1e-6)
        assert_close(wl.nngp(*problem, backend=backend), reference, 1e-12)
    assert_close(wl.nngp(*problem, backend=backend, dtype="float32"), reference, 1e-4)


@given(networks_with_inputs(extras=EXTRAS), st.integers(1, 7), st.integers(1, 4), st.integers(1, 3))
def test_tiling_changes_nothing(backend, problem, block, tile, threads):
    net, x = problem
    x = np.concatenate([x, x / 2, -x[:1]])
    whole, part = wl.nngp(net, x, backend=backend), wl.nngp(net, x[1:], x, backend=backend)
    with (
        mock.patch.object(gram, "LARGEST_BLOCK", block),
        mock.patch.object(evaluation, "MATRIX_TILE", tile),
        mock.patch.object(hardware, "cores", return_value=threads),
    ):
        assert_close(wl.nngp(net, x, backend=backend), whole, 1e-13)
        assert_close(wl.nngp(net, x[1:], x, backend=backend), part, 1e-13)


def unshared(net):
    return edited(net, lambda t: t | {"type": "local"} if t["type"] == "conv" else t)


@given(networks_with_inputs(readouts=["flatten", "pixel"], kinds=["conv"], axes=[1, 2, 3]))
def test_cnn_equals_lcn_without_pooling(backend, problem):
    net, x = problem
    assert_close(
        wl.nngp(unshared(net), x, backend=backend), wl.nngp(net, x, backend=backend), 1e-13
    )


def test_cnn_differs_from_lcn_with_pooling():
    net, x = cnn(readout=wl.GlobalAvgPool(), bias_var=1), normal(2, 4, 4, 1)
    assert np.abs(wl.nngp(unshared(net), x) / wl.nngp(net, x) - 1).min() > 0.1


@given(
    networks_with_inputs(
        readouts=["global_avg_pool"],
        paddings=["circular"],
        kinds=["conv", "dense"],
        axes=[1, 2, 3],
        largest_stride=1,
    ),
    generators,
)
def test_pooled_kernels_ignore_shifts(backend, problem, generator):
    net, x = problem
    axes = tuple(range(1, x.ndim - 1))
    moved = np.roll(x, generator.integers(1, 5, len(axes)), axes)
    assert_close(wl.nngp(net, x, moved, backend=backend), wl.nngp(net, x, backend=backend), 1e-12)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


@given(networks_with_inputs(extras=EXTRAS, activations=[*ACTIVATIONS, "x*tanh(x)"]))
def test_model_files_round_trip(tmp_path, problem):
    net = wl.Network(wl.Repeat(1, *problem[0].layers), wl.Repeat(2, wl.Dense()))
    (tmp_path / "m.json").write_text(json.dumps(net.to_dict()))
    (tmp_path / "m.toml").write_text(f"layers = {toml(net.to_dict()['layers'])}")
    assert wl.load_model(tmp_path / "m.json") == net == wl.load_model(tmp_path / "m.toml")

import dataclasses
import itertools
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.network import with_layers_changed
from widelimit.kernels.runtime import dense_gram, evaluation, gram
from widelimit.kernels.support import hardware
from widelimit.verify.checks.strategies import (
    EXTRAS,
    generators,
    networks_with_inputs,
    networks_with_ragged_inputs,
)

from helpers import assert_close, cnn, edited, normal, toml

KERNELS = st.sampled_from([wl.nngp, wl.ntk])
# Dropout tells an input from its copy, so a kernel is not a function of the two values alone.
# A composition is slow, and would be fitted again for each pair.
BY_PAIRS = [extra for extra in EXTRAS if extra not in ("dropout", "composition")]
# For laws that run on every back end, where each new kind of step must be compiled.
CHAIN_EXTRAS = ["avg_pool", "residual", "layer_norm", "dropout"]
NO_READOUT = [extra for extra in EXTRAS if extra != "global_sum_pool"]
# Where joins are most of the extras, they are often nested and their branches often correlated.
JOINS = ["sum", "concat", "product", "avg_pool", "resize", "dropout"]
PROBLEMS = networks_with_inputs(extras=EXTRAS) | networks_with_inputs(extras=JOINS)
BY_PIXEL = networks_with_inputs(extras=NO_READOUT, readouts=["keep_pixels"], axes=[1, 2])
# Two routes round differently, and the NTK of a kink takes the square root of that.
TOLERANCES = {wl.nngp: 1e-10, wl.ntk: 1e-6}
FEWER = settings(max_examples=settings().max_examples // 3)


@settings(max_examples=settings().max_examples // 2)
@given(PROBLEMS | BY_PIXEL, KERNELS, st.booleans())
def test_the_compiled_route_equals_the_dense_executor(backend, problem, function, two_sets):
    net, x = problem
    other = x[::-1][:-1] if two_sets else None
    reference = dense_gram.kernel(net, x, other, tangent=function is wl.ntk)
    assert_close(function(net, x, other, backend=backend), reference, TOLERANCES[function])


@pytest.mark.thinned("numba")
@given(networks_with_inputs(extras=CHAIN_EXTRAS[:-1]))
def test_swapping_the_inputs_transposes(backend, problem):
    net, x = problem
    forward = wl.nngp(net, x, x[:-1], backend=backend)
    assert_close(wl.nngp(net, x[:-1], x, backend=backend).T, forward, 1e-12)
    square = wl.nngp(net, x, backend=backend)
    assert (square == square.T).all()
    assert_close(square[:, :-1], forward, 1e-12)


@given(PROBLEMS | BY_PIXEL, KERNELS)
def test_positive_semi_definite_and_cauchy_schwarz(problem, function):
    kernel = function(*problem, backend="numpy")
    rounding = TOLERANCES[function]
    assert np.linalg.eigvalsh(kernel).min() >= -rounding * kernel.max()
    assert (kernel**2 <= np.outer(*[np.diag(kernel)] * 2) + rounding * kernel.max() ** 2).all()


def with_last_layer(net, **keys):
    return wl.Network(*net.layers[:-1], dataclasses.replace(net.layers[-1], **keys))


@FEWER
@given(PROBLEMS | BY_PIXEL)
def test_the_ntk_exceeds_the_nngp_kernel_where_the_last_layer_is_trained(problem):
    net, x = with_last_layer(problem[0], trainable=True), problem[1]
    tangent = wl.ntk(net, x, backend="numpy")
    excess = tangent - wl.nngp(net, x, backend="numpy")
    assert np.linalg.eigvalsh(excess).min() >= -1e-6 * tangent.max()


def test_a_network_that_trains_nothing_has_an_ntk_of_0_though_something_underflows():
    frozen = wl.Dense(trainable=False)
    net = wl.Network(frozen, wl.Activation("relu"), frozen, wl.KeepPixels())
    x = np.array([[[1.0], [1e-200]]])
    assert not dense_gram.kernel(net, x, tangent=True).any()
    assert not wl.ntk(net, x, backend="numpy").any()


@FEWER
@given(PROBLEMS)
def test_training_the_last_layer_alone_makes_the_ntk_the_nngp_kernel(problem):
    def frozen(layer):
        return dataclasses.replace(layer, trainable=False) if layer.has_weights else layer

    net, x = with_layers_changed(problem[0], frozen), problem[1]
    assert not wl.ntk(net, x, backend="numpy").any()
    net = with_last_layer(net, trainable=True)
    assert_close(wl.ntk(net, x, backend="numpy"), wl.nngp(*problem, backend="numpy"), 1e-10)


def has_join(problem):
    return "branches" in str(problem[0].to_dict())


@FEWER
@given(networks_with_inputs(extras=JOINS).filter(has_join), KERNELS)
def test_branches_commute(problem, function):
    """Those of every concat are turned together, so that channels that were added still are."""

    def reversed_branches(table):
        return table | {key: table[key][::-1] for key in ("branches", "shares") if key in table}

    net, x = problem
    found = function(edited(net, reversed_branches), x, backend="numpy")
    assert_close(found, function(net, x, backend="numpy"), TOLERANCES[function])


@FEWER
@given(PROBLEMS | BY_PIXEL, KERNELS)
def test_a_list_of_inputs_of_one_shape_equals_their_array(problem, function):
    net, x = problem
    assert (function(net, list(x), backend="numpy") == function(net, x, backend="numpy")).all()


@FEWER
@given(networks_with_ragged_inputs(extras=BY_PAIRS), KERNELS)
def test_each_entry_of_a_ragged_list_is_that_of_its_pair_alone(problem, function):
    net, x = problem
    pairs = np.empty((len(x), len(x)))
    for i, j in itertools.combinations_with_replacement(range(len(x)), 2):
        pairs[i, j] = pairs[j, i] = function(net, x[i][None], x[j][None], backend="numpy").item()
    assert_close(function(net, x, backend="numpy"), pairs, TOLERANCES[function])


@FEWER
@given(BY_PIXEL, KERNELS)
def test_kept_pixels_average_to_global_pooling(problem, function):
    net, x = problem
    body = net.layers[: net.layers.index(wl.KeepPixels())]
    kept = function(wl.Network(*body, wl.KeepPixels(), wl.Dense()), x, backend="numpy")
    pooled = function(wl.Network(*body, wl.GlobalAvgPool(), wl.Dense()), x, backend="numpy")
    pixels = len(kept) // len(x)
    means = kept.reshape(len(x), pixels, len(x), pixels).mean(axis=(1, 3))
    np.testing.assert_allclose(means, pooled, rtol=0, atol=TOLERANCES[function] * kept.max())


@FEWER
@given(PROBLEMS, KERNELS, st.sampled_from([-3, -1, 0, 0.1, 1e6]))
def test_a_scale_multiplies_by_its_square(problem, function, factor):
    net, x = problem
    scaled = function(wl.Network(*net.layers, wl.Scale(factor)), x, backend="numpy")
    assert_close(scaled, factor**2 * function(net, x, backend="numpy"), TOLERANCES[function])


LINEAR_AND_TRAINED = [extra for extra in EXTRAS if extra not in ("layer_norm", "trainable")]


@FEWER
@given(networks_with_inputs(extras=LINEAR_AND_TRAINED, activations=["identity"]))
def test_a_linear_networks_ntk_is_the_kernels_derivative_in_all_variances(problem):
    net, x = problem

    def scaled(factor):
        keys = "weight_var", "bias_var"
        return edited(net, lambda t: t | {key: t[key] * factor for key in keys if key in t})

    slope = (wl.nngp(scaled(1 + 1e-5), x) - wl.nngp(scaled(1 - 1e-5), x)) / 2e-5
    assert_close(wl.ntk(net, x), slope, 1e-7)


@pytest.mark.thinned("numba")
@given(networks_with_inputs(activations=["relu"], biases=False), generators)
def test_relu_kernels_are_homogeneous(backend, problem, generator):
    net, x = problem
    factors = 10 ** generator.uniform(-60, 60, len(x))
    scaled = wl.nngp(net, (x.T * factors).T, backend=backend)
    assert_close(scaled / factors / factors[:, None], wl.nngp(net, x, backend=backend), 1e-12)


@given(
    networks_with_inputs(
        extras=CHAIN_EXTRAS, activations=["relu", "erf", "gelu", "sin", "tanh", "hard_tanh"]
    )
)
def test_back_ends_agree(backend, problem):
    reference = wl.nngp(*problem, backend="numpy")
    if backend != "numpy":
        assert_close(wl.ntk(*problem, backend=backend), wl.ntk(*problem, backend="numpy"), 1e-6)
        assert_close(wl.nngp(*problem, backend=backend), reference, 1e-12)
    assert_close(wl.nngp(*problem, backend=backend, dtype="float32"), reference, 1e-4)


@given(
    networks_with_inputs(extras=CHAIN_EXTRAS),
    st.integers(1, 7),
    st.integers(1, 4),
    st.integers(1, 3),
)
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


@pytest.mark.thinned("numba")
@given(networks_with_inputs(readouts=["flatten", "pixel"], kinds=["conv"], axes=[1, 2, 3]))
def test_cnn_equals_lcn_without_pooling(backend, problem):
    net, x = problem
    assert_close(
        wl.nngp(unshared(net), x, backend=backend), wl.nngp(net, x, backend=backend), 1e-13
    )


def test_cnn_differs_from_lcn_with_pooling():
    net, x = cnn(readout=wl.GlobalAvgPool(), bias_var=1), normal(2, 4, 4, 1)
    assert np.abs(wl.nngp(unshared(net), x) / wl.nngp(net, x) - 1).min() > 0.1


@pytest.mark.thinned("numba")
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


@given(networks_with_inputs(extras=EXTRAS, activations=[*ACTIVATIONS, "x*tanh(x)"]))
def test_model_files_round_trip(tmp_path, problem):
    net = wl.Network(wl.Repeat(1, *problem[0].layers), wl.Repeat(2, wl.Dense()))
    (tmp_path / "m.json").write_text(json.dumps(net.to_dict()))
    (tmp_path / "m.toml").write_text(f"layers = {toml(net.to_dict()['layers'])}")
    assert wl.load_model(tmp_path / "m.json") == net == wl.load_model(tmp_path / "m.toml")

"""The backward pass on a GPU gives NumPy's gradients, and keeps the pairs on the device."""

import numpy as np
import pytest
import sympy as sp
from scipy import sparse

import widelimit as wl
from widelimit.kernels.backends.cuda import sparse_matrix
from widelimit.kernels.gradients import gpu_runs, gpu_tiles
from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.model.layers.declaration import LAYER_TYPES
from widelimit.kernels.model.network import every_layer
from widelimit.kernels.support import devices

from emulator import device
from emulator.arrays import copied_to_host
from emulator.kernels import launches
from helpers import assert_close, normal, random_graphs
from nvidia_compiler import compile_for_an_h100
from planting import changed_result

w, b, s = sp.symbols("w b s", real=True)
AT = {"w": 1.3, "b": 0.4, "s": 0.7, "a": 0.3}
DENSE, CONV = wl.Dense(weight_var=w, bias_var=b), wl.Conv([3], weight_var=w, bias_var=b)
RELU, ERF, POOL = wl.Activation("relu"), wl.Activation("erf"), wl.GlobalAvgPool()
LEAKY = wl.Activation("Max(x, a*x)", parameters=["a"])
BLUR = wl.AvgPool([2], stride=1, padding="same")
RNN = wl.Recurrent("erf", state_var=s, bias_var=b)
UP = wl.ConvTranspose([2], stride=2, weight_var=w, bias_var=b)
SQUARE = wl.Conv([3, 2], weight_var=w, bias_var=b)

SIGNALS = normal(3, 5, 2)
RAGGED = np.split(normal(12, 2), [4, 5, 9])
SPECIAL = normal(2, 3)[[0, 0, 0, 0, 1]] * [[1], [1], [-1], [0], [1]]  # equal, opposite and blank
POOLED = wl.Network(CONV, RELU, CONV, RELU, POOL, DENSE)
CASES = {
    "many vectors": ((DENSE, RELU, DENSE), normal(37, 3)),
    "special vectors": ((wl.Dense(weight_var=w), RELU, wl.Dense(), ERF), SPECIAL),
    "flattened": ((SQUARE, RELU, SQUARE, RELU, wl.Flatten(), DENSE), normal(3, 4, 3, 2)),
    "pooled": ((SQUARE, RELU, wl.AvgPool([2, 1]), SQUARE, ERF, POOL), normal(3, 6, 6, 1)),
    "kept pixels": ((CONV, RELU, wl.Resize([3], method="linear"), wl.KeepPixels()), SIGNALS),
    "normalised": ((wl.Local([2], bias_var=b), wl.LayerNorm(), RELU, wl.Dropout(b), POOL), SIGNALS),
    "transposed": (
        (wl.SumPool([2]), wl.Repeat(2, UP, RELU), wl.Project(np.linspace(1, -0.2, 8).tolist())),
        normal(3, 4, 2),
    ),
    "joins": (
        (CONV, wl.Concat([], [CONV]), wl.Product([DENSE], [CONV, RELU]), wl.Pixel([1])),
        SIGNALS,
    ),
    "correlated branches": (
        (CONV, wl.Sum([RELU, wl.Scale(s)], [BLUR, ERF], [CONV, RELU], [BLUR]), wl.Flatten()),
        SIGNALS,
    ),
    "a series": ((CONV, wl.Activation("tanh"), wl.Flatten()), SIGNALS),
    "a slope": ((DENSE, LEAKY, DENSE), normal(3, 4)),
    "a kink that moves": ((DENSE, wl.Activation("Max(x-a, 0)", parameters=["a"])), normal(3, 4)),
    "only padding": (
        (DENSE, wl.Sum([DENSE], [RELU, wl.Conv([2], dilation=4)]), POOL),
        normal(3, 1, 2),
    ),
    "ragged": (POOLED.layers, RAGGED),
    "attention": (
        (DENSE, wl.PositionEmbedding(), wl.Attention(score_var=s, causal=True), RELU, POOL),
        RAGGED,
    ),
    "recurrent, pooled": ((RNN, POOL), SIGNALS),
    "recurrent, last step": ((RNN, wl.Residual(RNN), wl.LastStep()), RAGGED),
    "graphs": (
        (wl.Aggregate(), DENSE, RELU, wl.Aggregate(), wl.GlobalSumPool()),
        random_graphs([4, 1, 4, 3]),
    ),
}


def values_of(net):
    return {name: AT[name] for name in net.parameters}


def gradients(net, x1, x2=None, *, backend, tangent=True):
    """Those in the parameters, and then in each side's inputs."""
    values = values_of(net)
    shape = wl.nngp(net.bind(**values), x1, x2, backend="numpy").shape
    found = pullback(net, values, x1, x2, normal(*shape), tangent=tangent, backend=backend)
    sides = (np.concatenate([*map(np.ravel, x)]) for x in (found.x1, found.x2) if x is not None)
    return [np.array([*found.parameters.values()]), *sides]


def assert_like_numpys(net, *sides, tangent=True):
    found = (gradients(net, *sides, tangent=tangent, backend=name) for name in ("cupy", "numpy"))
    for on_gpu, on_cpu in zip(*found, strict=True):
        assert on_cpu.any()
        assert_close(on_gpu, on_cpu, 1e-11)


@pytest.mark.parametrize("name", CASES)
def test_the_gradients_are_numpys(cupy, name):
    layers, x = CASES[name]
    assert_like_numpys(wl.Network(*layers), x)
    assert_like_numpys(wl.Network(*layers), x[:-1], x[-1:], tangent=False)


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_are_numpys(cupy, name):
    layers, x = CASES[name]
    net = wl.Network(*layers)
    net = net.bind(**values_of(net))
    assert_close(wl.ntk(net, x, backend="cupy"), wl.ntk(net, x, backend="numpy"), 1e-7)


def test_the_cases_have_every_layer_with_a_formula():
    """A repeat is not counted, since it is written out."""
    used = {type(each) for layers, _ in CASES.values() for each in every_layer(wl.Network(*layers))}
    assert set(LAYER_TYPES.values()) - used == {wl.MaxPool, wl.BatchNorm, wl.Repeat}


def test_a_second_run_gives_the_same_bits(cupy):
    first, second = (gradients(POOLED, normal(5, 20, 2), backend="cupy") for _ in range(2))
    assert all(map(np.array_equal, first, second))


def test_torch_and_tune_take_their_gradients_on_the_gpu(emulated):
    torch = pytest.importorskip("torch")
    from widelimit import torch as bridge

    net, x = wl.Network(DENSE, ERF, wl.Dense()), normal(8, 2)

    def by_torch(backend):
        given = torch.tensor(x, requires_grad=True)
        bridge.nngp(net, given, values={"w": 1, "b": 1}, backend=backend).logdet().backward()
        return given.grad.numpy()

    def by_tune(backend):
        keys = {"start": {"w": 1, "b": 1}, "noise_var": 0.1, "backend": backend}
        return np.array(wl.tune(net, x, np.tanh(x[:, 0] - 1), **keys).log_evidence)

    for job in (by_torch, by_tune):
        launches.clear()
        expected = job("numpy")
        assert not launches
        assert_close(job("auto"), expected, 1e-6)
        assert "adjoint_down" in {launch.name for launch in launches}


@pytest.mark.parametrize("layers", [POOLED.layers, (wl.Aggregate(), RNN, CONV, wl.LastStep())])
def test_no_pairs_of_pixels_reach_the_host(emulated, layers):
    count, pixels = 3, 24
    gradients(wl.Network(*layers), random_graphs([pixels] * count), backend="cupy")
    assert 0 < max(copied_to_host) <= 4 * count * pixels < pixels**2  # a few terms for each pixel


def test_tiles_shrink_with_the_free_memory(emulated, monkeypatch):
    x, counts = normal(7, 5, 2), []
    for free in (2**31, 2**19):
        monkeypatch.setattr(device.memory, "free", free)
        launches.clear()
        assert_like_numpys(POOLED, x)
        counts.append(len(launches))
    assert counts[0] < counts[1]


def test_a_pair_too_large_for_the_gpu_goes_to_the_cpu(emulated, monkeypatch):
    monkeypatch.setattr(device.memory, "free", 300)
    found, expected = (gradients(POOLED, SIGNALS, backend=each) for each in ("cupy", "numba"))
    assert all(map(np.array_equal, found, expected))
    assert not launches
    monkeypatch.setattr(devices, "free_memory", lambda xp: 2**31)  # as if another program took it
    with pytest.raises(wl.InputError, match="the GPU ran out of memory"):
        gradients(POOLED, SIGNALS, backend="cupy")


def test_many_tiles_keep_to_the_current_gpu_and_stream(emulated, monkeypatch):
    monkeypatch.setattr(gpu_tiles, "_ENTRIES_IN_A_SHARE", 1)
    values = {"w": 1, "b": 1}
    with emulated.cuda.Device(2), emulated.cuda.Stream() as stream:
        pullback(POOLED, values, SIGNALS, None, normal(3, 3), tangent=False, threads=2)
    assert device.places == {(2, stream)}


def test_long_rows_are_summed_in_parts(cupy, monkeypatch):
    monkeypatch.setattr(sparse_matrix, "_LONGEST_SUM", 3)
    dense = normal(5, 40) * (np.arange(40) < [[0], [40], [0], [7], [2]])
    matrix = sparse_matrix.SparseMatrix(cupy, sparse.csr_array(dense))
    for ours, theirs in ((matrix, dense), (matrix.T, dense.T)):
        factor = normal(theirs.shape[1], 2)
        assert_close((ours @ cupy.asarray(factor)).get(), theirs @ factor, 1e-14)


def test_nvrtc_compiles_the_backward_pass(nvrtc, emulated):
    for name in ("special vectors", "normalised", "a kink that moves", "recurrent, pooled"):
        layers, x = CASES[name]
        gradients(wl.Network(*layers), x, backend="cupy")
    names = {"operation", "adjoint_down", "adjoint_across", "between"}
    assert {launch.name for launch in launches} == names
    for code in {launch.code for launch in launches}:
        assert not compile_for_an_h100(nvrtc, code)


def in_the_source(right, wrong):
    return changed_result(gpu_runs, "adjoint_source", lambda code, *_: code.replace(right, wrong))


BUGS = {
    "a lane keeps only its last entry": in_the_source(
        "totals[n] += found[IN", "totals[n] = found[IN"
    ),
    "all slots read the first one's terms": in_the_source("(band) * width + ", ""),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_the_kernels_shows(cupy, bug, monkeypatch):
    net = wl.Network(wl.Conv([3], weight_var=w), RELU, wl.Flatten())
    assert_like_numpys(net, SIGNALS, tangent=False)
    BUGS[bug](monkeypatch)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_like_numpys(net, SIGNALS, tangent=False)

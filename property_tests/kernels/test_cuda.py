"""The generated CUDA without a GPU: NVIDIA's compiler accepts it, and it runs on the emulator."""

from pathlib import Path

import pytest
from hypothesis import given, settings

import widelimit as wl
from widelimit.kernels.backends.cuda import runner
from widelimit.kernels.compiler import stages
from widelimit.verify.checks.strategies import EXTRAS, networks_with_inputs
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.suite.run import run

from emulator import device
from emulator.arrays import copied_to_host
from emulator.kernels import launches
from helpers import EVERY_LAYER, POOLING, assert_close, cnn, fcn, normal, random_graphs
from nvidia_compiler import compile_for_an_h100

FOLDER = Path(__file__).parents[2] / "benchmarks/models"
ON_SHEETS = [FOLDER / "encoder2.json", FOLDER / "gntk3.json"]
MODELS = sorted({*FOLDER.glob("*.json")} - {*ON_SHEETS})
reference_models = pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
dtypes = pytest.mark.parametrize("dtype", ["float64", "float32"])


def inputs_for(path, count, side):
    return normal(count, side * side) if "fcn" in path.stem else normal(count, side, side, 1)


@reference_models
@dtypes
def test_nvrtc_compiles_the_reference_models(nvrtc, path, dtype):
    net, x = wl.load_model(path), inputs_for(path, 1, 28)
    assert not compile_for_an_h100(nvrtc, wl.generated_source(net, x, backend="cuda", dtype=dtype))


def test_nvrtc_compiles_every_layer_and_the_route_for_large_images(nvrtc):
    source = wl.generated_source(EVERY_LAYER, normal(3, 5, 2), backend="cuda", ntk=True)
    assert "IN_SHARED = true" in source
    large = source.replace("IN_SHARED = true", "IN_SHARED = false")
    assert not compile_for_an_h100(nvrtc, large.replace("unsigned offset", "long long offset"))
    assert "undefined" in compile_for_an_h100(nvrtc, source.replace("threadIdx", "thread"))


def test_nvrtc_compiles_what_runs_on_sheets(nvrtc, emulated):
    recurrent = wl.Network(wl.Recurrent("tanh"), wl.Conv([3]), wl.GlobalAvgPool())
    for net in (*map(wl.load_model, ON_SHEETS), recurrent):
        wl.ntk(net, random_graphs([3, 2]), backend="cupy")
    assert {launch.name for launch in launches} == {"entrywise", "between"}
    for code in {launch.code for launch in launches}:
        assert not compile_for_an_h100(nvrtc, code)


def assert_agrees(net, x, function=wl.nngp, dtype="float64"):
    tolerance = 1e-5 if dtype == "float32" else 1e-12 if function is wl.nngp else 1e-6
    for sides in ([x], [x[1:], x]):
        expected = function(net, *sides, backend="numpy")
        assert_close(function(net, *sides, backend="cupy", dtype=dtype), expected, tolerance)


@reference_models
@dtypes
def test_the_reference_models_run(emulated, path, dtype):
    assert_agrees(wl.load_model(path), inputs_for(path, 3, 8), dtype=dtype)


@pytest.mark.parametrize("function", [wl.nngp, wl.ntk])
def test_every_layer_runs(emulated, function):
    assert_agrees(EVERY_LAYER, normal(3, 5, 2), function)


@settings(max_examples=settings().max_examples // 2)
@given(networks_with_inputs(extras=EXTRAS))
def test_random_architectures_run(emulated, problem):
    assert_agrees(*problem, wl.ntk)


def test_all_layers_take_one_launch_of_whole_warps(emulated, monkeypatch):
    monkeypatch.setitem(device.attributes, "MaxThreadsPerBlock", 1024)
    net, x = cnn(depth=8), normal(2, 28, 28, 1)
    assert_close(wl.nngp(net, x, backend="cupy"), wl.nngp(net, x, backend="numpy"), 1e-12)
    assert [(launch.name, launch.threads % 32) for launch in launches] == [("body", 0), ("head", 0)]
    assert "IN_SHARED = true" in launches[0].code


@pytest.mark.parametrize("staged", [True, False])
def test_images_too_large_for_shared_memory(emulated, monkeypatch, staged):
    monkeypatch.setitem(device.attributes, "MaxSharedMemoryPerBlockOptin", 256)
    monkeypatch.setattr(stages, "_MOST_KEPT", stages._MOST_KEPT * staged)
    assert_agrees(POOLING, normal(7, 6, 7, 2), wl.ntk)
    assert "IN_SHARED = false" in launches[0].code


@pytest.mark.parametrize(("net", "shape"), [(POOLING, (6, 7, 2)), (fcn(), (5,))])
def test_terms_too_many_for_short_offsets(emulated, monkeypatch, net, shape):
    monkeypatch.setattr(runner, "_MOST_TERMS", 2)
    assert_agrees(net, normal(3, *shape))
    assert launches
    assert all("typedef long long offset" in launch.code for launch in launches)


def test_tiles_shrink_with_the_free_memory(emulated, monkeypatch):
    x, counts = normal(12, 12, 12, 1), []
    for free in (2**31, 2**20):
        monkeypatch.setattr(device.memory, "free", free)
        launches.clear()
        assert_close(wl.nngp(POOLING, x), wl.nngp(POOLING, x, backend="numpy"), 1e-12)
        counts.append(len(launches))
    assert counts[0] < counts[1]
    monkeypatch.setattr(device.memory, "free", 1000)
    with pytest.raises(wl.InputError, match="bytes of GPU memory"):
        wl.nngp(POOLING, x)


def test_nothing_is_copied_to_the_host(emulated):
    x = emulated.asarray(normal(3, 4, 4, 1))
    results = [
        wl.ntk(cnn(), x),
        wl.ntk(cnn(), x, dtype="float32"),  # which is computed in float64
        wl.nngp(POOLING, x, x[:1]),
        wl.sample(cnn(), x, width=4, draws=3, seed=0),
        wl.monte_carlo(cnn(), x, width=4, draws=3, seed=0).stderr,
    ]
    assert all(isinstance(result, emulated.ndarray) for result in results)
    assert not copied_to_host


def test_the_suite_runs(emulated):
    report = run(model=fcn("erf"), data=normal(4, 3), effort="quick", backend="cupy")
    assert {outcome.verdict for outcome in report.outcomes} == {Verdict.CONFIRMED}
    assert launches
    assert max(copied_to_host) > 3 * 3  # more than kernels, so the finite networks ran there too

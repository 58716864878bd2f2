"""Tiles are sized for the device that computes them."""

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.inference import tiles
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support import hardware

from emulator import device
from helpers import POOLING, assert_close, fcn, normal

NET = fcn(depth=2, bias_var=0.1)
GIB = 2**30


def size(source, x):
    return tiles.Tiles.of(source, x, None, tiles.Resources()).size


@pytest.mark.parametrize(
    ("backend_name", "on_the_gpu", "on_the_host", "rows"),
    [
        ("cupy", 2, 64, 2048),
        ("cupy", 4, 64, 4096),
        ("auto", 16, 64, 8192),
        ("cupy", 140, 64, 8192),
        ("cupy", 140, 6, 4096),
        ("numba", 140, 64, 2048),
    ],
)
def test_a_tile_grows_within_both_memories(
    emulated, monkeypatch, backend_name, on_the_gpu, on_the_host, rows
):
    monkeypatch.setattr(device.memory, "free", on_the_gpu * GIB)
    monkeypatch.setattr(hardware, "free_memory", lambda: on_the_host * GIB)
    x = normal(20_000, 2)
    assert size(Exact(NET, backend_name, np.dtype(float)), x) == rows
    assert size(wl.RandomNetworks(NET, width=4, draws=2, seed=0, backend=backend_name), x) == rows


def test_a_gpu_gets_more_of_a_costly_kernel(emulated, monkeypatch):
    monkeypatch.setattr(device.memory, "free", 32 * GIB)
    x = np.broadcast_to(normal(28, 28, 1), (5000, 28, 28, 1))
    on_a_core, on_a_gpu = (size(Exact(POOLING, on, np.dtype(float)), x) for on in ("numba", "cupy"))
    assert on_a_gpu == 4 * on_a_core <= 2048


@pytest.mark.parametrize(("first", "second", "rows"), [("numpy", "cupy", 4), ("cupy", "numpy", 16)])
def test_a_store_keeps_its_size_on_another_device(
    emulated, monkeypatch, tmp_path, first, second, rows
):
    zarr = pytest.importorskip("zarr")
    monkeypatch.setattr(device.memory, "free", 32 * GIB)
    monkeypatch.setattr(tiles, "LARGEST_TILE", 4)
    x = normal(20, 3)
    wl.nngp(NET, x, backend=first, store=tmp_path)
    (tmp_path / "kernel/c/1/0").unlink()
    found = wl.nngp(NET, x, backend=second, store=tmp_path)
    assert_close(found, wl.nngp(NET, x, backend="numpy"), 1e-12)
    assert zarr.open_group(tmp_path)["kernel"].chunks == (rows, rows)

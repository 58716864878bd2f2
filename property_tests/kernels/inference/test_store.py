import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import widelimit as wl
from widelimit.kernels.inference import cholesky, conjugate_gradients, tiles
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support import hardware

from helpers import assert_close, fcn, normal

NET, X = fcn(depth=2, bias_var=0.1), normal(30, 3)
Y = np.column_stack([np.sin(X[:, 0]), X[:, 1], 0 * X[:, 2]])


@pytest.fixture(autouse=True)
def computed(monkeypatch):
    """The tiles that were computed. The kernel of X has 10."""
    monkeypatch.setattr(tiles, "LARGEST_TILE", 8)
    places, block = [], Exact.block

    def counted(self, left, right, *rest):
        places.append((left.first, right.first))
        return block(self, left, right, *rest)

    monkeypatch.setattr(Exact, "block", counted)
    return places


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("function", "x2", "count"), [(wl.nngp, None, 10), (wl.ntk, X[:9], 8)])
def test_tiles_are_computed_once(tmp_path, computed, function, x2, count):
    first = function(NET, X, x2, store=tmp_path)
    assert_close(first, function(NET, X, x2), 1e-7)
    assert (function(NET, X, x2, store=tmp_path) == first).all()
    assert len(computed) == count
    assert (zarr.open_group(tmp_path)["kernel"][24:, :8] == first[24:, :8]).all()


def test_a_stored_format_1_opens(tmp_path, computed):
    """Made with Zarr alone, as the manual describes it, so that a change of format fails here."""
    identity = {
        "format": 1,
        "model": "8c92bf1c25f1d94715a8ae6d747eaddc952c7ca9bcbad68540d905e327bc0d7a",
        "x1": "fb05778a38f23c671c357b9779e3ecf60d4b95e1f5c568bbddb623eda5775a54",
        "x2": None,
        "dtype": "float64",
        "settings": {"kernel": "nngp"},
    }
    group = zarr.create_group(tmp_path, attributes={"widelimit": identity})
    group.create_array("kernel", data=np.array([[1.0, 2], [2, 4]]), fill_value=np.nan)
    assert wl.nngp(wl.Network(wl.Dense()), [[1], [2]], store=tmp_path).tolist() == [[1, 2], [2, 4]]
    assert not computed


def test_after_kill_9_it_resumes_with_the_same_bits(tmp_path, computed):
    np.save(tmp_path / "x.npy", X)
    script = f"""
import os, pathlib, numpy as np, widelimit as wl
from widelimit.kernels.inference import tiles
tiles.LARGEST_TILE, replace = 8, pathlib.Path.replace
def dying(draft, path):
    return os.kill(os.getpid(), 9) if str(path).endswith("c/2/1") else replace(draft, path)
pathlib.Path.replace = dying
wl.nngp(wl.Network.from_dict({NET.to_dict()}), np.load("x.npy"), store="killed")"""
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    assert len([*tmp_path.rglob("*.partial")]) == 1
    resumed = wl.nngp(NET, X, store=tmp_path / "killed")
    assert not [*tmp_path.rglob("*.partial")]
    assert len(computed) == 6
    assert (resumed == wl.nngp(NET, X, store=tmp_path / "whole", threads=1)).all()


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:100],
        lambda b: bytes([b[0] ^ 1]) + b[1:],
        lambda b: bytes(len(b)),
    ],
)
def test_a_damaged_tile_is_computed_again(tmp_path, computed, damage):
    first, before, tile = (
        wl.nngp(NET, X, store=tmp_path),
        files(tmp_path),
        tmp_path / "kernel/c/2/1",
    )
    tile.write_bytes(damage(tile.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert (wl.nngp(NET, X, store=tmp_path) == first).all()
    assert computed[10:] == [(16, 8)]
    assert files(tmp_path) == before


def test_damaged_metadata_loses_no_tile(tmp_path, computed):
    first, metadata = wl.nngp(NET, X, store=tmp_path), tmp_path / "kernel/zarr.json"
    metadata.write_text("{")
    with pytest.raises(wl.InputError, match="Delete that file"):
        wl.nngp(NET, X, store=tmp_path)
    metadata.unlink()
    assert (wl.nngp(NET, X, store=tmp_path) == first).all()
    assert len(computed) == 10


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda store: wl.nngp(fcn(), X, store=store), "another model"),
        (lambda store: wl.nngp(NET, X + 1e-9, store=store), "other inputs"),
        (lambda store: wl.nngp(NET, X, X[:3], store=store), "other inputs as x2"),
        (lambda store: wl.nngp(NET, X, store=store, dtype="float32"), "another dtype"),
        (lambda store: wl.ntk(NET, X, store=store), "another kind"),
        (lambda store: wl.nngp(NET, X, store=store / "kernel/c"), "not a tile store"),
        (lambda store: wl.nngp(NET, X, store=store / "kernel"), "not ours"),
        (lambda store: wl.nngp(NET, X, store=store / "zarr.json"), "cannot write"),
    ],
)
def test_another_store_is_refused_and_left_alone(tmp_path, run, message):
    wl.nngp(NET, X, store=tmp_path)
    before = files(tmp_path)
    with pytest.raises(wl.InputError, match=message):
        run(tmp_path)
    assert files(tmp_path) == before


def test_a_later_format_is_named(tmp_path):
    wl.nngp(NET, X[:2], store=tmp_path)
    metadata = json.loads((tmp_path / "zarr.json").read_text())
    metadata["attributes"]["widelimit"]["format"] = 2
    (tmp_path / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(wl.InputError, match="has format 2"):
        wl.nngp(NET, X[:2], store=tmp_path)


def test_a_full_disk_loses_no_finished_tile(tmp_path, computed, monkeypatch):
    real = Path.open

    def full(path, *arguments, **keys):
        if "c/3/" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments, **keys)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        with pytest.raises(wl.InputError, match=r"No space left.*Finished tiles are kept"):
            wl.nngp(NET, X, store=tmp_path)
    computed.clear()
    assert_close(wl.nngp(NET, X, store=tmp_path), wl.nngp(NET, X), 1e-14)
    assert len(computed) == 4


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(wl.InputError, match=r"pip install '.\[scale\]'"):
        wl.nngp(NET, X, store=tmp_path)


def test_a_posterior_shares_the_kernels_store_and_keeps_each_test_set(tmp_path, computed):
    wl.nngp(NET, X, store=tmp_path)
    found = wl.posterior(NET, X, Y, noise_var=0.1, store=tmp_path)
    means = [found.predict(x).mean for x in (X[:3], X[3:6], X[:3])]
    assert len(computed) == 10 + 2 * 4
    assert (means[0] == means[2]).all()
    assert (means[0] != means[1]).any()


def test_a_matrix_larger_than_memory_goes_to_conjugate_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 16)
    exact = wl.posterior(NET, X, Y, noise_var=0.01).predict(-X[:4], covariance=True)
    monkeypatch.setattr(cholesky, "bytes_needed", lambda count: 2 * hardware.free_memory())
    found = wl.posterior(NET, X, Y, noise_var=0.01, store=tmp_path)
    assert found.log_evidence is None
    assert 0 < found.residual < 2e-8
    assert_close(found.predict(-X[:4]).variance, exact.variance, 1e-6)
    joint = found.predict(-X[:4], covariance=True)
    assert_close(joint.mean, exact.mean, 1e-6)
    assert_close(joint.covariance, exact.covariance, 1e-6)


def test_a_solve_that_stops_early_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(conjugate_gradients, "MOST_STEPS", 2)
    with pytest.warns(wl.AccuracyWarning, match="relative residual"):
        found = wl.posterior(
            NET, X, Y, noise_var=0.01, store=tmp_path, solver="conjugate-gradients"
        )
    gaps = Y - found.predict(X, variance=False).mean - 0.01 * found._fit.weights
    true = np.linalg.norm(gaps[:, :2], axis=0) / np.linalg.norm(Y[:, :2], axis=0)
    assert found.residual == pytest.approx(true.max())

"""Solves that are interrupted, and go on from their store."""

import contextlib
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.inference import conjugate_gradients, inducing, inducing_sums, tiles
from widelimit.kernels.inference.checkpoints import Checkpoint
from widelimit.kernels.inference.store import Store
from widelimit.kernels.runtime.exact_covariance import Exact

from helpers import assert_close, fcn, normal

NET, X = fcn(depth=2, bias_var=0.1), normal(30, 3)
ITERATIVE, INDUCING = {"solver": "conjugate-gradients"}, {"inducing": 9}
STEPS = {"solver": (conjugate_gradients, "_products"), "inducing": (inducing_sums.Sums, "of")}
both_solves = pytest.mark.parametrize("solve", [ITERATIVE, INDUCING], ids=["steps", "sums"])


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 8)
    monkeypatch.setattr(inducing, "SECONDS_BETWEEN_CHECKPOINTS", 0)


def weights(store, solve, y=X[:, :2], **options):
    options = {"noise_var": 3, "backend": "numpy"} | solve | options
    return wl.posterior(NET, X, y, store=store, **options)._fit.weights


@contextlib.contextmanager
def steps_of(solve, interrupted_after=None):
    owner, name = STEPS[next(iter(solve))]
    effects = interrupted_after and [*[mock.DEFAULT] * interrupted_after, KeyboardInterrupt]
    with mock.patch.object(owner, name, wraps=getattr(owner, name), side_effect=effects) as steps:
        yield steps


@both_solves
@pytest.mark.parametrize("done", [1, 3])
def test_it_goes_on_to_the_same_bits_and_repeats_no_step(tmp_path, solve, done):
    with steps_of(solve) as whole:
        expected = weights(tmp_path / "whole", solve)
    with steps_of(solve, done), pytest.raises(KeyboardInterrupt):
        weights(tmp_path / "parts", solve)
    (draft := tmp_path / "parts/checkpoints/killed.partial").touch()
    with steps_of(solve) as rest:
        assert (weights(tmp_path / "parts", solve) == expected).all()
    assert rest.call_count == whole.call_count - done
    assert not draft.exists()


def test_sums_serve_another_noise_and_other_blocks(tmp_path, monkeypatch):
    with steps_of(INDUCING, 2), pytest.raises(KeyboardInterrupt):
        weights(tmp_path, INDUCING)
    monkeypatch.setattr(tiles, "LARGEST_TILE", 5)
    assert_close(weights(tmp_path, INDUCING), weights(None, INDUCING), 1e-10)
    expected = weights(None, INDUCING, noise_var=0.2)
    monkeypatch.setattr(Exact, "block", lambda *_: pytest.fail("a tile was computed"))
    assert_close(weights(tmp_path, INDUCING, noise_var=0.2), expected, 1e-10)


@both_solves
def test_no_other_problem_takes_a_checkpoint(tmp_path, solve):
    y = X[:20, 0]
    problems = [
        {"y": y, "labelled": np.arange(20)},
        {"y": y, "labelled": np.arange(20) + 10},
        {"y": y[::-1], "labelled": np.arange(20)},
        {"y": 4 * y, "labelled": np.arange(20)},
        {"y": y, "labelled": np.arange(20), "noise_var": 3.5},
        {"y": y, "labelled": np.arange(20), "solver": "auto", "inducing": 10},
    ]
    for problem in problems:
        expected = weights(None, solve, **problem | {"solver": "auto"})
        assert_close(weights(tmp_path, solve, **problem), expected, 1e-6)


def test_another_kernels_checkpoint_is_not_taken(tmp_path):
    weights(tmp_path / "ntk", INDUCING, kernel="ntk")
    wl.nngp(NET, X, store=tmp_path / "nngp", backend="numpy")
    shutil.copytree(tmp_path / "ntk/checkpoints", tmp_path / "nngp/checkpoints")
    assert (weights(tmp_path / "nngp", INDUCING) == weights(None, INDUCING)).all()


@both_solves
def test_a_damaged_checkpoint_is_reported_and_replaced(tmp_path, solve):
    expected = weights(tmp_path, solve)
    (path,) = (tmp_path / "checkpoints").iterdir()
    sound = path.read_bytes()
    path.write_bytes(sound[:-9] + bytes(9)[:8] + b"1")
    with pytest.warns(UserWarning, match="checkpoint .* is damaged"):
        assert (weights(tmp_path, solve) == expected).all()
    assert path.read_bytes() == sound


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_any_changed_or_missing_byte_is_noticed(tmp_path_factory, where, is_cut):
    store = Store.of(tmp_path_factory.mktemp("s"), Exact(NET, "numpy", np.dtype(float)), X, None)
    checkpoint = Checkpoint(store, "state", 1)
    checkpoint.save([X[:2], 3])
    assert (checkpoint.load()[0] == X[:2]).all()
    (path,) = (store.folder / "checkpoints").iterdir()
    content = bytearray(path.read_bytes())
    at = int(where * len(content))
    content[at] ^= 1
    path.write_bytes(content[:at] if is_cut else content)
    with pytest.warns(UserWarning, match="damaged"):
        assert checkpoint.load() is None


@both_solves
def test_a_store_that_takes_no_checkpoint_still_serves(tmp_path, solve):
    expected = weights(tmp_path, solve)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "checkpoints").touch()  # permissions would not stop root
    with pytest.warns(UserWarning, match="cannot write the checkpoint") as caught:
        assert (weights(tmp_path, solve) == expected).all()
    assert len(caught) == 1

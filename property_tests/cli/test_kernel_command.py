import errno
import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.support import devices

from helpers import cnn, normal

X = normal(3, 4, 4, 1)
COMMAND = ("kernel", "m.json", "x.npy", "-o", "k.npy")


@pytest.fixture(autouse=True)
def files(widelimit):
    Path("m.json").write_text(json.dumps(cnn().to_dict()))
    np.save("x.npy", X)
    Path("k.npy").write_bytes(b"an earlier result")


def assert_refused(result, message):
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert Path("k.npy").read_bytes() == b"an earlier result"
    assert {path.name for path in Path().iterdir()} <= {"m.json", "x.npy", "k.npy"}


def test_writes_the_kernel(widelimit):
    assert widelimit(*COMMAND)[0] == 0
    assert (np.load("k.npy") == wl.nngp(cnn(), X)).all()
    np.save("y.npy", X[:2])
    assert widelimit(*COMMAND, "y.npy", "--dtype", "float32", "--backend", "numpy")[0] == 0
    assert (np.load("k.npy") == wl.nngp(cnn(), X, X[:2], backend="numpy", dtype="float32")).all()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X * np.nan, "NaN"),
        (X[:0], "empty"),
        (X[:, 0, :, 0], "pixel axes"),
        (np.array([{}]), "Python objects"),
    ],
)
def test_bad_inputs(widelimit, x, message):
    np.save("x.npy", x)
    assert_refused(widelimit(*COMMAND), message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", "", "not a whole .npy array"),
        ("x.npy", "1,2,3\n4,5,6\n", "not a whole .npy array"),
        ("m.json", "{", "not valid JSON"),
        ("m.json", '{"layers": [{"type": "dense", "bias_var": -1}]}', "bias_var"),
        ("m.json", '{"layers": [{"type": "relu"}]}', "Gaussian input"),
    ],
)
def test_bad_files(widelimit, name, content, message):
    Path(name).write_text(content)
    assert_refused(widelimit(*COMMAND), message)


@pytest.mark.parametrize(
    ("output", "message"),
    [("x.npy", "also an input"), ("no/k.npy", "cannot write"), (".", "folder")],
)
def test_bad_destinations(widelimit, output, message):
    assert_refused(widelimit(*COMMAND[:-1], output), message)


def test_a_full_disk_leaves_the_old_file(widelimit, monkeypatch):
    def fail(file, array):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", fail)
    assert_refused(widelimit(*COMMAND), "No space left")


@pytest.mark.skipif(not devices.what_is_missing(), reason="a GPU works here")
def test_cupy_says_what_is_missing(widelimit):
    assert_refused(widelimit(*COMMAND, "--backend", "cupy"), "backend 'cupy' needs")


def test_the_ntk_of_finite_networks(widelimit):
    assert_refused(widelimit(*COMMAND, "--ntk", "--draws", "3"), "both --width and --draws")
    assert widelimit(*COMMAND, "--ntk", "--width", "4", "--draws", "3", "--seed", "2")[0] == 0
    expected = wl.monte_carlo(cnn(), X, width=4, draws=3, seed=2, kernel="ntk").mean
    np.testing.assert_allclose(np.load("k.npy"), expected, rtol=1e-12)


def test_the_ntk_and_its_source(widelimit):
    assert widelimit(*COMMAND, "--ntk")[0] == 0
    assert (np.load("k.npy") == wl.ntk(cnn(), X)).all()
    status, out, _ = widelimit("source", "m.json", "x.npy", "--backend", "cupy", "--ntk")
    assert status == 0
    assert "real step1(" in out

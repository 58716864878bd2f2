"""`kernel` and `predict` with kept pixels and the standard parameterisation."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl

from helpers import assert_close, normal

RELU = wl.Activation("relu")
NET = wl.Network(wl.Conv([3], bias_var=0.1), RELU, wl.Conv([1]), wl.KeepPixels(), wl.Dense())
X = normal(8, 4, 2)
KERNEL = "kernel", "net.json", "x.npy", "-o", "k.npy", "--backend", "numpy"
PREDICT = "predict", "net.json", "train.npz", "test.npz", "--backend", "numpy"


@pytest.fixture(autouse=True)
def _files(widelimit):
    Path("net.json").write_text(json.dumps(NET.to_dict()))
    np.save("x.npy", X)


@pytest.mark.parametrize(("text", "width"), [("8", 8), ("8,3", [8, 3])])
def test_the_standard_ntk_between_inputs_of_two_sizes(widelimit, text, width):
    np.save("short.npy", X[:2, :3])
    flags = "--ntk", "--parameterization", "standard", "--width", text
    status, _, error = widelimit(*KERNEL, "short.npy", *flags)
    assert (status, "32 x 6" in error) == (0, True)
    expected = wl.ntk(NET, X, X[:2, :3], parameterization="standard", width=width, backend="numpy")
    assert_close(np.load("k.npy"), expected, 1e-14)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--parameterization standard --width 8", "give --ntk"),
        ("--ntk --parameterization standard", "needs a width"),
        ("--ntk --width 8", "only the parameterization 'standard'"),
        ("--ntk --parameterization standard --width 8 --draws 2", "not the NTK"),
        ("--ntk --parameterization standard --width 1,024", "--width takes a whole number"),
    ],
)
def test_flags_that_do_not_go_together(widelimit, flags, message):
    status, _, error = widelimit(*KERNEL, *flags.split())
    assert status == 2
    assert message in error


def test_a_network_with_no_formula_is_told_the_flags_that_serve(widelimit):
    net = wl.Network(wl.Conv([3]), RELU, wl.Residual(wl.Conv([3])), RELU, wl.Flatten())
    Path("net.json").write_text(json.dumps(net.to_dict()))
    status, _, error = widelimit(*KERNEL)
    assert status == 2
    assert "--width and --draws" in error
    assert widelimit(*KERNEL, "--width", "4", "--draws", "2")[0] == 0


def test_each_pixel_is_classified(widelimit):
    labels = (X[..., 0] * X[..., 1] > 0).astype(int)
    np.savez("train.npz", x=X[:5], y=labels[:5])
    np.savez("test.npz", x=X[5:, :3], y=labels[5:, :3])
    status, output, _ = widelimit(*PREDICT, "--noise-var", "0.1", "-o", "p.csv", "--plot", "p.png")
    fitted = wl.posterior(NET, X[:5], labels[:5], noise_var=0.1, classify=True, backend="numpy")
    expected = fitted.predict(X[5:, :3]).labels
    assert status == 0
    assert f"{np.sum(expected != labels[5:, :3])} of 9 pixels wrong" in output
    rows = csv.DictReader(Path("p.csv").read_text().splitlines())
    found = {(int(row["input"]), int(row["pixel"])): int(row["predicted"]) for row in rows}
    assert found == dict(np.ndenumerate(expected))


def test_each_pixel_is_regressed_with_a_chosen_noise(widelimit):
    y = np.sin(X)
    np.savez("train.npz", x=X[:5], y=y[:5])
    np.savez("test.npz", x=X[5:], y=y[5:])
    status, output, _ = widelimit(*PREDICT, "--choose-by", "leave-one-out", "-o", "p.npz")
    noise = wl.select(NET, X[:5], y[:5], backend="numpy").noise
    expected = wl.posterior(NET, X[:5], y[:5], backend="numpy", **noise).predict(X[5:])
    assert status == 0
    assert "on 12 pixels of 3 inputs" in output
    with np.load("p.npz") as saved:
        assert_close(saved["mean"], expected.mean, 1e-10)
        assert_close(saved["variance"], expected.variance, 1e-10)

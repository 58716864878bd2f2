import csv
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.inference import forecast, tiles
from widelimit.kernels.support import hardware
from widelimit.verify import datasets
from widelimit.verify.reproductions import table_1

from helpers import assert_close, cnn, fcn, normal

NET = fcn(depth=2, bias_var=0.1)
X = normal(60, 4, 4, 1)
Y = X.reshape(60, -1)[:, :3].argmax(axis=1)


@pytest.fixture(autouse=True)
def files(widelimit):
    Path("fcn.json").write_text(json.dumps(NET.to_dict()))
    Path("cnn.json").write_text(json.dumps(cnn().to_dict()))
    np.savez("d.npz", x_train=X[:40], y_train=Y[:40], x_test=X[40:], y_test=Y[40:])


def save(name, *rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def test_classifies_and_resumes(widelimit):
    command = "predict", "cnn.json", "d.npz", "-o", "p.npz", "--plot", "p.png", "--store", "s"
    expected = wl.posterior(cnn(), X[:40], Y[:40], relative_noise=1e-6, classify=True).predict(
        X[40:]
    )
    for stored in (0, 2):
        status, out, err = widelimit(*command)
        assert status == 0
        assert f"{np.sum(expected.labels != Y[40:])} of 20 wrong" in out
        assert "Estimated time" in err
        assert f"{stored} of 2 tiles are stored" in err
        with np.load("p.npz") as written:
            assert (written["mean"] == expected.mean).all()
            assert (written["variance"] == expected.variance).all()
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_regresses_on_a_table_with_chosen_settings(widelimit):
    x = np.linspace(-2, 2, 30)
    save("t.csv", ("x", "y"), *zip(x, np.sin(x), strict=True))
    choices = "--choose-by", "evidence", "--depth", "1,2", "--noise-var", "1e-4,1"
    status, out, err = widelimit(
        "predict", "fcn.json", "t.csv", *choices, "-o", "p.csv", "--plot", "p.svg"
    )
    assert status == 0
    assert "6 inputs are held out" in err
    assert "from 4 trials" in out
    assert "noise variance 0.0001" in out
    for row in rows_of("p.csv"):
        assert float(row["true"]) == np.sin(x[int(row["input"])])
        assert abs(float(row["mean"]) - float(row["true"])) < 0.1


def test_labels_that_are_nearly_the_same(widelimit):
    Path("t.csv").write_text("x,kind\n1,caf\xe9\n2,cafe\u0301\n3,tea\n4,Tea\n", encoding="utf-8")
    status, out, err = widelimit("predict", "fcn.json", "t.csv", "t.csv")
    assert status == 0
    assert "3 classes" in out
    assert "'Tea' and 'tea' differ only in letter case" in err
    assert "last column, 'kind'" in err


def test_labels_stay_text(widelimit):
    names = ["=1+1", "007", "@x", "MAR1", "$a^{$", 'a,"b']
    save("t.csv", ("a", "b", "kind"), *((np.cos(n), np.sin(n), k) for n, k in enumerate(names)))
    assert (
        widelimit("predict", "fcn.json", "t.csv", "t.csv", "-o", "p.csv", "--plot", "p.png")[0] == 0
    )
    expected = [f"'{name}" for name in names[:5]] + names[5:]
    assert [(row["predicted"], row["true"]) for row in rows_of("p.csv")] == [
        (e, e) for e in expected
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("d.npz:x_train",), "--labels"),
        (("d.npz:x_train", "--labels", "d.npz:y_test"), "one for each input"),
        (("d.npz", "--depth", "1,2"), "--choose-by"),
        (("d.npz", "--noise-var", "0,1"), "decimal points"),
        (("d.npz", "--noise-var", "1", "--relative-noise", "1"), "give one of"),
        (("d.npz", "--width", "4"), "--draws"),
        (("d.npz", "-o", "d.npz"), "also an input"),
        (("d.npz", "-o", "p.xlsx"), "unknown file type"),
        (("d.npz", "--downsample", "small"), "sizes such as"),
        (("missing",), "cannot read"),
    ],
)
def test_bad_arguments(widelimit, arguments, message):
    status, out, err = widelimit("predict", "cnn.json", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_store_may_be_a_file_url(widelimit):
    url = Path("the tiles").absolute().as_uri()
    assert widelimit("kernel", "cnn.json", "d.npz", "-o", "k.npy", "--store", url)[0] == 0
    assert Path("the tiles/zarr.json").exists()


def test_a_long_job_is_timed_first(widelimit, monkeypatch):
    monkeypatch.setattr(forecast, "_LONG", 0)
    monkeypatch.setattr(forecast, "_seconds", lambda work: (work(), next(seconds))[1])
    # A second for each further pair. A slow trial is run twice, as it may have compiled.
    seconds = itertools.chain([5, 5, 0, 40, 3], itertools.repeat(0))
    status, _, err = widelimit("predict", "cnn.json", "d.npz")
    assert status == 0
    assert f"Estimated time {(40 * 41 // 2 + 40 * 20) // 60} minutes" in err


def test_a_monte_carlo_kernel(widelimit):
    assert (
        widelimit("kernel", "cnn.json", "d.npz", "-o", "k.npy", "--width", "4", "--draws", "9")[0]
        == 0
    )
    assert_close(
        np.load("k.npy"), wl.monte_carlo(cnn(), X[:40], width=4, draws=9, seed=0).mean, 1e-13
    )


def test_a_kernel_larger_than_memory_is_written_from_its_store(widelimit, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 128)
    np.save("x.npy", x := normal(400, 2))
    expected = wl.nngp(NET, x, store="s")
    monkeypatch.setattr(hardware, "free_memory", lambda: expected.nbytes // 2)
    assert widelimit("kernel", "fcn.json", "x.npy", "-o", "k.npy", "--store", "s")[0] == 0
    assert (np.load("k.npy") == expected).all()


def test_table_1_misses_zarr_before_it_searches(widelimit, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    status, _, err = widelimit("reproduce", "table-1", "--data", "d.npz", "--store", "s")
    assert (status, err.count("\n")) == (2, 1)
    assert "pip install '.[scale]'" in err


def test_table_1_chooses_without_the_test_set_and_resumes(widelimit, monkeypatch):
    monkeypatch.setattr(table_1, "SHORT", table_1.Grid((1, 2), (1,)))
    command = "reproduce", "table-1", "--data", "d.npz", "--dataset", "mnist", "--json", "r.json"

    def run(*options):
        status, out, err = widelimit(*command, *options)
        assert status == 0
        assert "0.88%" in out
        return json.loads(Path("r.json").read_text())["results"]["CNN-GP"], err

    first, _ = run("--store", "s")
    net, standard = wl.Network.from_dict(first["model"]), datasets.standardise(X)
    noise = {"relative_noise": first["relative_noise"], "dtype": "float32"}
    labels = (
        wl.posterior(net, standard[:36], Y[:36], classify=True, **noise)
        .predict(standard[40:])
        .labels
    )
    assert first["wrong"] == np.sum(labels != Y[40:])
    again, err = run("--store", "s")
    assert "choosing" not in err
    assert again["wrong"] == first["wrong"]
    np.savez("d.npz", x_train=X[:40], y_train=Y[:40], x_test=-X[40:], y_test=Y[:20])
    assert run()[0]["search"] == first["search"]


def test_predicts_with_the_ntk(widelimit):
    status, out, _ = widelimit("predict", "cnn.json", "d.npz", "--ntk", "-o", "p.npz")
    fitted = wl.posterior(cnn(), X[:40], Y[:40], kernel="ntk", relative_noise=1e-6, classify=True)
    assert (status, out.splitlines()[0]) == (0, repr(fitted))
    with np.load("p.npz") as written:
        assert_close(written["variance"], fitted.predict(X[40:]).variance, 1e-12)


def test_predicts_training_at_several_times(widelimit):
    command = "predict", "cnn.json", "d.npz", "--time", "3,0,inf", "--learning-rate", "2"
    training = wl.gradient_descent(cnn(), X[:40], Y[:40], 2, classify=True)
    expected = training.predict(X[40:], time=[3, 0, np.inf])
    status, out, _ = widelimit(*command, "-o", "p.npz", "--plot", "p.png")
    assert status == 0
    assert f"steps are stable up to {training.max_learning_rate:.4g}" in out
    first = out.splitlines()[1]
    assert first.startswith(f"Time 3: expected training loss {training.training_loss(3):.4g}. ")
    assert first.endswith(f"{np.sum(expected.labels[0] != Y[40:])} of 20 wrong")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    with np.load("p.npz") as written:
        assert written["time"].tolist() == [3, 0, np.inf]
        assert_close(written["mean"], expected.mean, 1e-12)
        assert_close(written["variance"], expected.variance, 1e-12)

    assert widelimit(*command, "-o", "p.csv")[0] == 0
    rows = rows_of("p.csv")
    assert [row["time"] for row in rows[::20]] == ["3.0", "0.0", "inf"]
    assert_close(
        np.array([float(row["mean_2"]) for row in rows]), expected.mean[..., 2].ravel(), 1e-12
    )


@pytest.mark.parametrize("labelled", [True, False])
def test_trains_a_regression_with_a_chosen_noise(widelimit, labelled):
    x = np.linspace(-2, 2, 30)[:, None]
    np.savez("r.npz", x=x, y=np.sin(x[:, 0]))
    np.savez("new.npz", x=x / 2, **({"y": np.sin(x[:, 0] / 2)} if labelled else {}))
    options = "--time", "50", "--choose-by", "evidence", "--plot", "p.svg"
    status, out, _ = widelimit("predict", "fcn.json", "r.npz", "new.npz", *options)
    best = wl.select(NET, x, np.sin(x[:, 0]), by="evidence", kernel="ntk")
    mean = wl.gradient_descent(NET, x, np.sin(x[:, 0]), **best.noise).predict(x / 2, 50).mean
    error = np.sqrt(np.mean((mean - np.sin(x[:, 0] / 2)) ** 2))
    assert status == 0
    assert out.endswith(f"{error:.6g} on 30 inputs\n" if labelled else "no error to report\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--learning-rate 2", "give --time"),
        ("--time 1 --learning-rate 0", "learning_rate must be"),
        ("--time 1 --solver cholesky", "leave it out"),
        ("--time -1", "0 or more"),
        ("--time nan", "0 or more"),
        ("--time 1,000", "with commas between"),
        ("--time 0,5", "decimal points"),
        ("--time forever", "--time takes numbers"),
    ],
)
def test_bad_training_options(widelimit, options, message):
    status, _, err = widelimit("predict", "cnn.json", "d.npz", *options.split())
    assert status == 2
    assert message in err


@pytest.mark.parametrize("choice", [(), ("--choose-by", "evidence"), ("--tune",)])
def test_inducing_points_say_what_they_miss(widelimit, choice):
    command = "predict", "cnn.json", "d.npz", "--inducing", "12", "--noise-var", "0.1"
    status, out, err = widelimit(*command, *choice, "-o", "p.npz", "--store", "s")
    assert status == 0, err
    assert "Estimated time" in err
    assert "Approximate GP posterior of 3 classes on 40 inputs" in out
    assert "12 inducing points miss" in out
    if choice != ("--tune",):
        found = wl.posterior(cnn(), X[:40], Y[:40], noise_var=0.1, classify=True, inducing=12)
        with np.load("p.npz") as written:
            assert_close(written["mean"], found.predict(X[40:]).mean, 1e-10)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("0",), "inducing must be"),
        (("5", "--time", "1"), "--inducing is for a posterior"),
        (("5", "--solver", "conjugate-gradients"), "leave out solver"),
    ],
)
def test_inducing_points_are_refused_with_the_cause(widelimit, flags, message):
    status, _, err = widelimit("predict", "fcn.json", "d.npz", "--inducing", *flags)
    assert status == 2
    assert message in err

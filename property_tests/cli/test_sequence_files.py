"""Sequences of different lengths, from an .npz."""

import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.cli.data.options import DataOptions

from helpers import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"
RNN = str(EXAMPLES / "rnn.toml")
LENGTHS = np.array([3, 1, 4, 2, 4, 3, 1, 2, 2, 3, 4, 1])  # arr_10 sorts before arr_2
JOINED = np.random.default_rng(0).normal(size=(LENGTHS.sum(), 2))
SEQUENCES = np.split(JOINED, np.cumsum(LENGTHS)[:-1])
LABELS = np.arange(12) % 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def padded(value=0.0, steps=5, at_start=False):
    x = np.full((len(SEQUENCES), steps, 2), value)
    for row, sequence in zip(x, SEQUENCES, strict=True):
        row[slice(-len(sequence), None) if at_start else slice(len(sequence))] = sequence
    return x


def load(name="d.npz", split="train", **options):
    reader = DataOptions(**options)
    data = reader.read(Path(name), split)
    return reader.prepared(data, reader.chosen(data, Path(name)), None, Path(name))


def assert_are(found, expected):
    assert [one.tolist() for one in found] == [one.tolist() for one in expected]


def numbered(stem, sequences, first=0):
    return {f"{stem}{number}": one for number, one in enumerate(sequences, first)}


LAYOUTS = {
    "one by one": numbered("arr_", SEQUENCES),
    "named, from 1": dict(reversed(numbered("seq", SEQUENCES, 1).items())),
    "channels first": numbered("arr_", [one.T for one in SEQUENCES]),
    "end to end": {"x": JOINED, "lengths": LENGTHS},
    "padded": {"X": padded(), "seq_lens": LENGTHS[:, None].astype(float), "max_len": 5},
    "padded with NaN": {"x": padded(np.nan), "lengths": LENGTHS},
    "padded at the start": {"x": padded(-1.0, at_start=True), "lengths": LENGTHS},
    "steps first": {"x": padded().swapaxes(0, 1), "lengths": LENGTHS},
    "steps first, as many as inputs": {"x": padded(steps=12).swapaxes(0, 1), "lengths": LENGTHS},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_sequences(layout):
    np.savez("d.npz", y=LABELS, **LAYOUTS[layout])
    assert_are(load().x, SEQUENCES)
    assert np.array_equal(load().y, LABELS)


def test_sequences_of_numbers_get_a_channel():
    for arrays in (
        numbered("arr_", [one[:, 0] for one in SEQUENCES]),
        {"x": JOINED[:, 0], "lengths": LENGTHS},
        {"x": padded()[..., 0], "lengths": LENGTHS},
    ):
        np.savez("d.npz", y=LABELS, **arrays)
        assert_are(load().x, [one[:, :1] for one in SEQUENCES])


def test_each_split_has_its_own_lengths():
    first = {"x_train": padded()[:8], "lengths_train": LENGTHS[:8]}
    np.savez("d.npz", x_test=padded()[8:], test_lengths=LENGTHS[8:], **first)
    assert_are(load().x, SEQUENCES[:8])
    assert_are(load(split="test").x, SEQUENCES[8:])
    assert_are(load("d.npz:x_test").x, SEQUENCES[8:])
    np.savez("d.npz", **first, **numbered("x_test_", SEQUENCES[8:]))
    assert_are(load(split="test").x, SEQUENCES[8:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": padded(), "mask": padded()[..., 0] != 0}, "d.npz:mask is not used"),
        ({"x_train": padded(), "lengths": LENGTHS}, "length as lengths_train"),
        ({"x": padded(), "lengths": np.ones(12)}, "do not look like padding"),
    ],
)
def test_doubtful_padding_gets_a_warning(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.warns(UserWarning, match=message):
        load()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array(SEQUENCES, object)}, r'np.savez\("data.npz", \*sequences'),
        ({"x": JOINED[1:], "lengths": LENGTHS}, r"sum to 30 .* shape \(29, 2\)"),
        ({"x": padded()[:, :3], "lengths": LENGTHS}, "go up to 4"),
        ({"x": padded(), "lengths": LENGTHS - 1}, r"lengths\[1\] is 0"),
        ({"x": padded(), "lengths": LENGTHS * 1.5}, r"lengths\[0\] is 4.5"),
        ({"x": padded(), "lengths": padded()}, "one whole number for each sequence"),
        ({"x": JOINED, "lengths": LENGTHS, "y": np.arange(30)}, "one for each input"),
        ({"arr_0": JOINED, "arr_1": JOINED[:, 0]}, "save inputs and labels as x and y"),
        ({"arr_0": JOINED, "arr_1": np.ones((3, 5))}, "but not in their channels"),
        ({"arr_0": JOINED, "arr_1": np.ones((0, 2))}, r"d.npz\[1\] is empty"),
        ({"arr_0": JOINED, "arr_1": np.full((1, 2), np.nan)}, r"d.npz\[1\]\[0, 0\] is NaN"),
    ],
)
def test_wrong_archives(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(wl.InputError, match=message):
        load()


def test_an_object_array_in_an_npy_gets_the_same_advice():
    np.save("x.npy", np.array(SEQUENCES, object))
    with pytest.raises(wl.InputError, match=r"np\.savez"):
        load("x.npy")


def test_the_options_act_on_each_sequence():
    np.savez("d.npz", x=padded(), lengths=LENGTHS, y=LABELS)
    expected = [(one - one.mean()) / one.std() for one in SEQUENCES[:3]]
    found = load(count=3, standardise=True).x
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected))
    middles = [(one[(len(one) - 1) // 2] + one[len(one) // 2]) / 2 for one in SEQUENCES]
    np.testing.assert_allclose(load(downsample="1").x[:, 0], middles)
    balanced = load(balanced=True, count=4)
    assert sorted(balanced.y) == [0, 0, 1, 1]
    assert_are(balanced.x, [SEQUENCES[row] for row in balanced.rows])
    with pytest.raises(wl.InputError, match="--shape gives every input one shape"):
        load(shape="2x2")


@pytest.mark.parametrize("name", ["rnn", "transformer"])
def test_the_kernel_command(widelimit, name):
    model = str(EXAMPLES / f"{name}.toml")
    np.savez("d.npz", *SEQUENCES[:3])
    status, _, err = widelimit(
        "kernel", model, "d.npz", "--ntk", "-o", "k.npy", "--backend", "numpy"
    )
    assert status == 0, err
    expected = wl.ntk(wl.load_model(model), SEQUENCES[:3], backend="numpy")
    assert_close(np.load("k.npy"), expected, 1e-12)


def test_predict_holds_out_whole_sequences(widelimit):
    np.savez("d.npz", *SEQUENCES, y=LABELS + 0.5)
    options = ["--noise-var", "0.1", "--backend", "numpy", "--plot", "p.png"]
    status, _, err = widelimit("predict", RNN, "d.npz", "-o", "p.npz", *options)
    assert status == 0, err
    held = np.load("p.npz")["input"]
    known = np.setdiff1d(range(12), held)
    kernel = wl.nngp(wl.load_model(RNN), SEQUENCES, backend="numpy")
    noisy = kernel[np.ix_(known, known)] + 0.1 * np.eye(10)
    expected = kernel[np.ix_(held, known)] @ np.linalg.solve(noisy, LABELS[known] + 0.5)
    np.testing.assert_allclose(np.load("p.npz")["mean"], expected, atol=1e-9)


def test_predict_refuses_a_model_with_an_output_at_each_step(widelimit):
    np.savez("d.npz", *SEQUENCES, y=LABELS)
    net = wl.Network(wl.Recurrent("erf"), wl.KeepPixels(), wl.Dense())
    Path("tagger.json").write_text(json.dumps(net.to_dict()))
    status, _, err = widelimit("predict", "tagger.json", "d.npz")
    assert status == 2
    assert "needs a label for each node or step" in err

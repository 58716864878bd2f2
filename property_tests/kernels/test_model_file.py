import re

import pytest

import widelimit as wl

TOML = """\
format = 1
[[layers]]
type = "conv"
filter = [3, 3]
weight_var = 2
[[layers]]
type = "relu"
[[layers]]
type = "flatten"
"""
NET = wl.Network(wl.Conv((3, 3), weight_var=2), wl.Activation("relu"), wl.Flatten())
JSON = '{"layers": [{"type": "conv", "filter": [3.0, 3], "weight_var": 2}, {"type": "relu"}, {"type": "flatten"}]}'  # noqa: E501


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.toml", TOML.encode()),
        ("M.TOML", TOML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("m.toml", TOML.replace("relu", "ReLU").replace("type", "Type").encode()),
        ("m.json", JSON.encode("utf-8-sig")),
        ("m.json", JSON.encode("utf-16")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert wl.load_model(tmp_path / name) == NET


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.toml", b"[[layers]\n", "not valid TOML"),
        ("m.toml", TOML.encode("utf-16"), "save it as UTF-8"),
        ("m.toml", b"", "'layers' is missing"),
        ("m.toml", b"[layers]\ntype = 'dense'", "[[layers]]"),
        ("m.toml", b"format = 2\nnew = 1", "format is 2"),
        ("m.json", b"[]", "must be a table"),
        ("m.json", b'{"layers": [], "layers": []}', "given twice"),
        pytest.param("m.json", b"[" * 100_000, "nested too deeply", id="nested"),
        pytest.param("m.json", b" " * 2**24 + b"{}", "16 MiB", id="large"),
        ("m.yaml", b"", "must end in .toml or .json"),
    ],
)
def test_malformed_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wl.InputError, match=f"{name}: .*{re.escape(message)}"):
        wl.load_model(tmp_path / name)


DENSE, RELU, FLATTEN = ({"type": name} for name in ("dense", "relu", "flatten"))
CONV = {"type": "conv", "filter": [3]}


def repeat(times, *layers):
    return {"type": "repeat", "times": times, "layers": list(layers)}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "no layers"),
        ([{"type": "dens"}], "Did you mean 'dense'"),
        ([DENSE | {"weight_std": 1}], "Did you mean 'weight_var'"),
        ([DENSE | {"bias_var": -1}], "layer 1 (dense): bias_var is a variance"),
        ([DENSE | {"weight_var": float("nan")}], "weight_var is a variance"),
        ([DENSE | {"weight_var": "2"}], "weight_var is a variance"),
        ([{"type": "conv"}], "'filter' is missing"),
        ([CONV | {"filter": [0]}], "filter must be a whole number"),
        ([CONV | {"stride": [1, 1]}], "stride [1, 1]"),
        ([CONV | {"padding": "zero"}], "unknown padding"),
        ([CONV | {"filter_var": [1, 1, 1]}], "must sum to 1"),
        ([CONV], "Add a readout"),
        ([CONV, CONV | {"filter": [3, 3]}, FLATTEN], "has 2 pixel axes"),
        ([CONV, FLATTEN, CONV], "has removed them"),
        ([RELU], "follows the input"),
        ([DENSE, RELU, RELU], "layer 3 (relu) needs Gaussian input"),
        ([DENSE, repeat(2, RELU)], "layer 2.1 (relu, pass 2)"),
        ([DENSE, {"type": "softmax"}], "no Gaussian limit"),
        ([DENSE, {"type": "residual", "layers": [{"type": "identity"}]}], "correlated"),  # z + z
        ([DENSE, RELU, {"type": "residual", "layers": [DENSE, RELU]}], "correlated"),
        ([{"type": "residual", "layers": [DENSE]}], "adds the input itself"),
        ([DENSE, {"type": "residual", "layers": [FLATTEN, DENSE]}], "readout inside a branch"),
        ([DENSE, {"type": "residual", "layers": [DENSE], "shortcut": [{}]}], "layer 2.shortcut.1"),
        ([DENSE, RELU, {"type": "layer_norm"}], "needs units of mean 0"),
        ([DENSE, {"type": "dropout", "rate": 1}], "probability of dropping"),
        ([DENSE, {"type": "dropout", "rate": 0.1}, RELU], "needs Gaussian input"),
        ([{"type": "dropout", "rate": 0.1}], "acts on the input"),
        ([DENSE, RELU | {"slope": 0.1}], "unknown key 'slope'"),
        ([DENSE, {"type": "activation"}], "'expr' is missing"),
        ([DENSE, {"type": "activation", "expr": "1/x"}], "layer 2 (activation): the activation"),
        ([repeat(10_000, repeat(10_000, DENSE))], "the limit is 20,000"),
    ],
)
def test_impossible_layers(layers, message):
    with pytest.raises(wl.InputError, match=re.escape(message)):
        wl.Network.from_dict({"layers": layers})

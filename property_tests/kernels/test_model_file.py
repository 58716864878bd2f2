import dataclasses
import json
import pickle
import re
import tomllib
from pathlib import Path

import numpy as np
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
        ("m.toml", "\r\nformat =\xa01".encode(), r"where it has '\xa01'"),
        ("m.toml", b"layers = [{type = 'dense', trainable = False}]", "in lower case"),
        ("m.toml", b"layers = [{type = 'dense',\r\nbias_var = 1}]", "stay on one line"),
        ("m.toml", b"format = '1'", "format is the text '1'"),
        ("m.json", b"// my model\n{}", "where it has '// my model"),
        ("m.json", b"[]", "must be a table"),
        ("m.json", b'{"layers": [], "layers": []}', "given twice"),
        pytest.param("m.json", b"[" * 100_000, "nested too deeply", id="nested"),
        pytest.param("m.json", b" " * 2**24 + b"{}", "16 MiB", id="large"),
        pytest.param("m.json", b'{"format": %s}' % (b"9" * 5000), "1,000 characters", id="digits"),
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
        ([{"type": "layer_norm"}], "needs units of mean 0"),
        ([DENSE, repeat(2, {"type": "exp"})], "layer 2.1 (exp, pass 2), after layer 2.1"),
        ([DENSE, {"type": "softmax"}], "no Gaussian limit"),
        ([{"type": "residual", "layers": [DENSE]}], "adds the input itself"),
        ([DENSE, {"type": "residual", "layers": [FLATTEN, DENSE]}], "readout inside a branch"),
        ([DENSE, {"type": "residual", "layers": [DENSE], "shortcut": [{}]}], "layer 2.shortcut.1"),
        ([DENSE, {"type": "dropout", "rate": 1}], "probability of dropping"),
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


PARTS = 10**5
COSTLY_TOML = {
    "dotted key": ("a" + ".a" * PARTS + "=1", "33 parts"),
    "no value": ("a" + ".a" * PARTS, "33 parts"),
    "quoted parts": ("a" + """ . "#=" .\t'"' """ * PARTS + "=1", "33 parts"),
    "digits": ("1" + ".1" * PARTS + "=1", "33 parts"),
    "header": ("[[a" + ".a" * PARTS + "]]", "33 parts"),
    "inline table": ("b = {a" + ".a" * PARTS + "=1}", "33 parts"),
    "after strings": (
        'b = """\\""" # """""\n' + "c = '''\\'''\na" + ".a" * PARTS + "=1",
        "33 parts",
    ),
    "many keys": (("[[b]]\na" + ".a" * 30 + "=1\n") * 10_000, "300,000 keys"),
    "many tables": ("".join(f"[{n}.1.1]\r\n" for n in range(PARTS + 1)), "300,000 keys"),
    "long number": ("format = " + "1" * PARTS, "1,000 characters"),
    "hexadecimal": ("format = 0x" + "f" * PARTS, "1,000 characters"),
}


@pytest.mark.parametrize("kind", COSTLY_TOML)
def test_costly_toml_is_refused_before_it_is_parsed(tmp_path, monkeypatch, kind):
    text, message = COSTLY_TOML[kind]
    (tmp_path / "m.toml").write_bytes(text.encode())
    monkeypatch.setattr(tomllib, "loads", lambda _: pytest.fail("it was parsed"))
    with pytest.raises(wl.InputError, match=message):
        wl.load_model(tmp_path / "m.toml")


def test_dots_in_comments_strings_and_numbers_are_no_keys(tmp_path):
    (tmp_path / "m.toml").write_text(f"""# it's {"a." * 50} {"_" * 2000}
layers = [
  {{type = "project", weights = {[0.5] * 50}}}, {{type = "dense"}},
  {{type = "activation", expr = "{"-".join(["0.5"] * 40)}+x"}},
]""")
    assert wl.load_model(tmp_path / "m.toml").layers[0] == wl.Project([0.5] * 50)


def test_the_deepest_nesting_reads_from_toml(tmp_path):
    headers = ["[[" + ".".join(["layers"] * depth) + "]]\n" for depth in range(1, 18)]
    (tmp_path / "m.toml").write_text(
        'type = "repeat"\ntimes = 1\n'.join(headers) + 'type = "dense"'
    )
    assert repr(wl.load_model(tmp_path / "m.toml")).count("Repeat") == 16


def test_reading_stops_at_the_limit_on_layers():
    layers = [repeat(15_000, DENSE), repeat(15_000, DENSE), {"type": "never read"}]
    with pytest.raises(wl.InputError, match="the limit is 20,000"):
        wl.Network.from_dict({"layers": layers})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (["a" * 10**6] + [1] * 10**5, "finite numbers"),
        (np.broadcast_to(1.0, (10**6, 10**6)), "the limit is 16,777,216"),
    ],
)
def test_weights_that_would_take_terabytes(weights, message):
    with pytest.raises(wl.InputError, match=message):
        wl.Project(weights)


LINEAR = wl.Network(wl.Dense(), wl.Dense())


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "call",
    [
        lambda n: wl.Repeat(n, wl.Dense()),
        lambda n: wl.Dense(n),
        lambda n: wl.Dense(weight_var=n),
        lambda n: wl.Conv([n]),
        lambda n: wl.Conv([3], stride=n),
        lambda n: wl.Conv([3], padding=n),
        lambda n: wl.Local([1], filter_var=[n]),
        lambda n: wl.AvgPool([2], stride=[n, n]),
        lambda n: wl.Pixel([n]),
        lambda n: wl.Dropout(n),
        lambda n: wl.Activation(n),
        lambda n: wl.Activation("leaky_relu", slope=n),
        lambda n: wl.Network(n),
        lambda n: wl.Network.from_dict({"format": n}),
        lambda n: wl.Network.from_dict({"layers": [{"type": n, n: 1}]}),
        lambda n: wl.sample(LINEAR, [[1]], width=n, draws=1, seed=0),
        lambda n: wl.monte_carlo(LINEAR, [[1]], width=1, draws=n, seed=0),
        lambda n: wl.RandomNetworks(LINEAR, width=1, draws=1, seed=n),
        lambda n: wl.check_kernel(LINEAR, [[1]], [[1]], seed=0, tolerance=n),
        lambda n: wl.nngp(LINEAR, [[1]], threads=n),
    ],
)
def test_a_huge_integer_is_refused_and_shown(call, sign):
    with pytest.raises(wl.InputError, match=r"about -?1e5000"):
        call(sign * 10**5000)


def test_a_hash_is_still_a_seed():
    assert wl.RandomNetworks(LINEAR, width=1, draws=1, seed=2**512).seed == 2**512


@pytest.mark.parametrize(
    "call",
    [
        lambda: wl.Dense(512),
        lambda: wl.Dense(784, 512),
        lambda: wl.Dense(512, activation="relu"),
        lambda: wl.Dense(width=512),
        lambda: wl.Dense(units=512, weight_var=2),
        lambda: wl.Conv(64, (3, 3)),
        lambda: wl.Conv((3, 3), 64),
        lambda: wl.Conv(np.int64(64), filter=(3, 3)),
        lambda: wl.Conv(3, 64, kernel_size=3),
        lambda: wl.Conv((3, 3), out_channels=64),
        lambda: wl.Local(64, (3, 3)),
        lambda: wl.Local(filters=64, kernel_size=3),
        lambda: wl.Network.from_dict({"layers": [DENSE | {"Units": 512}]}),
    ],
)
def test_a_width_on_a_layer_is_told_where_widths_go(call):
    with pytest.raises(wl.InputError, match=r"no width.*width= in sample, monte_carlo"):
        call()


def test_layers_are_still_plain_data():
    conv = dataclasses.replace(wl.Conv(filter=np.array([3])), stride=2)
    assert pickle.loads(pickle.dumps(conv)) == wl.Conv([3], stride=2)


def skip(*layers):
    return {"type": "residual", "layers": list(layers)}


def join(kind, *branches, **keys):
    return {"type": kind, "branches": list(branches), **keys}


def network(*layers):
    return wl.Network.from_dict({"layers": list(layers)})


BRANCHING = wl.Network(
    wl.Conv([3], trainable=False),
    wl.Concat(
        [],
        [
            wl.AvgPool([2], padding="same", normalize_edges=True),
            wl.ConvTranspose([2], stride=2),
        ],
        shares=[1, 2],
    ),
    wl.Sum([wl.Scale(-0.5)], [wl.SumPool([2]), wl.Resize([4], method="linear")]),
    wl.Product([wl.Dense()], [wl.Dense(), wl.LayerNorm(over="all")]),
    wl.KeepPixels(),
)


def test_branches_read_from_lists_and_from_headers():
    assert wl.load_model(Path(__file__).with_name("branching.toml")) == BRANCHING


def test_branches_are_written_as_lists(tmp_path):
    model = BRANCHING.to_dict()
    assert model["layers"][1]["branches"][0] == []
    (tmp_path / "m.json").write_text(json.dumps(model))
    assert wl.load_model(tmp_path / "m.json") == BRANCHING


def test_a_key_that_a_released_layer_gained_is_not_written_at_its_default():
    """Stores are keyed by a hash of the model file."""
    pool = {"type": "avg_pool", "window": [2], "normalize_edges": False}
    norm = {"type": "layer_norm", "over": "channels"}
    written = json.dumps(network(DENSE | {"trainable": True}, pool, norm, FLATTEN).to_dict())
    assert not re.search("trainable|normalize_edges|over", written)


RESIZE = {"type": "resize", "shape": [4]}
TWO = [], [DENSE]
WIDENED = [join("concat", *TWO)]
HUGE = [repeat(15_000, DENSE)]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "sum"}, "layer 2 (sum): the key 'branches' is missing"),
        (join("sum", [DENSE]), "two branches or more"),
        ({"type": "sum", "branches": {"skip": []}}, "must be a list of lists"),
        (join("sum", RELU, DENSE), "layer 2 (sum), branch 1: it is a layer"),
        (join("sum", [DENSE], "identity"), "branch 2: a branch must be a list of layers, or []"),
        (join("sum", [], {"layer": [DENSE]}), "branch 2: unknown key 'layer'"),
        (join("sum", [], {"layers": DENSE}), "branch 2: 'layers' must be a list of tables"),
        (join("sum", [], [DENSE, {"type": "rleu"}]), "layer 2.branch2.2: unknown type"),
        (skip(DENSE) | {"shortcut": DENSE}, "layer 2 (residual): 'shortcut' must be a list"),
        (join("sum", [], WIDENED), "branch 2 and branch 1 are as 2 to 1, and must be equal"),
        (join("concat", [], [RELU], shares=[1, 2]), "must be as its shares ask"),
        (join("product", [], [FLATTEN]), "layer 2.branch2.1 (flatten) is a readout inside"),
        (join("concat", *TWO, shares=[1]), "a number for each of the 2 branches"),
        (join("concat", *TWO, shares=[1, 0]), "each of shares must be a number from 1e-06"),
        (join("concat", *TWO, shares=["1/3", "2/3"]), "got the text '1/3'"),
        (join("sum", *TWO, shares=[1, 2]), "unknown key 'shares'"),
        (DENSE | {"trainable": "true"}, "true or false, without quotes"),
        (DENSE | {"trainable": 0}, "true or false"),
        (RELU | {"trainable": False}, "unknown key 'trainable'"),
        (DENSE | {"parameterization": "standard"}, "an argument of ntk"),
        ({"type": "layer_norm", "over": "pixels"}, "Choose from: channels, all"),
        ({"type": "scale", "factor": "0.5"}, "got the text '0.5'"),
        ({"type": "avg_pool", "window": [2], "normalize_edges": "false"}, "without quotes"),
        (RESIZE | {"method": "bilinear"}, "Did you mean 'linear'"),
        (RESIZE | {"method": "bicubic"}, "Choose from: nearest, linear"),
        (RESIZE | {"shape": [2**12, 2**13]}, "the limit is 16,777,216"),
        ({"type": "resize", "scale_factor": 2}, "the 'shape' of its result"),
        ({"type": "Upsample"}, "Did you mean 'resize'"),
        ({"type": "deconv"}, "Did you mean 'conv_transpose'"),
        ({"type": "BatchNorm2d"}, "Did you mean 'batch_norm'"),
        (CONV | {"type": "conv_transpose", "output_padding": 1}, "leave out 'output_padding'"),
        (CONV | {"type": "conv_transpose", "filters": 64}, "no width"),
        (join("sum", HUGE, HUGE, "never read"), "the limit is 20,000"),
        (join("sum", *[[]] * 20_001, "never read"), "the limit is 20,000"),
    ],
)
def test_slips_in_branches_and_their_kin(layer, message):
    with pytest.raises(wl.InputError, match=re.escape(message)):
        network(DENSE, layer)


def nested_sums(depth):
    """As TOML's headers, which grow by two parts for each level."""
    text, header = '[[layers]]\ntype = "dense"\n', "layers"
    for _ in range(depth):
        text += f'[[{header}]]\ntype = "sum"\n' + f"[[{header}.branches]]\n" * 2
        header += ".branches.layers"
    return text + f'[[{header}]]\ntype = "dense"'


def test_the_deepest_branches_read_from_toml(tmp_path):
    (tmp_path / "m.toml").write_text(nested_sums(16))
    assert repr(wl.load_model(tmp_path / "m.toml")).count("Sum") == 16
    with pytest.raises(wl.InputError, match=r"nesting .* the limit is 16"):
        wl.Network.from_dict(tomllib.loads(nested_sums(17)))


INPUTS = np.array([[1.0, 2.0], [-1.0, 0.5]])


@pytest.mark.parametrize(
    ("layers", "label"),
    [
        ([skip(DENSE, RELU), RELU], "layer 3 (relu)"),
        ([RELU, skip(DENSE, RELU, DENSE), RELU], "layer 4 (relu)"),
        ([skip(DENSE, RELU), skip(RELU, DENSE)], "layer 3.1 (relu)"),
        ([join("product", [DENSE], [DENSE]), RELU], "layer 3 (relu)"),
    ],
)
def test_a_limit_with_no_formula_is_valid_and_left_to_monte_carlo(layers, label):
    net = network(DENSE, *layers, DENSE)
    with pytest.raises(wl.InputError, match=re.escape(label) + ".*monte_carlo"):
        wl.nngp(net, INPUTS, backend="numpy")
    estimate = wl.monte_carlo(net, INPUTS, width=16, draws=4, seed=0)
    assert (np.diag(estimate.mean) > 0).all()


@pytest.mark.parametrize(
    ("layers", "same"),
    [
        ([RELU, RELU], [RELU]),
        ([skip({"type": "identity"})], [{"type": "scale", "factor": 2}]),
        ([join("sum", [], [])], [{"type": "scale", "factor": 2}]),
    ],
)
def test_activations_in_a_row_and_correlated_branches_have_a_kernel(layers, same):
    kernel = wl.nngp(network(DENSE, *layers, DENSE), INPUTS, backend="numpy")
    expected = wl.nngp(network(DENSE, *same, DENSE), INPUTS, backend="numpy")
    np.testing.assert_allclose(kernel, expected, rtol=1e-9)

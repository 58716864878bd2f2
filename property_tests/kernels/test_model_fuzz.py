"""Whatever the model reader is given, it returns a network that round-trips, or an InputError."""

import contextlib
import copy
import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from released.record import HERE

import widelimit as wl

FILES = [HERE / name for name in ("every_layer.toml", "every_layer.json", "pixel.json")]
FILES += [HERE / "max_pool.json", HERE.parents[1] / "examples/resnet.toml"]
FILES += [HERE.parents[1] / f"examples/{name}.toml" for name in ("transformer", "rnn", "gnn")]
FILES += [Path(__file__).with_name(name) for name in ("parameters.toml", "branching.toml")]
MODELS = [wl.load_model(path).to_dict() for path in FILES]
MODELS += [tomllib.loads(FILES[-1].read_text("utf-8"))]  # with a branch as a table


def places(value):
    """Every (container, key) in a parsed file."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


FOUND = [(key, inside[key]) for model in MODELS for inside, key in places(model)]
WORDS = sorted({word for pair in FOUND for word in pair if isinstance(word, str)})
EDGES = [0, -1, 2**24, 2**63, 10**400, 1e308, 5e-324, -0.0, 20_000, "", "x", "softmax", "width"]

words = st.sampled_from(WORDS)
keys = words | words.map(str.upper) | st.text(max_size=4)
scalars = (
    st.sampled_from(EDGES)
    | st.integers(0, 4)
    | st.integers()
    | st.floats()
    | st.booleans()
    | st.none()
    | st.dates()
    | keys
)
values = st.recursive(
    scalars | st.sampled_from([value for _, value in FOUND]).map(copy.deepcopy),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=8,
)
fragments = st.sampled_from([*"[]{}\"'#=.,\\\n\r\0-e", '"""', "'''", "\\u", "1e999", "0x", "nan"])


@st.composite
def edited_models(draw):
    model = copy.deepcopy(draw(st.sampled_from(MODELS)))
    for _ in range(draw(st.integers(1, 3))):
        inside, key = draw(st.sampled_from([*places(model)] or [(model, "layers")]))
        edit = draw(st.sampled_from(["replace", "replace", "add", "remove"]))
        if edit == "replace" or not inside:
            inside[key] = draw(values)
        elif edit == "remove":
            del inside[key]
        elif isinstance(inside, dict):
            inside[draw(keys)] = draw(values)
        else:
            inside.insert(key, draw(values))
    return model


def as_toml(value):
    if isinstance(value, dict):
        pairs = (f"{as_toml(key)} = {as_toml(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return "[]" if value is None else str(value)


def outcome(read, source):
    """The network, or None for a refusal."""
    try:
        net = read(source)
    except wl.InputError as error:
        message = str(error)
    else:
        written = json.dumps(net.to_dict(), allow_nan=False)
        again = wl.Network.from_dict(json.loads(written))
        assert (again, hash(again), json.dumps(again.to_dict())) == (net, hash(net), written)
        return net
    assert message.isprintable()
    return None


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def load(suffix, content):
        (folder / f"m{suffix}").write_bytes(content)
        return outcome(wl.load_model, folder / f"m{suffix}")

    return load


@given(
    st.sampled_from([".toml", ".json"]),
    st.binary() | st.lists(fragments | keys | st.text()).map("".join).map(str.encode),
)
def test_any_text(loaded, suffix, content):
    loaded(suffix, content)


@given(st.sampled_from(FILES), st.data())
def test_a_file_with_slips(loaded, path, data):
    content = bytearray(path.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        removed = data.draw(st.integers(0, 8))
        added = st.binary(max_size=2) | (fragments | words).map(str.encode)
        content[start : start + removed] = data.draw(added)
    net = loaded(path.suffix, bytes(content))
    if path.suffix == ".toml":  # the scan that comes before parsing refuses no model
        with contextlib.suppress(tomllib.TOMLDecodeError, UnicodeDecodeError):
            assert net == outcome(wl.Network.from_dict, tomllib.loads(content.decode("utf-8-sig")))


@given(edited_models() | st.dictionaries(keys, values, max_size=3))
def test_any_values_read_alike_from_python_json_and_toml(loaded, model):
    net = outcome(wl.Network.from_dict, model)
    assert loaded(".json", json.dumps(model, default=lambda date: {"date": 1}).encode()) == net
    lines = [f"{as_toml(key)} = {as_toml(value)}" for key, value in model.items()]
    from_toml = loaded(".toml", "\n".join(lines).encode())
    if all(inside[key] is not None for inside, key in places(model)):  # TOML has no null
        assert from_toml == net

"""Programs written for the last release keep working, and what it stored opens whole."""

import json
import shutil
from pathlib import Path

import interface
import numpy as np
import pytest
from released import record

import widelimit as wl
from widelimit.cli.reproduce.steps import Steps
from widelimit.kernels.exact import Exact
from widelimit.verify.reproductions import mmd

from helpers import assert_close


def released(name):
    return json.loads((record.HERE / name).read_text())


def paths(value, path=""):
    """Where a JSON value holds numbers, text and so on, with the items of a list taken as one."""
    if isinstance(value, dict):
        return {found for key in value for found in paths(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in paths(item, f"{path}[]")}
    if value is None:
        return {path}
    return {path, f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


@pytest.fixture
def stores(tmp_path):
    shutil.unpack_archive(record.HERE / "stores.zip", tmp_path / "stores")
    return tmp_path / "stores"


@pytest.mark.parametrize("module", [f"widelimit{module}" for module in interface.MODULES])
def test_signatures(module):
    if module == "widelimit.torch":
        pytest.importorskip("torch")
    assert interface.breaks(released(f"interface/{module}.json"), interface.of_module(module)) == []


def test_flags():
    assert interface.breaks(released("interface/commands.json"), interface.of_commands()) == []


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, new=0, *more, c=2, other=0, **keys: 0, []),
        (lambda a, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, b=1, *, renamed=2: 0, ["c is gone"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, b=1, *, c=3: 0, ["the default of c was 2"]),
        (lambda a, b, *, c=2: 0, ["the default of b was 1"]),
        (lambda a, *, b=1, c=2: 0, ["b was POSITIONAL_OR_KEYWORD"]),
        (lambda a, b=1, *, c=2, new: 0, ["new is new and has no default"]),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(changed, found):
    old = {"f": interface.of_function(lambda a, b=1, *, c=2: 0)}
    changes = interface.breaks(old, {"f": interface.of_function(changed)})
    assert len(changes) == len(found)
    assert all(words in change for words, change in zip(found, changes, strict=True))
    assert interface.breaks(old, {}) == ["f is gone"]


@pytest.mark.parametrize(
    "name",
    ["every_layer.toml", "every_layer.json", "activations.json", "max_pool.json", "pixel.json"],
)
def test_a_model_file_is_written_back_as_it_was(name):
    """A store's hash of its model is that of this text."""
    now, then = wl.load_model(record.HERE / name).to_dict(), released(f"{Path(name).stem}.json")
    assert json.dumps(now, sort_keys=True) == json.dumps(then, sort_keys=True)


def test_a_model_file_means_what_it_did():
    net = wl.load_model(record.HERE / "every_layer.toml")
    assert_close(wl.nngp(net, record.X, backend="numpy"), released("results.json")["nngp"], 1e-7)


def test_stores_are_served_with_no_computing(stores, monkeypatch):
    for kind in (Exact, wl.RandomNetworks):
        monkeypatch.setattr(kind, "block", lambda *_: pytest.fail("a tile was computed"))
    found = record.stored_jobs(wl.load_model(record.HERE / "every_layer.json"), stores)
    for name, values in released("results.json").items():
        assert_close(found[name], values, 1e-12 if "mean" in name else 0)


def test_a_reproduction_goes_on_from_its_steps_to_the_same_result(widelimit, stores, monkeypatch):
    remembered = Steps.remembered
    monkeypatch.setattr(Steps, "remembered", lambda self, key, _: remembered(self, key, None))
    monkeypatch.setattr(mmd, "DEFAULT", record.SMALL_MMD)
    widelimit("reproduce", "mmd", "--store", str(stores / "mmd"))
    now, then = json.loads(Path("mmd.json").read_text()), released("mmd.json")
    assert paths(then) <= paths(now)
    assert now["format"] == then["format"]
    estimates = [[claim["estimate"] for claim in result["claims"]] for result in (now, then)]
    np.testing.assert_allclose(*estimates, rtol=1e-9)


@pytest.mark.parametrize("name", record.REPORTS)
def test_a_report_keeps_its_keys_and_its_networks_open(widelimit, name):
    np.save("x.npy", record.X)
    widelimit(*record.verify_command(name))
    now, then = json.loads(Path(name).read_text()), released(name)
    assert paths(then) <= paths(now)
    assert now["format"] == then["format"]
    verdicts = [{claim["id"]: claim["verdict"] for claim in r["claims"]} for r in (now, then)]
    assert verdicts[0] == verdicts[1]
    for model in then["networks"].values():
        assert wl.Network.from_dict(model).to_dict() == model

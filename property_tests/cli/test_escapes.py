"""Control characters in users' text stay text, wherever the command shows them."""

import csv
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from widelimit.kernels.support.visible import visible

from helpers import fcn, normal

RAW, SPELLED = "a\x1b]0;t\x07\x9b\u202e", r"a\x1b]0;t\x07\x9b\u202e"
CLAIM = f"""
import widelimit as wl
from widelimit import testing

@testing.claim({RAW!r}, {RAW!r}, source={RAW!r})
def claim(seed):
    raise ValueError({RAW!r})
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it allows no such file names")


@pytest.fixture(autouse=True, params=["log", "terminal"])
def files(request, widelimit, monkeypatch):
    if request.param == "terminal":
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
    Path("m.json").write_text(json.dumps(fcn().to_dict()))
    Path("key.json").write_text(json.dumps({"layers": [{"type": "dense", RAW: 1}]}))
    np.savez("d.npz", **{RAW: normal(2, 2), "other": normal(2, 2)})
    Path("t.csv").write_text(f"{RAW},y\nword,1\nword,2\n", encoding="utf-8")


def assert_is_text(text):
    assert not {"\x07", "\x9b", "\u202e"} & set(text)
    assert "\x1b]" not in text


def test_ordinary_text_is_left_alone():
    assert visible("café\t猫\n👩\u200d🔬") == "café\t猫\n👩\u200d🔬"
    assert visible("\r\0\udcff") == r"\r\x00\udcff"


@pytest.mark.parametrize(
    "arguments",
    [
        ("kernel", "m.json", f"{RAW}.npy", "-o", "k.npy"),
        ("kernel", "m.json", "d.npz", "-o", "k.npy"),
        ("kernel", "m.json", "d.npz:other", "-o", f"{RAW}.npy", "--backend", "numpy"),
        ("source", "m.json", f"d.npz:{RAW}", "--drop", "1", "--backend", "numpy"),
        ("source", "m.json", "t.csv"),
        ("source", "key.json", "t.csv"),
        ("claims", RAW),
    ],
    ids=["file", "array", "output", "warning", "column", "key", "usage"],
)
def test_in_messages(widelimit, arguments):
    _, out, err = widelimit(*arguments)
    assert r"a\x1b]0;" in err
    assert_is_text(out + err)


def test_in_labels(widelimit):
    np.savez("l.npz", x=normal(4, 2), y=[RAW, "b", RAW, "b"])
    command = "predict", "m.json", "l.npz", "l.npz", "--backend", "numpy"
    status, out, err = widelimit(*command, "-o", "p.csv", "--plot", "p.svg")
    assert status == 0
    assert_is_text(out + err + Path("p.csv").read_text())
    row = next(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert row["true"] == SPELLED
    assert f"mean_{SPELLED}" in row
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")
    assert SPELLED in Path("p.svg").read_text()


def test_in_a_claim(widelimit, request):
    Path("c.py").write_text(CLAIM, encoding="utf-8")
    status, out, err = widelimit("verify", "c.py", "--html", "r.html")
    page = Path("r.html").read_text()
    assert status == 3
    assert f"{SPELLED} crashed: ValueError: {SPELLED}" in out
    assert f"{SPELLED} crashed" in page
    assert_is_text(out + page)
    if "terminal" in request.node.name:
        assert "\x1b[33m" in out  # its own colours still work
    else:
        assert_is_text(err)

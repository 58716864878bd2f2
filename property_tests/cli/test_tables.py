"""Which columns of a table are read, and what is said when that cannot be told."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.cli.data import table_layout
from widelimit.cli.data.options import DataOptions

from helpers import fcn, normal

X, KINDS = [[1.5, -2], [3, 4], [5, 6]], ["cat", "dog", "cat"]
PETS = 'row id,kind,a,note,b\nr1,cat,1.5,,-2\nr2,dog,3,"big,\nold",4\nr3,cat,5,,6\n'
CHOICE = {"target": "kind", "drop": ["row id", "note"]}


@pytest.fixture(autouse=True)
def model(widelimit):
    Path("m.json").write_text(json.dumps(fcn(bias_var=0.1).to_dict()))


def read(text, like=None, **options):
    Path("t.csv").write_text(text, encoding="utf-8")
    return DataOptions(**options).read(Path("t.csv"), labelled=True, like=like)


def values(data):
    return data.x.tolist(), None if data.y is None else data.y.tolist()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (PETS, CHOICE),
        (PETS, {"target": "2", "drop": ["1,NOTE"]}),
        ("a|b|y\n\n1.5|-2|cat\n3|4|dog\n|||||||||\n\n5|6|cat\n|||||||||\n", {}),
        ("cat 1.5 -2\ndog 3 4\ncat 5 6\n", {"target": "1"}),
        ("a,b,kind,note\n1.5,-2,cat,x\n3,4,dog\n5,6,cat,\n", {"drop": ["note"]}),
        (
            ",id,a,kind,b\n0,7,1.5,cat,-2\n1,8,3,dog,4\n2,9,5,cat,6\n",
            {"target": "3", "drop": ["1"]},
        ),
    ],
)
def test_a_label_in_any_column_and_columns_left_out(text, options):
    assert values(read(text, **options)) == (X, KINDS)


def test_following_the_errors_leads_to_a_prediction(widelimit):
    Path("t.csv").write_text("the kind,a,name,b\ncat,1,Tom,2\ndog,3,Rex,1\ncat,1,Kit,3\n")
    command = ["predict", "m.json", "t.csv", "t.csv"]
    for column, flag in (("the kind", "--target"), ("name", "--drop")):
        status, _, err = widelimit(*command)
        assert status == 2
        assert f"({column})" in err
        command += shlex.split(re.search(rf"give ({flag} [^;\n]+)", err)[1])
    status, out, _ = widelimit(*command)
    assert status == 0
    assert "0 of 3 wrong" in out


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b,y\n", {}, "line 1 is 'a,b,y'. A header needs rows"),
        ("cat,1,2\ndog,3,4\n", {}, "column 1: 'cat' is text.*--target 1.*--drop 1"),
        ("a,b,y\n1,2,3\n4,5 kg,6\n7,8,9\n", {}, r"line 3, column 2 \(b\).*--drop b"),
        ("x,kind\nNA,cat\n1,dog\n2,cat\n", {}, r"line 2, column 1 \(x\)"),
        ("a,y\n1\x002,3\n4,5\n6,7\n", {}, r"line 2, column 1 \(a\)"),
        ('a,y\n1,cat\n2,"dog\n', {}, "not a CSV table"),
        (PETS, {"drop": ["nope"]}, "no column 'nope'. Give one of 'row id', 'kind', 'a'"),
        (PETS, {"target": "kind", "drop": ["2"]}, r"both name column 2 \(kind\)"),
        ("a,y\n1,2\n", {"drop": ["a"]}, "leaves no column"),
        ("1,2\n" * 10**5 + "," * 10**7, {}, "bytes of memory"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_error_names_the_column_and_the_way_on(text, options, message):
    with pytest.raises(wl.InputError, match=message):
        read(text, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("B,Kind,A\n8,cat,7\n", ["cat"]),
        ("kind,b,a,other\ncat,8,7,x\n", ["cat"]),
        ("b,a,note,row id\n8,7,x,r9\n", None),
        ("b,a,PassengerId\n8,7,1\n", None),
        ("r9,cat,7,x,8\n", ["cat"]),
        ("r9,7,x,8\n", None),
        ("7,8\n", None),
    ],
)
def test_a_test_set_has_the_training_sets_columns(text, label):
    options = CHOICE | {"target": "2"}
    assert values(read(text, read(PETS, **options), **options)) == ([[7, 8]], label)


def test_names_that_differ_in_letter_case_alone_are_told_apart():
    assert values(read("X,x,y\n8,7,1\n", read("x,X,y\n1,2,3\n"))) == ([[7, 8]], [1])


def test_two_test_columns_of_one_name_are_refused():
    with pytest.raises(wl.InputError, match="2 columns are named 'a'"):
        read("a,a,y\n1,2,3\n", read("a,y\n1,2\n"))


def test_a_target_under_another_name_is_taken_with_a_warning():
    with pytest.warns(UserWarning, match=r"column 1 \(truth\).*taken for its target"):
        assert values(read("truth,a\n5,7\n", read("a,y\n1,2\n"))) == ([[7]], [5])


def test_a_column_that_the_test_set_lacks_may_be_the_label():
    with pytest.raises(wl.InputError, match=r"'digit' is missing.*--target digit.*--drop digit"):
        read("a,b\n1,2\n", read("digit,a,b\n7,1,2\n"))


def test_both_sides_of_a_kernel_are_matched_by_name(widelimit):
    Path("t.csv").write_text("id,a,b\n1,1.5,-2\n2,3,4\n3,5,6\n")
    Path("u.csv").write_text("b,a\n-2,1.5\n4,3\n")
    Path("v.csv").write_text("n,c,d\n1,1.5,-2\n2,3,4\n")
    expected = wl.nngp(fcn(bias_var=0.1), X, X[:2], backend="numpy")
    command = "kernel", "m.json", "-o", "k.npy", "--backend", "numpy", "t.csv"
    assert "To leave it out, give --drop id" in widelimit(*command)[2]
    for other, by_place in (("u.csv", False), ("v.csv", True)):
        status, _, err = widelimit(*command, other, "--drop", "1")
        assert (status, "match by place" in err) == (0, by_place)
        assert np.array_equal(np.load("k.npy"), expected)


def test_names_that_are_numbers_cost_no_row():
    assert values(read("400,410,y\n1,2,3\n4,5,6\n", header=True)) == ([[1, 2], [4, 5]], [3, 6])


def test_a_long_table_keeps_every_bit_and_its_line_numbers(monkeypatch):
    monkeypatch.setattr(table_layout, "_CELLS_AT_ONCE", 1)
    x = normal(700, 3) * 10.0 ** np.arange(-350, 350, 1).clip(-300, 300)[:, None]
    lines = [",".join(map(repr, row)) for row in x.tolist()]
    assert values(read("\n".join(lines))) == (x[:, :2].tolist(), x[:, 2].tolist())
    lines[400] += ",1"  # the first of the rows that pandas reads at once
    with pytest.raises(wl.InputError, match="line 401 has 4 values"):
        read("\n".join(lines))


@pytest.mark.parametrize(
    "text", ["x,y\n1,2\nlost,3\n4,5\n", "n,y\nA,1\n", "0,1,2\n" + ".5,1,2\n" * 3]
)
def test_a_reproduction_names_no_option_that_it_lacks(widelimit, text):
    Path("s.csv").write_text(text)
    status, _, err = widelimit("reproduce", "posteriors", "--snelson", "s.csv")
    assert status == 2
    assert "s.csv: line" in err
    assert "--" not in err


def test_the_command_that_repeats_a_run_drops_the_same_columns():
    assert DataOptions(drop=["a", "b c"]).as_arguments() == ["--drop", "a", "--drop", "b c"]


def test_the_command_starts_without_pandas():
    code = "import sys, widelimit.cli; sys.exit('pandas' in sys.modules)"
    folder = Path(wl.__file__).parents[1]
    assert subprocess.run([sys.executable, "-c", code], cwd=folder, check=False).returncode == 0

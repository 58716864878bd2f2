"""Graphs in the TU text format."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit.cli.data.options import DataOptions

from helpers import assert_close, z_limit

GNN = str(Path(__file__).parents[2] / "examples/gnn.toml")

# A path of three nodes, one edge, and a node alone.
FILES = {
    "A": "1, 2\n2, 1\n2, 3\n3, 2\n4, 5\n5, 4\n",
    "graph_indicator": "1\n1\n1\n2\n2\n3\n",
    "graph_labels": "1\n-1\n1\n",
    "node_labels": "7\n0\n7\n3\n0\n3\n",
}
ADJACENCIES = [[[0, 1, 0], [1, 0, 1], [0, 1, 0]], [[0, 1], [1, 0]], [[0]]]
ONE_HOT = np.eye(3)[[2, 0, 2, 1, 0, 1]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name="DS", **changes):
    Path(name).mkdir(parents=True, exist_ok=True)
    for part, text in (FILES | changes).items():
        if text is not None:
            Path(name, f"DS_{part}.txt").write_bytes(text.encode())
    return name


def graphs_with(features):
    return list(map(wl.Graph, np.split(features, [3, 5]), ADJACENCIES))


def lines(rows):
    return "".join(", ".join(map(str, np.ravel(row))) + "\n" for row in rows)


@pytest.mark.parametrize(
    "path", ["DS", "DS/DS", "DS/DS_A.txt", "DS/DS_node_labels.txt", "DS.zip", "outer"]
)
def test_every_way_to_name_a_set(path):
    write()
    write("outer/raw")
    shutil.make_archive("DS", "zip", ".", "DS")
    with zipfile.ZipFile("DS.zip", "a") as archive:
        archive.writestr("__MACOSX/DS/._DS_A.txt", b"\0\5")
    data = DataOptions().dataset(Path(path), None)
    for graphs, y in (wl.read_graphs(path), (list(data.x), data.y)):
        assert graphs == graphs_with(ONE_HOT)
        assert y.tolist() == [1, -1, 1]
        assert y.dtype.kind == "i"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(", ", "\t").replace("\n", "\n\n").rstrip(),
        lambda text: text.replace(", ", ".0e0 "),  # as numpy.savetxt writes
        lambda text: text.replace("\n", ",,\n"),
    ],
)
def test_how_the_text_is_saved_changes_nothing(change):
    write(**{part: change(text) for part, text in FILES.items()})
    assert wl.read_graphs("DS")[0] == graphs_with(ONE_HOT)


@pytest.mark.filterwarnings("ignore:.*no graph has an edge")
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 2**32))
def test_a_set_is_read_back_in_whatever_order_its_nodes_are_listed(tmp_path_factory, sizes, seed):
    rng = np.random.default_rng(seed)
    owners = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    joined = (rng.random((len(owners),) * 2) < 0.3) & (owners[:, None] == owners)
    joined |= joined.T
    features = rng.normal(size=(len(owners), 2))
    edges = rng.permutation(np.repeat(np.argwhere(joined), 2, axis=0))  # each is listed twice
    path = write(
        tmp_path_factory.mktemp("set"),
        A=lines(edges + 1),
        graph_indicator=lines(owners + 1),
        node_attributes=lines(features),
        node_labels=None,
        graph_labels=None,
    )
    members = [owners == graph for graph in range(len(sizes))]
    expected = [wl.Graph(features[nodes], joined[np.ix_(nodes, nodes)]) for nodes in members]
    assert wl.read_graphs(path) == (expected, None)


def test_the_features_are_the_attributes_and_then_each_column_of_labels():
    attributes = np.arange(12).reshape(6, 2) / 4
    write(node_attributes=lines(attributes), node_labels="7,1\n0,1\n7,1\n3,1\n0,1\n3,2\n")
    second = np.eye(2)[[0, 0, 0, 0, 0, 1]]
    assert wl.read_graphs("DS")[0] == graphs_with(np.hstack([attributes, ONE_HOT, second]))


def test_nodes_with_no_data_have_the_feature_1_and_graph_attributes_are_targets():
    write(node_labels=None, graph_labels=None, graph_attributes="1\n2\n1\n")
    graphs, y = wl.read_graphs("DS")
    assert graphs == graphs_with(np.ones((6, 1)))
    assert y.tolist() == [1, 2, 1]
    assert y.dtype == float


def test_a_node_reads_the_one_that_points_to_it():
    write(A="4, 5\n")
    with pytest.warns(UserWarning, match="1 of its edges in one direction only"):
        graphs, _ = wl.read_graphs("DS")
    assert graphs[1].adjacency.toarray().tolist() == [[0, 0], [1, 0]]


def test_a_set_with_no_edge_gets_a_warning():
    with pytest.warns(UserWarning, match="no graph has an edge"):
        graphs, _ = wl.read_graphs(write(A=""))
    assert [graph.adjacency.nnz for graph in graphs] == [0, 0, 0]


def test_a_second_set_takes_the_channels_of_the_first(widelimit):
    write()
    write("new", node_labels="7\n7\n7\n3\n9\n3\n")
    expected = graphs_with(np.eye(4)[[2, 2, 2, 1, 3, 1], :3])
    with pytest.warns(UserWarning, match=r"node labels \[9\], which the first set lacks"):
        assert wl.read_graphs("new", like="DS")[0] == expected
    status, _, err = widelimit("kernel", GNN, "DS", "new", "-o", "k.npy", "--backend", "numpy")
    assert status == 0, err
    kernel = wl.nngp(wl.load_model(GNN), graphs_with(ONE_HOT), expected, backend="numpy")
    assert_close(np.load("k.npy"), kernel, 1e-12)
    with pytest.raises(wl.InputError, match="have the constant 1, and those of the first"):
        wl.read_graphs(write("bare", node_labels=None), like="DS")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": "1, 2\n\n3, 4\n"}, r"DS_A.txt, line 3 \(3, 4\): the edge joins graph 1 to graph 2"),
        ({"A": "0, 1\n"}, "line 1 .*numbered from 1 to 6"),
        ({"A": "1, 2\n6, 7\n"}, "line 2 .*numbered from 1 to 6"),
        ({"A": "1, 2.5\n"}, "line 1 .*numbered from 1 to 6"),
        ({"A": "1, 2, 0.5\n"}, "line 1 .*count of numbers is 3, and must be 2"),
        ({"A": "from, to\n1, 2\n"}, "line 1 .*no header"),
        ({"A": None}, "DS_A.txt is missing"),
        ({"graph_indicator": None}, "DS_graph_indicator.txt is missing"),
        ({"graph_indicator": ""}, "is empty"),
        ({"graph_indicator": "0\n0\n0\n1\n1\n2\n"}, "line 1 .*numbered 1, 2, 3"),
        ({"graph_indicator": "1\n1\n1\n3\n3\n900000000000\n"}, "gives graph 2 no node"),
        ({"graph_labels": "1\n1\n1\n1\n"}, "It has 4, and .* count of graphs is 3"),
        ({"node_labels": "1\n"}, "It has 1, and .* count of nodes is 6"),
        ({"node_labels": "0.5\n" * 6}, "others are node attributes"),
        ({"node_attributes": "1\n" * 5 + "nan\n"}, "line 6 .*finite"),
        ({"node_attributes": "1, 2\n" * 5 + "1\n"}, "line 6 .*is 1, and must be 2"),
        ({"node_attributes": "1,5;2,5\n" * 6}, "line 1 .*decimal points"),
    ],
)
def test_wrong_files(changes, message):
    with pytest.raises(wl.InputError, match=message):
        DataOptions().read(Path(write(**changes)))


def test_wrong_paths():
    write("sets/one")
    write("sets/two")
    Path("cut.zip").write_bytes(b"PK\3\4")
    messages = {
        "sets": "2 sets of graphs",
        "absent": "no graphs",
        "cut.zip": "not a zip",
        3: "path",
    }
    for path, message in messages.items():
        with pytest.raises(wl.InputError, match=message):
            wl.read_graphs(path)


def test_a_table_with_such_a_name_is_still_a_table():
    Path("group_A.txt").write_text("1.5,2\n3,4\n")
    assert DataOptions().read(Path("group_A.txt")).x.tolist() == [[1.5, 2], [3, 4]]


def test_subsets_and_other_labels():
    write(graph_attributes="0.5\n1.5\n2.5\n")
    graphs = graphs_with(ONE_HOT)
    first = DataOptions(count=2, labels=Path("DS/DS_graph_attributes.txt")).dataset(
        Path("DS"), None
    )
    assert (list(first.x), first.y.tolist()) == (graphs[:2], [0.5, 1.5])
    balanced = DataOptions(balanced=True).dataset(Path("DS"), None)
    assert sorted(balanced.y) == [-1, 1]
    assert list(balanced.x) == [graphs[row] for row in balanced.rows]


@pytest.mark.parametrize(
    "option", ["--standardise", "--downsample 2", "--shape 3x3", "--channels first"]
)
def test_options_for_arrays_are_refused(widelimit, option):
    status, _, err = widelimit("kernel", GNN, write(), "-o", "k.npy", *option.split())
    assert status == 2
    assert f"error: {option.split()[0]}" in err
    assert "does not apply to the graphs of DS" in err


@pytest.mark.parametrize("training", [False, True])
def test_predict_gives_what_python_does(widelimit, training):
    write("sets/train", edge_labels="0\n" * 6)
    write("sets/test", node_labels="7\n7\n7\n3\n3\n3\n")
    options = ["--ntk", "--relative-noise", "0.01", "--task", "classify", "--backend", "numpy"]
    options += ["--time", "inf"] if training else []
    status, out, err = widelimit("predict", GNN, "sets", "-o", "p.npz", *options)
    assert status == 0, err
    assert "of 3 wrong" in out
    assert "Not used: DS_edge_labels.txt" in err
    net, known = wl.load_model(GNN), graphs_with(ONE_HOT)
    new = graphs_with(np.eye(3)[[2, 2, 2, 1, 1, 1]])
    kernel = wl.ntk(net, known, backend="numpy")
    noisy = kernel + 0.01 * kernel.diagonal().mean() * np.eye(3)
    targets = np.eye(2)[[1, 0, 1]] - 0.5
    expected = wl.ntk(net, new, known, backend="numpy") @ np.linalg.solve(noisy, targets)
    np.testing.assert_allclose(np.load("p.npz")["mean"].reshape(3, 2), expected, atol=1e-6)


def test_graphs_and_arrays_do_not_mix(widelimit):
    np.savez("arrays.npz", x=np.ones((4, 2, 3)), y=[0, 1, 0, 1])
    status, _, err = widelimit("predict", GNN, write(), "arrays.npz")
    assert status == 2
    assert "the model aggregates over graphs, and arrays.npz holds none" in err


def test_width_measures_on_graphs(widelimit):
    """With one hidden linear layer, K_n of one graph is K times a mean of n squared normals."""
    net = wl.Network(wl.Aggregate(), wl.Dense(), wl.GlobalSumPool(), wl.Dense())
    Path("linear.json").write_text(json.dumps(net.to_dict()))
    status, out, err = widelimit("width", "linear.json", write(), "--count", "1", "--budget", "0.2")
    assert status == 0, err
    variance, stderr = map(float, re.search(r"variance is up to \((\S+) \+- (\S+)\)", out).groups())
    assert z_limit(1) * stderr < 1  # so that 1 or 3 would be told from 2
    assert variance == pytest.approx(2, abs=z_limit(1) * stderr)


def test_verify_says_what_to_use_for_graphs(widelimit):
    status, _, err = widelimit("verify", "--model", GNN, "--data", write())
    assert status == 2
    assert "DS holds graphs or inputs that differ in size. Check their kernel" in err

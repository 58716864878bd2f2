import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import widelimit as wl
from widelimit.cli.data.options import DataOptions
from widelimit.verify import datasets

from helpers import cnn, fcn, normal

IMAGES = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([0, 0, 0, 1, 1, 1], np.uint8)
TABLE = "a,b,y\n1.5,-2,0.25\n3,4.125,1\n5,6,2.5\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(name, net=None, split="train", **options):
    reader = DataOptions(**options)
    data = reader.read(Path(name), split, labelled=True)
    return reader.prepared(data, reader.chosen(data, Path(name)), net, Path(name))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def assert_is(data, x, y):
    assert np.array_equal(data.x, x)
    assert np.array_equal(data.y, y)


def test_numpy_files():
    np.save("x.npy", IMAGES)
    np.savez_compressed("d.npz", X_train=IMAGES, y_train=LABELS, test_images=IMAGES[:2], z=LABELS)
    assert_is(load("d.npz"), IMAGES, LABELS)
    assert_is(load("d.npz", split="test"), IMAGES[:2], None)
    assert_is(load("x.npy", labels=Path("d.npz:z")), IMAGES, LABELS)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_files_find_their_labels(suffix, pack):
    Path(f"t10k-images-idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES[..., 0])))
    Path(f"t10k-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS)))
    for name in (".", f"t10k-images-idx3-ubyte{suffix}"):
        assert_is(load(name, split="test"), IMAGES[..., :1], LABELS)


@pytest.mark.parametrize("coarse", [b"", b"\x13"])
def test_cifar_batches(coarse):
    for number, rows in ((2, range(3)), (10, range(3, 6))):
        records = (
            coarse + bytes([LABELS[n]]) + IMAGES[n].transpose(2, 0, 1).tobytes() for n in rows
        )
        Path(f"data_batch_{number}.bin").write_bytes(b"".join(records))
    assert_is(load("."), IMAGES, LABELS)


def test_a_folder_of_images():
    for number, image in enumerate(IMAGES):
        Path(["cat", "dog"][LABELS[number]]).mkdir(exist_ok=True)
        Image.fromarray(image).save(f"{['cat', 'dog'][LABELS[number]]}/{8 + number}.PNG")
    Path("cat/._8.PNG").write_text("what macOS leaves")
    Path("dog/Thumbs.db").write_text("and Windows")
    assert_is(load("."), IMAGES, ["cat"] * 3 + ["dog"] * 3)
    Image.new("L", (5, 7), 9).save("dog/99.png")
    with pytest.raises(wl.InputError, match=r"99.png is 7x5.*--downsample"):
        load(".")
    assert load(".", downsample="4").x[-1] == pytest.approx(np.full((4, 4, 3), 9))


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace(".", ","),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", "  "),
        TABLE.replace(",", " , ").replace("-", "\N{MINUS SIGN}"),
        TABLE.replace("\n", ",\n\n,,,\n"),
        "Results, December 2026\n\n" + TABLE.upper(),
        "Results,,\n" + TABLE,
        "# comment\n" + TABLE[6:],
        TABLE[6:].rstrip(),
        ",a,b,y\n0,1.5,-2,0.25\n1,3,4.125,1\n2,5,6,2.5\n",
        ",0,1,2\n0,1.5,-2,0.25\n1,3,4.125,1\n2,5,6,2.5\n",
        'a,b,y\n"1,5",-2,"0,25"\n3,"4,125",1\n5,6,"2,5"\n',
    ],
)
def test_tables_as_people_save_them(text):
    Path("t.CSV").write_text(text, encoding="utf-8", newline="")
    assert_is(load("t.CSV"), [[1.5, -2], [3, 4.125], [5, 6]], [0.25, 1, 2.5])


def test_a_named_target_and_a_test_set_in_another_order():
    Path("t.csv").write_text("Kind,a,b\ncat,1,2\n007,3,4\ndog,5,6\n")
    Path("u.csv").write_text("B,A\n8,7\n")
    train = load("t.csv", target="kind")
    assert_is(train, [[1, 2], [3, 4], [5, 6]], ["cat", "007", "dog"])
    assert_is(DataOptions().read(Path("u.csv"), labelled=True, like=train), [[7, 8]], None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "empty"),
        ("t.csv", b"a,b,y\n", "no row holds a number; line 1 is 'a,b,y'"),
        ("t.csv", b"1,2,3\n4,5,6\n,8,9\n", "line 3, column 1"),
        ("t.csv", TABLE.encode("utf-16"), "UTF-8"),
        ("t.csv", TABLE.replace("1.5", "").encode(), r"line 2, column 1 \(a\)"),
        ("t.csv", TABLE[6:].replace("1.5", "1.5x").encode(), "line 1, column 1"),
        ("t.csv", TABLE.replace(",1\n", ",NA\n").encode(), "line 3, column 3"),
        ("t.csv", (TABLE + "1,2,3,4\n").encode(), "line 5 has 4 values"),
        ("t.csv", (TABLE + "1,2\n").encode(), "line 5 has 2 values"),
        ("t.csv", b'a,y\n"1,234",1\n5,2\n', "decimals or thousands"),
        ("t.csv", b"a;y\n1.234;1\n5,5;2\n", "one decimal mark"),
        ("t.csv", b"x\n1,5\n2,25\n", "commas mark decimals"),
        ("t.csv", b"0,1,2\n" + TABLE[6:].encode(), "--no-header"),
        ("data_batch_1", pickle.dumps({}), "pickle"),
        ("d.bin", bytes(100), "whole records"),
        ("d.npz", b"PK\x03\x04", "whole .npz"),
        ("d-ubyte", idx(IMAGES)[:-1], "cut short"),
        ("d.gz", gzip.compress(idx(IMAGES))[:-99], "whole IDX"),
        ("d-ubyte", struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**31), "bytes of memory"),
        ("d.docx", b"words", "no format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(wl.InputError, match=message):
        load(name)


def test_an_archive_is_never_unpickled():
    np.savez("d.npz", x=np.array([{}]))
    with pytest.raises(wl.InputError, match="Python objects"):
        load("d.npz")


def test_channels():
    x, valid = IMAGES[:, :8, :8], cnn(padding="valid")
    np.savez(
        "d.npz", none=x[..., 0], first=x.transpose(0, 3, 1, 2), one=x[0], rows=x.reshape(6, -1)
    )
    assert np.array_equal(load("d.npz:none", cnn()).x, x[..., :1])
    assert np.array_equal(load("d.npz:first", valid).x, x)
    assert np.array_equal(load("d.npz:first", cnn(), channels="first").x, x)
    assert np.array_equal(load("d.npz:rows", cnn(), shape="8x8x3").x, x)
    assert load("d.npz:rows", fcn()).x.shape == (6, 192)
    for name, message in (("first", "--channels first"), ("one", "one input with 3 channels")):
        with pytest.raises(wl.InputError, match=message):
            load(f"d.npz:{name}", cnn())


def test_the_papers_preprocessing():
    x, y = normal(30, 6, 9, 2), np.arange(30) % 5 // 2
    np.savez("d.npz", x=x, y=y)
    data = load("d.npz", count=12, balanced=True, downsample="4x3", standardise=True)
    assert np.bincount(data.y).tolist() == [4, 4, 4]
    assert len(set(data.rows)) == 12
    assert (data.y == y[data.rows]).all()
    small = ndimage.zoom(
        x[data.rows], (1, 4 / 6, 3 / 9, 1), order=1, grid_mode=True, mode="nearest"
    )
    np.testing.assert_allclose(data.x, datasets.standardise(small), atol=1e-12)
    with pytest.raises(wl.InputError, match="multiple of 3 inputs, up to 18"):
        load("d.npz", count=21, balanced=True)

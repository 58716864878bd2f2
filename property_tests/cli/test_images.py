"""A folder of images is read as a viewer shows them, and nothing is left out in silence."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import widelimit as wl
from widelimit.cli.data.options import DataOptions

pytestmark = pytest.mark.filterwarnings("error")

GREY = np.arange(15, dtype=np.uint8).reshape(3, 5) * 17
DEEP = GREY.astype(np.uint16) * 257


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(values, name, **settings):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(values).save(name, **settings)


def read(name=".", like=None):
    return DataOptions().read(Path(name), like=like)


@pytest.mark.parametrize(("channels", "suffix"), [(1, "png"), (3, "png"), (3, "tif"), (3, "webp")])
def test_black_on_transparent_is_black_on_white(channels, suffix):
    save(np.dstack([0 * GREY] * channels + [GREY]), f"a.{suffix}", lossless=True)
    assert np.array_equal(read().x[0], np.dstack([255 - GREY] * channels))


@pytest.mark.parametrize(("values", "name"), [(GREY, "a.png"), (GREY, "a.gif"), (DEEP, "a.png")])
def test_a_transparent_colour_is_white(values, name):
    save(values, name, transparency=0)
    expected = np.where(values == 0, np.iinfo(values.dtype).max, values)
    assert np.array_equal(read().x[0, ..., 0], expected)


def test_white_on_transparent_is_not_blank():
    save(np.dstack([0 * GREY + 255, GREY]), "a.png")
    with pytest.warns(UserWarning, match="laid on black"):
        assert np.array_equal(read().x[0, ..., 0], GREY)


@pytest.mark.parametrize("name", ["b.png", "b.tif", "b.pgm"])
def test_8_and_16_bits_come_to_one_scale(name):
    save(DEEP, name)
    assert np.array_equal(read().x[0, ..., 0], DEEP)
    save(GREY, "a.png")
    with pytest.warns(UserWarning, match=rf"{name} has another bit depth.*0\.\.255"):
        assert np.array_equal(read().x[..., 0], [GREY, GREY])


@pytest.mark.parametrize(("train", "test"), [(GREY, DEEP), (DEEP, GREY)])
def test_a_test_set_gets_the_training_sets_scale(train, test):
    save(train, "one/a.png")
    save(test, "two/a.png")
    with pytest.warns(UserWarning, match="another bit depth"):
        assert np.array_equal(read("two", read("one")).x[0, ..., 0], train)


def test_floats_have_no_scale_to_share():
    save(GREY / np.float32(255), "b.tif")
    assert np.array_equal(read().x[0, ..., 0], GREY / np.float32(255))
    save(GREY, "a.png")
    with pytest.raises(wl.InputError, match=r"b.tif holds numbers with no fixed range"):
        read()


@pytest.mark.parametrize("values", [GREY, DEEP, np.dstack([GREY] * 3)], ids=["8", "16", "RGB"])
@pytest.mark.parametrize("kind", ["raw", "tiff_lzw", "png"])
def test_every_orientation_is_turned_upright(values, kind):
    turned = values.swapaxes(0, 1)
    upright = [values, values[:, ::-1], values[::-1, ::-1], values[::-1]]
    upright += [turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]]
    for orientation, expected in enumerate(upright, 1):
        exif = Image.Exif()
        exif[274] = orientation
        save(values, "a.png" if kind == "png" else "a.tif", exif=exif, compression=kind)
        assert np.array_equal(read().x[0], np.atleast_3d(expected)), orientation


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_further_pages_are_warned_of(name):
    save(GREY, name, save_all=True, append_images=[Image.fromarray(255 - GREY)], lossless=True)
    with pytest.warns(UserWarning, match=f"{name} has further pages"):
        assert np.array_equal(read().x[..., 0], [GREY])


def test_a_cameras_preview_is_no_page():
    save(GREY, "a.jpg", format="MPO", save_all=True, append_images=[Image.fromarray(GREY)])
    assert read().x.shape == (1, 3, 5, 1)


def test_every_file_is_read_or_warned_of():
    for name in ("cat/a.jfif", "cat/b.jpe", "__background__/c.pnm"):
        save(GREY, name, format="PPM" if name.endswith("pnm") else "JPEG")
    Path("README.txt").write_text("notes")
    assert read().y.tolist() == ["__background__", "cat", "cat"]
    save(GREY, "cat/more/d.png")
    Path("cat/e.heic").write_text("a photograph")
    with pytest.warns(UserWarning, match=r"e.heic \(and 1 more\) is left out"):
        assert len(read().x) == 3

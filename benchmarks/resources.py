"""Wall time and peak memory of `widelimit kernel`, each job in a new process."""

import argparse
import json
import tempfile
from pathlib import Path

import common
import numpy as np

import widelimit as wl


def job(title, model, x, folder, *options, cache=None, check=True):
    np.save(folder / "x.npy", x)
    arguments = ("kernel", model, folder / "x.npy", "-o", folder / "k.npy", *options)
    status, seconds, peak, *_ = common.widelimit(*arguments, cache=cache)
    if status:
        raise SystemExit(f"{title}: exit status {status}")
    kernel = np.load(folder / "k.npy", mmap_mode="r")
    corners = np.array([0, len(x) - 1])  # the last is the entry that a 32-bit index would miss
    if check:
        expected = wl.nngp(wl.load_model(model), x[corners], backend="numpy", progress=False)
        np.testing.assert_allclose(kernel[np.ix_(corners, corners)], expected, rtol=1e-4)
    common.row(title, f"{seconds:.1f}", f"{peak / 1e6:,.0f}", f"{kernel.nbytes / 1e6:,.0f}")


def main(options, folder):
    flatten, pool, dense = (
        common.MODELS / f"{name}.json"
        for name in ("cnn8_relu_flatten", "cnn8_relu_pool", "fcn8_relu")
    )
    x, generator = common.images(options.images, 2000), np.random.default_rng(0)
    print(common.hardware())
    common.header("Job", "Seconds", "Peak MB", "Result MB")
    _, seconds, peak, *_ = common.widelimit("--help")
    common.row("`widelimit --help`", f"{seconds:.1f}", f"{peak / 1e6:,.0f}", "")
    for model in (flatten, pool):
        for state in ("empty", "filled"):
            title = f"`{model.stem}`, 2 images, cache {state}"
            job(title, model, x[:2], folder, cache=folder / model.stem)
    job("`cnn8_relu_flatten`, 2,000 images", flatten, x, folder)
    large = generator.normal(size=(2, 128, 128, 3))
    job("`cnn8_relu_pool`, 2 images of 128x128x3", pool, large, folder, check=False)
    unet = common.MODELS.parents[1] / "examples/unet.toml"
    job(
        "`unet`, 10 images of 64x64x3",
        unet,
        generator.normal(size=(10, 64, 64, 3)),
        folder,
        check=False,
    )
    if options.large:
        single = ("--dtype", "float32")
        vectors = generator.normal(size=(46_400, 8))
        job("`fcn8_relu`, 46,400 vectors, float32", dense, vectors, folder, *single)
        shallow = folder / "shallow.json"
        net = wl.Network(wl.Conv((3, 3)), wl.Activation("relu"), wl.Flatten())
        shallow.write_text(json.dumps(net.to_dict()))
        colour = generator.integers(256, size=(10_000, 32, 32, 3), dtype=np.uint8)
        job("Conv, ReLU, flatten, 10,000 of 32x32x3, float32", shallow, colour, folder, *single)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="add jobs of minutes and 9 GB")
    common.add_images_option(parser)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))

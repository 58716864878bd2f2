"""On a GPU: the conformance tests, and then the fused kernels against plain CuPy array code.

It needs no install and no network. In the checkout: PYTHONPATH=src python benchmarks/gpu.py
"""

import argparse
import functools
import math
import subprocess
import sys
import timeit
from pathlib import Path

import common
import numpy as np

import widelimit as wl
from widelimit.kernels.support import devices
from widelimit.verify import datasets

# Inputs on each side: ours, and the batches that the plain code may choose from.
COUNTS = {"cnn8_relu_flatten": (4096, (128, 512)), "cnn8_relu_pool": (128, (4, 16))}


def plain(xp, x1, x2, *, pooled):
    """The two models as anyone would write them, for comparison only."""

    def filtered(k, rows, columns):
        for axes in (rows, columns):
            later, earlier = (
                tuple(part if axis in axes else slice(None) for axis in range(k.ndim))
                for part in (slice(1, None), slice(-1))
            )
            total = k + 0
            total[later] += k[earlier]
            total[earlier] += k[later]
            k = total
        return 2 / 9 * k + 0.01

    p, q = x1[:, None, ..., 0], x2[None, ..., 0]
    if pooled:
        p, q = p[..., None, None], q[:, :, None, None]
    k, p, q = p * q, p * p, q * q
    for _ in range(8):
        k = filtered(k, (2, 4), (3, 5))
        p, q = filtered(p, (2,), (3,)), filtered(q, (q.ndim - 2,), (q.ndim - 1,))
        scale = xp.sqrt(p * q)
        angle = xp.arccos(xp.clip(k / scale, -1, 1))
        k = (scale * xp.sin(angle) + (math.pi - angle) * k) / (2 * math.pi)
        p, q = p / 2, q / 2
    return 2 * k.mean(axis=tuple(range(2, k.ndim))) + 0.01


def compare(xp, name, dtype, count, batches):
    net = wl.load_model(common.MODELS / f"{name}.json")
    images = datasets.standardise(wl.fashion_mnist().astype(float)).astype(dtype)
    x1, x2 = (xp.asarray(np.resize(half, (count, *half.shape[1:]))) for half in np.split(images, 2))
    ours = functools.partial(wl.nngp, net, dtype=dtype, progress=False)
    theirs = functools.partial(plain, xp, pooled="pool" in name)

    def rate(function, size):
        def run():
            function(x1[:size], x2[:size])
            xp.cuda.get_current_stream().synchronize()

        return size**2 / min(timeit.repeat(run, number=1, repeat=4))  # the first also compiles

    a, b = (function(x1[: batches[0]], x2[: batches[0]]).get() for function in (ours, theirs))
    difference = np.abs(a - b).max() / np.abs(b).max()
    if not difference < (1e-12 if dtype == "float64" else 1e-4):
        raise SystemExit(f"{name}: the {dtype} kernels differ by {difference:.1e}")
    fused, arrays = rate(ours, count), max(rate(theirs, batch) for batch in batches)
    maps = fused * common.maps(net, images.shape[1:]) / 1e9
    cells = f"{fused:,.0f}", f"{maps:,.1f}", f"{fused / arrays:.1f}", f"{difference:.0e}"
    common.row(f"`{name}`, {dtype}", *cells)


def conformance():
    """The exit status of the tests that use a GPU. Most of their time goes to compiling."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "property_tests/kernels"]
    command += ["-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"]
    # These import extras that a GPU machine may lack, and use no GPU.
    command += ["--ignore-glob=*/test_cluster.py", "--ignore-glob=*/test_*store*.py"]
    return subprocess.run(command, cwd=Path(__file__).parents[1]).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--no-benchmark", action="store_true", help="only the tests")
    options = parser.parse_args()
    if missing := devices.what_is_missing():
        sys.exit(f"This {missing}")
    if not options.no_tests and (status := conformance()):
        sys.exit(status)
    if options.no_benchmark:
        sys.exit()
    cupy = devices.for_backend("cupy")
    print(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())
    common.header(
        "Model", "Pairs a second", "Billion maps a second", "Times plain CuPy", "Difference"
    )
    for model, sizes in COUNTS.items():
        for real in ("float64", "float32"):
            compare(cupy, model, real, *sizes)

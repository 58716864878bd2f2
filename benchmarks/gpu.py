"""On a GPU: the conformance tests, and then the fused kernels against plain CuPy array code.

It needs no install and no network. In the checkout: PYTHONPATH=src python benchmarks/gpu.py
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import numpy as np

import widelimit as wl
from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.support import devices, hardware
from widelimit.verify import datasets

# Inputs on each side: ours, and the batches that the plain code may choose from.
COUNTS = {
    "fcn8_relu": (32768, (2048, 8192)),
    "cnn8_relu_flatten": (4096, (128, 256)),
    "cnn8_erf_flatten": (4096, (128, 256)),
    "cnn8_relu_pool": (96, (8, 12)),
    "myrtle5": (128, (8, 16)),
}
PROMISES = {("nngp", "float64"): 1e-12, ("ntk", "float64"): 1e-7}  # and 1e-4 in float32
ROWS = [*itertools.product(COUNTS, ("nngp", "ntk"), ("float64", "float32"))]


def filtered(k, *axis_pairs):
    """The mean under a 3x3 filter, which moves along each pair of axes together."""
    for axes in axis_pairs:
        later, earlier = (
            tuple(part if axis in axes else slice(None) for axis in range(k.ndim))
            for part in (slice(1, None), slice(-1))
        )
        total = k + 0
        total[later] += k[earlier]
        total[earlier] += k[later]
        k = total
    return k / 9


def halved(k):
    """After 2x2 average pooling."""
    rows, columns, side, *_ = k.shape
    return k.reshape(rows, columns, *(side // 2, 2) * 4).mean(axis=(3, 5, 7, 9))


def plain(xp, name, x1, x2, *, tangent):
    """The five models as anyone would write them, for comparison only."""
    dense, pooled = "fcn" in name, "flatten" not in name and "fcn" not in name

    def products(a, b):
        return a[..., None, None] * b[:, :, None, None] if pooled else a * b

    def variances(k):
        return xp.einsum("abijij->abij", k) if pooled else k

    def mixed(k):
        return 2 * (k if dense else filtered(k, (2, 4), (3, 5)))

    def activated(k, p, q, t=None):
        if "erf" in name:
            scale = products(1 + 2 * p, 1 + 2 * q)
            t = t if t is None else t * (4 / math.pi) / xp.sqrt(scale - 4 * k * k)
            return 2 / math.pi * xp.arcsin(2 * k / xp.sqrt(scale)), t
        scale = xp.sqrt(products(p, q))
        angle = xp.arccos(xp.clip(k / scale, -1, 1))
        t = t if t is None else t * (math.pi - angle) / (2 * math.pi)
        return (scale * xp.sin(angle) + (math.pi - angle) * k) / (2 * math.pi), t

    if dense:
        a, b = (x.reshape(len(x), -1) / 28 for x in (x1, x2))
        k, left, right = a @ b.T, (a * a).sum(axis=1)[:, None], (b * b).sum(axis=1)[None]
    else:
        a, b = x1[:, None, ..., 0], x2[None, ..., 0]
        k, left, right = products(a, b), products(a, a), products(b, b)
    t = xp.zeros_like(k) if tangent else None
    for layer in range(4 if name == "myrtle5" else 8):
        k, left, right = (mixed(each) + 0.01 for each in (k, left, right))
        p, q = variances(left), variances(right)
        k, t = activated(k, p, q, k + mixed(t) if tangent else None)
        left, right = activated(left, p, p)[0], activated(right, q, q)[0]
        if name == "myrtle5" and layer in (1, 2):
            k, left, right, t = halved(k), halved(left), halved(right), halved(t) if tangent else t
    total = k + t if tangent else k
    return 2 * (total if dense else total.mean(axis=tuple(range(2, k.ndim)))) + 0.01


@functools.cache
def halves():
    return np.split(datasets.standardise(wl.fashion_mnist().astype(float)), 2)


def inputs(xp, count, dtype):
    """The images repeat, on the device if they are wanted there."""
    return [xp.asarray(half, dtype)[xp.arange(count) % len(half)] for half in halves()]


def checked(xp, name, kernel, dtype):
    """Our function and the plain one, and how much they differ."""
    net = common.model(name)
    ours = functools.partial(getattr(wl, kernel), net, dtype=dtype, progress=False)
    theirs = functools.partial(plain, xp, name, tangent=kernel == "ntk")
    few = inputs(xp, min(COUNTS[name][1][0] // 2, 100), dtype)
    expected = theirs(*(x.astype(float) for x in few)).get()
    difference = np.abs(ours(*few).get() - expected).max() / np.abs(expected).max()
    if not difference < PROMISES.get((kernel, dtype), 1e-4):
        raise SystemExit(f"{name}: {kernel} in {dtype} differs by {difference:.1e}")
    return ours, theirs, difference


def compare(xp, name, kernel, dtype):
    count, batches = COUNTS[name]
    x1, x2 = inputs(xp, count, dtype)
    ours, theirs, difference = checked(xp, name, kernel, dtype)

    def rate(function, size):
        """Pairs a second, in the better of two runs."""

        def run(size):
            function(x1[:size], x2[:size])
            xp.cuda.get_current_stream().synchronize()

        run(size // 4)  # it loads the code
        return size**2 / min(timeit.repeat(lambda: run(size), number=1, repeat=2))

    fused, arrays = rate(ours, count), max(rate(theirs, batch) for batch in batches)
    maps = fused * common.maps(common.model(name), x1.shape[1:]) / 1e9
    cells = f"{fused:,.0f}", f"{maps:,.1f}", f"{fused / arrays:.1f}", f"{difference:.0e}"
    common.row(f"`{name}`", kernel.upper(), dtype, *cells)
    xp.get_default_memory_pool().free_all_blocks()


def problems_on_sheets():
    """Each is a name, a network and its inputs."""
    generator = np.random.default_rng(0)
    tokens = generator.normal(size=(512, 64, 32))
    yield "`encoder2`, 512 of 64 tokens", common.model("encoder2"), tokens
    rnn = wl.Network(wl.Recurrent("erf", bias_var=0.01), wl.LastStep(), wl.Dense())
    yield "An erf RNN, 2,048 of 64 steps", rnn, generator.normal(size=(2048, 64, 32))
    graphs = []
    for nodes in generator.integers(10, 70, 300):
        edges = np.triu(generator.random((nodes, nodes)) < 4 / nodes, 1)
        graphs.append(wl.Graph(generator.normal(size=(nodes, 3)), edges | edges.T))
    yield "`gntk3`, 300 of 10 to 69 nodes", common.model("gntk3"), graphs


def whole_ntk(net, x, backend):
    """From the host's arrays and back."""
    return wl.ntk(net, x, backend=backend, progress=False)


def problems_for_gradients():
    """As `problems_on_sheets`."""
    for name, count in (("fcn8_relu", 4096), ("cnn8_relu_flatten", 256), ("cnn8_relu_pool", 12)):
        yield f"`{name}`, {count:,} images", common.model(name), inputs(np, count, float)[0]
    tokens = np.random.default_rng(0).normal(size=(64, 64, 32))
    yield "`encoder2`, 64 of 64 tokens", common.model("encoder2"), tokens


def gradient(net, x, backend):
    """The NTK's backward pass to the inputs."""
    cotangent = np.random.default_rng(0).normal(size=(len(x), len(x)))
    return pullback(net, {}, x, None, cotangent, tangent=True, backend=backend).x1


def warm_up(job, net, x, backend):
    job(net, x[: max(len(x) // 16, 2)], backend)


def beside_numba(job, name, net, x):
    """Time the better of two runs on the GPU, and one on the Numba back end with all cores."""
    results, seconds = {}, {}
    for backend, runs in (("cupy", 2), ("numba", 1)):
        warm_up(job, net, x, backend)
        seconds[backend] = math.inf
        for _ in range(runs):
            start = time.perf_counter()
            results[backend] = job(net, x, backend)
            seconds[backend] = min(seconds[backend], time.perf_counter() - start)
    difference = np.abs(results["cupy"] - results["numba"]).max() / np.abs(results["numba"]).max()
    if not difference < PROMISES["ntk", "float64"]:
        raise SystemExit(f"{name}: the results differ by {difference:.1e}")
    common.row(name, *(f"{each:.2f}" for each in seconds.values()), f"{difference:.0e}")


TABLES = {
    "NTK of": (whole_ntk, problems_on_sheets),
    "The NTK's gradient of": (gradient, problems_for_gradients),
}


def compile_row(name, kernel, dtype):
    xp = devices.for_backend("cupy")
    _, theirs, _ = checked(xp, name, kernel, dtype)
    theirs(*inputs(xp, 2, dtype))
    xp.get_default_memory_pool().free_all_blocks()


def compile_all():
    """Fill CuPy's and Numba's caches on disk from all cores. Nothing is timed until that ends."""
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(min(hardware.cores(), 16), context) as pool:
        tasks = [
            pool.submit(job, net, x[:2], backend)
            for backend in ("numba", "cupy")
            for job, problems in TABLES.values()
            for _, net, x in problems()
        ]
        tasks += [pool.submit(compile_row, *row) for row in ROWS]
        for task in tasks:
            task.result()


def conformance():
    """The exit status of the tests that use a GPU. Most of their time goes to compiling."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    command += ["property_tests/kernels", "property_tests/limits"]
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
    compile_all()
    cupy = devices.for_backend("cupy")
    print(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())
    figures = "Pairs a second", "Billion maps a second", "Times plain CuPy", "Difference"
    common.header("Model", "Kernel", "Type", *figures)
    for row in ROWS:
        compare(cupy, *row)
    print(f"\n{common.hardware()}")
    for title, (job, problems) in TABLES.items():
        common.header(title, "Seconds on the GPU", "Seconds on the host", "Difference")
        for problem in problems():
            beside_numba(job, *problem)

"""On a GPU: the conformance tests, and then the fused kernels against plain CuPy array code.

It needs no install and no network. In the checkout: PYTHONPATH=src python benchmarks/gpu.py
"""

import argparse
import functools
import itertools
import math
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import common
import numpy as np

import widelimit as wl
from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.support import devices
from widelimit.verify import datasets

# Inputs on each side: ours, and the batches that the plain code may choose from.
COUNTS = {
    "fcn8_relu": (32768, (2048, 8192)),
    "cnn8_relu_flatten": (4096, (128, 512)),
    "cnn8_erf_flatten": (4096, (128, 512)),
    "cnn8_relu_pool": (128, (8, 24)),
    "myrtle5": (256, (8, 24)),
}
PROMISES = {("nngp", "float64"): 1e-12, ("ntk", "float64"): 1e-7}  # and 1e-4 in float32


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


def inputs(xp, count, dtype):
    images = datasets.standardise(wl.fashion_mnist().astype(float)).astype(dtype)
    return [xp.asarray(np.resize(half, (count, *half.shape[1:]))) for half in np.split(images, 2)]


def compare(xp, name, kernel, dtype, count, batches):
    net = wl.load_model(common.MODELS / f"{name}.json")
    x1, x2 = inputs(xp, count, dtype)
    ours = functools.partial(getattr(wl, kernel), net, dtype=dtype, progress=False)
    theirs = functools.partial(plain, xp, name, tangent=kernel == "ntk")

    def rate(function, size):
        def run():
            function(x1[:size], x2[:size])
            xp.cuda.get_current_stream().synchronize()

        return size**2 / statistics.median(timeit.repeat(run, number=1, repeat=4)[1:])  # compiled

    few = [x[: min(batches[0], 100)] for x in (x1, x2)]
    expected = theirs(*(x.astype(float) for x in few)).get()
    difference = np.abs(ours(*few).get() - expected).max() / np.abs(expected).max()
    if not difference < PROMISES.get((kernel, dtype), 1e-4):
        raise SystemExit(f"{name}: {kernel} in {dtype} differs by {difference:.1e}")
    fused, arrays = rate(ours, count), max(rate(theirs, batch) for batch in batches)
    maps = fused * common.maps(net, x1.shape[1:]) / 1e9
    cells = f"{fused:,.0f}", f"{maps:,.1f}", f"{fused / arrays:.1f}", f"{difference:.0e}"
    common.row(f"`{name}`", kernel.upper(), dtype, *cells)
    xp.get_default_memory_pool().free_all_blocks()


def problems_on_sheets():
    """Each is a name, a network and its inputs."""
    generator = np.random.default_rng(0)
    tokens = generator.normal(size=(1024, 64, 32))
    yield "`encoder2`, 1,024 of 64 tokens", common.model("encoder2"), tokens
    rnn = wl.Network(wl.Recurrent("erf", bias_var=0.01), wl.LastStep(), wl.Dense())
    yield "An erf RNN, 4,096 of 64 steps", rnn, generator.normal(size=(4096, 64, 32))
    graphs = []
    for nodes in generator.integers(10, 70, 1000):
        edges = np.triu(generator.random((nodes, nodes)) < 4 / nodes, 1)
        graphs.append(wl.Graph(generator.normal(size=(nodes, 3)), edges | edges.T))
    yield "`gntk3`, 1,000 of 10 to 69 nodes", common.model("gntk3"), graphs


def compare_on_sheets(name, net, x):
    """The whole NTK, from the host's arrays and back."""
    beside_numba(name, functools.partial(wl.ntk, net, x, progress=False))


def beside_numba(name, job):
    """Time a job on the GPU, and on the Numba back end with all cores."""
    results, seconds = [], []
    for backend in ("cupy", "numba"):
        run = functools.partial(job, backend=backend)
        results.append(run())  # it compiles
        seconds.append(min(timeit.repeat(run, number=1, repeat=2)))
    difference = np.abs(results[0] - results[1]).max() / np.abs(results[1]).max()
    if not difference < PROMISES["ntk", "float64"]:
        raise SystemExit(f"{name}: the results differ by {difference:.1e}")
    common.row(name, *(f"{each:.2f}" for each in seconds), f"{difference:.0e}")


def problems_for_gradients():
    """As `problems_on_sheets`."""
    for name, count in (("fcn8_relu", 8192), ("cnn8_relu_flatten", 512), ("cnn8_relu_pool", 24)):
        yield f"`{name}`, {count:,} images", common.model(name), inputs(np, count, float)[0]
    tokens = np.random.default_rng(0).normal(size=(128, 64, 32))
    yield "`encoder2`, 128 of 64 tokens", common.model("encoder2"), tokens


def compare_gradients(name, net, x):
    """The NTK's backward pass to the inputs."""
    cotangent = np.random.default_rng(0).normal(size=(len(x), len(x)))

    def gradient(backend):
        return pullback(net, {}, x, None, cotangent, tangent=True, backend=backend).x1

    beside_numba(name, gradient)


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
    cupy = devices.for_backend("cupy")
    print(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())
    figures = "Pairs a second", "Billion maps a second", "Times plain CuPy", "Difference"
    common.header("Model", "Kernel", "Type", *figures)
    for model, sizes in COUNTS.items():
        for kind, real in itertools.product(("nngp", "ntk"), ("float64", "float32")):
            compare(cupy, model, kind, real, *sizes)
    print(f"\n{common.hardware()}")
    common.header("NTK of", "Seconds on the GPU", "Seconds on the host", "Difference")
    for problem in problems_on_sheets():
        compare_on_sheets(*problem)
    common.header(
        "The NTK's gradient of", "Seconds on the GPU", "Seconds on the host", "Difference"
    )
    for problem in problems_for_gradients():
        compare_gradients(*problem)

"""What a kernel costs beside the work that it cannot avoid, and where the rest of its time goes.

The two sides of a ratio take turns, and each keeps its best time.
"""

import argparse
import functools
import timeit
import warnings
from unittest import mock

import ceiling
import common
import numpy as np
from numba import cfunc, types

import widelimit as wl
from widelimit.kernels.backends.numba import runner as numba
from widelimit.kernels.runtime import invariants, kept

TURNS = 3
# A model, its images on each side, and its dtype.
WITH_AN_NTK = [("cnn8_relu_flatten", 512, "float64"), ("cnn8_relu_pool", 16, "float64")]
PROFILED = [
    ("cnn8_relu_flatten", 768, "float64"),
    ("cnn8_relu_flatten", 1536, "float32"),
    ("myrtle5", 48, "float64"),
]
VECTORS = 5000


@cfunc(types.void(types.int64, *[types.voidptr] * 6))
def nothing(count, buffers, places, shifts, left, right, constants):
    pass


def best(*jobs, turns=TURNS):
    """The seconds of each."""
    times = [[timeit.timeit(job, number=1) for job in jobs] for _ in range(turns)]
    return np.min(times, axis=0)


def kernel(function, model, sides, dtype="float64"):
    """It is compiled before it is returned."""
    net = common.model(model)
    job = functools.partial(function, net, backend="numba", dtype=dtype, progress=False)
    job(*(side[:1] for side in sides))
    return functools.partial(job, *sides)


def without(is_left_out, job):
    """The job with some of its loops' steps replaced by one that does nothing."""
    compiled = numba._compile

    def emptied(groups, *arguments):
        groups = list(groups)
        program = compiled(groups, *arguments)
        program.steps[[*map(is_left_out, groups)], 0] = nothing.address
        return program

    def run():
        kept.forget()
        with mock.patch.object(numba, "_compile", emptied):
            job()
        kept.forget()

    return run


def without_loops(job):
    def run():
        with mock.patch.object(numba.NumbaRunner, "_run_stage"):
            job()

    return run


def has_a_map(group):
    return any(placed.node.functions for placed in group)


def profile(model, sides, dtype):
    """By what each part saves when it is left out. With AVX-512 a filter counts as its map."""
    job = kernel(wl.nngp, model, sides, dtype)
    parts = job, without(has_a_map, job), without(bool, job), without_loops(job)
    with warnings.catch_warnings(action="ignore"), mock.patch.object(invariants, "require_finite"):
        seconds = best(*parts, turns=2)
    net = common.model(model)
    maps = len(sides[0]) ** 2 * common.maps(net, sides[0].shape[1:])
    least = maps / ceiling.maps_a_second(net, dtype)
    shares = [least, *-np.diff([*seconds, 0])] / seconds[0]
    common.row(f"`{model}`, {dtype}", *(f"{share:.0%}" for share in shares))


def main(x):
    def sides(count, dtype="float64"):
        return np.split(x[: 2 * count].astype(dtype), 2)

    print(common.hardware())
    common.header("Work", "Over", "Times as long")
    for model, count, dtype in WITH_AN_NTK:
        ntk, nngp = best(*(kernel(each, model, sides(count), dtype) for each in (wl.ntk, wl.nngp)))
        common.row(f"The NTK of `{model}`", "Its NNGP kernel", f"{ntk / nngp:.2f}")

    x1, x2 = vectors = [side.reshape(VECTORS, -1) for side in sides(VECTORS)]
    dense = kernel(wl.nngp, "fcn8_relu", vectors)
    whole, bare = best(dense, lambda: x1 @ x2.T, turns=3 * TURNS)
    net = common.model("fcn8_relu")
    maps = VECTORS**2 * common.maps(net, x1.shape[1:]) / ceiling.maps_a_second(net, "float64")
    common.row(f"`fcn8_relu` on {VECTORS:,} x {VECTORS:,}", "`x1 @ x2.T`", f"{whole / bare:.2f}")
    common.row("That product, and its maps at the ceiling", "The same", f"{1 + maps / bare:.2f}")

    parts = "Activations", "Filters and other steps", "Moving data", "Python and NumPy"
    common.header("Share of the time", "At the ceiling", *parts)
    for model, count, dtype in PROFILED:
        profile(model, sides(count, dtype), dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_images_option(parser)
    main(common.images(parser.parse_args().images, 2 * VECTORS))

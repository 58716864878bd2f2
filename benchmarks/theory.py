"""What `finite_width` and `check_kernel` cost on ReLU CNNs of depth 3, and the former's error."""

import timeit

import common
import numpy as np

import widelimit as wl
from widelimit.verify import datasets

READOUTS = {"flatten": wl.Flatten(), "pooled": wl.GlobalAvgPool()}


def problem(readout, side, count):
    conv = wl.Conv((3, 3), weight_var=2, bias_var=0.01)
    net = wl.Network(wl.Repeat(3, conv, wl.Activation("relu")), READOUTS[readout], wl.Dense())
    images = datasets.downsample(datasets.fashion_mnist()[:count], (side, side))
    return net, datasets.standardise(images)


def timed(function, *arguments, **keys):
    start = timeit.default_timer()
    return function(*arguments, progress=False, **keys), f"{timeit.default_timer() - start:.1f}"


def theory(readout, side, finer):
    usual, seconds = timed(wl.finite_width, *problem(readout, side, 2))
    better, _ = timed(wl.finite_width, *problem(readout, side, 2), points=finer)
    bias = np.abs(usual.bias - better.bias).max() / np.abs(better.bias).max()
    variance = np.abs(usual.variance / better.variance - 1).max()
    common.row(f"{side}x{side}, {readout}", seconds, f"{bias:.2%}", f"{variance:.2%}")


def check(readout):
    net, x = problem(readout, 4, 3)
    kernel = wl.nngp(net, x, backend="numpy")
    one_pair = kernel.copy()
    one_pair[[0, 1], [1, 0]] += 0.05 * np.sqrt(kernel[0, 0] * kernel[1, 1])
    runs = (timed(wl.check_kernel, net, x, k, seed=0) for k in (kernel, 1.03 * kernel, one_pair))
    common.row(readout, *(f"{result.verdict}, {seconds} s" for result, seconds in runs))


if __name__ == "__main__":
    print(common.hardware())
    timed(wl.finite_width, *problem("flatten", 2, 2))  # SymPy's derivatives are taken once
    common.header("One pair of", "Seconds", "Error of the bias", "Error of the variance")
    for case in ("flatten", 4, 2**18), ("pooled", 4, 2**18), ("flatten", 28, 2**15):
        theory(*case)
    common.header("3 images of 4x4", "True kernel", "3% off", "One pair 5% off")
    for name in READOUTS:
        check(name)

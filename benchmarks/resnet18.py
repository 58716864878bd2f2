"""timm's ResNet-18: the kernel of the network that is read from it, beside that of the class.

    python benchmarks/resnet18.py [--models 20] [--draws 5]

It needs timm, and downloads nothing. Both sides have the class's own widths, so they have the same
law, and no bias of finite width lies between them. Variances that are read from one model have
sampling error. So several models are read, and the standard error is taken between them.

The control is the network that was read with the other `zero_init_last`. The last column is by how
much the kernel that was read would have to be raised for the comparison to fail.

The exit status is 1 if a comparison differs beyond chance, or if a control does not.
"""

import argparse
import itertools
import sys
import warnings

import numpy as np
import timm
import torch
from common import hardware, header, row
from scipy import stats

import widelimit as wl
from widelimit import torch as bridge

WIDTHS = [64] * 5 + [128] * 5 + [256] * 5 + [512] * 5  # of the convolutions
CASES = list(itertools.product([True, False], ["training", "evaluation"]))
IMAGES = 4
FALSE_ALARM = 1e-3  # for the whole table


def images():
    """Bundled Fashion-MNIST images, standardised, at 64x64 and in three channels."""
    x = wl.fashion_mnist()[:IMAGES].astype(float)
    x = np.pad(x.repeat(2, 1).repeat(2, 2), [(0, 0), (4, 4), (4, 4), (0, 0)]).repeat(3, 3)
    return (x - x.mean()) / x.std()


def both_kernels(zero_init_last, mode, x, models, draws):
    def factory(_):
        keys = {} if zero_init_last else {"zero_init_last": False}
        return timm.create_model("resnet18", **keys).train(mode == "training")

    kernels = []
    for seed in range(models):
        torch.manual_seed(seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*its eps of 1e-05 is read as 0")
            net = bridge.from_module(factory(None), x.shape[1:])
        found = wl.monte_carlo(net, x, width=WIDTHS, draws=draws, seed=seed, dtype="float32")
        kernels.append(found.mean)
    ours = np.mean(kernels, axis=0), stats.sem(kernels, axis=0)
    theirs = bridge.monte_carlo(factory, x, draws=models * draws)
    return ours, (theirs.mean, theirs.stderr)


def largest_z(one, other, factor=1.0):
    return np.max(np.abs(factor * one[0] - other[0]) / np.hypot(factor * one[1], other[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", type=int, default=20, help="how many are read")
    parser.add_argument("--draws", type=int, default=5, help="of the network of each")
    options = parser.parse_args()
    x = images()
    entries = len(CASES) * IMAGES * (IMAGES + 1) // 2
    limit = stats.t.isf(FALSE_ALARM / 2 / entries, options.models - 1)
    print(f"{hardware()}, PyTorch {torch.__version__}, timm {timm.__version__}")
    print(f"Chance passes a z of {limit:.1f} anywhere with a probability below {FALSE_ALARM}.")

    found = {case: both_kernels(*case, x, options.models, options.draws) for case in CASES}
    names = "K[0, 1], read", "K[0, 1], the class", "Largest z", "Control's z", "Least excess caught"
    header("`zero_init_last`", "Mode", *names)
    passed = True
    for (zero_init_last, mode), (ours, theirs) in found.items():
        z = largest_z(ours, theirs)
        control = largest_z(found[not zero_init_last, mode][0], theirs)
        passed &= z < limit < control
        caught = (n for n in range(1000) if largest_z(ours, theirs, 1 + n / 100) > limit)
        cells = (f"{mean[0, 1]:.4g} +- {stderr[0, 1]:.2g}" for mean, stderr in (ours, theirs))
        excess = f"{next(caught, np.inf)}%"
        row(str(zero_init_last), mode, *cells, f"{z:.1f}", f"{control:.1f}", excess)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())

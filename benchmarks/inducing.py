"""The inducing posterior: its time and memory on many rows, and its accuracy on MNIST."""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
from common import hardware, header, measured, row

import widelimit as wl
from widelimit.verify import datasets

DENSE = wl.Dense(weight_var=2, bias_var=0.1)
NET = wl.Network(wl.Flatten(), wl.Repeat(3, DENSE, wl.Activation("relu")), DENSE)
FEATURES = 20
NOISE_VAR = 0.1


def regression(rows, test_rows, inducing):
    """A smooth function of four of the features, with noise. It predicts variances too."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows + test_rows, FEATURES))
    truth = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + np.abs(x[:, 3])
    y = truth[:rows] + np.sqrt(NOISE_VAR) * generator.normal(size=rows)
    start = time.perf_counter()
    found = wl.posterior(NET, x[:rows], y, noise_var=NOISE_VAR, inducing=inducing)
    fitted = time.perf_counter()
    mean = found.predict(x[rows:]).mean
    return [
        f"{fitted - start:.0f} s",
        f"{time.perf_counter() - fitted:.0f} s",
        f"{np.sqrt(np.mean((mean - truth[rows:]) ** 2)):.3f} of {truth.std():.3f}",
        f"{found.missed_trace:.2%}",
    ]


def mnist(path, rows, inducing):
    with np.load(path) as data:
        x, new = (
            datasets.standardise(images.reshape(len(images), -1).astype(float))
            for images in (data["x_train"][:rows], data["x_test"])
        )
        y, truth = data["y_train"][:rows], data["y_test"]
    found = wl.posterior(NET, x, y, relative_noise=1e-3, classify=True, inducing=inducing)
    accuracy = np.mean(found.predict(new, variance=False).labels == truth)
    return [f"{accuracy:.2%}", f"{found.missed_trace or 0:.2%}"]


def in_a_new_process(job, *arguments):
    """The job's own cells, and then the whole process's time and peak memory."""
    run = measured(sys.executable, __file__, "--job", json.dumps([job.__name__, *arguments]))
    if run.status:
        sys.exit(run.errors)
    return [*json.loads(run.output), f"{run.seconds:.0f} s", f"{run.peak / 1e9:.2f} GB"]


def main(options):
    print(hardware())
    whole = "Whole process", "Peak memory"
    error = "RMS error, of the function's SD"
    header("Rows", "Test rows", "Points", "Fit", "Predict", error, "Missed trace", *whole)
    sizes = options.rows, options.test_rows, options.inducing
    row(*(f"{size:,}" for size in sizes), *in_a_new_process(regression, *sizes))
    if options.mnist is None:
        print("\nFor the accuracy on MNIST, give --mnist")
        return
    header("MNIST images", "Points", "Test accuracy", "Missed trace", *whole)
    for points in (None, *options.mnist_inducing):
        cells = in_a_new_process(mnist, str(options.mnist), options.mnist_rows, points)
        row(f"{options.mnist_rows:,}", f"{points:,}" if points else "Exact", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--test-rows", type=int, default=100_000)
    parser.add_argument("--inducing", type=int, default=2000)
    parser.add_argument("--mnist", type=Path, help="an .npz of x_train, y_train, x_test and y_test")
    parser.add_argument("--mnist-rows", type=int, default=10_000)
    parser.add_argument("--mnist-inducing", type=int, nargs="+", default=[4000])
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        name, *values = given.job
        print(json.dumps({"regression": regression, "mnist": mnist}[name](*values)))
    else:
        main(given)

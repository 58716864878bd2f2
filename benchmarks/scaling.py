"""How time and working memory grow with threads and with pairs, and how soon Ctrl-C is obeyed."""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import common
import numpy as np

import widelimit as wl

# Inputs on each side: for the comparison of threads, and for the smaller of the two sizes.
COUNTS = {"cnn8_relu_flatten": (512, 1024), "cnn8_relu_pool": (20, 24), "myrtle5": (32, 24)}


def scale(name, x):
    net, (count, small) = wl.load_model(common.MODELS / f"{name}.json"), COUNTS[name]

    def kernel(rows, columns, threads=None):
        return wl.nngp(
            net, x[:rows], x[-columns:], backend="numba", threads=threads, progress=False
        )

    def seconds(*size):
        return timeit.timeit(lambda: kernel(*size), number=1)

    def seconds_and_working_memory(rows, columns):
        tracemalloc.start()
        taken, peak = seconds(rows, columns), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return taken, f"{(peak - 8 * rows * columns) / 1e6:,.0f}"

    kernel(1, 1)
    one, two = np.min([[seconds(count, count, n) for n in (1, 2)] for _ in range(3)], axis=0)
    sizes = (small, small), (2 * small, 5 * small)
    (few, less), (many, more) = (seconds_and_working_memory(*size) for size in sizes)
    memory = f"{less} / {more}"
    common.row(f"`{name}`", f"{one / two:.2f}", f"{many / few:.1f}", memory, interrupted(name, x))


def interrupted(name, x):
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), x)
        arguments = "kernel", common.MODELS / f"{name}.json", "x.npy", "-o", "k.npy"
        command = [sys.executable, "-m", "widelimit", *arguments]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as process:
            process.stderr.readline()  # its first line of progress
            time.sleep(2)
            assert process.poll() is None
            process.send_signal(signal.SIGINT)
            return f"{timeit.timeit(process.communicate, number=1):.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_images_option(parser)
    images = common.images(parser.parse_args().images, 8000)
    print(common.hardware())
    names = "Two threads over one", "Time, 10 times the pairs", "Working MB, 1 / 10 times"
    common.header("Model", *names, "Seconds after Ctrl-C")
    for model in COUNTS:
        scale(model, images)

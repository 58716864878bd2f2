"""What the benchmarks share: models, real images, and fresh processes."""

import gzip
import math
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import widelimit as wl
from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.support.hardware import cores
from widelimit.verify import datasets

MODELS = Path(__file__).parent / "models"
DEBIAN_IMAGES = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")


def add_images_option(parser):
    parser.add_argument(
        "--images", type=Path, default=DEBIAN_IMAGES, help="Fashion-MNIST's gzipped training images"
    )


def model(name):
    """One of the benchmarks' own, or else one of the examples."""
    own = MODELS / f"{name}.json"
    return wl.load_model(own if own.exists() else MODELS.parents[1] / "examples" / f"{name}.toml")


def images(path, count):
    """The first `count` Fashion-MNIST training images, each standardised."""
    if not path.exists():
        sys.exit(f"{path} is missing. Install Debian's dataset-fashion-mnist, or give --images")
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16)
    return datasets.standardise(pixels.reshape(-1, 28, 28, 1)[:count].astype(float))


def hardware():
    return f"{platform.machine()}, {cores()} cores, Python {platform.python_version()}"


def maps(net, shape):
    """How many times one pair of inputs needs the activation's map, by the recursion as written."""
    graph = Graph(net, shape)
    pooled = graph.crosses_pixels or graph.poolings
    nodes = (node for node in graph.nodes if node.functions)
    return sum(math.prod(node.shape) ** (2 if pooled else 1) for node in nodes)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


class Run(NamedTuple):
    status: int
    seconds: float
    peak: int  # bytes
    output: str
    errors: str


def measured(*command, cache=None):
    """Run the command in a new process."""
    environment = os.environ | ({"WIDELIMIT_CACHE": str(cache)} if cache else {})
    # A process inherits its parent's peak, so the one that is measured is a grandchild.
    measure = (
        "import resource, subprocess, sys;"
        "status = subprocess.run(sys.argv[1:]).returncode;"
        "print('\\n', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss);"
        "sys.exit(status)"
    )
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", measure, *command], env=environment, capture_output=True, text=True
    )
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    size = int(peak) * (1 if sys.platform == "darwin" else 1024)
    return Run(done.returncode, time.perf_counter() - start, size, output, done.stderr)


def widelimit(*arguments, cache=None):
    return measured(sys.executable, "-m", "widelimit", *arguments, cache=cache)

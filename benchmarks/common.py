"""What the benchmarks share: models, real images, and fresh processes."""

import gzip
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from widelimit.kernels import machine
from widelimit.verify import datasets

MODELS = Path(__file__).parent / "models"
DEBIAN_IMAGES = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")


def add_images_option(parser):
    parser.add_argument(
        "--images", type=Path, default=DEBIAN_IMAGES, help="Fashion-MNIST's gzipped training images"
    )


def images(path, count):
    """The first `count` Fashion-MNIST training images, each standardised."""
    if not path.exists():
        sys.exit(f"{path} is missing. Install Debian's dataset-fashion-mnist, or give --images")
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16)
    return datasets.standardise(pixels.reshape(-1, 28, 28, 1)[:count].astype(float))


def hardware():
    return f"{platform.machine()}, {machine.cores()} cores, Python {platform.python_version()}"


def widelimit(*arguments, cache=None):
    """Run the command in a new process. Returns its exit status, seconds and peak bytes."""
    environment = os.environ | ({"WIDELIMIT_CACHE": str(cache)} if cache else {})
    # A process inherits its parent's peak, so the one that is measured is a grandchild.
    measure = (
        "import resource, subprocess as s, sys;"
        "status = s.run(sys.argv[1:], stdout=s.DEVNULL, stderr=s.DEVNULL).returncode;"
        "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", measure, sys.executable, "-m", "widelimit", *arguments]
    start = time.perf_counter()
    status, peak = map(int, subprocess.check_output(command, env=environment).split())
    return status, time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024)

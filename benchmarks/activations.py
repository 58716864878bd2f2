"""What each activation costs: to derive, and on `cnn8_erf_flatten` in the place of erf."""

import argparse
import json
import time

import common
import numpy as np

import widelimit as wl
from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.runtime import gram
from widelimit.kernels.runtime.evaluation import Job
from widelimit.kernels.runtime.fitting import fitted_plan
from widelimit.kernels.runtime.sides import sides_of
from widelimit.kernels.support import hardware

NAMES = "relu", "leaky_relu", "gelu", "sin", "tanh", "silu", "elu", "hard_tanh", "relu6"


def seconds(model, x):
    net = wl.Network.from_dict(json.loads(model))
    start = time.perf_counter()
    wl.nngp(net, *np.split(x, 2), progress=False)
    return time.perf_counter() - start


def seconds_to_plan(model, x):
    """To survey the variances, derive or fit, and load compiled code, as a first call does."""
    net = wl.Network.from_dict(json.loads(model))
    sides = sides_of(net, *np.split(x, 2))
    start = time.perf_counter()
    with hardware.using(None):
        graph = gram.graph_on_planes(net, sides)
        plan = fitted_plan(graph, sides, np.dtype(float), "numba", tangent=False, progress=False)
        Job(plan, "numba")
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=512, help="images on each side")
    parser.add_argument("--names", nargs="+", default=NAMES)
    common.add_images_option(parser)
    options = parser.parse_args()
    x = common.images(options.images, 2 * options.count)
    erf = (common.MODELS / "cnn8_erf_flatten.json").read_text()
    seconds(erf, x)  # it loads Numba
    print(common.hardware())
    common.header("Activation", "Route", "Seconds to plan", "Pairs a second", "Cost against erf")
    for name in options.names:
        model = erf.replace("erf", name)
        route = "series" if closed_form(wl.Activation(name).function) is None else "closed form"
        start_up = seconds_to_plan(model, x)
        own = seconds(model, x)
        baseline = seconds(erf, x)
        rate = options.count**2 / own
        common.row(name, route, f"{start_up:.1f}", f"{rate:,.0f}", f"{own / baseline:.1f}")

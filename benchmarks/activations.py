"""What each activation costs: to derive, and on `cnn8_erf_flatten` in the place of erf."""

import argparse
import json
import time

import common
import numpy as np

import widelimit as wl
from widelimit.kernels.expectations.closed_form import closed_form

NAMES = "relu", "leaky_relu", "gelu", "sin", "tanh", "silu", "elu", "hard_tanh", "relu6"


def seconds(model, x):
    net = wl.Network.from_dict(json.loads(model))
    start = time.perf_counter()
    wl.nngp(net, *np.split(x, 2), progress=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=512, help="images on each side")
    parser.add_argument("--names", nargs="+", default=NAMES)
    common.add_images_option(parser)
    options = parser.parse_args()
    x = common.images(options.images, 2 * options.count)
    erf = (common.MODELS / "cnn8_erf_flatten.json").read_text()
    print(common.hardware())
    common.header("Activation", "Route", "First call, s more", "Pairs a second", "Cost against erf")
    for name in options.names:
        model = erf.replace("erf", name)
        first = seconds(model, x)  # it also derives, fits and compiles
        own = seconds(model, x)
        baseline = min(seconds(erf, x) for _ in range(2))
        route = "series" if closed_form(wl.Activation(name).function) is None else "closed form"
        rate = options.count**2 / own
        common.row(
            name, route, f"{max(first - own, 0):.0f}", f"{rate:,.0f}", f"{own / baseline:.1f}"
        )

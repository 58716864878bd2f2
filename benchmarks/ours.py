"""Time widelimit on one job, as peer.py does for neural-tangents. See against_peer.py."""

import json
import sys
import timeit
from pathlib import Path

import numpy as np

import widelimit as wl


def seconds(function, repeats):
    return min(timeit.repeat(function, number=1, repeat=repeats))


def exact(job, net, x1, x2):
    def kernel(count=None):
        keys = {"backend": "numba", "dtype": job["dtype"], "progress": False}
        return getattr(wl, job["kind"])(net, x1[:count], x2[:count], **keys)

    compiling = seconds(lambda: kernel(1), 1)
    np.save(job["output"], kernel(job["batches"][0]))
    return {"rate": len(x1) * len(x2) / seconds(kernel, job["repeats"]), "compile": compiling}


def monte_carlo(job, net, x):
    def estimate():
        keys = {key: job[key] for key in ("width", "draws", "weight_free", "dtype")}
        return wl.monte_carlo(net, x, seed=0, progress=False, **keys)

    first = estimate()
    np.save(job["output"], [first.mean, first.stderr])
    return {"rate": job["draws"] / seconds(estimate, job["repeats"])}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    net = wl.Network.from_dict({"layers": job["layers"]})
    inputs = [np.load(path).astype(job["dtype"]) for path in job["inputs"]]
    print(json.dumps((monte_carlo if "width" in job else exact)(job, net, *inputs)))

"""Time neural-tangents on one model. Runs in the peer's own environment; see against_peer.py."""

import json
import math
import sys
import time
from pathlib import Path

import jax
import numpy as np

jax.config.update("jax_enable_x64", True)

from neural_tangents import stax  # noqa: E402


def translate(layer):
    scales = {
        "W_std": math.sqrt(layer.get("weight_var", 1)),
        "b_std": math.sqrt(layer.get("bias_var", 0)),
    }
    match layer["type"]:
        case "repeat":
            return stax.serial(*map(translate, layer["layers"] * layer["times"]))
        case "conv":
            return stax.Conv(1, tuple(layer["filter"]), padding=layer["padding"].upper(), **scales)
        case "dense":
            return stax.Dense(1, **scales)
    plain = {"relu": stax.Relu, "flatten": stax.Flatten, "global_avg_pool": stax.GlobalAvgPool}
    return plain[layer["type"]]()


def main(job_file):
    job = json.loads(Path(job_file).read_text())
    x1, x2 = np.load(job["x1"]), np.load(job["x2"])
    *_, kernel_fn = stax.serial(*map(translate, job["layers"]))
    kernel = jax.jit(lambda a, b: kernel_fn(a, b, "nngp"))
    rates = {}
    for batch in job["batches"]:
        a, b = jax.device_put(x1[:batch]), jax.device_put(x2[:batch])
        values = kernel(a, b).block_until_ready()  # compiles
        seconds = []
        for _ in range(job["repeats"]):
            start = time.perf_counter()
            kernel(a, b).block_until_ready()
            seconds.append(time.perf_counter() - start)
        rates[batch] = batch**2 / min(seconds)
    print(json.dumps({"rates": rates, "dtype": str(values.dtype), "kernel": values.tolist()}))


if __name__ == "__main__":
    main(sys.argv[1])

"""Time neural-tangents on one job. Runs in the peer's own environment; see against_peer.py."""

import json
import sys
import time
from pathlib import Path

import jax
import neural_tangents as nt
import numpy as np
from neural_tangents import stax


def translate(layer, width):
    scales = {
        "W_std": layer.get("weight_var", 1) ** 0.5,
        "b_std": layer.get("bias_var", 0) ** 0.5,
    }
    match layer["type"]:
        case "repeat":
            return network(layer["layers"] * layer["times"], width)
        case "conv" | "conv_transpose":
            kind = stax.Conv if layer["type"] == "conv" else stax.ConvTranspose
            sizes, strides = tuple(layer["filter"]), tuple(layer["stride"])
            return kind(width, sizes, strides, padding=layer["padding"].upper(), **scales)
        case "concat":
            branches = [network(b, width) if b else stax.Identity() for b in layer["branches"]]
            fan_out = stax.FanOut(len(branches))
            return stax.serial(fan_out, stax.parallel(*branches), stax.FanInConcat(axis=-1))
        case "residual":
            branches = stax.parallel(network(layer["layers"], width), stax.Identity())
            return stax.serial(stax.FanOut(2), branches, stax.FanInSum())
        case "dense":
            return stax.Dense(width, **scales)
        case "avg_pool":
            return stax.AvgPool(tuple(layer["window"]), tuple(layer["stride"]))
    plain = {"relu": stax.Relu, "erf": stax.Erf, "gelu": stax.Gelu, "layer_norm": stax.LayerNorm}
    plain |= {"flatten": stax.Flatten, "global_avg_pool": stax.GlobalAvgPool}
    return plain[layer["type"]]()


def attention(layer, dense, width):
    """Theirs has the dense layer that follows ours as its output matrix."""
    return stax.GlobalSelfAttention(
        *(width, width, width, 1),
        W_key_std=layer["score_var"],  # times W_query_std, which is 1
        W_value_std=layer["weight_var"] ** 0.5,
        W_out_std=dense["weight_var"] ** 0.5,
        b_std=dense["bias_var"] ** 0.5,
    )


def network(layers, width=1):
    remaining, translated = iter(layers), []
    for layer in remaining:
        if layer["type"] == "attention":
            translated.append(attention(layer, next(remaining), width))
        else:
            translated.append(translate(layer, width))
    return stax.serial(*translated)


def timed(function, *arguments):
    start = time.perf_counter()
    values = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, values


def exact(job, x1, x2):
    """Its best batch. The kernel is that of the first, which is the smallest."""
    *_, kernel_fn = network(job["layers"])
    kernel, results = jax.jit(lambda a, b: kernel_fn(a, b, job["kind"])), []
    for batch in job["batches"]:
        sides = jax.device_put(x1[:batch]), jax.device_put(x2[:batch])
        first, values = timed(kernel, *sides)
        best = min(timed(kernel, *sides)[0] for _ in range(job["repeats"]))
        results.append({"rate": batch**2 / best, "batch": batch, "compile": max(first - best, 0)})
        if batch == job["batches"][0]:
            np.save(job["output"], values)
    return max(results, key=lambda result: result["rate"])


def gradient(job, x1, x2):
    """Its best batch, for the value and the gradient in both inputs and the parameters."""

    def loss(x1, x2, values):
        layers = jax.tree.map(lambda entry: values.get(entry, entry), job["layers"])
        *_, kernel_fn = network(layers)
        return jax.numpy.square(kernel_fn(x1, x2, job["kind"])).sum()

    both, results = jax.jit(jax.value_and_grad(loss, argnums=(0, 1, 2))), []
    for batch in job["batches"]:
        arguments = jax.device_put((x1[:batch], x2[:batch], job["parameters"]))
        first, (_, found) = timed(both, *arguments)
        best = min(timed(both, *arguments)[0] for _ in range(job["repeats"]))
        results.append({"rate": batch**2 / best, "batch": batch, "compile": max(first - best, 0)})
        if batch == job["batches"][0]:
            np.save(job["output"], np.hstack([*map(np.ravel, jax.tree.leaves(found))]))
    return max(results, key=lambda result: result["rate"])


def monte_carlo(job, x):
    init_fn, apply_fn, _ = network(job["layers"], job["width"])
    key, draws = jax.random.PRNGKey(0), job["draws"]
    estimate = nt.monte_carlo_kernel_fn(init_fn, apply_fn, key, draws)
    _, values = timed(estimate, x, None, "nngp")
    np.save(job["output"], values)
    best = min(timed(estimate, x, None, "nngp")[0] for _ in range(job["repeats"]))
    return {"rate": draws / best}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    jax.config.update("jax_enable_x64", job["dtype"] == "float64")
    inputs = [np.load(path).astype(job["dtype"]) for path in job["inputs"]]
    run = monte_carlo if "width" in job else gradient if "parameters" in job else exact
    print(json.dumps(run(job, *inputs)))

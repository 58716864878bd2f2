"""widelimit's default path on a CPU against neural-tangents, on the same images, cores and dtype.

The two take turns, and each keeps its best run after warming up. The peer also keeps its best batch
size. Each turn of ours is a new process, and the first starts from an empty cache.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import ceiling
import common
import numpy as np

import widelimit as wl
from widelimit.verify import datasets

REPEATS = 3
FLATTEN, POOL = (32, 64, 128, 256), (2, 4, 6)
COLUMNS = "Model", "Pairs a second", "Peer (batch)", "Ratio", "Difference"
COLUMNS += "Peak MB, ours / peer", "Compile s, ours / peer"


class Case(NamedTuple):
    model: str
    count: int  # of our inputs on each side
    batches: tuple[int, ...]  # of the peer's
    dtype: str = "float64"
    variant: str = ""


CASES = [
    Case("cnn8_relu_flatten", 1024, FLATTEN),
    Case("cnn8_relu_flatten", 1536, FLATTEN, "float32"),
    Case("cnn8_erf_flatten", 1024, FLATTEN),
    Case("cnn8_relu_pool", 32, POOL),
    Case("myrtle5", 48, POOL),
    Case("fcn8_relu", 8192, (256, 512, 1024, 2048)),
    *(
        Case(model, count, batches, variant=variant)
        for model, count, batches in (
            ("cnn8_relu_flatten", 768, FLATTEN[:3]),
            ("cnn8_relu_pool", 24, POOL[:2]),
        )
        for variant in ("32x32x3", "valid", "circular", "ntk")
    ),
    *(Case(model, 16, POOL[:2], variant=v) for model in ("unet", "densenet") for v in ("", "ntk")),
]
# Width, draws and whether ours are weight-free.
SAMPLERS = [(32, 8000, False), (256, 600, False), (256, 3000, True)]


def saved(inputs, folder):
    """The paths of the arrays, for another process."""
    paths = [str(folder / f"x{number}.npy") for number in range(len(inputs))]
    for path, x in zip(paths, inputs, strict=True):
        np.save(path, x)
    return paths


def turns(options, ours, theirs, inputs):
    """Each side's best result, with its first run's compile time, and the values that it saved."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        paths = saved(inputs, folder)
        sides = {"ours": (sys.executable, ours, []), "peer": (options.peer, theirs, [])}
        for _ in range(options.turns):
            for name, (python, job, results) in sides.items():
                files = {"inputs": paths, "output": str(folder / f"{name}.npy")}
                (folder / "job.json").write_text(json.dumps(job | files | {"repeats": REPEATS}))
                script = Path(__file__).with_name(f"{name}.py")
                run = common.measured(python, script, folder / "job.json", cache=folder / "cache")
                if run.status:
                    raise SystemExit(run.errors)
                results.append(json.loads(run.output) | {"peak": run.peak / 1e6})
        return [
            max(results, key=lambda result: result["rate"])
            | {"compile": results[0].get("compile"), "values": np.load(folder / f"{name}.npy")}
            for name, (_, _, results) in sides.items()
        ]


def kernel_job(case, images):
    """The row's name, its job for ours.py and peer.py, and its two sets of inputs."""
    text = json.dumps(common.model(case.model).to_dict())
    if case.variant in ("valid", "circular"):
        text = text.replace('"same"', f'"{case.variant}"')
    x = common.images(images, 2 * case.count * (3 if case.variant == "32x32x3" else 1))
    if case.variant == "32x32x3":  # three images make the channels of one
        x = np.pad(np.concatenate(np.split(x, 3), axis=3), [(0, 0), (2, 2), (2, 2), (0, 0)], "edge")
    if "fcn" in case.model:
        x = x.reshape(len(x), -1)
    kind = "ntk" if case.variant == "ntk" else "nngp"
    job = json.loads(text) | {"dtype": case.dtype, "kind": kind, "batches": case.batches}
    name = ", ".join(filter(None, [f"`{case.model}`", case.variant, case.dtype]))
    return name, job, np.split(x, 2)


def compare(case, options):
    name, job, inputs = kernel_job(case, options.images)
    ours, peer = turns(options, job, job, inputs)

    difference = np.abs(ours["values"] - peer["values"]).max() / np.abs(peer["values"]).max()
    allowed = 1e-4 if case.dtype == "float32" else 1e-6 if job["kind"] == "ntk" else 1e-10
    if peer["values"].dtype != case.dtype or not difference < allowed:
        raise SystemExit(f"{case}: the {peer['values'].dtype} kernels differ by {difference:.1e}")
    net = wl.Network.from_dict({"layers": job["layers"]})
    share = (
        ours["rate"]
        * common.maps(net, inputs[0].shape[1:])
        / ceiling.maps_a_second(net, case.dtype)
    )
    common.row(name, *cells(ours, peer, difference), f"{share:.0%}")


def cells(ours, peer, difference):
    """Those of COLUMNS, after the model's name."""
    return (
        f"{ours['rate']:,.0f}",
        f"{peer['rate']:,.1f} ({peer['batch']})",
        f"{ours['rate'] / peer['rate']:.1f}",
        f"{difference:.0e}",
        f"{ours['peak']:,.0f} / {peer['peak']:,.0f}",
        f"{ours['compile']:.1f} / {peer['compile']:.1f}",
    )


def sampler_job(sampler, images):
    width, draws, weight_free = sampler
    conv = wl.Conv((3, 3), padding="circular", weight_var=2, bias_var=0.01)
    net = wl.Network(wl.Repeat(3, conv, wl.Activation("relu")), wl.GlobalAvgPool())
    x = datasets.standardise(datasets.downsample(common.images(images, 4), (8, 8)))
    job = net.to_dict() | {"dtype": "float32", "width": width, "weight_free": weight_free}
    name = f"{width}, weight-free" if weight_free else str(width)
    return name, job | {"draws": draws}, [x]


def compare_samplers(sampler, options):
    name, job, inputs = sampler_job(sampler, options.images)
    counts = job["draws"], (2000 if job["width"] < 256 else 200)
    ours, peer = turns(options, job, job | {"draws": counts[1]}, inputs)
    # Both draw from one law, so our standard error gives the peer's.
    stderr = ours["values"][1] * np.sqrt(1 + counts[0] / counts[1])
    score = np.abs((ours["values"][0] - peer["values"]) / stderr).max()
    if not score < 6:
        raise SystemExit(f"width {name}: the estimates differ by {score:.1f} standard errors")
    common.row(
        name,
        *(f"{side['rate']:,.0f}" for side in (ours, peer)),
        f"{ours['rate'] / peer['rate']:.1f}",
        f"{score:.1f}",
    )


def add_peer_options(parser):
    parser.add_argument("--peer", required=True, help="the Python that has neural-tangents")
    parser.add_argument("--turns", type=int, default=1, help="more even out a noisy machine")


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    add_peer_options(parser)
    parser.add_argument("--rows", type=int, nargs="*", help="only these, counted from 0")
    common.add_images_option(parser)
    return parser.parse_args()


if __name__ == "__main__":
    options = command_line(__doc__)
    rows = options.rows or range(len(CASES) + len(SAMPLERS))
    print(common.hardware())
    common.header(*COLUMNS, "Of ceiling")
    for number, case in enumerate(CASES):
        if number in rows:
            compare(case, options)
    common.header("Width", "Networks a second", "Peer", "Ratio", "Difference, standard errors")
    for number, sampler in enumerate(SAMPLERS, len(CASES)):
        if number in rows:
            compare_samplers(sampler, options)

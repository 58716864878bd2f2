"""Image pairs a second in float64: widelimit's default path against neural-tangents.

Each side is warmed up and keeps its best of three runs. The peer also keeps its best batch size.
"""

import argparse
import json
import subprocess
import tempfile
import timeit
from pathlib import Path

import common
import numpy as np

import widelimit as wl
from widelimit.kernels import backends

REPEATS = 3
# The model, our inputs on each side, and the peer's batch sizes.
CASES = [("cnn8_relu_flatten", 512, [64, 128, 256, 384]), ("cnn8_relu_pool", 16, [2, 4, 6, 8])]


def peer(python, model, x1, x2, batches):
    with tempfile.TemporaryDirectory() as folder:
        job = {"layers": json.loads(model.read_text())["layers"], "batches": batches}
        for name, x in (("x1", x1), ("x2", x2)):
            job[name] = f"{folder}/{name}.npy"
            np.save(job[name], x)
        Path(folder, "job.json").write_text(json.dumps(job | {"repeats": REPEATS}))
        script = Path(__file__).with_name("peer.py")
        done = subprocess.run(
            [python, script, f"{folder}/job.json"], capture_output=True, text=True
        )
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def compare(name, count, batches, options):
    model = common.MODELS / f"{name}.json"
    net = wl.load_model(model)
    x1, x2 = np.split(common.images(options.images, 2 * count), 2)
    ours = wl.nngp(net, x1, x2)
    rate = count**2 / min(timeit.repeat(lambda: wl.nngp(net, x1, x2), number=1, repeat=REPEATS))
    theirs = peer(options.peer, model, x1, x2, batches)
    size = batches[-1]
    difference = np.abs(ours[:size, :size] - theirs["kernel"]).max() / np.abs(ours).max()
    if theirs["dtype"] != "float64" or not difference < 1e-10:
        raise SystemExit(f"{name}: the {theirs['dtype']} kernels differ by {difference:.1e}")
    batch, best = max(theirs["rates"].items(), key=lambda item: item[1])
    return (
        f"| `{name}` | {rate:,.0f} | {best:,.1f} ({batch}) | {rate / best:.1f} | {difference:.0e} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python that has neural-tangents")
    common.add_images_option(parser)
    options = parser.parse_args()
    print(f"{common.hardware()}, back end {backends.resolve('auto')}\n")
    print("| Model | widelimit | neural-tangents (batch) | Ratio | Difference |")
    print("| --- | --- | --- | --- | --- |", flush=True)
    for case in CASES:
        print(compare(*case, options), flush=True)

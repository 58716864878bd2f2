"""This checkout against an earlier commit, on the rows of against_peer.py that both can run.

Each runs in a process of its own, and they take turns, so that a machine's drift meets both alike.
The speed is the median of the turns' ratios. A row also says how far the results differ, and how
many operations the generated source has. The earlier commit must know the row's layers.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import against_peer
import common
import numpy as np

CHECKOUT = Path(__file__).parents[1]
WORKER = Path(__file__).with_name("on_request.py")


def export(commit, folder):
    archive = subprocess.run(
        ["git", "archive", commit], cwd=CHECKOUT, capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="tar")


def started(root, folder, side):
    command = sys.executable, WORKER, folder / "job.json", folder / f"{side}.npy"
    environment = os.environ | {"PYTHONPATH": str(root / "src")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def seconds(worker):
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare(name, job, inputs, earlier, turns):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.json").write_text(
            json.dumps(job | {"inputs": against_peer.saved(inputs, folder)})
        )
        with started(earlier, folder, "then") as then, started(CHECKOUT, folder, "now") as now:
            operations = [worker.stdout.readline().strip() for worker in (then, now)]
            speeds = []
            for turn in range(turns):
                order = (now, then) if turn % 2 else (then, now)
                taken = {worker: seconds(worker) for worker in order}
                speeds.append(taken[then] / taken[now])
        old, new = (np.load(folder / f"{side}.npy") for side in ("then", "now"))

    lower, median, upper = np.percentile(speeds, [25, 50, 75])
    difference = np.abs(new - old).max() / np.abs(old).max()
    common.row(
        name,
        f"{median:.3f}",
        f"{lower:.2f} to {upper:.2f}",
        f"{difference:.0e}",
        " / ".join(operations),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--turns", type=int, default=10, help="more even out a noisy machine")
    parser.add_argument("--rows", type=int, nargs="*", help="only these, counted from 0")
    parser.add_argument("--divide", type=int, default=1, help="the kernels' inputs by this")
    common.add_images_option(parser)
    options = parser.parse_args()

    cases = (case._replace(count=case.count // options.divide) for case in against_peer.CASES)
    rows = [(against_peer.kernel_job, case) for case in cases]
    rows += [(against_peer.sampler_job, sampler) for sampler in against_peer.SAMPLERS]
    print(common.hardware())
    common.header(
        "Row", "Speed, now over then", "Quartiles", "Difference", "Operations, then / now"
    )
    with tempfile.TemporaryDirectory() as earlier:
        export(options.commit, earlier)
        for number in options.rows or range(len(rows)):
            make_job, row = rows[number]
            compare(*make_job(row, options.images), Path(earlier), options.turns)

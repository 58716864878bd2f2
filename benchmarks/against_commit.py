"""This checkout against an earlier commit, on the rows of against_peer.py that both can run.

The two take turns, each in a new process, and each keeps its best run. A row also says how far the
results differ, and how many operations the generated source has.
"""

import argparse
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import against_peer
import common
import numpy as np

CHECKOUT = Path(__file__).parents[1]
OURS = Path(__file__).with_name("ours.py")


def export(commit, folder):
    archive = subprocess.run(
        ["git", "archive", commit], cwd=CHECKOUT, capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="tar")


def compare(name, job, inputs, earlier, turns):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = job | {"inputs": against_peer.saved(inputs, folder), "repeats": against_peer.REPEATS}
        results = {"then": [], "now": []}
        for turn in range(turns):
            sides = [("then", earlier), ("now", CHECKOUT)]
            for side, root in sides[::-1] if turn % 2 else sides:
                (folder / "job.json").write_text(
                    json.dumps(job | {"output": f"{folder / side}.npy"})
                )
                command = sys.executable, OURS, folder / "job.json"
                run = common.measured(
                    *command, cache=earlier / f"cache-{side}", source=root / "src"
                )
                if run.status:
                    last_line = run.errors.strip().splitlines()[-1]
                    common.row(name, f"fails {side}: {last_line[:80]}", *[""] * 4)
                    return
                results[side].append(json.loads(run.output))
        values = [np.load(folder / f"{side}.npy") for side in results]

    then, now = (max(runs, key=lambda result: result["rate"]) for runs in results.values())
    common.row(
        name,
        f"{then['rate']:,.0f}",
        f"{now['rate']:,.0f}",
        f"{now['rate'] / then['rate']:.3f}",
        f"{np.abs(values[0] - values[1]).max() / np.abs(values[0]).max():.0e}",
        " / ".join(str(result.get("operations", "-")) for result in (then, now)),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--turns", type=int, default=2, help="more even out a noisy machine")
    parser.add_argument("--rows", type=int, nargs="*", help="only these, counted from 0")
    parser.add_argument("--divide", type=int, default=1, help="the kernels' inputs by this")
    common.add_images_option(parser)
    options = parser.parse_args()

    cases = (case._replace(count=case.count // options.divide) for case in against_peer.CASES)
    rows = [(against_peer.kernel_job, case) for case in cases]
    rows += [(against_peer.sampler_job, sampler) for sampler in against_peer.SAMPLERS]
    print(common.hardware())
    common.header("Row", "Rate then", "Rate now", "Ratio", "Difference", "Operations, then / now")
    with tempfile.TemporaryDirectory() as earlier:
        export(options.commit, earlier)
        for number in options.rows or range(len(rows)):
            make_job, row = rows[number]
            compare(*make_job(row, options.images), Path(earlier), options.turns)

"""How often each statistical claim, and each check of a user's work, errs over consecutive seeds.

Finished seeds are kept in the log, so the same command goes on where it stopped.
"""

import argparse
import collections
import json
import multiprocessing
from pathlib import Path

import common
import hard_families
from scipy import stats

import widelimit as wl
from widelimit.kernels.support import hardware
from widelimit.kernels.support.progress import Progress
from widelimit.verify.engine import decide, setups
from widelimit.verify.suite.catalog import catalog
from widelimit.verify.suite.run import run

STATISTICAL = [claim.id for claim in catalog().values() if "statistical" in claim.methods]
GROUPS = {  # the headline claims share their draws
    "headline": [name for name in STATISTICAL if catalog()[name].objection],
    **{name: [name] for name in STATISTICAL if not catalog()[name].objection},
    "check_kernel": [],
    **{group: [] for group in hard_families.GROUPS},
}


def claims(ids, seed, effort):
    """For each: whether it was wrong, whether inconclusive, and planted errors caught, of all."""
    rows = {}
    for outcome in run(ids, seed=seed, effort=effort, threads=1).outcomes:
        claim, findings = outcome.claim, outcome.findings
        planted = findings.evidence if claim.erratum else findings.controls
        planted = [check for check in planted if check.method == "statistical"]
        undecided = outcome.verdict == "inconclusive"
        wrong = outcome.verdict != claim.expected and not undecided
        rows[claim.id] = [wrong, undecided, sum(map(decide.caught, planted)), len(planted)]
    return rows


def kernels(seed):
    net, x = setups.cnn(2), setups.inputs(4, 1)
    kernel = wl.nngp(net, x, backend="numpy")
    one_pair = kernel.copy()
    one_pair[[0, 1], [1, 0]] += 0.05 * (kernel[0, 0] * kernel[1, 1]) ** 0.5
    true, *planted = (
        wl.check_kernel(net, x, claimed, seed=seed, threads=1, progress=False).verdict
        for claimed in (kernel, 1.03 * kernel, one_pair)
    )
    return {"check_kernel": counted([true], planted)}


def counted(true, false):
    """A row, from the verdicts on what is true and on what is false."""
    wrong = "refuted" in true or "confirmed" in false
    return [wrong, "inconclusive" in true, false.count("refuted"), len(false)]


def measure(job):
    group, seed, effort = job
    if group in hard_families.GROUPS:
        rows = {
            name: counted(*family(seed)) for name, family in hard_families.GROUPS[group].items()
        }
    elif group == "check_kernel":
        rows = kernels(seed)
    else:
        rows = claims(GROUPS[group], seed, effort)
    return {"job": job, "rows": rows}


def show(records):
    totals = collections.defaultdict(list)
    for record in records:
        for name, row in record["rows"].items():
            totals[name].append(row)
    common.header("Claim", "Seeds", "Wrong verdicts", "Inconclusive", "Planted errors caught")
    for name in [*STATISTICAL, "check_kernel", *hard_families.FAMILIES]:
        if name not in totals:
            continue
        wrong, undecided, caught, planted = map(sum, zip(*totals[name], strict=True))
        cells = len(totals[name]), wrong, undecided, f"{caught:,} of {planted:,}"
        common.row(name if name in hard_families.FAMILIES else f"`{name}`", *map(str, cells))
    wrong, count = (
        sum(row[0] for rows in totals.values() for row in rows),
        sum(map(len, totals.values())),
    )
    bound = stats.binomtest(wrong, count, alternative="less").proportion_ci().high
    print(f"\n{wrong} wrong verdicts in {count:,}: a rate under {bound:.1e}, at 95% confidence")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--log", type=Path, default=Path("calibration.jsonl"))
    parser.add_argument("--processes", type=int, default=hardware.cores())
    options = parser.parse_args()
    jobs = [
        [group, seed, options.effort] for seed in range(options.count) for group in options.groups
    ]
    with options.log.open("a+") as log:
        log.seek(0)
        records = [record for record in map(json.loads, log) if record["job"] in jobs]
        done = [record["job"] for record in records]
        missing = [job for job in jobs if job not in done]
        pool = multiprocessing.get_context("spawn").Pool(options.processes)
        with pool, Progress("seeds", len(missing), show=True) as bar:
            for record in pool.imap_unordered(measure, missing):
                print(json.dumps(record), file=log, flush=True)
                records.append(record)
                bar.advance(1)
    show(records)

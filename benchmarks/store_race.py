"""Release jobs together on one new store, round after round, and count what goes wrong."""

import argparse
import collections
import multiprocessing
import shutil
import tempfile
from pathlib import Path

import numpy as np

import widelimit as wl

X = np.arange(12.0).reshape(4, 3)
OUTCOMES = ("right", "refused", "wrong kernel", "raw error")
FAULTS = ("wrong kernel", "raw error", "bad round")


def outcome(weight_var, store):
    net = wl.Network(wl.Dense(weight_var=weight_var))
    try:
        kernel = wl.nngp(net, X, store=store, backend="numpy", threads=1, progress=False)
    except wl.InputError as error:
        return "refused" if "made for another model" in str(error) else "raw error"
    except Exception:
        return "raw error"
    return "right" if np.allclose(kernel, weight_var * X @ X.T / 3) else "wrong kernel"


def job(number, weight_var, folder, rounds, barrier, results):
    """Each round has a race, and then a second visit for what the store serves afterwards."""
    outcome(weight_var, folder / f"warm-up-{number}")
    for round_number in range(rounds):
        store, visits = folder / str(round_number), []
        for _ in range(2):
            barrier.wait(timeout=120)
            visits.append(outcome(weight_var, store))
        results.put((round_number, weight_var, visits))
        if barrier.wait(timeout=120) == 0:
            shutil.rmtree(store)


def race(weight_vars, rounds, folder):
    """How often each outcome came, with a job for each of `weight_vars`.

    A round is bad unless the jobs of one model are served twice, and all others refused twice.
    """
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(len(weight_vars)), context.Queue()
    jobs = [
        context.Process(target=job, args=(number, weight_var, folder, rounds, barrier, results))
        for number, weight_var in enumerate(weight_vars)
    ]
    for process in jobs:
        process.start()
    by_round = collections.defaultdict(list)
    for _ in range(rounds * len(jobs)):
        round_number, weight_var, visits = results.get(timeout=300)
        by_round[round_number] += [(weight_var, visit) for visit in visits]
    for process in jobs:
        process.join()
    counts = collections.Counter()
    for visits in by_round.values():
        counts.update(visit for _, visit in visits)
        counts["bad round"] += not any(
            all(visit == ("right" if model == winner else "refused") for model, visit in visits)
            for winner in weight_vars
        )
    return counts


def main(options):
    faults = 0
    for name, models in (("two models", 2), ("one model", 1)):
        weight_vars = [1 + number % models for number in range(options.jobs)]
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            counts = race(weight_vars, options.rounds, Path(scratch))
        found = ", ".join(f"{kind} {counts[kind]:,}" for kind in (*OUTCOMES, "bad round"))
        print(f"{name}, {options.jobs} jobs, {options.rounds:,} rounds: {found}", flush=True)
        faults += sum(counts[kind] for kind in FAULTS)
    return faults > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--folder", help="on the file system to try; a temporary one by default")
    raise SystemExit(main(parser.parse_args()))

"""Run `widelimit verify` for consecutive seeds, and count the runs with no surprise."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import common


def main(options, folder):
    print(common.hardware())
    passed, times = 0, []
    for seed in range(options.first, options.first + options.count):
        report = folder / f"{seed}.json"
        settings = ("--effort", options.effort, "--seed", str(seed), "--json", report)
        # The first run starts from an empty cache, so it also compiles.
        status, seconds, *_ = common.widelimit(
            "verify", *options.claims, *settings, cache=folder / "cache"
        )
        claims = json.loads(report.read_text())["claims"]
        problems = [
            f"{check['name']} ({check['network']})"
            for claim in claims
            if claim["expected"] == "confirmed"
            for check in claim["evidence"] + claim["controls"]
            if check.get("verdict") not in ("confirmed", None) or check.get("caught") is False
        ]
        passed += status == 0 and not problems
        times.append(seconds)
        print(
            f"seed {seed}: exit status {status}, {seconds:.1f} s", *problems, sep="; ", flush=True
        )
    print(
        f"{options.effort}: {passed} of {options.count} give every expected verdict and catch "
        f"every control; median {statistics.median(times):.1f} s, slowest {max(times):.1f} s"
    )
    return passed != options.count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claims", nargs="*", help="all by default")
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20)
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(main(parser.parse_args(), Path(scratch)))

"""A two-block pre-norm encoder on 64 tokens, against neural-tangents, as in against_peer.py."""

import argparse

import against_peer
import common
import numpy as np

TOKENS, CHANNELS = 64, 32
ALLOWED = {"nngp": 1e-10, "ntk": 1e-6}


def compare(kind, options):
    x = np.random.default_rng(0).normal(size=(2 * options.count, TOKENS, CHANNELS))
    batches = sorted(options.batches)
    job = common.model("encoder2").to_dict()
    job |= {"dtype": "float64", "kind": kind, "batches": batches}
    ours, peer = against_peer.turns(options, job, job, np.split(x, 2))

    difference = np.abs(ours["values"] - peer["values"]).max() / np.abs(peer["values"]).max()
    if peer["values"].dtype != "float64" or not difference < ALLOWED[kind]:
        raise SystemExit(f"{kind}: the {peer['values'].dtype} kernels differ by {difference:.1e}")
    common.row(f"`encoder2`, {kind}", *against_peer.cells(ours, peer, difference))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    against_peer.add_peer_options(parser)
    parser.add_argument("--count", type=int, default=192, help="our inputs on each side")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 8, 16, 32, 64])
    common.add_images_option(parser)  # unused, but `make bench` gives every script the same ARGS
    options = parser.parse_args()
    if max(options.batches) > options.count:
        parser.error("no batch of the peer's may be larger than --count")
    print(common.hardware())
    common.header(*against_peer.COLUMNS)
    for kind in ALLOWED:
        compare(kind, options)

"""Wall time and peak memory of the graph NTK of a whole TU set, by `widelimit kernel`.

The network is that of Du et al. 2019, with three blocks of two layers. Each run is a new process,
and its time includes starting Python and reading the files.
"""

import argparse
import tempfile
from pathlib import Path

import common
import numpy as np

import widelimit as wl

MODEL = common.MODELS / "gntk3.json"


def main(options, folder):
    graphs = wl.read_graphs(options.graphs)[0][: options.count]
    nodes = [len(graph.features) for graph in graphs]
    checked = np.unique([0, np.argmin(nodes), np.argmax(nodes), len(graphs) - 1])
    some = [graphs[index] for index in checked]
    expected = wl.ntk(wl.load_model(MODEL), some, backend="numpy", progress=False)

    print(common.hardware())
    common.header("Set", "Graphs", "Nodes", "Cache", "Seconds", "Peak MB")
    output = folder / "k.npy"
    arguments = "kernel", MODEL, options.graphs, "--ntk", "--count", str(len(graphs)), "-o", output
    for state in ("empty", "filled"):
        run = common.widelimit(*arguments, cache=folder / "cache")
        if run.status:
            raise SystemExit(run.errors)
        np.testing.assert_allclose(np.load(output)[np.ix_(checked, checked)], expected, rtol=1e-6)
        sizes = f"{len(graphs):,}", f"{sum(nodes):,}"
        common.row(
            options.graphs.stem, *sizes, state, f"{run.seconds:.1f}", f"{run.peak / 1e6:,.0f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", type=Path, help="a folder or a zip, such as PROTEINS")
    parser.add_argument("--count", type=int, help="only so many graphs, from the first")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))

"""Write this folder's files. Run it with the release that they are to stand for."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import interface
import numpy as np

import widelimit as wl
from widelimit.cli import app
from widelimit.kernels.activations import ACTIVATIONS
from widelimit.kernels.inference import tiles
from widelimit.verify.reproductions import mmd

HERE = Path(__file__).absolute().parent
X = (np.arange(5 * 3 * 4 * 2).reshape(5, 3, 4, 2) ** 2 % 17 - 8) / 8  # exact on any machine
SMALL_MMD = mmd.Size(50, 200)
REPORTS = {
    "report.json": ("pooling-invariance", "--data", "x.npy"),
    "erratum_report.json": ("footnote-9-as-printed",),
}


def other_layers():
    """With every_layer.toml, these have every type of layer."""
    conv = wl.Conv([3], padding="valid")
    named = [layer for name in ACTIVATIONS for layer in (wl.Dense(), wl.Activation(name))]
    return {
        "activations": wl.Network(wl.Flatten(), *named),
        "max_pool": wl.Network(conv, wl.MaxPool([2]), wl.GlobalAvgPool()),
        "pixel": wl.Network(wl.Residual(conv, shortcut=conv), wl.Pixel([1])),
    }


def stored_jobs(net, folder):
    """Every kind of store, and the array of a test set."""
    options = {"backend": "numpy", "progress": False}
    drawn = wl.RandomNetworks(net, width=3, draws=4, seed=5)
    fitted = {"noise_var": 0.1, **options}
    return {
        "nngp": wl.nngp(net, X, store=folder / "nngp", **options),
        "ntk": wl.ntk(net, X, X[:3] / 2, dtype="float32", store=folder / "ntk", **options),
    } | {
        f"{name} mean": wl.posterior(model, X, X[:, 0, 0, 0], store=folder / name, **fitted)
        .predict(-X[:2], variance=False)
        .mean
        for name, model in (("nngp", net), ("monte-carlo", drawn))
    }


def verify_command(report):
    return ["verify", *REPORTS[report], "--effort", "quick", "--backend", "numpy", "--json", report]


def _write(name, table):
    """A line for each entry."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    (HERE / "interface").mkdir(exist_ok=True)
    for module in interface.MODULES:
        _write(f"interface/widelimit{module}.json", interface.of_module(f"widelimit{module}"))
    _write("interface/commands.json", interface.of_commands())

    net = wl.load_model(HERE / "every_layer.toml")
    for name, model in ({"every_layer": net} | other_layers()).items():
        (HERE / f"{name}.json").write_text(json.dumps(model.to_dict()) + "\n")

    tiles.LARGEST_TILE, mmd.DEFAULT = 4, SMALL_MMD
    os.chdir(tempfile.mkdtemp())
    np.save("x.npy", X)
    results = stored_jobs(net, Path("stores"))
    _write("results.json", {name: values.tolist() for name, values in results.items()})
    reproduce = ["reproduce", "mmd", "--store", "stores/mmd", "--json", str(HERE / "mmd.json")]
    app(reproduce, standalone_mode=False)
    for name in REPORTS:
        app(verify_command(name), standalone_mode=False)
        shutil.copy(name, HERE)
    shutil.make_archive(str(HERE / "stores"), "zip", "stores")


if __name__ == "__main__":
    main()

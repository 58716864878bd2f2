import json

import numpy as np
from scipy import special

import widelimit as wl

# A statistical test here fails on correct code at most this often, whatever its seed.
FALSE_ALARM = 1e-6

_BLOCK = wl.Conv((3, 3), weight_var=2, bias_var=0.1), wl.Activation("relu")
POOLING = wl.Network(*_BLOCK, wl.AvgPool((2, 2)), *_BLOCK, wl.GlobalAvgPool())
EVERY_LAYER = wl.Network(
    wl.Conv([3], bias_var=0.1),
    wl.Residual(wl.Activation("relu"), wl.Local([2])),
    wl.LayerNorm(),
    wl.Activation("hard_tanh"),
    wl.Dropout(0.2),
    wl.AvgPool([6], stride=2, padding="same"),
    wl.GlobalAvgPool(),
    wl.Dense(),
    wl.Activation("tanh"),
    wl.Dense(),
    wl.Activation("gelu"),
)


def z_limit(comparisons):
    return -special.ndtri(FALSE_ALARM / (2 * comparisons))


def assert_close(actual, expected, tolerance):
    """Relative to the kernel's largest entry."""
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def cnn(activation="relu", readout=None, depth=2, **keys):
    conv = wl.Conv((3, 3), **{"weight_var": 2} | keys)
    body = wl.Repeat(depth, conv, wl.Activation(activation))
    return wl.Network(body, readout or wl.Flatten(), wl.Dense())


def fcn(activation="relu", depth=1, **keys):
    return wl.Network(wl.Repeat(depth, wl.Dense(**keys), wl.Activation(activation)), wl.Dense())


def edited(net, change):
    """The network with `change` applied to the table of every layer, at any depth."""

    def edit(table):
        inner = {key: [*map(edit, table[key])] for key in ("layers", "shortcut") if key in table}
        if "branches" in table:
            inner["branches"] = [[*map(edit, branch)] for branch in table["branches"]]
        return change(table | inner)

    return wl.Network.from_dict({"layers": [*map(edit, net.to_dict()["layers"])]})


def random_graphs(sizes, channels=2):
    """Directed, so that a transposed adjacency shows."""
    generator = np.random.default_rng(0)
    return [
        wl.Graph(generator.normal(size=(size, channels)), generator.random((size, size)) < 0.4)
        for size in sizes
    ]


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)

import numpy as np
from scipy import special

import widelimit as wl

# A statistical test here fails on correct code at most this often, whatever its seed.
FALSE_ALARM = 1e-6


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
        return change(table | inner)

    return wl.Network.from_dict({"layers": [*map(edit, net.to_dict()["layers"])]})

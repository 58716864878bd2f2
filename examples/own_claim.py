"""A claim of your own. Run it with: widelimit verify examples/own_claim.py"""

import numpy as np

import widelimit as wl
from widelimit.testing import claim

NET = wl.Network(wl.Dense(), wl.Activation("cos"), wl.Dense())
X = np.array([[1.0, 0.0], [0.5, 1.0], [-1.0, 2.0]])


def derived(x, sign=1):
    """cos u cos v is the mean of cos(u - v) and cos(u + v)."""
    k = x @ x.T / x.shape[1]
    variances = np.add.outer(np.diag(k), np.diag(k))
    return (np.exp(k - variances / 2) + sign * np.exp(-k - variances / 2)) / 2


def with_a_sign_slip(seed):
    return wl.check_kernel(NET, X, derived(X, sign=-1), seed=seed)


@claim("cosine-kernel", "One cosine layer has my kernel.", control=with_a_sign_slip)
def cosine_kernel(seed):
    return wl.check_kernel(NET, X, derived, seed=seed)

"""What the fork server loads once for all mutants: the libraries, and nothing of widelimit."""

import gc
import importlib

import numba

for name in (
    *("coverage", "mpmath", "psutil", "rich.progress", "sympy", "threadpoolctl"),
    *("scipy.interpolate", "scipy.linalg", "scipy.optimize", "scipy.special", "scipy.stats"),
):
    importlib.import_module(name)

numba.njit("int64(int64)")(lambda n: n)  # the first compilation loads Numba's registries
gc.freeze()

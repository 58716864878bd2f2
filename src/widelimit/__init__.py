"""Derive and verify the Gaussian-process limits of wide neural networks."""

from widelimit.kernels.errors import InputError
from widelimit.kernels.gram import nngp
from widelimit.kernels.layers import (
    Activation,
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    Local,
    Pixel,
    Project,
    Repeat,
)
from widelimit.kernels.model_file import load_model
from widelimit.kernels.network import Network
from widelimit.limits.monte_carlo import MonteCarloKernel, monte_carlo, sample

__all__ = [
    "Activation",
    "Conv",
    "Dense",
    "Flatten",
    "GlobalAvgPool",
    "InputError",
    "Local",
    "MonteCarloKernel",
    "Network",
    "Pixel",
    "Project",
    "Repeat",
    "load_model",
    "monte_carlo",
    "nngp",
    "sample",
]

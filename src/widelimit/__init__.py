"""Derive and verify the Gaussian-process limits of wide neural networks."""

from widelimit.kernels.derive import Derivation, derive
from widelimit.kernels.errors import AccuracyWarning, InputError
from widelimit.kernels.gram import nngp, ntk
from widelimit.kernels.layers import (
    Activation,
    AvgPool,
    Conv,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    Local,
    MaxPool,
    Pixel,
    Project,
    Repeat,
    Residual,
)
from widelimit.kernels.model_file import load_model
from widelimit.kernels.network import Network
from widelimit.kernels.phase import phase_diagram
from widelimit.kernels.propagation import CriticalPoint, FixedPoint, critical_point, fixed_point
from widelimit.kernels.source import generated_source
from widelimit.kernels.symbolic_kernel import SymbolicKernel, symbolic_kernel
from widelimit.limits.monte_carlo import MonteCarloKernel, monte_carlo, sample
from widelimit.verify.datasets import fashion_mnist

__all__ = [
    "AccuracyWarning",
    "Activation",
    "AvgPool",
    "Conv",
    "CriticalPoint",
    "Dense",
    "Derivation",
    "Dropout",
    "FixedPoint",
    "Flatten",
    "GlobalAvgPool",
    "InputError",
    "LayerNorm",
    "Local",
    "MaxPool",
    "MonteCarloKernel",
    "Network",
    "Pixel",
    "Project",
    "Repeat",
    "Residual",
    "SymbolicKernel",
    "critical_point",
    "derive",
    "fashion_mnist",
    "fixed_point",
    "generated_source",
    "load_model",
    "monte_carlo",
    "nngp",
    "ntk",
    "phase_diagram",
    "sample",
    "symbolic_kernel",
]

"""Derive and verify the Gaussian-process limits of wide neural networks."""

from widelimit._version import __version__ as __version__
from widelimit.kernels.analysis.derive import Derivation, derive
from widelimit.kernels.analysis.generated_source import generated_source
from widelimit.kernels.analysis.phase import phase_diagram
from widelimit.kernels.analysis.propagation import (
    CriticalPoint,
    FixedPoint,
    critical_point,
    fixed_point,
)
from widelimit.kernels.analysis.symbolic_kernel import SymbolicKernel, symbolic_kernel
from widelimit.kernels.corrections.finite_width import FiniteWidth, finite_width
from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.inference.posterior import Posterior, posterior
from widelimit.kernels.inference.prediction import Prediction
from widelimit.kernels.inference.selection import Selection, select
from widelimit.kernels.model.layers import (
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
from widelimit.kernels.model.model_file import load_model
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.errors import AccuracyWarning, InputError
from widelimit.limits.posterior import FinitePosterior, FinitePrediction, finite_posterior
from widelimit.limits.sampling.monte_carlo import MonteCarloKernel, monte_carlo, sample
from widelimit.limits.sampling.random_networks import RandomNetworks
from widelimit.verify.checks.check_kernel import check_kernel
from widelimit.verify.checks.check_sampler import check_sampler
from widelimit.verify.datasets import fashion_mnist
from widelimit.verify.engine.sequential import KernelCheck

__all__ = [
    "AccuracyWarning",
    "Activation",
    "AvgPool",
    "Conv",
    "CriticalPoint",
    "Dense",
    "Derivation",
    "Dropout",
    "FinitePosterior",
    "FinitePrediction",
    "FiniteWidth",
    "FixedPoint",
    "Flatten",
    "GlobalAvgPool",
    "InputError",
    "KernelCheck",
    "LayerNorm",
    "Local",
    "MaxPool",
    "MonteCarloKernel",
    "Network",
    "Pixel",
    "Posterior",
    "Prediction",
    "Project",
    "RandomNetworks",
    "Repeat",
    "Residual",
    "Selection",
    "SymbolicKernel",
    "check_kernel",
    "check_sampler",
    "critical_point",
    "derive",
    "fashion_mnist",
    "finite_posterior",
    "finite_width",
    "fixed_point",
    "generated_source",
    "load_model",
    "monte_carlo",
    "nngp",
    "ntk",
    "phase_diagram",
    "posterior",
    "sample",
    "select",
    "symbolic_kernel",
]

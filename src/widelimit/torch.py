"""The bridge to PyTorch. It needs the extra `torch`."""

from widelimit.kernels.autograd import nngp, ntk
from widelimit.limits.pytorch.building import to_module
from widelimit.limits.pytorch.empirical.ntk import empirical_ntk
from widelimit.limits.pytorch.linearization import linearize
from widelimit.limits.pytorch.monte_carlo import monte_carlo
from widelimit.limits.pytorch.reading.module import from_module
from widelimit.verify.checks.check_model import ModelCheck, check_model

__all__ = [
    "ModelCheck",
    "check_model",
    "empirical_ntk",
    "from_module",
    "linearize",
    "monte_carlo",
    "nngp",
    "ntk",
    "to_module",
]

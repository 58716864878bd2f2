"""Finite networks as PyTorch modules. Import this only where the extra `torch` is asked for."""

from widelimit.kernels.support import extras

extras.imported("torch", "torch", "this feature")

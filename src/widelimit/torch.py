"""The bridge to PyTorch. It needs the extra `torch`."""

from widelimit.limits.pytorch.building import to_module
from widelimit.limits.pytorch.reading.sequential import from_module
from widelimit.verify.checks.check_model import ModelCheck, check_model

__all__ = ["ModelCheck", "check_model", "from_module", "to_module"]

"""Libraries that only some features need."""

import importlib
from typing import Any

from widelimit.kernels.support.errors import InputError


def imported(module: str, extra: str, feature: str) -> Any:
    """The module, or an InputError that names the `extra` to install for the `feature`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{feature} needs {module}, which cannot be imported ({error}). In the widelimit "
            f"checkout run: pip install '.[{extra}]'"
        ) from None

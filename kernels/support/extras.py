"""Libraries that only some features need."""

import importlib
import json
import shlex
from importlib import metadata
from typing import Any

from widelimit.kernels.support.errors import InputError


def imported(module: str, extra: str, feature: str) -> Any:
    """The module, or an InputError that names the `extra` to install for the `feature`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{feature} needs {module}, which cannot be imported ({error}). {advice(extra)}"
        ) from None


def advice(extra: str) -> str:
    """How to add the `extra` to this installation.

    The package is on no index, so the command must name the place that it came from.
    """
    if origin := _origin():
        return f"Run: pip install {shlex.quote(f'widelimit[{extra}] @ {origin}')}"
    return f"In the widelimit checkout run: pip install '.[{extra}]'"


def _origin() -> str | None:
    """The commit or the archive that the installer recorded (PEP 610), or None for a folder."""
    try:
        record = json.loads(metadata.distribution("widelimit").read_text("direct_url.json") or "{}")
        if "vcs_info" in record:
            return f"{record['vcs_info']['vcs']}+{record['url']}@{record['vcs_info']['commit_id']}"
        return str(record["url"]) if "archive_info" in record else None
    except (metadata.PackageNotFoundError, KeyError, TypeError, ValueError):
        return None

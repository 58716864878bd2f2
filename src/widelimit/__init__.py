"""Derive and verify the Gaussian-process limits of wide neural networks."""

import importlib as _importlib
import typing as _typing

from widelimit._version import __version__ as __version__
from widelimit.kernels.support import allowances as _allowances  # noqa: F401  it reads the environment

if _typing.TYPE_CHECKING:
    from widelimit._public import *
else:
    # The public names take over a second to import, and a command needs few of them or none.

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            _import_public_names()
        if name not in globals():
            raise AttributeError(f"module 'widelimit' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _import_public_names()
        return list(globals())

    def _import_public_names() -> None:
        public = _importlib.import_module("widelimit._public")
        for name in ("__all__", *public.__all__):
            globals().setdefault(name, getattr(public, name))

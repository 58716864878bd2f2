"""Every claim under claims/."""

import functools
import importlib
import pkgutil
from types import ModuleType

from widelimit.verify import claims
from widelimit.verify.claim import Claim


@functools.cache
def sections() -> dict[str, list[Claim]]:
    """Each folder's title and its claims, in the order in which they are reported."""
    packages = sorted(_modules(claims), key=lambda package: package.ORDER)
    return {package.TITLE: sorted(_claims(package), key=lambda c: c.order) for package in packages}


@functools.cache
def catalog() -> dict[str, Claim]:
    """The claims by id."""
    return {claim.id: claim for section in sections().values() for claim in section}


def _modules(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def _claims(package: ModuleType) -> list[Claim]:
    values = (value for module in _modules(package) for value in vars(module).values())
    return [value for value in values if isinstance(value, Claim)]

"""Every claim under claims/."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType

from widelimit.verify import claims
from widelimit.verify.engine.claim import Claim


@functools.cache
def sections() -> dict[str, list[Claim]]:
    """Each folder's title and its claims, in the order in which they are reported."""
    packages = sorted(_modules(claims), key=lambda package: package.ORDER)
    return {package.TITLE: sorted(_claims(package), key=lambda c: c.order) for package in packages}


@functools.cache
def catalog() -> dict[str, Claim]:
    """The claims by id."""
    return {claim.id: claim for section in sections().values() for claim in section}


def by_section(claims: Iterable[Claim]) -> dict[str, list[Claim]]:
    """The claims under their subheadings, which come in the order of their first claims."""
    found: dict[str, list[Claim]] = {}
    for claim in claims:
        subheading = "Headline claims" if claim.is_headline else claim.section
        found.setdefault(subheading, []).append(claim)
    return found


def correction(printed: Claim) -> Claim:
    """The true form of a statement that is false as printed."""
    return catalog()[printed.id.replace("as-printed", "corrected")]


def _modules(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def _claims(package: ModuleType) -> list[Claim]:
    """Those that its modules name, or that they generate as a list called CLAIMS."""
    found = []
    for module in _modules(package):
        found += [value for value in vars(module).values() if isinstance(value, Claim)]
        found += getattr(module, "CLAIMS", [])
    return found

"""Every claim under claims/."""

import functools
import importlib
import pkgutil

from widelimit.verify import claims
from widelimit.verify.claim import Claim


@functools.cache
def catalog() -> dict[str, Claim]:
    """The claims by id, in the order in which they are reported."""
    modules = pkgutil.walk_packages(claims.__path__, f"{claims.__name__}.")
    found = [importlib.import_module(module.name).CLAIM for module in modules if not module.ispkg]
    return {claim.id: claim for claim in sorted(found, key=lambda claim: claim.order)}

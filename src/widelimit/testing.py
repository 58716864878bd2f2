"""For users' own tests and claims. Hypothesis strategies are in `widelimit.strategies`."""

from widelimit.verify.assertions import assert_kernel, assert_sampler
from widelimit.verify.own_claims import claim

__all__ = ["assert_kernel", "assert_sampler", "claim"]

"""The checks as assertions, for users' own tests."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from widelimit.kernels.model.network import Network
from widelimit.verify.checks.check_kernel import check_kernel
from widelimit.verify.checks.check_sampler import Sampler, check_sampler


def assert_kernel(
    net: Network,
    x: ArrayLike,
    claimed: ArrayLike | Callable[..., ArrayLike],
    *,
    seed: int = 0,
    **options: Any,
) -> None:
    """Fail, naming the entries, unless `check_kernel` confirms `claimed`."""
    __tracebackhide__ = True  # pytest then points at the user's line
    options.setdefault("progress", False)
    result = check_kernel(net, x, claimed, seed=seed, **options)
    if not result:
        raise AssertionError(f"with seed {seed}, the claimed kernel is {result}")


def assert_sampler(
    net: Network, x: ArrayLike, sampler: Sampler, *, seed: int = 0, **options: Any
) -> None:
    """Fail, naming the entries, unless `check_sampler` confirms `sampler`."""
    __tracebackhide__ = True
    options.setdefault("progress", False)
    result = check_sampler(net, x, sampler, seed=seed, **options)
    if not result:
        raise AssertionError(f"with seed {seed}, the sampler is {result}")

"""The checks as assertions, for users' own tests."""

from typing import Any

from widelimit.kernels.model.inputs import InputsLike
from widelimit.kernels.model.network import Network
from widelimit.verify.checks.check_formula import check_formula
from widelimit.verify.checks.check_kernel import Claimed, check_kernel
from widelimit.verify.checks.check_sampler import Sampler, check_sampler
from widelimit.verify.engine.claim import Verdict


def assert_kernel(
    net: Network,
    x: InputsLike,
    claimed: Claimed,
    *,
    seed: int = 0,
    kernel: str = "nngp",
    **options: Any,
) -> None:
    """Fail, naming the entries, unless `check_kernel` confirms `claimed`.

    Args:
        net: Any network.
        x: N inputs, as (N, *pixels, channels), or a list of graphs or of sequences.
        claimed: An (N, N) matrix, a function that makes one from `x` or from `x, x`, or a formula.
        seed: It fixes every network, so the test cannot be flaky.
        kernel: Which kernel of `net` is claimed: "nngp" or "ntk".
        **options: Those of `check_kernel`, such as `tolerance` and `budget`.

    Raises:
        AssertionError: If the verdict is "refuted" or "inconclusive".
    """
    __tracebackhide__ = True  # pytest then points at the user's line
    options.setdefault("progress", False)
    result = check_kernel(net, x, claimed, seed=seed, kernel=kernel, **options)
    if not result:
        what = "NTK" if result.kernel == "ntk" else "kernel"
        raise AssertionError(f"with seed {seed}, the claimed {what} is {result}")


def assert_sampler(
    net: Network, x: InputsLike, sampler: Sampler, *, seed: int = 0, **options: Any
) -> None:
    """Fail, naming the entries, unless `check_sampler` confirms `sampler`.

    Args:
        net: A network that has an exact kernel.
        x: N inputs, as (N, *pixels, channels), or a list of graphs or of sequences.
        sampler: `sampler(x, width, seed)` returns one network's outputs, as (N,) or (N, outputs).
        seed: It fixes the seeds that the sampler is given.
        **options: Those of `check_sampler`, such as `tolerance` and `max_draws`.

    Raises:
        AssertionError: If the verdict is "refuted" or "inconclusive".
    """
    __tracebackhide__ = True
    options.setdefault("progress", False)
    result = check_sampler(net, x, sampler, seed=seed, **options)
    if not result:
        raise AssertionError(f"with seed {seed}, the sampler is {result}")


def assert_formula(
    activation: Any, expression: Any, *, require_proof: bool = True, **options: Any
) -> None:
    """Fail, with the counterexample if there is one, unless `check_formula` confirms `expression`.

    Args:
        activation: phi, as a name, text in x, a SymPy expression or an `Activation`.
        expression: The formula for E[phi(u) phi(v)] in k11, k12 and k22, as text or in SymPy.
        require_proof: If false, it is enough that the search finds no counterexample.
        **options: Those of `check_formula`, such as `parameters`, `assume` and `slope`.

    Raises:
        AssertionError: If the verdict is "refuted", or "inconclusive" and a proof is required.
    """
    __tracebackhide__ = True
    options.setdefault("progress", False)
    result = check_formula(activation, expression, **options)
    was_searched = result.verdict == Verdict.INCONCLUSIVE and result.points > 0
    if not result and (require_proof or not was_searched):
        raise AssertionError(f"the formula is {result}")

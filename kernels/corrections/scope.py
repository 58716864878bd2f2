"""Which networks the 1/n theory covers: those that are one chain of affine maps and activations."""

from collections.abc import Iterable

from widelimit.kernels.model import primitives
from widelimit.kernels.model.network import Network, program_of
from widelimit.kernels.model.primitives import Value
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.support.errors import InputError

_EXTRAPOLATE = "Measure the bias with monte_carlo(..., remove_bias='extrapolation')"
# A concat is not among them even if it repeats one value, since it changes the number of channels.
_COVERED = (
    primitives.Input,
    primitives.Weights,
    primitives.Pointwise,
    primitives.Mix,
    primitives.Flattened,
    primitives.Combination,
    primitives.Multiplied,
)


def covered_recursion(network: Network) -> Recursion:
    """The network's equations, each of which reads only the one before. Others are refused.

    A sum or a product passes if the normal form makes it a function of one value, as z + relu(z).
    """
    _require_one_chain(program_of(network).values)
    try:
        recursion = Recursion(network)
    except InputError as error:
        raise InputError(
            f"the 1/n theory needs the exact kernel, but {error}. {_EXTRAPOLATE}"
        ) from None
    for value in recursion.values:
        if len(value.sources) > 1:
            raise _outside(value)
    return recursion


def _require_one_chain(values: Iterable[Value]) -> None:
    """The theory has each hidden layer's channels depend on one layer's weights."""
    last_weights: dict[Value, Value] = {}
    for value in values:
        before = {last_weights[source] for source in value.sources}
        if len(before) > 1 or not isinstance(value, _COVERED):
            raise _outside(value)
        if isinstance(value, primitives.Weights | primitives.Input):
            last_weights[value] = value
        else:
            last_weights[value] = before.pop()


def _outside(value: Value) -> InputError:
    return InputError(
        f"{value.label} is outside the 1/n theory, which covers one chain of layers with weights, "
        "activations, scaling, linear pooling, resizing and a readout that removes the pixels. "
        + _EXTRAPOLATE
    )

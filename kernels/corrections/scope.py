"""Which networks the 1/n theory covers."""

from widelimit.kernels.model import primitives
from widelimit.kernels.model.network import Network, program_of
from widelimit.kernels.model.primitives import Value
from widelimit.kernels.model.program import in_order
from widelimit.kernels.recursion.channel_laws import Laws
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.support.errors import InputError

EXTRAPOLATE = "Measure the bias with monte_carlo(..., remove_bias='extrapolation')"
# A concat is not among them even if it repeats one value, since it changes the number of channels.
_COVERED = (
    primitives.Input,
    primitives.Weights,
    primitives.Pointwise,
    primitives.Mix,
    primitives.Flattened,
    primitives.Combination,
    primitives.Multiplied,
    primitives.Normalised,
)


def covered_recursion(network: Network) -> Recursion:
    """The network's equations, if its only joins are sums of independent terms.

    Any other sum or product passes if the normal form makes it a function of one value, as
    z + relu(z).
    """
    first_use: dict[object, Value] = {}
    for value in program_of(network).values:
        if not isinstance(value, _COVERED):
            raise _outside(value)
        if isinstance(value, primitives.Mix) and isinstance(value.pixel_map, primitives.OwnMap):
            raise _outside(value, ", since each input mixes its pixels in its own way")
        if isinstance(value, primitives.Weights):
            first = first_use.setdefault(value.identity, value)
            if first is not value:  # even where the limit is that of fresh weights
                raise _outside(value, f", since it has the weights of {first.label}")
    try:
        recursion = Recursion(network)
    except InputError as error:
        raise InputError(
            f"the 1/n theory needs the exact kernel, but {error}. {EXTRAPOLATE}"
        ) from None
    laws = Laws()
    for value in in_order([recursion.result.values[0]]):
        laws.add(value)
        if isinstance(value, primitives.Multiplied):
            raise _outside(value)
        if len(value.sources) > 1 and not laws.are_independent(*value.sources):
            raise _outside(value, ", since its branches end in the same weights")
    return recursion


def _outside(value: Value, cause: str = "") -> InputError:
    return InputError(
        f"{value.label} is outside the 1/n theory{cause}. That covers dense and convolutional "
        "layers with fresh weights, positions, activations, scaling, sums of independent branches, "
        "layer norm, linear pooling, resizing and a readout that removes the pixels. "
        f"{EXTRAPOLATE}"
    )

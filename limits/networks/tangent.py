"""The neural tangent kernel of finite networks, from their explicit weights and no autograd."""

from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork

_STEP = 2.0**-17  # of a central difference: about the cube root of float64's rounding


def hidden_response(network: FiniteNetwork, x: Array, normals: Array, direction: Array) -> Array:
    """What the hidden layers add to K_n to make the NTK, as (draws, inputs, inputs).

    The NTK is the covariance of the output's response to a standard normal change of all the
    weights. The final layer's change gives K_n. That of the others is `direction`, which has the
    shape of `normals`, and its mean over the final layer's weights is a product of the features'
    slopes.
    """
    step = _STEP * direction
    step[:, network.mask_keys] = 0  # a dropout mask is no weight
    above = network.forward(x, normals + step).features
    below = network.forward(x, normals - step).features
    slopes: Array = (above - below) / (2 * _STEP)
    return slopes @ slopes.swapaxes(1, 2)

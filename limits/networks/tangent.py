"""The neural tangent kernel of finite networks, from their explicit weights and no autograd.

The NTK is the covariance of the output's response to a standard normal change of all the trained
parameters. The final dense layer's change gives K_n. That of the other layers is taken in one
direction, and its mean over the final layer's weights is a product of the features' slopes.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, whole_number
from widelimit.limits.networks.finite import FiniteNetwork, conditional_kernels
from widelimit.limits.networks.weighted import Weighted

_STEP = 2.0**-17  # of a central difference: about the cube root of float64's rounding
_LEAST_STEP = 2.0**-30


class FiniteTangent:
    """Theta_n = J J^T, where J is the Jacobian of the outputs in the trained parameters.

    Args:
        network: It must have explicit weights.
        nominal_width: None for the NTK parameterisation, whose parameters are the normals. A
            number W asks for the standard one (Sohl-Dickstein et al. 2020). The parameters are
            then the weights and biases of a network of width W, and `network` is that network
            made wider or narrower: a weight is its parameter times sqrt(channels at W / channels).
    """

    def __init__(self, network: FiniteNetwork, nominal_width: int | None = None) -> None:
        if not network.explicit:
            raise InputError("a finite NTK needs explicit weights, so it cannot be weight-free")
        self._network = network
        self._standard = nominal_width is not None
        self._step = _STEP
        self._readout_var = 1.0
        if nominal_width is not None:
            self._reparameterise(whole_number("nominal_width", nominal_width))

    def _reparameterise(self, nominal_width: int) -> None:
        """Write each weight as another scale times a parameter, whose variance is then not 1."""
        given = self._network
        self._network = given.rescaled(functools.partial(_in_standard_form, nominal_width))
        self._parameter_sds = np.ones(given.normals)
        for (old, own), (new, _) in zip(given.weighted, self._network.weighted, strict=True):
            of_weights = np.repeat(old.weight_std / new.weight_std, old.channels)
            of_a_unit = np.append(of_weights, old.bias_std)
            self._parameter_sds[own] = np.tile(np.repeat(of_a_unit, old.width), old.copies)
        if given.readout and self._network.readout:
            ratio = given.readout.weight_std[0] / self._network.readout.weight_std[0]
            self._readout_var = float(ratio) ** 2
        least_sd = self._parameter_sds[self._parameter_sds > 0].min(initial=1)
        self._step = max(_STEP * float(least_sd), _LEAST_STEP)

    def estimates(self, x: Array, normals: Array, direction: Array, kernels: Array) -> Array:
        """For each network, a matrix whose mean over the direction and final layer is Theta_n's.

        Args:
            x: The inputs, (count, *pixels, channels).
            normals: The networks, (draws, normals).
            direction: Of the same shape: uncorrelated numbers of mean 0 and variance 1.
            kernels: K_n of these networks on x, (draws, rows, rows).

        Returns:
            An array (draws, rows, rows).
        """
        network = self._network
        parameters = normals
        if self._standard:
            parameters = normals * devices.of(normals).asarray(self._parameter_sds)
        hidden = self._readout_var * hidden_response(network, x, parameters, direction, self._step)
        if network.readout is None or not network.readout.trainable:
            return hidden
        if self._standard:
            kernels = conditional_kernels(network, network.forward(x, parameters).features)
        return kernels + hidden


def _in_standard_form(nominal_width: int, layer: Weighted) -> Weighted:
    """The layer as a function of its parameters. One whose bias_var is 0 has no bias."""
    nominal_channels = layer.input_multiple * nominal_width or layer.channels
    scale = math.sqrt(nominal_channels / layer.channels)
    return replace(
        layer,
        weight_std=np.full(len(layer.weight_std), scale),
        bias_std=1.0 if layer.bias_std else 0.0,
    )


def hidden_response(
    network: FiniteNetwork, x: Array, normals: Array, direction: Array, step: float = _STEP
) -> Array:
    """s s^T, where s is the features' slope as the trained layers' normals move in `direction`.

    Args:
        network: It must have explicit weights.
        x: The inputs, (count, *pixels, channels).
        normals: The networks, (draws, normals).
        direction: Of the same shape.
        step: That of the central difference.

    Returns:
        An array (draws, rows, rows).
    """
    change = step * direction
    change[:, network.mask_keys] = 0  # a dropout mask is no weight
    for layer, own in network.weighted:
        if not layer.trainable:
            change[:, own] = 0
    above = network.forward(x, normals + change).features
    below = network.forward(x, normals - change).features
    slopes: Array = (above - below) / (2 * step)
    return slopes @ slopes.swapaxes(1, 2)

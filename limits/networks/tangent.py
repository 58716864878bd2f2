"""The neural tangent kernel of finite networks, from their explicit weights and no autograd.

The NTK is the covariance of the output's response to a standard normal change of all the trained
parameters. The final dense layer's change gives K_n. That of the other layers is taken in one
direction, and its mean over the final layer's weights is a product of the features' slopes.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, whole_number
from widelimit.limits.networks.batch_norm import WholeBatch
from widelimit.limits.networks.finite import FiniteNetwork, conditional_kernels
from widelimit.limits.networks.weighted import Weighted


class FiniteTangent:
    """An estimate bias_var + F F^T of Theta_n = J J^T, for the Jacobian J in trained parameters.

    F holds the features' slopes and, if the final dense layer is trained, the features. Its mean
    over directions is Theta_n's over the weights of that layer.

    Args:
        network: If it is drawn within a span, that must count each input twice.
        nominal_width: None for the NTK parameterisation, whose parameters are the normals. A
            number W asks for the standard one (Sohl-Dickstein et al. 2020). The parameters are
            then the weights and biases of a network of width W, and `network` is that network
            made wider or narrower: a weight is its parameter times sqrt(channels at W / channels).

    Attributes:
        features: How many columns F has.
        bias_var: What the final dense layer's bias adds.
    """

    def __init__(self, network: FiniteNetwork, nominal_width: int | None = None) -> None:
        require_tangent_kernel(network)
        self._network = network
        self._parameter_sds: Array | None = None
        self._readout_sd = 1.0
        if nominal_width is not None:
            self._reparameterise(whole_number("nominal_width", nominal_width))
        self._trains_readout = network.readout is not None and network.readout.trainable
        self.features = 2 * network.features if self._trains_readout else network.features
        self.bias_var = self._network.bias_var if self._trains_readout else 0.0

    def _reparameterise(self, nominal_width: int) -> None:
        """Write each weight as another scale times a parameter, whose variance is then not 1."""
        given = self._network
        if not given.explicit:
            raise InputError("the standard parameterisation needs explicit weights")
        self._network = given.rescaled(functools.partial(_in_standard_form, nominal_width))
        self._parameter_sds = np.ones(given.normals)
        for (old, own), (new, _) in zip(given.weighted, self._network.weighted, strict=True):
            of_weights = np.repeat(old.weight_std / new.weight_std, old.channels)
            of_a_unit = np.append(of_weights, old.bias_std)
            self._parameter_sds[own] = np.tile(np.repeat(of_a_unit, old.width), old.copies)
        if given.readout and self._network.readout:
            ratio = given.readout.weight_std[0] / self._network.readout.weight_std[0]
            self._readout_sd = float(ratio)

    def factors(
        self,
        x: Array,
        normals: Array,
        direction: Array,
        first: int | Array = 0,
        batch: WholeBatch | None = None,
    ) -> Array:
        """F, as (draws, rows, features).

        Args:
            x: The inputs, (count, *pixels, channels).
            normals: The networks, (draws, normals).
            direction: Of the same shape: uncorrelated numbers of mean 0 and variance 1.
            first: The inputs' numbers: see `FiniteNetwork.forward`.
            batch: As for that too.
        """
        if self._parameter_sds is not None:
            normals = normals * devices.of(normals).asarray(self._parameter_sds)
        values, slopes = self._network.tangent_pass(x, normals, direction, first=first, batch=batch)
        return self.factors_from(values.features, slopes.features)

    def factors_from(self, features: Array, slopes: Array) -> Array:
        """F, from the features of a tangent pass and their slopes."""
        slopes = self._readout_sd * slopes
        if not self._trains_readout:
            return slopes
        both: Array = devices.of(slopes).concatenate([features, slopes], axis=2)
        return both

    def estimates(self, factors: Array) -> Array:
        """bias_var + F F^T, as (draws, rows, rows)."""
        return conditional_kernels(self.bias_var, factors)


def require_tangent_kernel(network: FiniteNetwork) -> None:
    """Refuse a network whose slopes have no finite variance, or miss a jump."""
    for label, function, moves, _ in network.activations:
        if moves and not has_tangent_kernel(function.expression):
            raise InputError(
                f"{label} jumps or is infinitely steep, so its NTK is infinite. Only the NNGP "
                "kernel exists"
            )


def _in_standard_form(nominal_width: int, layer: Weighted) -> Weighted:
    """The layer as a function of its parameters. One whose bias_var is 0 has no bias."""
    nominal_channels = layer.input_multiple * nominal_width or layer.channels
    scale = math.sqrt(nominal_channels / layer.channels) if layer.channels else 1.0
    return replace(
        layer,
        weight_std=np.full(len(layer.weight_std), scale),
        bias_std=1.0 if layer.bias_std else 0.0,
    )

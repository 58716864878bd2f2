"""The catalogue of activations, where the record of the first release looks for it."""

from widelimit.kernels.model.functions.activations import ACTIVATIONS as ACTIVATIONS

"""Draw someone's models, with their own initialisation, and keep what statistics need."""

from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.model.network import Network, keeps_pixels
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.building import NetworkModule
from widelimit.limits.pytorch.feeding import (
    SAME_MODEL,
    Factory,
    Feeding,
    drawn_model,
    feeding_for,
    with_last_linear,
)
from widelimit.limits.pytorch.layers.weighted import weight_and_bias
from widelimit.limits.pytorch.reading import cautions
from widelimit.limits.pytorch.reading.module import best_run, outline_of
from widelimit.limits.pytorch.reading.parameters import on_host
from widelimit.limits.pytorch.reading.places import WAY_ON
from widelimit.limits.pytorch.reading.writing import Outline


class Drawn(NamedTuple):
    """What is kept of one model."""

    products: Array  # the mean over units of h h', for the last hidden layer h: (inputs, inputs)
    readout: Array  # the weight_var and bias_var that the last layer's parameters have
    mean: Array  # of the outputs: (inputs,)
    square: Array  # the mean of their squares
    variances: Array  # of all the weights of a model that is being read


class Models:
    """The models of one width. Their `net` is read from them, unless it is given.

    Args:
        factory: From a width to a new model.
        width: That of all these models.
        x: The inputs, (count, *pixels, channels).
        net: The limit that they are held to, or None.
        layout: That in which the models take a batch, or None to find it.

    Attributes:
        refusal: Why the models could not be read, if they could not.
    """

    def __init__(
        self, factory: Factory, width: int, x: Array, net: Network | None, layout: str | None = None
    ) -> None:
        self.factory = factory
        self.layout = layout
        self.refusal = ""
        self._width = width
        self._x = x
        self._net = net
        self._feeding: Feeding | None = None
        self._outline: Outline | None = None
        self._drawn: list[Drawn] = []

    def __len__(self) -> int:
        return len(self._drawn)

    @property
    def drawn(self) -> Drawn:
        """Each field, with a first axis for the draws."""
        return Drawn(*map(np.array, zip(*self._drawn, strict=True)))

    @property
    def net(self) -> Network | None:
        """The network that was given, or the one read, with the draws' mean variances."""
        if self._outline:
            return self._outline.network(self.drawn.variances.mean(axis=0))
        return self._net

    def draw(self, seed: int) -> None:
        """Build one more model, with the global generators at `seed`, and run it."""
        self._feeding = self._feeding or self._prepared(seed)
        with drawn_model(self.factory, self._width, seed) as model:
            _, last = with_last_linear(model, self._feeding)
        if last is None or last.hidden.ndim != 2:
            raise InputError(
                "the model must end in an nn.Linear that acts on one vector for each input. Take "
                "off what follows it, such as a softmax"
            )
        hidden, outputs = on_host(last.hidden), on_host(last.outputs)
        parameters = dict(model.named_parameters())
        weights = self._outline.weights if self._outline else []
        variances = np.array([entries.variance_in(parameters) for entries in weights])
        moments = outputs.mean(axis=1), np.square(outputs).mean(axis=1)
        products = hidden @ hidden.T / hidden.shape[1]
        drawn = Drawn(products, _variances_of(last.module), *moments, variances)
        if not all(np.isfinite(field).all() for field in drawn):
            raise InputError(f"the model's outputs are not finite at width {self._width}")
        if len(self) == 1 and outputs.any() and all(map(np.array_equal, drawn, self._drawn[0])):
            raise InputError(SAME_MODEL)
        self._drawn.append(drawn)

    def _prepared(self, seed: int) -> Feeding:
        """Read a model of its own, since the trial runs that find its layout may change it."""
        with drawn_model(self.factory, self._width, seed) as model:
            if isinstance(model, NetworkModule):
                self._net = self._net or model.net
            elif not self._net:
                self._read(model)
            if self._net and keeps_pixels(self._net):
                raise InputError(
                    "the model must give one vector for each input, and keep_pixels gives one for "
                    "each pixel. Use another readout, such as pixel"
                )
            return feeding_for(model, self._x, self.layout)

    def _read(self, model: Any) -> None:
        try:
            found = best_run(model, self._x.shape[1:], self.layout, None)
            self._outline, _ = outline_of(found)
        except InputError as error:
            self.refusal = str(error).removesuffix(WAY_ON).strip()
        else:
            self.layout = found.layout
            cautions.warn_of(found.graph.cautions)


def _variances_of(linear: Any) -> Array:
    weight, bias = weight_and_bias(linear)
    bias_var = 0.0 if bias is None else np.square(on_host(bias)).mean()
    return np.array([np.square(on_host(weight)).mean() * weight.shape[1], bias_var])

"""A network as a LaTeX table, for notebooks."""

from collections.abc import Iterator, Sequence

import numpy as np
import sympy as sp

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layer_tables import type_name

_SYMBOLS = {"weight_var": r"\sigma_\omega^2", "bias_var": r"\sigma_b^2"}


def table(layers: Sequence[nn.Layer]) -> str:
    return r"$\begin{array}{ll}" + r" \\ ".join(_rows(layers, "")) + r"\end{array}$"


def _rows(layers: Sequence[nn.Layer], indent: str) -> Iterator[str]:
    for layer in layers:
        name = indent + _words(type_name(layer))
        if isinstance(layer, nn.Repeat):
            yield rf"{name} & {layer.times}\text{{ times}}"
        elif isinstance(layer, nn.Activation):
            yield rf"{name} & \phi(x) = {sp.latex(layer.function)}"
        else:
            yield name + " & " + r",\ ".join(_settings(layer))
        if isinstance(layer, nn.Repeat | nn.Residual):
            yield from _rows(layer.layers, indent + r"\quad")
        if isinstance(layer, nn.Residual):
            yield (
                indent + r"\quad +\ " + _words("shortcut" if layer.shortcut else "identity") + " &"
            )
            yield from _rows(layer.shortcut, indent + r"\qquad")


def _settings(layer: nn.Layer) -> Iterator[str]:
    values = {} if isinstance(layer, nn.Residual) else vars(layer)
    for key, value in sorted(values.items(), key=lambda item: item[0] in _SYMBOLS):
        if key in _SYMBOLS or key == "rate":
            number = sp.latex(value) if isinstance(value, sp.Expr) else f"{value:g}"
            yield f"{_SYMBOLS.get(key, _words(key))} = {number}"
        elif key == "padding":
            yield _words(f"{value} padding")
        elif key in ("weights", "filter_var") and value is not None:
            yield _words(f"given {key}")
        elif key == "index":
            yield str(list(value))
        elif value is not None and (key in ("filter", "window") or np.max(value) > 1):
            yield _words(f"{key} ") + r" \times ".join(map(str, value))


def _words(text: str) -> str:
    return rf"\text{{{text.replace('_', ' ')}}}"

"""A layer's keys in LaTeX, judged by their names and values."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import sympy as sp

_SYMBOLS = {"weight_var": r"\sigma_\omega^2", "bias_var": r"\sigma_b^2"}
_SIZES = ("filter", "window", "shape")
_STEPS = ("stride", "dilation")  # shown only if they are not 1
_ARRAYS = ("weights", "filter_var")
_SPECIAL = re.compile(r"[_\\{}$&#%^~<>]")


def shown_settings(settings: Mapping[str, Any]) -> Iterator[str]:
    """Variances come last."""
    for key, value in sorted(settings.items(), key=lambda item: item[0] in _SYMBOLS):
        if isinstance(value, bool):
            yield words(key if value else f"not {key}")
        elif isinstance(value, float | sp.Expr):
            number = sp.latex(value) if isinstance(value, sp.Expr) else f"{value:g}"
            yield f"{_SYMBOLS.get(key, words(key))} = {number}"
        elif isinstance(value, int):
            yield words(f"{key} {value}")
        elif key == "padding":
            yield words(f"{value} padding")
        elif key in _ARRAYS:
            yield words(f"given {key}")
        elif key in _SIZES or (key in _STEPS and max(value) > 1):
            yield words(f"{key} ") + r" \times ".join(map(str, value))
        elif isinstance(value, str):
            yield words(f"{key} {value}")
        elif key not in _STEPS:
            yield words(f"{key} ") + str(list(value))


def words(text: str) -> str:
    """As LaTeX text. What LaTeX would act on, as a user's name may have, becomes a space."""
    return rf"\text{{{_SPECIAL.sub(' ', text)}}}"

"""Tell those who give a layer a width, as other libraries do, where it goes here."""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from widelimit.kernels.support.errors import InputError, shown

LayerClass = TypeVar("LayerClass", bound=type)

# As PyTorch, Keras, Flax, Haiku and neural-tangents call it.
_NAMES_OF_A_WIDTH = {
    *("width", "units", "filters", "features", "channels", "size", "hidden_size"),
    *("in_features", "out_features", "in_channels", "out_channels", "num_filters"),
    *("output_size", "output_channels", "out_dim", "out_chan"),
}
_WHERE_WIDTHS_GO = (
    "A layer has no width, since the kernel is that of infinite width. Finite networks take it as "
    "width= in sample, monte_carlo, RandomNetworks and to_module, or as --width"
)


def refuse_widths(keys: Iterable[object]) -> None:
    for key in keys:
        if isinstance(key, str) and key.strip().lower() in _NAMES_OF_A_WIDTH:
            raise InputError(f"leave out {shown(key)}. {_WHERE_WIDTHS_GO}")


def without_width(example: str, *, positional: int) -> Callable[[LayerClass], LayerClass]:
    """For a layer with weights, which takes so many `positional` arguments, none a number."""

    def decorate(kind: Any) -> Any:
        initialise = kind.__init__

        @functools.wraps(initialise)
        def checked(self: object, *values: object, **keys: object) -> None:
            if type(self).__init__ is checked:  # a subclass may have arguments of its own
                refuse_widths(keys)
                if len(values) > positional or any(isinstance(v, numbers.Real) for v in values):
                    given = ", ".join(map(shown, values))
                    raise InputError(
                        f"{kind.__name__}({given}) should be written like {example}. "
                        f"{_WHERE_WIDTHS_GO}"
                    )
            initialise(self, *values, **keys)

        kind.__init__ = checked
        return kind

    return decorate

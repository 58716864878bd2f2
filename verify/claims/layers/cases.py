"""Small networks around one layer, made from its keys in a model file.

A key with no trial value stops its layer's claim, so that no option can be added unchecked.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layer_tables import keys_of
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.layers.arguments import PADDINGS
from widelimit.kernels.model.network import Network
from widelimit.verify.engine.examined_networks import readout_pixels

Table: TypeAlias = dict[str, Any]  # a layer, as in a model file
Pixels: TypeAlias = tuple[int, ...]

AXES = (0, 1, 2)
READOUTS = ("flatten", "project")  # one needs the covariances of equal pixels, the other of all
_CHOICES = {"padding": PADDINGS}  # keys of which every value is tried
_ABOUT_PIXELS = {"filter", "window", "index", "weights"}
_FINAL: Table = {"type": "dense", "weight_var": 1.3, "bias_var": 0.05}


@dataclass(frozen=True)
class Case:
    """The layer `table` between the layers `before` and `after`, and then a readout."""

    table: Table
    before: Sequence[Table]
    after: Sequence[Table]
    readout: str | None

    def __str__(self) -> str:
        options = [f"{key}={value}" for key, value in self.table.items() if key in _CHOICES]
        options += [key for key in self.table if key not in (*_CHOICES, "type")]
        own = self.table["type"]
        if options:
            own += f"({', '.join(options)})"
        before, after = ([layer["type"] for layer in side] for side in (self.before, self.after))
        return ", ".join(filter(None, [*before, own, *after, self.readout]))

    def network(self, pixels: Pixels) -> Network | None:
        """The whole network, or None if it does not fit inputs with these pixels."""
        table = self.table
        if table["type"] == "project":
            table = _projection(pixels)
        layers = [*self.before, table, *self.after]
        if self.readout:
            layers.append({"type": "flatten"})
        reaching = readout_pixels(Network.from_dict({"layers": layers}), pixels)
        if reaching is None:
            return None
        if self.readout == "project":
            layers[-1] = _projection(reaching)
        return Network.from_dict({"layers": [*layers, _FINAL]})


def axes_of(name: str) -> Sequence[int]:
    """The numbers of pixel axes that the type of layer can act on."""
    if _ABOUT_PIXELS & set(keys_of(name)) or LAYER_TYPES[name] is nn.GlobalAvgPool:
        return AXES[1:]
    return AXES


def readouts_after(name: str, axes: int) -> Sequence[str | None]:
    if axes and not issubclass(LAYER_TYPES[name], nn.Readout):
        return READOUTS
    return [None]


def tables(name: str, axes: int) -> Iterator[Table]:
    """For each padding: the layer with its required keys alone, and with every key set."""
    keys = keys_of(name)
    chosen = [key for key in keys if key in _CHOICES]
    full = {key: _trial(key, axes) for key in keys if key not in chosen}
    plain = {key: value for key, value in full.items() if keys[key]}
    for values in itertools.product(*(_CHOICES[key] for key in chosen)):
        for options in [plain] if plain == full else [plain, full]:
            yield {"type": name, **options, **dict(zip(chosen, values, strict=True))}


def mistakes(table: Table) -> Iterator[tuple[str, Table]]:
    """The table with each of its options ignored in turn."""
    for key, required in keys_of(table["type"]).items():
        if key in _CHOICES:
            for other in _CHOICES[key]:
                if other != table[key]:
                    yield f"{key} {other} for {table[key]}", table | {key: other}
        elif key in table and not required:
            yield f"{key} ignored", {each: table[each] for each in table if each != key}


def stem(axes: int) -> Table:
    """A first layer with weights, which mixes neighbouring pixels if there are any."""
    scales = {"weight_var": 0.8, "bias_var": 0.1}
    if not axes:
        return {"type": "dense", **scales}
    return {"type": "conv", "filter": [2, 1][:axes], **scales}


def _trial(key: str, axes: int) -> Any:
    """A value that is not the default, and that differs from axis to axis."""

    def by_axes(one: list[int], two: list[int]) -> list[int]:
        return one if axes == 1 else two

    sizes = by_axes([3], [2, 3])
    shares = np.arange(1, math.prod(sizes) + 1).reshape(sizes)
    trials = {
        "weight_var": 1.7,
        "bias_var": 0.3,
        "filter": sizes,
        "window": sizes,
        "stride": by_axes([2], [3, 1]),
        "dilation": by_axes([2], [1, 2]),
        "filter_var": (shares / shares.sum()).tolist(),
        "index": by_axes([2], [1, 2]),
        "weights": [],  # Case.network makes them, to fit the pixels
        "rate": 0.2,
        "slope": 0.3,
        "expr": "x + cos(x)",
        "times": 2,
        "layers": [stem(axes)],
        "shortcut": [{"type": "dense", "weight_var": 0.6, "bias_var": 0.2}],
    }
    if key not in trials:
        raise LookupError(f"the key '{key}' has no trial value in claims/layers/cases.py")
    return trials[key]


def _projection(pixels: Pixels) -> Table:
    """Unequal weights, one of them negative, so that no two pixels can change places unseen."""
    weights = np.linspace(1, -0.2, math.prod(pixels)).reshape(pixels)
    return {"type": "project", "weights": (weights / math.prod(pixels)).tolist()}

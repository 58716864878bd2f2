"""What each input adds to the work of a tile, so that tiles and forecasts follow its real size."""

import math
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model.inputs import is_ragged
from widelimit.kernels.runtime.covariance import TileSource
from widelimit.kernels.support.arrays import Array

_MOST_SHAPES = 8  # to ask a kernel about, since it plans the network for each


class Costs(NamedTuple):
    """A number for each input, in the units of `TileSource.work`.

    Attributes:
        in_pairs: A pair of inputs costs the product of their two.
        alone: What an input costs in each tile, beside its pairs.
    """

    in_pairs: Array
    alone: Array

    @classmethod
    def of(
        cls, kernel: TileSource, shapes: list[tuple[int, ...]], *sets: Array
    ) -> tuple["Costs", ...]:
        """For each set of inputs. `shapes` are those of them all, from the smallest up."""
        ranks = np.unique(np.linspace(0, len(shapes) - 1, _MOST_SHAPES).round().astype(int))
        asked = [shapes[rank] for rank in ranks]
        known = [math.prod(shape) for shape in asked]
        in_pairs = [math.sqrt(kernel.work(shape)) for shape in asked]
        alone = [kernel.input_work(shape) for shape in asked]

        def of_set(x: Array) -> Costs:
            sizes = [math.prod(one.shape) for one in (x if is_ragged(x) else x[:1])]
            found = (np.interp(sizes, known, costs) for costs in (in_pairs, alone))
            return cls(*(np.broadcast_to(costs, len(x)) for costs in found))

        return tuple(map(of_set, sets))

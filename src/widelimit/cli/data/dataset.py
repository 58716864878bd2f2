"""What every reader returns."""

from typing import NamedTuple

from widelimit.cli.data.columns import Columns
from widelimit.kernels.support.arrays import Array
from widelimit.verify.datasets.graphs import Channels


class Dataset(NamedTuple):
    x: Array  # graphs, and inputs that may differ in size, are an object array (count,)
    y: Array | None = None
    images: bool = False  # the format itself says that x is (count, height, width, channels)
    columns: Columns | None = None  # of a table
    rows: Array | None = None  # of a subset, where its inputs are in the file
    white: int | None = None  # its value in a folder of images
    channels: Channels | None = None  # of graphs

"""Layers, one file for each family. A name in a family's `__all__` is public as `widelimit.Name`.

Equation numbers throughout the package are those of Novak et al. (ICLR 2019).
"""

# The order is that in which messages list the types.
from widelimit.kernels.model.layers.weighted import *  # isort: skip
from widelimit.kernels.model.layers.pointwise import *  # isort: skip
from widelimit.kernels.model.layers.pooling import *  # isort: skip
from widelimit.kernels.model.layers.normalisation import *  # isort: skip
from widelimit.kernels.model.layers.readouts import *  # isort: skip
from widelimit.kernels.model.layers.branching import *  # isort: skip
from widelimit.kernels.model.layers.sequences import *  # isort: skip
from widelimit.kernels.model.layers.graphs import *  # isort: skip

from widelimit.kernels.model.layers.branching import Join as Join
from widelimit.kernels.model.layers.declaration import LAYER_TYPES as LAYER_TYPES
from widelimit.kernels.model.layers.declaration import Labelled as Labelled
from widelimit.kernels.model.layers.declaration import Layer as Layer
from widelimit.kernels.model.layers.declaration import StandIn as StandIn
from widelimit.kernels.model.layers.declaration import walk as walk
from widelimit.kernels.model.layers.pooling import Pool as Pool
from widelimit.kernels.model.layers.readouts import Readout as Readout
from widelimit.kernels.model.layers.weighted import Filtered as Filtered
from widelimit.kernels.model.layers.weighted import Trained as Trained
from widelimit.kernels.model.layers.weighted import WithWeights as WithWeights

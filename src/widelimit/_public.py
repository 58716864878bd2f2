"""The public names, which `widelimit` imports when the first of them is used."""

import typing

from widelimit.kernels.analysis.derive import Derivation as Derivation
from widelimit.kernels.analysis.derive import derive as derive
from widelimit.kernels.analysis.generated_source import generated_source as generated_source
from widelimit.kernels.analysis.kernel_map import KernelMap as KernelMap
from widelimit.kernels.analysis.kernel_map import kernel_map as kernel_map
from widelimit.kernels.analysis.phase import phase_diagram as phase_diagram
from widelimit.kernels.analysis.propagation import CriticalPoint as CriticalPoint
from widelimit.kernels.analysis.propagation import FixedPoint as FixedPoint
from widelimit.kernels.analysis.propagation import critical_point as critical_point
from widelimit.kernels.analysis.propagation import fixed_point as fixed_point
from widelimit.kernels.analysis.spectrum import Spectrum as Spectrum
from widelimit.kernels.analysis.spectrum import spectrum as spectrum
from widelimit.kernels.analysis.symbolic_kernel import SymbolicKernel as SymbolicKernel
from widelimit.kernels.analysis.symbolic_kernel import symbolic_kernel as symbolic_kernel
from widelimit.kernels.corrections.finite_width import FiniteWidth as FiniteWidth
from widelimit.kernels.corrections.finite_width import finite_width as finite_width
from widelimit.kernels.exact import nngp as nngp
from widelimit.kernels.exact import ntk as ntk
from widelimit.kernels.inference.posterior import posterior as posterior
from widelimit.kernels.inference.predicting import Posterior as Posterior
from widelimit.kernels.inference.prediction import Prediction as Prediction
from widelimit.kernels.inference.selection import Selection as Selection
from widelimit.kernels.inference.selection import select as select
from widelimit.kernels.inference.tuning import Tuning as Tuning
from widelimit.kernels.inference.tuning import tune as tune
from widelimit.kernels.model.graphs import Graph as Graph
from widelimit.kernels.model.layers.branching import *
from widelimit.kernels.model.layers.graphs import *
from widelimit.kernels.model.layers.normalisation import *
from widelimit.kernels.model.layers.pointwise import *
from widelimit.kernels.model.layers.pooling import *
from widelimit.kernels.model.layers.readouts import *
from widelimit.kernels.model.layers.sequences import *
from widelimit.kernels.model.layers.weighted import *
from widelimit.kernels.model.model_file import load_model as load_model
from widelimit.kernels.model.network import Network as Network
from widelimit.kernels.support.errors import AccuracyWarning as AccuracyWarning
from widelimit.kernels.support.errors import InputError as InputError
from widelimit.kernels.training.gradient_descent import gradient_descent as gradient_descent
from widelimit.kernels.training.outcome import GradientDescent as GradientDescent
from widelimit.kernels.training.trajectory import Trajectory as Trajectory
from widelimit.limits.posterior import FinitePosterior as FinitePosterior
from widelimit.limits.posterior import FinitePrediction as FinitePrediction
from widelimit.limits.posterior import finite_posterior as finite_posterior
from widelimit.limits.sampling.monte_carlo import MonteCarloKernel as MonteCarloKernel
from widelimit.limits.sampling.monte_carlo import monte_carlo as monte_carlo
from widelimit.limits.sampling.monte_carlo import sample as sample
from widelimit.limits.sampling.random_networks import RandomNetworks as RandomNetworks
from widelimit.verify.checks.check_formula import FormulaCheck as FormulaCheck
from widelimit.verify.checks.check_formula import check_formula as check_formula
from widelimit.verify.checks.check_kernel import check_kernel as check_kernel
from widelimit.verify.checks.check_sampler import check_sampler as check_sampler
from widelimit.verify.datasets import fashion_mnist as fashion_mnist
from widelimit.verify.datasets.graphs import read_graphs as read_graphs
from widelimit.verify.engine.sequential import KernelCheck as KernelCheck

if not typing.TYPE_CHECKING:  # a type checker takes the imports above as the list
    __all__ = sorted(name for name, value in globals().items() if callable(value))

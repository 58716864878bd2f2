"""The posterior as scikit-learn estimators."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.graphs import Graph, is_networkx
from widelimit.kernels.model.inputs import are_graphs, as_inputs, is_ragged
from widelimit.kernels.model.network import Network, keeps_pixels
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import extras
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, shown, whole_number

extras.imported("sklearn", "sklearn", "widelimit.estimators")

from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

_RELATIVE_NOISE = 1e-3


class _Estimator(BaseEstimator):
    def __init__(
        self,
        net: Any = None,
        *,
        kernel: str = "nngp",
        noise_var: float | None = None,
        relative_noise: float | None = None,
        input_shape: Sequence[int] | None = None,
        backend: str = "auto",
        dtype: str = "float64",
        threads: int | None = None,
        inducing: int | None = None,
    ) -> None:
        self.net = net
        self.kernel = kernel
        self.noise_var = noise_var
        self.relative_noise = relative_noise
        self.input_shape = input_shape
        self.backend = backend
        self.dtype = dtype
        self.threads = threads
        self.inducing = inducing

    def _fit(self, x: Array, y: Array, *, classify: bool) -> None:
        if self.net is None and are_graphs(x):
            raise InputError(
                "the default network would ignore the edges; give a net with Aggregate"
            )
        net = _default_network() if self.net is None else self.net
        covariance = covariance_of(net, self.backend, self.dtype, self.kernel)
        inputs = self._shaped(x)
        self._keeps_pixels = keeps_pixels(covariance.net)
        if self._keeps_pixels:
            if classify:
                raise InputError(
                    "NNGPClassifier has one label for each input, and this network keeps its "
                    "pixels. Use widelimit.posterior with classify=True"
                )
            _require_equal_pixels(inputs)
            inputs = as_inputs(inputs, "X", covariance.net)
            y = _for_each_pixel(y, covariance.output_pixels(inputs.shape[1:]))
        relative_noise = self.relative_noise
        if self.noise_var is None and relative_noise is None:
            relative_noise = _RELATIVE_NOISE
        self.posterior_ = posterior(
            covariance,
            inputs,
            y,
            noise_var=self.noise_var,
            relative_noise=relative_noise,
            classify=classify,
            inducing=self.inducing,
            threads=self.threads,
            progress=False,
        )

    def _validated(self, x: Any, *others: Any, **options: Any) -> Any:
        """X, or with y the two. Only rows of features are scikit-learn's to check."""
        if not _has_pixels(x):
            return validate_data(self, x, *others, **options)
        inputs = as_inputs(x if isinstance(x, Graph | np.ndarray) else list(x), "X", ragged=True)
        if not others:
            return inputs
        if hasattr(self, "n_features_in_"):  # from an earlier fit
            del self.n_features_in_
        return inputs, validate_data(self, "no_validation", *others, **options)

    def _shaped(self, x: Array) -> Array:
        if self.input_shape is None:
            return x
        if x.ndim != 2:
            raise InputError("input_shape is for flat rows, and X has its pixels; leave it out")
        shape = [whole_number("input_shape", size) for size in np.atleast_1d(self.input_shape)]
        if math.prod(shape) != x.shape[1]:
            raise InputError(
                f"input_shape {shown(self.input_shape)} has {math.prod(shape):,} values, and X has "
                f"{x.shape[1]:,} features"
            )
        return x.reshape(len(x), *shape)

    def _predict(self, x: Any, **wanted: bool) -> Any:
        check_is_fitted(self)
        inputs = self._shaped(self._validated(x, reset=False))
        if self._keeps_pixels:
            _require_equal_pixels(inputs)
        return self.posterior_.predict(inputs, **wanted)


def _has_pixels(x: Any) -> bool:
    """Whether it is graphs or inputs (*pixels, channels), and not rows of features."""
    is_series = getattr(x, "ndim", None) == 1 and getattr(x, "dtype", None) == np.dtype(object)
    if (isinstance(x, list | tuple) or is_series) and len(x):
        first = next(iter(x))
        return isinstance(first, Graph) or is_networkx(first) or np.ndim(first) > 1
    return isinstance(x, Graph) or getattr(x, "ndim", 0) > 2


def _require_equal_pixels(x: Array) -> None:
    if is_ragged(x):
        raise InputError(
            "the network keeps its pixels, and y has a row of one length for each input. For "
            "graphs, or inputs of different sizes, use widelimit.posterior"
        )


def _default_network() -> Network:
    dense = nn.Dense(weight_var=2, bias_var=0.1)
    return Network(nn.Flatten(), nn.Repeat(3, dense, nn.Activation("relu")), dense)


def _for_each_pixel(y: Array, pixels: tuple[int, ...]) -> Array:
    """Rows of targets as (inputs, *pixels, outputs)."""
    columns = y[0].size
    if columns % math.prod(pixels):
        raise InputError(
            f"the network keeps {by(pixels)} pixels, so each row of y must hold (*pixels, outputs) "
            f"in C order: a multiple of {math.prod(pixels):,} values. It has {columns:,}"
        )
    return y.reshape(len(y), *pixels, -1)


class NNGPRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """The mean K* (K + noise I)^-1 y of `posterior`, as a scikit-learn regressor.

    The prior mean is 0. X has a row of features for each input. With a `net` that takes pixels it
    may instead be inputs as for `nngp`, such as a list of `Graph`s or of sequences of any lengths.

    Args:
        net: The network whose kernel is K, or its `RandomNetworks`. By default, three dense ReLU
            layers. If it keeps its pixels, each row of y is (*pixels, outputs) in C order.
        kernel: "nngp" or "ntk".
        noise_var: The variance of the targets' noise.
        relative_noise: The same, as a share of K's mean diagonal. With neither, it is 1e-3.
        input_shape: (*pixels, channels), to which each row of X is reshaped.
        backend: As for `nngp`.
        dtype: As for `posterior`.
        threads: As for `nngp`.
        inducing: As for `posterior`: so many inducing points, for an approximate posterior.

    Attributes:
        posterior_: After `fit`, the `Posterior`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Condition on targets y, (N,) or (N, outputs), at N inputs X."""
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        self._fit(X, y, classify=False)
        return self

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, and if asked its spread, shaped as by scikit-learn's own Gaussian process.

        Args:
            X: M new inputs.
            return_std: Whether to give the standard deviation too, without the noise.
            return_cov: Whether to give the covariance too, (M, M) or (M, M, outputs).

        Returns:
            The mean, (M,) or (M, outputs), or a pair of it and its spread.
        """
        if return_std and return_cov:
            raise InputError("ask for return_std or for return_cov, not both")
        check_is_fitted(self)
        if return_cov and self._keeps_pixels:
            raise InputError(
                "return_cov has no place for the covariance between pixels, which this network "
                "keeps. Use posterior_.predict(x, covariance=True)"
            )
        found = self._predict(X, variance=return_std, covariance=return_cov)
        mean = found.mean
        if self._keeps_pixels:
            mean = mean.reshape(len(mean), -1)
        if not (return_std or return_cov):
            return mean
        spread = found.covariance if return_cov else np.sqrt(found.variance)
        if found.mean.ndim > 1:
            spread = np.repeat(spread[..., None], found.mean.shape[-1], axis=-1)
        if self._keeps_pixels:
            spread = spread.reshape(mean.shape)
        return mean, spread


class NNGPClassifier(ClassifierMixin, _Estimator):
    """Regression on (C - 1)/C for the right one of C classes, and -1/C for the rest (Appendix G).

    It has the arguments of `NNGPRegressor`, but its network may not keep its pixels.

    Attributes:
        classes_: After `fit`, the labels in rising order.
        posterior_: After `fit`, the `Posterior`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Condition on labels y, (N,), at N inputs X."""
        X, y = self._validated(X, y)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        self._fit(X, numbers, classify=True)
        return self

    def decision_function(self, X: Any) -> Any:
        """The posterior mean of each class, (M, C). Of two classes, only the second's, (M,)."""
        mean = self._predict(X, variance=False).mean
        return mean[:, 1] if len(self.classes_) == 2 else mean

    def predict(self, X: Any) -> Any:
        """For each input of X, the class with the largest posterior mean."""
        numbers = self._predict(X, variance=False).labels
        return self.classes_[numbers]

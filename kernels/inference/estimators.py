"""The posterior as scikit-learn estimators."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import extras
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown, whole_number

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
        noise_var: float | None = None,
        relative_noise: float | None = None,
        input_shape: Sequence[int] | None = None,
        backend: str = "auto",
        dtype: str = "float64",
        threads: int | None = None,
    ) -> None:
        self.net, self.noise_var, self.relative_noise = net, noise_var, relative_noise
        self.input_shape, self.backend, self.dtype = input_shape, backend, dtype
        self.threads = threads

    def _fit(self, x: Array, y: Array, *, classify: bool) -> None:
        dense = nn.Dense(weight_var=2, bias_var=0.1)
        default = Network(nn.Flatten(), nn.Repeat(3, dense, nn.Activation("relu")), dense)
        unset = self.noise_var is None and self.relative_noise is None
        self.posterior_ = posterior(
            default if self.net is None else self.net,
            self._shaped(x),
            y,
            noise_var=self.noise_var,
            relative_noise=_RELATIVE_NOISE if unset else self.relative_noise,
            classify=classify,
            backend=self.backend,
            dtype=self.dtype,
            threads=self.threads,
            progress=False,
        )

    def _shaped(self, x: Array) -> Array:
        if self.input_shape is None:
            return x
        shape = [whole_number("input_shape", size) for size in np.atleast_1d(self.input_shape)]
        if math.prod(shape) != x.shape[1]:
            raise InputError(
                f"input_shape {shown(self.input_shape)} has {math.prod(shape):,} values, and X has "
                f"{x.shape[1]:,} features"
            )
        return x.reshape(len(x), *shape)

    def _predict(self, x: Any, **wanted: bool) -> Any:
        check_is_fitted(self)
        return self.posterior_.predict(self._shaped(validate_data(self, x, reset=False)), **wanted)


class NNGPRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Regression with an infinitely wide network, whose prior mean is 0.

    `net` defaults to three dense ReLU layers, and the noise to `relative_noise=1e-3`. Each row of X
    is reshaped to `input_shape`, (*pixels, channels). `posterior_` is the `Posterior`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        self._fit(*validate_data(self, X, y, multi_output=True, y_numeric=True), classify=False)
        return self

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, and if asked its spread, shaped as by scikit-learn's own Gaussian process."""
        if return_std and return_cov:
            raise InputError("ask for return_std or for return_cov, not both")
        found = self._predict(X, variance=return_std, covariance=return_cov)
        if not (return_std or return_cov):
            return found.mean
        spread = found.covariance if return_cov else np.sqrt(found.variance)
        if found.mean.ndim > 1:
            spread = np.repeat(spread[..., None], found.mean.shape[1], axis=-1)
        return found.mean, spread


class NNGPClassifier(ClassifierMixin, _Estimator):
    """Regression on the zero-mean targets of Appendix G, with the arguments of `NNGPRegressor`."""

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        self._fit(X, numbers, classify=True)
        return self

    def decision_function(self, X: Any) -> Any:
        """The posterior mean for each class; of two, only the second's."""
        mean = self._predict(X, variance=False).mean
        return mean[:, 1] if len(self.classes_) == 2 else mean

    def predict(self, X: Any) -> Any:
        numbers = self._predict(X, variance=False).labels
        return self.classes_[numbers]

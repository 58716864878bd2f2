"""scikit-learn estimators. They need the extra `sklearn`."""

from widelimit.kernels.inference.estimators import NNGPClassifier, NNGPRegressor

__all__ = ["NNGPClassifier", "NNGPRegressor"]

"""Random finite networks, averaged into a kernel. They run in PyTorch."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.verify.reproductions.classifiers import Kernels

_FEATURES_AT_ONCE = 512  # so that products run at BLAS's full speed


@contextlib.contextmanager
def one_thread_each() -> Iterator[int]:
    """Small networks share cores best side by side. Gives how many may run."""
    from widelimit.limits.pytorch.training import using_threads

    with using_threads(1), hardware.using(None):
        yield hardware.cores()


def estimates(
    net: Network, train: Array, test: Array, width: int, draws: Sequence[int], seed: int
) -> Iterator[Kernels]:
    """Eq. 21 from the first so many networks, for each of the rising numbers `draws`."""
    from widelimit.limits.pytorch.building import to_module
    from widelimit.limits.pytorch.training import applied

    x = np.concatenate([train, test], dtype=np.float32)
    final_dense = net.layers[-1].settings()
    total = np.zeros((len(x), len(train)))
    waiting = []
    for count in range(1, draws[-1] + 1):
        module = to_module(net, x.shape[1:], width=width, seed=seed + count)
        waiting.append(applied(module.layers[:-1], x))
        size = waiting[0].shape[1]
        if count in draws or size * len(waiting) >= _FEATURES_AT_ONCE:
            features = np.hstack(waiting)
            waiting = []
            total += features @ features[: len(train)].T
        if count in draws:
            kernel = final_dense["bias_var"] + final_dense["weight_var"] * total / (size * count)
            yield Kernels(kernel[: len(train)], kernel[len(train) :])

"""`gradient_descent`: from a user's arguments to the kernels and the dynamics of training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.exact import standard_width
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.given_kernels import (
    GivenKernel,
    NetOrKernel,
    detached,
    kernel_and_inputs,
)
from widelimit.kernels.inference.store import Folder, local_folder
from widelimit.kernels.inference.targets import Targets, labelled_targets
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.model.inputs import InputsLike
from widelimit.kernels.runtime.covariance import Covariance, TileSource, is_tangent
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of
from widelimit.kernels.training.clock import Optimiser
from widelimit.kernels.training.cross_entropy import CrossEntropy
from widelimit.kernels.training.kernels_at import KernelsAt
from widelimit.kernels.training.outcome import GradientDescent, initial_outputs
from widelimit.kernels.training.squared_error import SquaredError
from widelimit.kernels.training.training_kernel import TrainingKernel

LOSSES = ("squared-error", "cross-entropy")
_ROUNDED_SUM = 1e-4  # by which a row of probabilities may miss 1


def gradient_descent(
    net: NetOrKernel,
    x: InputsLike,
    y: ArrayLike,
    learning_rate: float = 1.0,
    relative_noise: float = 0,
    *,
    noise_var: float | None = None,
    classify: bool = False,
    labelled: ArrayLike | None = None,
    momentum: float = 0,
    loss: str = "squared-error",
    initial: ArrayLike | None = None,
    kernel: str = "ntk",
    parameterization: str = "ntk",
    width: int | Sequence[int] | None = None,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    store: Folder | None = None,
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> GradientDescent:
    """What full-batch training on (1/2N) sum |f - y|^2 makes of wide networks (Lee et al. 2019).

    The sum runs over the N inputs and all outputs. Such a network stays linear in its parameters,
    so its outputs follow df/dt = -(learning_rate / N) T (f - y), where T is the NTK plus the noise.
    The result is about the ensemble of initialisations or, with `initial`, about one network.

    Args:
        net: A network, or its `RandomNetworks`. Or, with `initial`, an NTK of your own, as for
            `posterior`. That may also be (N1, N2, O, O), between each pair of O outputs.
        x: The training inputs, as for `posterior`.
        y: The targets, as for `posterior`. With `keep_pixels`, N counts the labelled pixels.
        learning_rate: That of `torch.optim.SGD`, so that a step takes one unit of time.
        relative_noise: What T adds to the NTK's diagonal, as a share of its mean. In the end it
            acts as weight decay towards the initial parameters.
        noise_var: The same, absolute. Give at most one of the two.
        classify: Whether `y` holds class labels. The squared error then has the targets of
            `posterior`.
        labelled: As for `posterior`. The loss is over those rows alone.
        momentum: m. Steps are those of `torch.optim.SGD`, and the flow is that of
            f'' + (1 - m) f' in place of f'.
        loss: "squared-error" or, for one network, "cross-entropy": the mean over inputs of
            -y . log softmax(f), for labels or rows of probabilities y.
        initial: One network's outputs f_0(x) before training, on every row, labelled or not. Or
            one number for all, such as 0 for a network less its own initial outputs.
        kernel: "ntk", or "nngp" to train only the final dense layer.
        parameterization: As for `ntk`.
        width: As for `ntk`.
        backend: As for `nngp`.
        dtype: The kernels'. The rest is in float64.
        store: A folder, in which each of the two kernels gets a store of its name.
        scheduler: As for `nngp`.
        threads: As for `nngp`.
        progress: As for `nngp`.

    Returns:
        The training, which can `predict` at any time, and has the `training_loss` and the
        `max_learning_rate`.

    Examples:
        One weight, which starts as a standard normal, on its way to 3:

        >>> from widelimit import Dense, Network
        >>> training = gradient_descent(Network(Dense()), [[1]], [3], learning_rate=0.5)
        >>> found = training.predict([[1]], steps=[0, 1, 2])
        >>> found.mean.ravel().tolist(), found.variance.ravel().tolist()
        ([0.0, 1.5, 2.25], [1.0, 0.25, 0.0625])
        >>> training.max_learning_rate
        2.0
    """
    optimiser = Optimiser.of(learning_rate, momentum)
    if noise_var is not None and relative_noise == 0:
        noise = Noise.of(noise_var, None)
    else:
        noise = Noise.of(noise_var, relative_noise)
    is_cross_entropy = one_of("loss", loss, LOSSES) == "cross-entropy"
    source, inputs = kernel_and_inputs(net, x, backend, dtype, kernel)
    if isinstance(source, Covariance):
        source = source.with_kernel(kernel)
    if (widths := standard_width(parameterization, width)) is not None:
        if not (isinstance(source, Exact) and is_tangent(kernel)):
            raise InputError("the parameterization 'standard' is only for a network's exact NTK")
        source = replace(source, standard_width=widths)
    pixels = source.kept_pixels(inputs)
    targets = labelled_targets(
        detached(y), len(inputs), classify=classify, pixels=pixels, labelled=labelled
    )
    resources = Resources(store, scheduler, threads, progress)
    return trained(
        source,
        inputs,
        targets,
        noise,
        optimiser,
        resources,
        initial,
        cross_entropy=is_cross_entropy,
    )


def trained(
    source: TileSource,
    x: Array,
    targets: Targets,
    noise: Noise,
    optimiser: Optimiser,
    resources: Resources,
    initial: ArrayLike | None = None,
    *,
    cross_entropy: bool = False,
) -> GradientDescent:
    """`gradient_descent`, for arguments that have been checked."""
    if initial is None and cross_entropy:
        raise InputError(
            "under cross-entropy the ensemble is not Gaussian, so give initial, the outputs of one "
            "network at x"
        )
    probabilities = _probabilities(targets) if cross_entropy else None
    count, outputs = targets.values.shape
    if isinstance(source, GivenKernel) and source.outputs not in (None, outputs):
        raise InputError(f"the kernel is between {source.outputs} outputs, and y has {outputs}")
    if isinstance(source, GivenKernel) and source.outputs and targets.labelled is not None:
        raise InputError("with a kernel between outputs, give just the inputs that are labelled")

    training = _kernels(source, x, targets.labelled, resources, of_ensemble=initial is None)
    start = None if initial is None else initial_outputs(initial, training, targets)
    if start is not None and start.ndim:
        mean_start = targets.of_labelled(start)
    else:
        mean_start = np.broadcast_to(0 if start is None else start, (count, outputs))
    tangent = targets.of_labelled(training.tangent)
    kernel = TrainingKernel(tangent, noise, source, progress=resources.progress)
    dynamics: SquaredError | CrossEntropy
    if probabilities is None:
        errors = (targets.values - mean_start).reshape(len(tangent), -1)
        dynamics = SquaredError(kernel, errors, optimiser, count)
    else:
        dynamics = CrossEntropy(
            kernel, mean_start, probabilities, optimiser, progress=resources.progress
        )
    return GradientDescent(
        learning_rate=optimiser.learning_rate,
        momentum=optimiser.momentum,
        noise_var=kernel.noise_var,
        classes=targets.classes,
        _source=source,
        _training=training,
        _kernel=kernel,
        _dynamics=dynamics,
        _targets=targets,
        _initial=start,
        _resources=resources,
    )


def _kernels(
    source: TileSource, x: Array, labelled: Array | None, resources: Resources, *, of_ensemble: bool
) -> KernelsAt:
    """Those between all the training inputs' rows and the labelled ones."""

    def tiles(of: TileSource) -> Tiles:
        own = resources
        if resources.store is not None and isinstance(of, Covariance):
            name = "nngp" if of == of.with_kernel("nngp") else "ntk"
            own = replace(resources, store=local_folder(resources.store) / name)
        return Tiles.of(of, x, None, own).only(None, labelled)

    if not of_ensemble:
        return KernelsAt(tiles(source), None)
    if not isinstance(source, Covariance):
        raise InputError(
            "an NTK of your own does not say where the ensemble starts. Give initial, one "
            "network's outputs at x, or initial=0 for the ensemble's mean"
        )
    return KernelsAt(tiles(source), tiles(source.with_kernel("nngp")))


def _probabilities(targets: Targets) -> Array:
    """Rows that sum to 1."""
    if targets.classes is not None:
        return (targets.values > 0).astype(float)
    sums = targets.values.sum(axis=1, keepdims=True)
    is_wrong = (targets.values < 0).any(axis=1) | (np.abs(sums[:, 0] - 1) > _ROUNDED_SUM)
    if is_wrong.any() or targets.values.shape[1] < 2:
        row = is_wrong.argmax() if targets.labelled is None else targets.labelled[is_wrong.argmax()]
        raise InputError(
            "cross-entropy takes rows of probabilities of two or more classes, and row "
            f"{row} of y is not one. For class labels, pass classify=True"
        )
    return np.asarray(targets.values / sums)

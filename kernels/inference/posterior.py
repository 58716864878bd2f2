"""Bayesian regression with the network's Gaussian process (Appendix E)."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.inference import cholesky, conjugate_gradients, forecast
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.fit import Noise, fit, require_rounding_only
from widelimit.kernels.inference.given_kernels import (
    GivenKernel,
    NetOrKernel,
    kernel_and_inputs,
)
from widelimit.kernels.inference.inducing import inducing_fit
from widelimit.kernels.inference.predicting import Posterior
from widelimit.kernels.inference.store import Folder, fingerprint
from widelimit.kernels.inference.targets import Targets, labelled_targets
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.model.graphs import arrays_in
from widelimit.kernels.model.inputs import InputsLike
from widelimit.kernels.runtime.covariance import Covariance, TileSource
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError, one_of, whole_number

SOLVERS = ("auto", "cholesky", "conjugate-gradients")


def posterior(
    net: NetOrKernel,
    x: InputsLike,
    y: ArrayLike,
    *,
    kernel: str = "nngp",
    noise_var: float | None = None,
    relative_noise: float | None = None,
    classify: bool = False,
    labelled: ArrayLike | None = None,
    inducing: int | None = None,
    solver: str = "auto",
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    store: Folder | None = None,
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> Posterior:
    """p(f | y), for the infinitely wide network f ~ GP(0, K) and y = f(x) + noise (Eq. 23, 24).

    Args:
        net: The network whose kernel is K, or `RandomNetworks` for a Monte Carlo kernel. For a
            kernel of your own, a function k(x1, x2) that gives (N1, N2), or "precomputed".
        x: The N training inputs: an array (N, *pixels, channels), a list of inputs whose pixels
            may differ, a list of `Graph`s, or one `Graph`. With "precomputed", K itself, (N, N).
        y: The targets, (N,) or (N, outputs). With `keep_pixels` each of the P output pixels has
            its own, so in place of N there is (N, *pixels), or N P in C order, or a list with an
            array (*pixels) for each input. A pixel or node that is masked, NaN or None has none.
        kernel: Which of the network's kernels is K: "nngp" or "ntk". With the NTK, the mean is that
            of networks trained to the end, and the variance is not theirs: see `gradient_descent`.
        noise_var: The variance of the noise.
        relative_noise: The same, as a share of K's mean diagonal. Give one of the two.
        classify: Whether `y` holds class labels. Of C classes, the right one gets the target
            (C - 1)/C and the others -1/C (Appendix G).
        labelled: The rows of K that have targets: their numbers, or a Boolean mask that is held
            as `y` is. Then `y` has every row, of which the others are ignored, or just these rows
            in this order.
        inducing: M, for the approximate posterior of Titsias (2009) on M of the labelled rows, a
            fixed random choice. It takes N M^2 operations and O(M^2) memory, and reads `x` in
            blocks, so that may be an `np.memmap`. With M >= N it is the exact posterior.
        solver: "cholesky", "conjugate-gradients" over the tiles in `store`, or "auto" for the
            first where it fits in memory.
        backend: As for `nngp`.
        dtype: The kernel's. The solve is in float64.
        store: As for `nngp`. It also keeps the kernel of each test set, and the steps of conjugate
            gradients. With `inducing` it keeps only their kernel and the sums over the data.
        scheduler: As for `nngp`.
        threads: As for `nngp`.
        progress: As for `nngp`.

    Returns:
        The posterior, which has the evidence and can `predict`.

    Examples:
        >>> from widelimit import Dense, KeepPixels, Network
        >>> found = posterior(Network(Dense()), [[1], [2]], [1, 2], noise_var=5).predict([[4]])
        >>> found.mean.round(4).tolist(), found.variance.round(4).tolist()
        ([2.0], [8.0])

        The same numbers, as two pixels of one input:

        >>> fitted = posterior(Network(Dense(), KeepPixels()), [[[1], [2]]], [[1, 2]], noise_var=5)
        >>> fitted.predict([[[4], [6], [8]]]).mean.round(4).tolist()
        [[2.0, 3.0, 4.0]]

        A label for one of a graph's two nodes, which each sum over the other:

        >>> from widelimit import Aggregate, Graph
        >>> net = Network(Aggregate(self_loops=False), Dense(), KeepPixels())
        >>> graph = Graph([[1], [2]], [[0, 1], [1, 0]])
        >>> posterior(net, graph, [6], labelled=[0], noise_var=4).predict().mean.round(4).tolist()
        [3.0, 1.5]

        One inducing point is enough for a kernel of rank 1:

        >>> fitted = posterior(Network(Dense()), [[1], [2]], [1, 2], noise_var=5, inducing=1)
        >>> fitted.predict([[4]]).mean.round(4).tolist(), round(fitted.missed_trace, 9)
        ([2.0], 0.0)

        And from the kernel's values:

        >>> fitted = posterior("precomputed", [[1, 2], [2, 4]], [1, 2], noise_var=5)
        >>> fitted.predict([[4, 8]], prior=[16]).variance.round(4).tolist()
        [8.0]
    """
    noise = Noise.of(noise_var, relative_noise)
    covariance, inputs = kernel_and_inputs(net, x, backend, dtype, kernel, own=inducing is None)
    if isinstance(covariance, GivenKernel) and covariance.outputs:
        raise InputError(
            "the kernel has a matrix between outputs for each pair of inputs, and a posterior's "
            "outputs are independent. Give one number for each pair, such as that matrix's mean "
            "diagonal"
        )
    pixels = covariance.kept_pixels(inputs)
    targets = labelled_targets(y, len(inputs), classify=classify, pixels=pixels, labelled=labelled)
    resources = Resources(store, scheduler, threads, progress)
    return conditioned(covariance, inputs, targets, noise, solver, resources, inducing=inducing)


def conditioned(
    covariance: TileSource,
    x: Array,
    targets: Targets,
    noise: Noise,
    solver: str,
    resources: Resources,
    test_sets: Sequence[Array] = (),
    *,
    variance: bool = False,
    inducing: int | None = None,
) -> Posterior:
    """`posterior`, for arguments that have been checked.

    With `test_sets`, the forecast covers predictions on each, with or without their `variance`,
    and is given for short jobs too.
    """
    if inducing is not None:
        points = inducing_count(inducing, solver)
        return _approximate(covariance, x, targets, noise, points, resources, test_sets, variance)
    count = len(targets.values)
    iterative = _is_iterative(solver, count, targets.described(len(x)), resources)
    tiles = Tiles.of(covariance, x, None, resources).only(targets.labelled, targets.labelled)
    crosses = [tiles.against(covariance.new_inputs(test, "x", x)) for test in test_sets]
    if resources.progress and isinstance(covariance, Covariance):  # a user's has no known cost
        _forecast(tiles, crosses, iterative=iterative, variance=variance)

    system: cholesky.Triangle | conjugate_gradients.Stored
    with hardware.algebra(resources.threads):
        if iterative:
            system = conjugate_gradients.Stored(tiles)
        else:
            system = cholesky.Triangle(count)
            for tile in tiles.each("kernel"):
                system.put(*tile)
        found = fit(system, targets.values, noise, covariance.eps, progress=resources.progress)
    if isinstance(covariance, GivenKernel):
        require_rounding_only(found.jitter, found.scale, count, covariance.eps)
    if found.jitter:
        warnings.warn(
            f"with a noise variance of {found.noise_var:.3g} the kernel is singular to rounding "
            f"error, so a jitter of {found.jitter:.3g} was added to its diagonal. "
            f"{_why_singular(covariance, x)}",
            AccuracyWarning,
            stacklevel=3,
        )
    return Posterior(
        noise_var=found.noise_var,
        jitter=found.jitter,
        log_evidence=found.log_evidence,
        residual=found.residual,
        classes=targets.classes,
        _tiles=tiles,
        _fit=found,
        _targets=targets,
        _x=x,
    )


def inducing_count(inducing: object, solver: str) -> int:
    """A user's argument `inducing`, checked."""
    if one_of("solver", solver, SOLVERS) == "conjugate-gradients":
        raise InputError(
            "conjugate gradients are for the exact posterior; with inducing, leave out solver"
        )
    return whole_number("inducing", inducing)


def _approximate(
    covariance: TileSource,
    x: Array,
    targets: Targets,
    noise: Noise,
    points: int,
    resources: Resources,
    test_sets: Sequence[Array],
    variance: bool,
) -> Posterior:
    found = inducing_fit(
        covariance, x, targets, noise, points, resources, test_sets, variance=variance
    )
    solved = found.solved
    if solved.jitter:
        warnings.warn(
            f"a noise variance of {solved.noise_var:.3g} is lost in the rounding errors of the "
            f"inducing points' sums, so a jitter of {solved.jitter:.3g} was added to it. Use more "
            "noise",
            AccuracyWarning,
            stacklevel=4,
        )
    return Posterior(
        noise_var=solved.noise_var,
        jitter=solved.jitter,
        log_evidence=None,
        residual=None,
        classes=targets.classes,
        _tiles=found.tiles,
        _fit=solved,
        _targets=targets,
        _x=x,
        _fingerprint=fingerprint(x),
        inducing_rows=found.rows,
        evidence_bound=found.evidence_bound,
        missed_trace=found.missed_trace,
    )


def _forecast(tiles: Tiles, crosses: list[Tiles], *, iterative: bool, variance: bool) -> None:
    count = tiles.shape[0]
    matrices = [tiles, *crosses]
    variances = sum(cross.shape[0] for cross in crosses) if variance else 0
    if iterative:
        memory = conjugate_gradients.bytes_needed(count)
        operations = 0.0
        note = " and then a pass over the store for each step of the solve"
    else:
        memory = cholesky.bytes_needed(count)
        operations = count**2 * (count / 3 + variances)
        note = ""
    if crosses or forecast.is_long(matrices, operations):
        strip = 8 * min(variances, tiles.size) * count
        forecast.announce(matrices, memory + strip, operations, note)


def _why_singular(covariance: TileSource, x: Array) -> str:
    """Only the causes that are present, and the ways round them."""
    causes = []
    remedies = ["more noise"]
    if covariance.dtype == np.float32:
        causes.append("it is in float32, whose entries have only 7 digits")
        remedies.append("the dtype float64")
    draws = isinstance(covariance, Covariance) and covariance.settings().get("draws")
    if draws:
        causes.append(f"its rank is limited by its Monte Carlo draws ({draws:,})")
        remedies.append("more draws")
    distinct = {hash((one.shape, *(array.tobytes() for array in arrays_in(one)))) for one in x}
    repeats = len(x) - len(distinct)
    if repeats:
        causes.append(f"there are repeated inputs ({repeats:,} of {len(x):,})")
        remedies.append("each input once")
    rows = "inputs" if covariance.kept_pixels(x) is None else "pixels"
    who = "network" if isinstance(covariance, Covariance) else "kernel"
    cause = ", and ".join(causes) or f"the {who} hardly tells some {rows} from mixtures of others"
    return f"That is because {cause}. Use {', or '.join(remedies)}"


def _is_iterative(solver: str, rows: int, data: str, resources: Resources) -> bool:
    solver = one_of("solver", solver, SOLVERS)
    has_store = resources.store is not None
    if solver == "conjugate-gradients" and not has_store:
        raise InputError("conjugate gradients read the kernel from a store; give one")
    needed = cholesky.bytes_needed(rows)
    needed += needed // 8  # for tiles and predictions
    if solver == "auto" and has_store and needed > hardware.free_memory():
        return True
    if solver != "conjugate-gradients":
        hardware.require_memory(
            needed,
            f"the Cholesky factor of {data}",
            "Use fewer; or approximate the posterior on inducing points, as with inducing=2000 or "
            "--inducing 2000; or give a store and solve by conjugate gradients",
        )
    return solver == "conjugate-gradients"

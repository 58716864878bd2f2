"""The 1/n recursion, for a few pairs of inputs at a time.

Given K^l, the next kernel is a mean of n independent terms phi(u) phi(u)^T. Their deviations from
C(A(K^l)) travel to the output through the layers' derivatives, which gives the variance. On the
way, each activation's Hessian turns their squares into a bias.

A covariance of deviations is held as *probes* D, with V = sum of D D^T, so that the tensor with
four indices is never formed. Arrays are (pairs of pixels, 3, pairs of inputs, ...), where the 3
are the blocks (x, x), (x, y) and (y, y).
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.corrections import derivatives, nodes
from widelimit.kernels.corrections.chain import AffineLink, HiddenLink, Link
from widelimit.kernels.expectations import faithful, mesh
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError, shown

OVERFLOW = "the 1/n theory overflows. Bring the inputs and variances nearer to 1"
COMPRESSED = 192  # up to this many entries, as many probes stand for all the rest
VALUES_IN_A_BATCH = 2**21
_LEFT, _RIGHT = [0, 0, 2], [0, 2, 2]  # the blocks that hold each block's two variances
_SOBOL_BITS = 30
_SOBOL_ERROR = 0.1  # the most that random points would have, for one pixel's fourth moment
_EIGHTH = mesh.ROUGH._replace(power=8)
_DISPARITY, _LEAST_OCTAVE = 16, -2000  # octaves
_SMALLEST = 1e-140  # a variance whose square is still a float


class Expansion:
    """`kernel`, `bias` and `variance` of the output, each (3, pairs of inputs).

    Args:
        links: The network.
        inputs: The input's kernel, as (pairs of pixels, 3, pairs of inputs).
        shares: n over each hidden layer's width.
        points: Of the Sobol rule, for a layer with pixels.
        tick: Called often, so that progress can be shown.
    """

    def __init__(
        self,
        links: Sequence[Link],
        inputs: Array,
        shares: Sequence[float],
        points: int,
        tick: Callable[[], None],
    ) -> None:
        self._links = links
        self._points = points
        self._tick = tick
        self._derivatives: dict[HiddenLink, tuple[Array, Array]] = {}
        self._curvature: dict[HiddenLink, Array] = {}
        self.variance = np.zeros(inputs.shape[1:])

        hidden = []  # each with its covariance, and the mean of phi(u) phi(u)^T
        kernel = inputs
        for number, link in enumerate(links):
            if isinstance(link, AffineLink):
                kernel = _times(link.whole.matrix, kernel) + link.whole.offset[:, None, None]
            else:
                before = _in_range(kernel)
                kernel = _in_range(self._activate(link, before))
                hidden.append((number, link, before, kernel[link.entries]))
        self.kernel = _in_range(kernel)[0]

        for (number, link, before, mean), share in zip(hidden, shares, strict=True):
            for probes in self._probes(link, before, mean):
                output = self._carry(probes * math.sqrt(share), links[number + 1 :])
                self.variance += np.square(output).sum(axis=(0, 3))
        self.bias = self._bias()

    def _activate(self, link: HiddenLink, kernel: Array) -> Array:
        """The map C on the kernel. Its gradient and Hessian are noted for `_carry`."""
        every = np.arange(len(kernel))
        rows = np.stack(_triples(link, kernel, every, every), axis=-1)
        gradient, hessian = derivatives.derivatives(
            link.function, rows[link.entries].reshape(-1, 3)
        )
        shape = (len(link.entries), *kernel.shape[1:])
        self._derivatives[link] = gradient.T.reshape(3, *shape), hessian.T.reshape(3, 3, *shape)
        self._curvature[link] = np.zeros(shape)
        self._tick()
        return derivatives.value(link.function, rows.reshape(-1, 3)).reshape(kernel.shape)

    def _probes(self, link: HiddenLink, covariance: Array, mean: Array) -> Iterator[Array]:
        """Probes for the covariance of one channel's phi(u) phi(u)^T."""
        size, pairs = 3 * len(link.entries), covariance.shape[2]
        if not size:  # none of its fluctuations reach the output
            return
        a, b = np.divmod(link.entries, link.pixels)
        gram = np.zeros((pairs, size, size) if size <= COMPRESSED else 0)
        for units, weights in self._nodes(link, covariance):
            probes = units[a][:, [0, 0, 1]] * units[b][:, [0, 1, 1]] - mean[..., None]
            probes = np.where(weights > 0, probes * np.sqrt(weights), 0)
            self._tick()
            if size > COMPRESSED:
                yield probes
            else:
                rows = probes.reshape(size, pairs, -1).swapaxes(0, 1)
                gram += rows @ rows.swapaxes(1, 2)
        if gram.size:
            yield _root(gram).swapaxes(0, 1).reshape(-1, 3, pairs, size)

    def _nodes(self, link: HiddenLink, covariance: Array) -> Iterator[tuple[Array, Array]]:
        """phi(u) as (pixels, 2 inputs, pairs, nodes), and the nodes' weights."""
        pixels, pairs = link.pixels, covariance.shape[2]
        if pixels == 1:
            yield from _bivariate_nodes(link.function, covariance[0])
            return
        sd = math.sqrt(abs(covariance[:: pixels + 1, ::2].max()))  # of the unit that varies most
        _warn_of_heavy_tails(link.function, sd, self._points)
        xx, xy, yy = covariance.transpose(1, 2, 0).reshape(3, pairs, pixels, pixels)
        # Sobol's first axes are its best, so they get the largest eigenvalues.
        root = _root(np.block([[xx, xy], [xy.swapaxes(1, 2), yy]]))
        sobol = scipy.stats.qmc.Sobol(2 * pixels, bits=_SOBOL_BITS, seed=0)  # a fixed rule
        room = VALUES_IN_A_BATCH // (pairs * max(3 * len(link.entries), pixels))
        batch = min(1 << max(room.bit_length() - 1, 0), self._points)
        for _ in range(self._points // batch):
            normals = scipy.special.ndtri(sobol.random(batch) + 0.5 ** (_SOBOL_BITS + 1))
            units = faithful.values(link.function, root @ normals.T, sd)
            units = units.reshape(pairs, 2, pixels, batch)
            yield units.transpose(2, 1, 0, 3), np.array(1 / self._points)

    def _carry(self, probes: Array, links: Sequence[Link]) -> Array:
        """The probes at the output. Each activation on the way adds D^T H D / 2 to its bias."""
        for link in links:
            if isinstance(link, AffineLink):
                probes = _times(link.linear, probes)
                continue
            gradient, hessian = self._derivatives[link]
            parts = _triples(link, probes, link.entries, link.reads)
            for i, j in itertools.combinations_with_replacement(range(3), 2):
                products = np.einsum("...s,...s->...", parts[i], parts[j])
                factor = 0.5 if i == j else 1.0  # the Hessian has each mixed term twice
                self._curvature[link] += hessian[i, j] * products * factor
            probes = _dot(gradient[..., None], parts)
        return probes

    def _bias(self) -> Array:
        """Each activation's own bias, carried to the output by the gradients after it."""
        bias = None
        for link in self._links:
            if isinstance(link, AffineLink):
                if bias is not None:
                    bias = _times(link.linear, bias)
            elif bias is None:  # the first hidden layer's input does not fluctuate
                bias = self._curvature[link]
            else:
                parts = _triples(link, bias, link.entries, link.reads)
                bias = self._curvature[link] + _dot(self._derivatives[link][0], parts)
        return np.zeros_like(self.variance) if bias is None else np.asarray(bias[0])


def _bivariate_nodes(function: sp.Expr, covariance: Array) -> Iterator[tuple[Array, Array]]:
    """As `Expansion._nodes`, for one pixel. The rule has the unit of larger variance first."""
    pairs = covariance.shape[1]
    swapped = (covariance[2] > covariance[0])[:, None]
    for part in nodes.in_parts(function, covariance.T):
        arrays = np.broadcast_arrays(part.first, part.second, part.weights)
        larger, smaller, weights = (array.reshape(pairs, -1) for array in arrays)
        yield np.where(swapped, [smaller, larger], [larger, smaller])[None], weights


def _in_range(kernel: Array) -> Array:
    """The kernel, unless its variances have left the range of floats."""
    peaks = kernel[:: math.isqrt(len(kernel)) + 1, ::2].max(axis=0)  # of each input's variances
    if not np.isfinite(peaks).all():
        raise InputError(OVERFLOW)
    if ((peaks > 0) & (peaks < _SMALLEST)).any():
        raise InputError("the 1/n theory underflows. Bring the inputs and variances nearer to 1")
    return kernel


def _warn_of_heavy_tails(function: sp.Expr, sd: float, points: int) -> None:
    """The Sobol rule sees phi^4 only as far into the tails as its points reach."""
    fourth, eighth = (mesh.fitted(function, sd, each).norm for each in (mesh.FOURTH, _EIGHTH))
    needed = (np.float64(eighth) / fourth) ** 8 / _SOBOL_ERROR**2 if fourth else 0
    if not needed <= points:
        warnings.warn(
            f"the activation {shown(str(function))} has tails that {points:,} Sobol points may "
            f"miss, so the 1/n terms may be off by over {_SOBOL_ERROR:.0%}. Give points="
            f"2**{np.ceil(np.log2(needed)):.0f}, or bring the variances nearer to 1",
            AccuracyWarning,
            stacklevel=2,
        )


def _triples(link: HiddenLink, values: Array, wanted: Array, held: Array) -> list[Array]:
    """k11, k12 and k22 for the `wanted` entries, out of `values` of the `held` ones."""
    a, b = (np.searchsorted(held, p * (link.pixels + 1)) for p in np.divmod(wanted, link.pixels))
    return [
        values[a[:, None], _LEFT],
        values[np.searchsorted(held, wanted)],
        values[b[:, None], _RIGHT],
    ]


def _dot(gradient: Array, parts: Sequence[Array]) -> Array:
    return np.asarray(sum(slope * part for slope, part in zip(gradient, parts, strict=True)))


def _times(matrix: "scipy.sparse.csr_array", values: Array) -> Array:
    columns = values.reshape(len(values), math.prod(values.shape[1:]))
    return np.asarray(matrix @ columns).reshape(matrix.shape[0], *values.shape[1:])


def _root(matrices: Array) -> Array:
    """R with R R^T = the matrix, which may be singular, and with its largest columns first."""
    if not np.isfinite(matrices).all():
        return np.full_like(matrices, np.nan)
    # Eigenvalues are found only to within rounding of the largest, so far smaller rows are raised.
    diagonals = np.diagonal(matrices, axis1=1, axis2=2)
    octaves = np.frexp(diagonals)[1]
    octaves[diagonals <= 0] = _LEAST_OCTAVE
    below = (octaves.max(axis=1, keepdims=True) - octaves) // _DISPARITY * _DISPARITY
    raised = np.where(octaves == _LEAST_OCTAVE, 0, below // 2)[..., None]
    factors = 2.0**raised
    if raised.any():
        matrices = matrices * factors * factors.swapaxes(1, 2)
    values, vectors = np.linalg.eigh(matrices)
    root = vectors * np.sqrt(np.maximum(values, 0))[:, None]
    root /= factors
    return np.asarray(root)[..., ::-1]

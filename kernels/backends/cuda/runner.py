"""Launch the fused CUDA kernels: one for each stage of a tile of pairs, and one for its head."""

import copy
import functools
import math
from typing import Any

import numpy as np

from widelimit.kernels.backends import packing, runner
from widelimit.kernels.backends.cuda.program import PACK_BYTES, TranslationUnit
from widelimit.kernels.compiler.plan import Plan
from widelimit.kernels.compiler.planes import Plane
from widelimit.kernels.compiler.stages import Part, Route
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array

_PLANES_IN_A_PART = 4096
_WORK_IN_A_LAUNCH = 2**35  # so that Ctrl-C is prompt
_LARGEST_TILE = 256  # its terms should stay in the L2 cache
_MOST_THREADS, _WARP = 256, 32  # loops.cuh promises the first to the compiler
_FEWER_THREADS, _MANY_BLOCKS = 128, 4  # the first, where a processor holds that many at once
_BLOCKS_ON_A_PROCESSOR = 16  # in a launch, so that few stand idle at its end
_MOST_TERMS = 2**32  # that 32-bit offsets reach
_SHARE = 4  # pooled covariances, and planes in global memory, may each take 1 / this of it


def _route(plan: Plan) -> Route:
    return Route(plan, batch=_PLANES_IN_A_PART)


def _has_short_offsets(left: Array, right: Array) -> bool:
    return max(left.size, right.size) <= _MOST_TERMS


def listing(plan: Plan) -> runner.Listing:
    return TranslationUnit(plan, _route(plan)).listing(in_shared=True)


class CudaRunner(runner.Runner):
    def __init__(self, plan: Plan) -> None:
        self._xp = xp = devices.for_backend("cupy")
        self.route = _route(plan)
        self._results = len(plan.results)
        self._keeps_pixels = bool(plan.graph.output_pixels)
        self._program = program = TranslationUnit(plan, self.route)
        self._device = xp.cuda.Device().attributes
        self._most_threads = min(_MOST_THREADS, self._device["MaxThreadsPerBlock"])
        self._bodies = [tuple(map(xp.asarray, table[:2])) for table in program.bodies]
        self._shapes = [xp.asarray(stage.shapes, np.int32) for stage in self.route.stages]
        self._head = tuple(map(xp.asarray, program.head[:2]))
        self._kernel = functools.cache(self._compiled)
        self._planes = functools.lru_cache(8)(self._packed)
        self._in_shared = True  # whichever unit is compiled first also serves for the head

        self._kept_bytes = self.route.kept * self._results * plan.dtype.itemsize  # for one pair
        self._fit_to_memory()

    def for_a_new_job(self) -> "CudaRunner":
        own = copy.copy(self)
        own._fit_to_memory()
        return own

    def _fit_to_memory(self) -> None:
        self._room = devices.free_memory(self._xp) // _SHARE
        fitting = self._room // (self._kept_bytes or 1)
        pairs = min(_WORK_IN_A_LAUNCH // (self.route.work or 1), fitting)
        self.tile = max(min(math.isqrt(pairs), _LARGEST_TILE), 1)

    def _compiled(self, name: str, in_shared: bool) -> Any:
        code = self._program.listing(in_shared=in_shared).code
        kernel = self._xp.RawModule(code=code).get_function(name)
        if name == "body":
            kernel.max_dynamic_shared_size_bytes = self._device["MaxSharedMemoryPerBlockOptin"]
        return kernel

    def _packed(self, planes: tuple[Plane, ...], buffers: int) -> tuple[Any, Any, int, int]:
        """The planes on the device, a buffer's slots, and a block's threads."""
        table, data = packing.pack(planes)
        used = np.maximum(table[..., packing.USED], 1)
        rows, across = used[:, 0], used[:, 1:].prod(axis=1)
        slots = int(packing.most_slots(table).max()) + 1  # a zero comes first
        # Taller columns take fewer instructions, if enough blocks fit to keep a processor busy.
        fitting = self._device["MaxSharedMemoryPerBlockOptin"] // (buffers * slots * PACK_BYTES)
        most = min(_FEWER_THREADS if fitting >= _MANY_BLOCKS else _MOST_THREADS, self._most_threads)
        # Every thread takes the same number of turns at the busiest level.
        heights = -(-rows // np.maximum(most // across, 1))
        if table.shape[1] == 1:  # neighbouring threads must take neighbouring slots
            heights[:] = 1
        columns = int((across * -(-rows // heights)).max())
        turns = -(-columns // most)
        threads = min(-(-columns // (turns * _WARP)) * _WARP, most)
        heights = np.broadcast_to(heights[:, None, :, None], (*table.shape[:-1], 1))
        table = np.concatenate([table, heights], axis=-1)
        return self._xp.asarray(table, np.int32), self._xp.asarray(data), slots, threads

    def body(self, part: Part, left: Array, right: Array, pairs: Array) -> Any:
        xp = self._xp
        program = self._program
        count = pairs.shape[1]
        left, right, pairs = map(xp.ascontiguousarray, (left, right, pairs.astype(np.int64)))
        groups = -(-count // program.group)
        starts = self.route.kept_starts()
        kept = xp.zeros((groups, self._results, starts[-1], program.group), left.dtype)
        enough = _BLOCKS_ON_A_PROCESSOR * self._device["MultiProcessorCount"]
        for number, (stage, planes) in enumerate(zip(self.route.stages, part, strict=True)):
            (rows, constants), buffers = self._bodies[number], program.bodies[number].buffers
            table, data, slots, threads = self._planes(planes, buffers)
            # All the planes that add to one pooled covariance go to one block.
            chunks = 1 if stage.kept else min(len(planes), -(-enough // groups))
            blocks = groups * chunks
            size = buffers * slots * PACK_BYTES
            fits = size <= self._device["MaxSharedMemoryPerBlockOptin"]
            self._in_shared = in_shared = fits and _has_short_offsets(left, right)
            if not in_shared:
                devices.require_memory(xp, size, "one pair of inputs", "Use smaller inputs")
                blocks = max(min(blocks, enough, self._room // size), 1)
            workspace = xp.empty(0 if in_shared else blocks * size, np.uint8)
            outlet = starts[number] if stage.kept else -1
            totals = xp.empty((chunks, self._results, count), np.float64)
            arguments = (
                *(rows, *rows.shape, constants, self._shapes[number]),
                *(table, len(planes), table.shape[2], data),
                *(left, right, left.shape[1], pairs, count, chunks, workspace, buffers, slots),
                *(kept, kept, starts[-1], outlet, totals),
            )
            shared = max(size * in_shared, 8 * threads * self._results * program.group)
            self._launch("body", blocks, threads, arguments, shared)
        if self._keeps_pixels:
            by_pair = kept[:, :, starts[-2] :].transpose(1, 0, 3, 2)
            return by_pair.reshape(self._results, groups * program.group, -1)[:, :count]
        return totals.sum(axis=0)

    def head(self, kernels: Array, left: Array, right: Array) -> Any:
        kernels, left, by_term = map(self._xp.ascontiguousarray, (kernels, left, right.T))
        (rows, constants), threads = self._head, self._most_threads
        self._in_shared &= _has_short_offsets(left, right)
        sizes = (*kernels.shape[1:], len(by_term))
        arguments = (rows, len(rows), constants, kernels, left, by_term, *sizes)
        self._launch("head", -(-kernels[0].size // threads), threads, arguments, 0)
        return kernels

    def _launch(
        self, name: str, blocks: int, threads: int, arguments: tuple[Any, ...], shared: int
    ) -> None:
        kernel = self._kernel(name, self._in_shared)
        typed = tuple(np.int64(value) if isinstance(value, int) else value for value in arguments)
        # With one launch in flight, progress is true and Ctrl-C has no queue to wait for.
        self._xp.cuda.get_current_stream().synchronize()
        kernel((blocks,), (threads,), typed, shared_mem=shared)


RUNNER = CudaRunner

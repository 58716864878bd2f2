"""Translation units in float64 on the loops of sheets.cuh, and the launch of their kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends.cuda import source

_THREADS, _WARP = 256, 32
_BLOCKS_ON_A_PROCESSOR = 64


def unit(kernels: str) -> str:
    """The kernels, after all that they may use."""
    types = "typedef double real;\ntypedef long long offset;\n"
    return "\n".join([types, source.with_loops("sheets.cuh"), kernels])


def launch(xp: Any, code: str, name: str, entries: int, arguments: Sequence[Any]) -> None:
    """A kernel whose threads share so many entries, by FOR_OWN."""
    if not entries:  # CUDA refuses an empty grid
        return
    device = xp.cuda.Device()
    threads = min(-(-entries // _WARP) * _WARP, _THREADS, device.attributes["MaxThreadsPerBlock"])
    most = _BLOCKS_ON_A_PROCESSOR * device.attributes["MultiProcessorCount"]
    blocks = min(-(-entries // threads), most)
    typed = tuple(np.int64(value) if isinstance(value, int) else value for value in arguments)
    _kernel(xp, device.id, code, name)((blocks,), (threads,), typed, shared_mem=0)


@functools.lru_cache(256)
def _kernel(xp: Any, device: int, code: str, name: str) -> Any:
    return xp.RawModule(code=code).get_function(name)

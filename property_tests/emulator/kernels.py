"""Compile CUDA source as C++ with shim.h, and launch it."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .arrays import ndarray

_DEFAULT_SHARED_MEMORY = 48 * 1024  # CUDA's, until a kernel asks for more


class Launch(NamedTuple):
    name: str
    code: str
    blocks: int
    threads: int


launches = []


@functools.cache
def _library(code):
    shim = Path(__file__).with_name("shim.h")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        flags = "-std=c++20", "-Og", "-shared", "-fPIC", "-pthread", "-include", shim, "-o", path
        source = f"{code}\nEXPORT_KERNELS(body, head)\n"
        subprocess.run(["c++", *flags, "-x", "c++", "-"], input=source, text=True, check=True)
        return ctypes.CDLL(path)


class Kernel:
    max_dynamic_shared_size_bytes = _DEFAULT_SHARED_MEMORY

    def __init__(self, code, name, device):
        self._code, self._name, self._device = code, name, device

    def __call__(self, grid, block, arguments, *, shared_mem):
        ((blocks,), (threads,)) = grid, block
        assert blocks > 0
        assert 0 < threads <= self._device["MaxThreadsPerBlock"]
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        launches.append(Launch(self._name, self._code, blocks, threads))
        words = np.array([*map(_word, arguments)], np.int64)
        sizes = np.array([*map(_size, arguments)], np.int64)
        run = getattr(_library(self._code), f"launch_{self._name}")
        run.restype = ctypes.c_char_p
        problem = run(blocks, threads, shared_mem, len(words), words.ctypes, sizes.ctypes)
        assert problem is None, problem


def _word(argument):
    if isinstance(argument, ndarray):
        assert argument.values.flags.c_contiguous  # a raw kernel sees no strides
        return argument.values.ctypes.data
    assert isinstance(argument, np.int64)
    return argument


def _size(argument):
    return argument.itemsize if isinstance(argument, ndarray) else 0

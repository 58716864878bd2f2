"""Compile CUDA source as C++ with shim.h, and launch it. What is compiled stays in __pycache__."""

import ctypes
import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import device
from .arrays import ndarray

_COMPILER = "c++", "-std=c++20", "-O0", "-fPIC", "-pthread", "-pipe"
_DEFAULT_SHARED_MEMORY = 48 * 1024  # CUDA's, until a kernel asks for more


class Launch(NamedTuple):
    name: str
    code: str
    blocks: int
    threads: int


launches = []


def _compiled(language, source, path, *options):
    """Made under another name, so that a process beside this one never reads half of it."""
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            written, made = Path(folder, "source"), Path(folder, path.name)
            written.write_text(source)
            subprocess.run([*_COMPILER, *options, "-o", made, "-x", language, written], check=True)
            made.replace(path)
    return path


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def _header():
    """The shim, precompiled in a folder of its own. Reading it would double each compile."""
    shim = Path(__file__).with_name("shim.h").read_text()
    version = subprocess.check_output([*_COMPILER, "--version"], text=True)
    folder = Path(__file__).with_name("__pycache__") / _digest(f"{_COMPILER}{version}{shim}")
    folder.mkdir(parents=True, exist_ok=True)
    _compiled("c++-header", shim, folder / "shim.h.gch")
    return folder / "shim.h"  # the compiler looks for the .gch first


@functools.cache
def _library(code):
    names = re.findall(r"__global__ void (?:__launch_bounds__\(\d+\) )?(\w+)\(", code)
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
    memory = "Pack" if "__shared__ Pack" in code else "char"
    source, header = f"{code}\nSHARED_MEMORY({memory})\n{exports}", _header()
    path = header.with_name(f"{_digest(source)}.so")
    return ctypes.CDLL(_compiled("c++", source, path, "-shared", "-include", header))


class Kernel:
    max_dynamic_shared_size_bytes = _DEFAULT_SHARED_MEMORY

    def __init__(self, code, name):
        self._code, self._name = code, name

    def __call__(self, grid, block, arguments, *, shared_mem):
        ((blocks,), (threads,)) = grid, block
        assert blocks > 0
        assert 0 < threads <= device.attributes["MaxThreadsPerBlock"]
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

"""What a container, a batch system or `ulimit` allows this process, of memory and of cores."""

import contextlib
import functools
import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)
_NO_LIMIT = 2**62  # version 1 of cgroups writes nearly 2^63 for none
_SLURM_UNIT = 2**20


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    cache: tuple[str, str]  # keys in memory.stat, of pages that the kernel takes back when short


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def memory_left() -> Iterator[int]:
    """The bytes that may still be allocated, under each cap that is set."""
    for group, files in _limited_groups(_PROCESS):
        limit = _limit(group / files.limit)
        if limit:
            yield limit - _in_use(group, files)
    allowed = _slurm_memory()
    if allowed:
        own = psutil.Process().memory_info()
        yield allowed - own.rss + getattr(own, "shared", 0)  # pages of files can be dropped
    if sys.platform == "linux":  # macOS does not enforce these, and Windows has none
        import resource

        for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            limit, _ = resource.getrlimit(kind)
            if limit != resource.RLIM_INFINITY:
                yield limit - getattr(psutil.Process().memory_info(), used)


def cores() -> Iterator[int]:
    """The cores that may be kept busy, under each cap that is set."""
    yield from _quotas(_PROCESS)
    allowed = _slurm_cores()
    if allowed:
        yield allowed


def from_environment(name: str) -> int:
    """The variable's leading number, as of OpenMP's "4,2"; 0 if it has none."""
    found = re.match(r"\s*(\d{1,18})", os.environ.get(name, ""))
    return int(found[1]) if found else 0


# Read once, as OpenMP does. A local Dask cluster sets it later, for its workers alone.
OPENMP_THREADS = from_environment("OMP_NUM_THREADS")


def _slurm_cores() -> int:
    return from_environment("SLURM_CPUS_PER_TASK") or from_environment("SLURM_CPUS_ON_NODE")


def _slurm_memory() -> int:
    """0 stands for all of the node's."""
    cpus = from_environment("SLURM_CPUS_ON_NODE") or _slurm_cores() or 1
    by_cpus = cpus * from_environment("SLURM_MEM_PER_CPU")
    return _SLURM_UNIT * (from_environment("SLURM_MEM_PER_NODE") or by_cpus)


@functools.cache
def _quotas(process: Path) -> list[int]:
    """A quota is so many microseconds in each period. Part of a core still takes a thread."""
    quotas = []
    for group in _groups("cpu", process):
        words = _text(group / "cpu.max").split()
        words = words or [_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        with contextlib.suppress(ValueError):  # it is "max", or missing
            quota, period = map(int, words)
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return quotas


@functools.cache
def _limited_groups(process: Path) -> list[tuple[Path, _MemoryFiles]]:
    every = itertools.product(_groups("memory", process), _MEMORY_FILES)
    return [(group, files) for group, files in every if _limit(group / files.limit)]


def _limit(path: Path) -> int:
    text = _text(path)
    return int(text) if text.isdigit() and int(text) < _NO_LIMIT else 0


def _in_use(group: Path, files: _MemoryFiles) -> int:
    counts = dict(re.findall(r"(\w+) (\d+)", _text(group / "memory.stat")))
    cached = sum(int(counts.get(key, 0)) for key in files.cache)
    return max(int(_text(group / files.usage) or 0) - cached, 0)


def _groups(controller: str, process: Path) -> list[Path]:
    """The folders of this process's cgroup and of those above it, whose limits all apply."""
    places: dict[str, PurePosixPath] = {}
    for names, place in re.findall(r"^\d+:([^:]*):(.*)$", _text(process / "cgroup"), re.MULTILINE):
        places |= dict.fromkeys(names.split(","), PurePosixPath(place))  # version 2 has no name
    groups = []
    for root, mount, kind, options in _MOUNT.findall(_text(process / "mountinfo")):
        if kind == "cgroup2":
            own = places.get("")
        elif controller in options.split(","):
            own = places.get(controller)
        else:
            continue
        # A container has only its own part of the tree mounted.
        within = own.relative_to(root) if own and own.is_relative_to(root) else PurePosixPath()
        groups += [Path(mount, part) for part in (within, *within.parents)]
    return groups


def _text(path: Path) -> str:
    """Empty where there is no such file, as on every system but Linux."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""

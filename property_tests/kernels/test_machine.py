"""The limits that the operating system and the user set, on memory, cores and BLAS's threads."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

import widelimit as wl
from widelimit.kernels.support import allowances, blas, hardware

from helpers import fcn, normal

MEGABYTE = 2**20


@pytest.fixture(autouse=True)
def uncapped(monkeypatch, tmp_path):
    """A machine of 64 cores, on which the cgroups are those that a test writes."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(hardware, "_OPENMP_THREADS", hardware.MAX_THREADS)
    monkeypatch.setattr(allowances, "_PROCESS", tmp_path / "process")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def test_nested_cgroups_of_version_2(tmp_path):
    files = {
        "process/cgroup": "0::/job/step/task",
        "process/mountinfo": f"30 2 0:26 / {tmp_path}/v2 rw shared:4 - cgroup2 cgroup2 rw",
        "v2/job/memory.max": 100 * MEGABYTE,
        "v2/job/memory.current": 90 * MEGABYTE,
        "v2/job/memory.stat": f"anon 1\nactive_file {MEGABYTE}\ninactive_file {29 * MEGABYTE}",
        "v2/job/cpu.max": "250000 100000",
        "v2/job/step/memory.max": 80 * MEGABYTE,
        "v2/job/step/memory.current": 10 * MEGABYTE,
        "v2/job/step/cpu.max": "800000 100000",
        "v2/job/step/task/memory.max": "max",
        "v2/job/step/task/cpu.max": "max 100000",
    }
    write(tmp_path, files)
    assert (hardware.free_memory(), hardware.cores()) == (40 * MEGABYTE, 3)
    with pytest.raises(wl.InputError, match="72,000,000 bytes of memory, and 41,943,040 are free"):
        wl.nngp(fcn(), normal(3000, 2), backend="numba")


@pytest.mark.parametrize(("root", "folder"), [("/", "docker/a1"), ("/docker/a1", ".")])
def test_cgroups_of_version_1_on_the_host_and_in_a_container(tmp_path, root, folder):
    mounts = (
        f"3 2 0:3{n} {root} {tmp_path}/{name} rw - cgroup cgroup rw,{name}"
        for n, name in enumerate(["cpuset", "cpu,cpuacct", "memory"])
    )
    files = {
        "process/cgroup": "5:cpuset:/\n4:memory:/docker/a1\n3:cpu,cpuacct:/docker/a1\n0::/",
        "process/mountinfo": "\n".join(mounts),
        "memory/memory.limit_in_bytes": 9223372036854771712,
        f"memory/{folder}/memory.limit_in_bytes": 64 * MEGABYTE,
        f"memory/{folder}/memory.usage_in_bytes": 60 * MEGABYTE,
        f"memory/{folder}/memory.stat": f"inactive_file 1\ntotal_inactive_file {6 * MEGABYTE}",
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": 50000,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
    }
    write(tmp_path, files)
    assert (hardware.free_memory(), hardware.cores()) == (10 * MEGABYTE, 1)


@pytest.mark.parametrize(
    ("variables", "megabytes", "cores"),
    [
        ({"MEM_PER_NODE": "9000", "CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8"}, 9000, 4),
        ({"MEM_PER_CPU": "1000", "CPUS_ON_NODE": "6"}, 6000, 6),
        ({"MEM_PER_NODE": "0", "CPUS_PER_TASK": ""}, None, 64),
    ],
)
def test_slurm(monkeypatch, variables, megabytes, cores):
    used = type("Used", (), {"rss": 300 * MEGABYTE, "shared": 100 * MEGABYTE, "vms": 0, "data": 0})
    monkeypatch.setattr(allowances.psutil.Process, "memory_info", lambda _: used)
    without = min(allowances.memory_left(), default=None)
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    expected = (megabytes - 200) * MEGABYTE if megabytes else without
    assert (min(allowances.memory_left(), default=None), hardware.cores()) == (expected, cores)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit(kind, used):
    import resource

    x, before = normal(12_000, 2), resource.getrlimit(getattr(resource, kind))
    limit = getattr(allowances.psutil.Process().memory_info(), used) + 500 * MEGABYTE
    resource.setrlimit(getattr(resource, kind), (limit, before[1]))
    try:
        with pytest.raises(wl.InputError, match="needs 1,152,000,000 bytes of memory"):
            wl.nngp(fcn(), x, backend="numba")
    finally:
        resource.setrlimit(getattr(resource, kind), before)


@pytest.fixture
def blas_threads():
    """Reads the one setting of NumPy's and SciPy's BLAS, which the user has made 3."""
    libraries = blas._libraries()
    if not libraries:
        pytest.skip("this BLAS has no setting for its threads")

    def read():
        (threads,) = {library.num_threads for library in libraries}
        return threads

    with threadpoolctl.threadpool_limits(3, "blas"):
        yield read


def test_blas_is_restored_after_calls_that_overlap(blas_threads):
    entered, may_leave = threading.Event(), threading.Event()

    def other_call():
        with hardware.algebra(2):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=other_call, daemon=True)
    with hardware.using(None):
        thread.start()
        entered.wait()
        assert blas_threads() == 1
    assert blas_threads() == 2
    may_leave.set()
    thread.join()
    assert blas_threads() == 3


def test_blas_is_restored_after_generators_that_end_out_of_turn(blas_threads):
    def steps():
        with hardware.using(None):
            yield

    first, second = steps(), steps()
    next(first), next(second)
    first.close()
    assert blas_threads() == 1
    second.close()
    assert blas_threads() == 3


def test_blas_runs_more_threads_than_the_user_set_only_when_asked(blas_threads):
    with hardware.using(None), hardware.algebra(None):
        assert blas_threads() == 3
    with hardware.using(4), hardware.algebra(None):
        assert blas_threads() == 4
    assert blas_threads() == 3


def test_a_blas_whose_setting_is_each_threads_own(monkeypatch):
    class Library(threading.local):
        internal_api, threading_layer, num_threads = "openblas", "openmp", 8

        def set_num_threads(self, threads):
            self.num_threads = threads

    library, other_call = Library(), hardware.using(None)
    monkeypatch.setattr(blas, "_libraries", lambda: [library])
    with ThreadPoolExecutor(1) as other_thread:
        with hardware.using(None):
            other_thread.submit(other_call.__enter__).result()
            in_our_pool = hardware.in_parallel(lambda _: library.num_threads, range(2), 2)
            assert list(in_our_pool) == [1, 1]
        assert library.num_threads == 8
        other_thread.submit(other_call.__exit__, None, None, None).result()
        assert other_thread.submit(lambda: library.num_threads).result() == 8


def test_omp_num_threads():
    code = """
import threadpoolctl
from widelimit.kernels.support import hardware
with hardware.algebra(None):
    print(hardware.cores(), *(each["num_threads"] for each in threadpoolctl.threadpool_info()))
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert set(printed.split()) == {"1"}

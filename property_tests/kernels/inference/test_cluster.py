"""A real scheduler and real workers, each a process on loopback."""

import collections
import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import distributed
import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.inference import cluster, inducing_sums, passes, store, tiles
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support import devices

import emulator
from helpers import assert_close, fcn, normal, random_graphs

NET, X = fcn(depth=2, bias_var=0.1), normal(40, 3)
LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A client, and a function that starts one more worker and gives its process."""
    folder, processes = tmp_path_factory.mktemp("dask"), []
    roots = (str(Path(package.__file__).absolute().parents[1]) for package in (wl, emulator))
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": os.pathsep.join(roots)}}

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOCAL, "--scheduler-file", "at.json"]
        processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL, **options))
        return processes[-1]

    def start_worker():
        return start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", str(folder))

    try:
        start("scheduler", "--port", "0")
        for _ in range(2):
            start_worker()
        for _ in range(1200):
            if (folder / "at.json").exists() and (folder / "at.json").read_text().endswith("}"):
                break
            time.sleep(0.1)
        address = json.loads((folder / "at.json").read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client, start_worker
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 8)


def test_monte_carlo_draws_the_same_networks(running):
    drawn = {"width": 4, "draws": 700, "seed": 3}
    here = wl.monte_carlo(NET, X, **drawn)
    there = wl.monte_carlo(NET, X, **drawn, scheduler=running[0])
    assert (there.mean == here.mean).all()
    assert (there.stderr == here.stderr).all()


@pytest.mark.parametrize("net", [NET, wl.RandomNetworks(NET, width=4, draws=300, seed=3)])
def test_a_posterior_by_address(running, net):
    here, there = (
        wl.posterior(net, X[:12], X[:12, 0], noise_var=0.1, scheduler=address).predict(X[12:14])
        for address in (None, running[0].scheduler.address)
    )
    assert_close(there.mean, here.mean, 1e-12)


def test_kept_pixels_of_inputs_of_different_sizes(running):
    net = wl.Network(wl.Conv([3]), wl.Activation("relu"), wl.KeepPixels())
    x = np.split(X[:16], [3, 8, 12])
    there = wl.nngp(net, x, backend="numpy", scheduler=running[0])
    assert_close(there, wl.nngp(net, x, backend="numpy"), 1e-12)


def test_graphs_reach_the_workers_with_their_edges(running):
    net = wl.Network(wl.Aggregate(), wl.Dense(), wl.Activation("erf"), wl.KeepPixels())
    x = random_graphs([3, 5, 4, 4])
    there = wl.ntk(net, x, backend="numpy", scheduler=running[0])
    assert_close(there, wl.ntk(net, x, backend="numpy"), 1e-12)


def test_bad_input_comes_back_as_it_is(running):
    with pytest.raises(wl.InputError, match=r"^the finite networks overflow"):
        wl.monte_carlo(NET, 1e200 * X, width=4, draws=2, seed=0, scheduler=running[0])


def test_the_workers_of_a_host_take_a_gpu_each(running, tmp_path):
    def where(meeting):
        with pytest.MonkeyPatch.context() as monkeypatch:
            emulator.install(monkeypatch)
            devices.resolve("auto")
        (meeting / str(os.getpid())).touch()
        for _ in range(600):  # until the other worker has the other task
            if len(list(meeting.iterdir())) == 2:
                break
            time.sleep(0.1)
        return distributed.get_worker().address, emulator.cupy.cuda.Device().id

    found = cluster.in_order(running[0], where, [(tmp_path,)] * 2)
    assert sorted(found) == list(zip(sorted(running[0].nthreads()), (0, 1), strict=True))


@pytest.mark.parametrize(
    ("hosts", "threads", "gpus"),
    [("a", 4, [0, 1, 2, 3]), ("aa", 2, [0, 2, 1, 3]), ("abab", 1, [0, 0, 1, 1])],
)
def test_gpus_are_dealt_to_workers_and_then_to_threads(emulated, monkeypatch, hosts, threads, gpus):
    addresses = [f"tcp://{host}:{port}" for port, host in enumerate(hosts, 1)]  # never contacted

    def gpu():
        devices.resolve("cupy")
        return emulated.cuda.Device().id

    def on_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            taken = pool.submit(cluster._on_a_worker, cluster._Call(gpu, (), addresses)).result()
            assert pool.submit(gpu).result() == 0  # as other tasks expect to find it
        return taken

    found = []
    for address in addresses:
        monkeypatch.setattr(distributed, "get_worker", Mock(return_value=Mock(address=address)))
        monkeypatch.setattr(cluster, "_thread_numbers", itertools.count())
        found += [on_a_new_thread() for _ in range(threads)]
    assert found == gpus
    monkeypatch.setitem(sys.modules, "dask_cuda", Mock())
    assert on_a_new_thread() == 0


@pytest.fixture
def on_the_client(monkeypatch):
    """How many tiles this process has read and written."""
    counts = collections.Counter()

    def count(name, method):
        def counted(*arguments):
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(store.StoredMatrix, name, counted)

    count("read", store.StoredMatrix.read)
    count("write", store.StoredMatrix.write)
    monkeypatch.setattr(passes, "_TILES_ON_A_SIDE", 2)
    return counts


def solved(folder, scheduler, **options):
    """The weights, from 15 tiles."""
    options = {"solver": "conjugate-gradients", "noise_var": 30, "backend": "numpy"} | options
    return wl.posterior(NET, X, X[:, :2], store=folder, scheduler=scheduler, **options)._fit.weights


def test_no_tile_reaches_the_client_of_a_shared_store(running, tmp_path, on_the_client):
    there = solved(tmp_path / "there", running[0], labelled=np.arange(40) % 3 > 0)
    assert not on_the_client
    assert not [*tmp_path.rglob("*.partial")]
    assert_close(there, solved(tmp_path / "here", None, labelled=np.arange(40) % 3 > 0), 1e-9)


def test_workers_store_monte_carlo_tiles_with_the_same_bits(running, tmp_path, on_the_client):
    networks = wl.RandomNetworks(NET, width=4, draws=300, seed=3, dtype="float32")

    def evidence(**where):
        return wl.posterior(networks, X[:12], X[:12, 0], noise_var=0.1, **where).log_evidence

    assert evidence(store=tmp_path, scheduler=running[0]) == evidence()
    assert on_the_client == {"read": 3}


def test_the_client_mends_a_tile_that_a_worker_finds_damaged(running, tmp_path, on_the_client):
    wl.nngp(NET, X, backend="numpy", store=tmp_path)
    sound = (tmp_path / "kernel/c/2/1").read_bytes()
    (tmp_path / "kernel/c/2/1").write_bytes(sound[::-1])
    on_the_client.clear()
    with pytest.warns(UserWarning, match="damaged"):
        solved(tmp_path, running[0])
    assert on_the_client == {"read": 4, "write": 1}  # of its square, once
    assert (tmp_path / "kernel/c/2/1").read_bytes() == sound


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs a path for each process")
@pytest.mark.parametrize("sharing", [0, 1])
def test_a_copy_of_the_store_at_its_path_is_left_alone(
    running, tmp_path, monkeypatch, on_the_client, sharing
):
    client = running[0]
    expected = solved(tmp_path / "mine/s", None)
    for part in ("kernel/c", "checkpoints"):
        shutil.rmtree(tmp_path / "mine/s" / part)
    shutil.copytree(tmp_path / "mine", tmp_path / "copy")
    before = sorted((tmp_path / "copy").rglob("*"))
    monkeypatch.chdir(tmp_path / "mine")
    for number, worker in enumerate(client.nthreads()):
        client.run(os.chdir, tmp_path / ("mine" if number < sharing else "copy"), workers=[worker])
    on_the_client.clear()
    assert_close(solved("/proc/self/cwd/s", client), expected, 1e-9)
    assert sorted((tmp_path / "copy").rglob("*")) == before
    assert len([*(tmp_path / "mine/s/kernel").glob("c/*/*")]) == 15
    if sharing:
        assert 0 < on_the_client["write"] < 15
    else:
        assert on_the_client["write"] == 15


def approximated(scheduler, inducing=6):
    net = wl.Network(*NET.layers, wl.Dropout(0.1), wl.Dense())
    options = {"noise_var": 0.1, "backend": "numpy", "inducing": inducing}
    found = wl.posterior(net, normal(120, 3), normal(120), scheduler=scheduler, **options)
    return np.array([found.evidence_bound, found.missed_trace, *found.predict(X[:3]).mean])


@pytest.mark.parametrize(("inducing", "blocks", "summed_here"), [(6, 4, 1), (20, 1, 2)])
def test_workers_send_sums_unless_tiles_are_smaller(
    running, monkeypatch, inducing, blocks, summed_here
):
    expected = approximated(None, inducing)
    monkeypatch.setattr(inducing_sums, "BLOCKS_IN_A_TASK", blocks)
    monkeypatch.setattr(inducing_sums.Sums, "of", summing := Mock(wraps=inducing_sums.Sums.of))
    np.testing.assert_allclose(approximated(running[0], inducing), expected, rtol=1e-10)
    assert summing.call_count == summed_here  # the first is of the inducing inputs


def test_tiles_are_sized_for_the_workers_and_not_for_the_client(running, emulated, monkeypatch):
    monkeypatch.setattr(emulator.device.memory, "free", 2**35)
    exact = Exact(NET, "auto", np.dtype(float))
    assert tiles.Tiles.of(exact, X, None, tiles.Resources()).size == 32
    if not any(running[0].run(importlib.util.find_spec, "cupy").values()):
        assert tiles.Tiles.of(exact, X, None, tiles.Resources(scheduler=running[0])).size == 8
    monkeypatch.setattr(cluster, "from_each_worker", lambda *_: [16, 2])
    assert tiles.Tiles.of(exact, X, None, tiles.Resources(scheduler=running[0])).size == 16


def kernel(folder, scheduler):
    return wl.nngp(NET, X, backend="numpy", store=folder, scheduler=scheduler)


# Each is a method, which a worker looks up in its own class. A patched function would travel
# inside the work that workers copy from each other, and kill them all.
@pytest.mark.parametrize(
    ("job", "fatal"),
    [
        (kernel, "store.StoredMatrix.write"),
        (solved, "store.StoredMatrix.if_sound"),
        (lambda _, scheduler: approximated(scheduler), "inducing_sums.Sums.of"),
    ],
    ids=["tiles", "conjugate gradients", "inducing points"],
)
def test_a_worker_that_is_killed_in_a_task_changes_no_bit(
    running, tmp_path, monkeypatch, job, fatal
):
    client, start_worker = running
    monkeypatch.setattr(inducing_sums, "BLOCKS_IN_A_TASK", 2)
    expected = job(tmp_path / "calm", client)
    others = set(client.nthreads())
    doomed = start_worker()
    client.wait_for_workers(len(others) + 1, timeout=120)

    def arm():
        def die(*_):
            os.kill(os.getpid(), 9)

        pytest.MonkeyPatch().setattr(f"widelimit.kernels.inference.{fatal}", die)

    client.run(arm, workers=[*set(client.nthreads()) - others])
    assert (job(tmp_path / "struck", client) == expected).all()
    assert doomed.wait(timeout=20) == -9
    assert others <= set(client.nthreads())


@pytest.mark.parametrize("at_first", [0, 1], ids=["none came", "all died"])
def test_a_job_with_no_workers_warns_once_and_waits_for_one(monkeypatch, recwarn, at_first):
    monkeypatch.setattr(cluster, "SECONDS_BETWEEN_COUNTS", 0.02)
    options = {"processes": False, "protocol": "inproc://", "dashboard_address": "127.0.0.1:0"}

    def warned():
        return sum("has no workers" in str(each.message) for each in recwarn)

    def tasks():
        yield (-1,)
        if at_first:
            local.scale(0)
            while client.nthreads():
                time.sleep(0.01)
        yield from [(-2,), (-3,)]

    with (
        ThreadPoolExecutor(1) as pool,
        distributed.LocalCluster(n_workers=at_first, threads_per_worker=1, **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        job = pool.submit(list, cluster.in_order(client, abs, tasks()))
        for _ in range(600):
            if warned():
                break
            time.sleep(0.05)
        time.sleep(10 * cluster.SECONDS_BETWEEN_COUNTS)
        assert (warned(), job.done()) == (1, False)
        local.scale(1)
        assert job.result(timeout=60) == [1, 2, 3]


def test_a_scheduler_that_has_gone(monkeypatch):
    monkeypatch.setattr(cluster, "SECONDS_TO_CONNECT", 0.5)
    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as gone:
        address = gone.scheduler_address
    with pytest.raises(wl.InputError, match="cannot reach a Dask scheduler"):
        wl.nngp(NET, X, scheduler=address)

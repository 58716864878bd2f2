"""A real scheduler and real workers, each a process on loopback."""

import itertools
import json
import os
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
from widelimit.kernels.inference import cluster, store, tiles
from widelimit.kernels.support import devices

import emulator
from helpers import assert_close, fcn, normal, random_graphs

NET, X = fcn(depth=2, bias_var=0.1), normal(40, 3)
LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A client, and the workers' processes."""
    folder, processes = tmp_path_factory.mktemp("dask"), []
    roots = (str(Path(package.__file__).absolute().parents[1]) for package in (wl, emulator))
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": os.pathsep.join(roots)}}

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOCAL, "--scheduler-file", "at.json"]
        processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL, **options))

    try:
        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", ".")
        for _ in range(1200):
            if (folder / "at.json").exists() and (folder / "at.json").read_text().endswith("}"):
                break
            time.sleep(0.1)
        address = json.loads((folder / "at.json").read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client, processes[1:]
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


def test_a_worker_is_killed_midway(running, tmp_path, monkeypatch):
    (client, workers), write = running, store.StoredMatrix.write
    expected = wl.nngp(NET, X, store=tmp_path / "here")

    def writing(self, rows, columns, values):
        if (rows.start, columns.start) == (16, 0):  # the fourth of 15, with others in flight
            workers[0].kill()
        write(self, rows, columns, values)

    monkeypatch.setattr(store.StoredMatrix, "write", writing)
    assert (wl.nngp(NET, X, store=tmp_path / "there", scheduler=client) == expected).all()
    assert workers[0].wait(timeout=60) == -9


def test_a_scheduler_that_has_gone(monkeypatch):
    monkeypatch.setattr(cluster, "SECONDS_TO_CONNECT", 0.5)
    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as gone:
        address = gone.scheduler_address
    with pytest.raises(wl.InputError, match="cannot reach a Dask scheduler"):
        wl.nngp(NET, X, scheduler=address)

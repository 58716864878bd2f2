"""The bytes that pass through the client of a Dask cluster, with and without a shared store.

The client reaches its scheduler through a relay on loopback, which counts them. It needs Linux:
/proc/self/cwd is one path that names a different folder in each process.
"""

import argparse
import collections
import contextlib
import os
import socket
import tempfile
import threading
from unittest import mock

import distributed
import numpy as np
from common import header, model, row

import widelimit as wl
from widelimit.kernels.inference.store import StoredMatrix

HOST = "127.0.0.1"
counts = collections.Counter()
counting = threading.Lock()


def forward(source, target, name):
    with contextlib.suppress(OSError):
        while data := source.recv(2**20):
            with counting:
                counts[name] += len(data)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def relay_to(port):
    """An address that stands for the scheduler's."""
    server = socket.create_server((HOST, 0))

    def serve():
        while True:
            client, _ = server.accept()
            scheduler = socket.create_connection((HOST, port))
            in_background(forward, client, scheduler, "sent")
            in_background(forward, scheduler, client, "received")

    in_background(serve)
    return f"tcp://{HOST}:{server.getsockname()[1]}"


@contextlib.contextmanager
def counting_tiles():
    """Those that this process reads from a store or writes to one."""
    read, write = StoredMatrix.read, StoredMatrix.write

    def reading(*arguments):
        values = read(*arguments)
        counts["read"] += values.nbytes
        return values

    def writing(matrix, rows, columns, values):
        counts["written"] += values.nbytes
        write(matrix, rows, columns, values)

    with mock.patch.multiple(StoredMatrix, read=reading, write=writing):
        yield


def jobs(options):
    net = model("fcn8_relu")
    x = np.random.default_rng(0).normal(size=(max(options.rows, options.many_rows), 20))
    y = np.sin(x[:, 0])
    rows, many, points = options.rows, options.many_rows, options.inducing

    def posterior(count, **keys):
        return wl.posterior(net, x[:count], y[:count], relative_noise=0.1, **keys)

    return {
        f"`nngp`, {rows:,} rows": lambda **keys: wl.nngp(net, x[:rows], **keys),
        f"Conjugate gradients, {rows:,} rows": lambda **keys: posterior(
            rows, solver="conjugate-gradients", **keys
        ),
        f"{points:,} inducing points, {many:,} rows": lambda **keys: posterior(
            many, inducing=points, **keys
        ),
    }


def main(options):
    header("Job", "Store", "Sent, MB", "Received, MB", "Tiles written, MB", "Tiles read, MB")
    local = {"host": HOST, "dashboard_address": f"{HOST}:0", "threads_per_worker": 1}
    with (
        tempfile.TemporaryDirectory() as elsewhere,
        distributed.LocalCluster(n_workers=options.workers, **local) as cluster,
        distributed.Client(relay_to(cluster.scheduler.port), direct_to_workers=False) as client,
    ):
        client.run(os.chdir, elsewhere)
        for name, job in jobs(options).items():
            for is_shared in (False, True):
                with tempfile.TemporaryDirectory() as own, contextlib.chdir(own), counting_tiles():
                    counts.clear()
                    store = own if is_shared else "/proc/self/cwd"
                    job(store=store, scheduler=client, progress=False)
                kinds = ("sent", "received", "written", "read")
                sizes = (f"{counts[kind] / 1e6:,.1f}" for kind in kinds)
                row(name, "Shared" if is_shared else "Not shared", *sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=12_288, help="of the exact kernel")
    parser.add_argument("--many-rows", type=int, default=200_000, help="of the inducing posterior")
    parser.add_argument("--inducing", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=2)
    main(parser.parse_args())

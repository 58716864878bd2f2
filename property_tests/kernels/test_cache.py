import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from widelimit.kernels.support import cache, locks
from widelimit.limits.networks import normals as weights

SOURCE = """
from numba import njit
@njit("int64()", cache=True)
def answer():
    return 42
"""


def in_a_new_process(code, folder, **variables):
    environment = os.environ | {"WIDELIMIT_CACHE": str(folder)} | variables
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    return done.stdout.split(), done.stderr


def load_in_a_new_process(folder):
    code = (
        "from widelimit.kernels.support import cache;"
        f"f = cache.load({SOURCE!r}).answer; print(f(), len(f.stats.cache_hits))"
    )
    return in_a_new_process(code, folder)


def test_code_is_compiled_once_and_damage_does_no_harm(tmp_path):
    assert load_in_a_new_process(tmp_path) == (["42", "0"], "")
    assert load_in_a_new_process(tmp_path) == (["42", "1"], "")
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"damaged")
    printed, warning = load_in_a_new_process(tmp_path)
    assert printed == ["42", "0"]
    assert "compiled again" in warning


def test_processes_that_compile_at_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(load_in_a_new_process, [tmp_path] * 3))
    assert [(printed[0], warning) for printed, warning in runs] == [("42", "")] * 3
    assert load_in_a_new_process(tmp_path) == (["42", "1"], "")


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WIDELIMIT_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="WIDELIMIT_CACHE"):
        assert cache.load("value = 7").value == 7


def test_no_home_folder(monkeypatch):
    for name in ("WIDELIMIT_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as for a user with no entry
    assert cache.load("value = 8").value == 8


@pytest.mark.parametrize(
    ("name", "function"), [("box_muller.py", "fill"), ("convolution.py", "_each_draw")]
)
def test_the_samplers_compile_where_damage_is_mended(name, function):
    """Code that compiled only at its first call would meet an emptied index unguarded."""
    compiled = getattr(cache.load_file(Path(weights.__file__).with_name(name)), function)
    assert len(compiled.signatures) == 1
    with pytest.raises(TypeError, match="No matching definition"):
        compiled(*[0] * compiled.py_func.__code__.co_argcount)


def test_an_emptied_index_of_the_sampler(tmp_path, monkeypatch):
    source = Path(weights.__file__).with_name("box_muller.py").read_text(encoding="utf-8")
    monkeypatch.setenv("WIDELIMIT_CACHE", str(tmp_path))

    def draw():
        sampler = cache.load(source, depends_on=str(tmp_path))
        normals = np.empty((1, 2, sampler.STREAMS), np.float32)
        sampler.fill(np.random.SFC64(0).random_raw((4, sampler.STREAMS)), normals)
        del sys.modules[sampler.__name__]
        return normals

    expected = draw()
    for index in tmp_path.rglob("*.nbi"):
        index.write_bytes(b"")
    with pytest.warns(UserWarning, match="EOFError"):
        assert (draw() == expected).all()


WITH_REGISTERS = """
from widelimit.kernels.backends.numba import lanes, runner as numba
lanes.in_a_register = lambda dtype: {}
module = numba.load('''
from numba import njit
from widelimit.kernels.backends.numba import lanes
WIDTH = lanes.in_a_register("float32")
@njit("int64()", cache=True)
def width():
    return WIDTH
''')
print(module.WIDTH, module.width())
"""


def test_cpus_of_different_widths_share_no_generic_code(tmp_path):
    """Python sizes the buffers by one width, so code compiled for another reads them wrongly."""
    for width in ("8", "4"):
        code = WITH_REGISTERS.format(width)
        assert in_a_new_process(code, tmp_path, NUMBA_CPU_NAME="generic")[0] == [width, width]


def works_in_a_child(work):
    """Whether a forked child can do the work on a new thread, and end."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # only a hang gets this far
            ThreadPoolExecutor(1).submit(work).result()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def numba_lock():
    from numba.core.compiler_lock import global_compiler_lock

    return global_compiler_lock


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("order", [(0,), (2,), (0, 2), (0, 1, 2), (1, 0, 2)])
def test_fork_while_another_thread_compiles(tmp_path, monkeypatch, order):
    monkeypatch.setenv("WIDELIMIT_CACHE", str(tmp_path))
    every, started = [cache.compiling, locks.fork_safe_lock(), numba_lock()], threading.Event()

    def hold(first, *rest):
        with every[first]:
            started.set()
            time.sleep(0.05)
            if rest:
                hold(*rest)

    def compile_in_the_child():
        with every[1]:
            assert cache.load(SOURCE, depends_on=str(tmp_path)).answer() == 42

    thread = threading.Thread(target=hold, args=order)
    thread.start()
    started.wait()
    assert works_in_a_child(compile_in_the_child)
    thread.join()

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from widelimit.kernels import cache

SOURCE = """
from numba import njit
@njit("int64()", cache=True)
def answer():
    return 42
"""


def load_in_a_new_process(folder):
    code = (
        "from widelimit.kernels import cache;"
        f"f = cache.load({SOURCE!r}).answer; print(f(), len(f.stats.cache_hits))"
    )
    environment = os.environ | {"WIDELIMIT_CACHE": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    return done.stdout.split(), done.stderr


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

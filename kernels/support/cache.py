"""Keep generated source in files named by their hash, because Numba caches only files."""

import atexit
import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from types import ModuleType

from widelimit.kernels.support.locks import fork_safe_lock

compiling = fork_safe_lock()


def directory() -> Path:
    """`$WIDELIMIT_CACHE`, or `widelimit` in the user's cache folder, or else a temporary one."""
    if chosen := os.environ.get("WIDELIMIT_CACHE"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "widelimit"
    except RuntimeError:  # the user has no home, as in some containers
        return _scratch()


def load(source: str, depends_on: str = "") -> ModuleType:
    """Import `source` from the cache, compiling what it defines only if nothing has before.

    It must compile as it is imported, not at a first call: only here is a damaged cache mended.
    """
    name = f"widelimit_{hashlib.sha256((source + depends_on).encode()).hexdigest()[:24]}"
    with compiling:
        if name not in sys.modules:
            try:
                _import(name, source, directory() / name)
            except Exception as error:  # a damaged pickle can raise anything
                # An error in the source itself comes again here, and is raised.
                _import(name, source, _scratch() / name)
                shutil.rmtree(directory() / name, ignore_errors=True)
                warnings.warn(
                    f"cannot use the compiled code in {directory()} ({type(error).__name__}), so "
                    "it was compiled again. If this repeats, set WIDELIMIT_CACHE to a folder that "
                    "you can write to",
                    stacklevel=1,
                )
        return sys.modules[name]


@functools.cache
def load_file(path: Path, dtype: str = "float64") -> ModuleType:
    """One of the package's own compiled modules. Its folder may be read-only."""
    return load(for_dtype(path.read_text(encoding="utf-8"), dtype))


def for_dtype(source: str, dtype: str) -> str:
    """The source with its constant DTYPE set to `dtype`."""
    return source.replace('DTYPE = "float64"', f'DTYPE = "{dtype}"')


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="widelimit-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child leaves it to its parent
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _import(name: str, source: str, folder: Path) -> None:
    path = folder.absolute() / f"{name}.py"
    # Numba recompiles a file that was rewritten, so a sound one is left alone.
    if not path.exists() or path.read_bytes() != source.encode():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(source.encode())
        Path(file.name).replace(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)  # Numba's pickles look it up
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise

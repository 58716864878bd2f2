"""No estimate keeps other programs from taking the GPU memory that a job counted on."""

import contextlib
import sys
import traceback
from collections.abc import Iterator

from widelimit.kernels.support.errors import InputError


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Within it, CuPy's OutOfMemoryError becomes an InputError."""
    try:
        yield
    except MemoryError as error:
        memory = sys.modules.get("cupy.cuda.memory")
        if not isinstance(error, getattr(memory, "OutOfMemoryError", ())):
            raise
        traceback.clear_frames(error.__traceback__)  # or they keep the job's arrays on the GPU
        raise InputError(
            f"the GPU ran out of memory. CuPy reports: {str(error).rstrip('.')}. Free some, raise "
            "CUPY_GPU_MEMORY_LIMIT if it is set, or use float32, fewer inputs or backend 'numba'"
        ) from None

import pytest
from hypothesis import HealthCheck, settings

from widelimit.kernels.devices import what_is_missing

# No deadlines: the first example to use a rule compiles it.
_common = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, **_common)
settings.register_profile("deep", max_examples=1000, derandomize=False, **_common)
settings.load_profile("quick")


_needs_gpu = pytest.mark.skipif(bool(what_is_missing()), reason=f"CuPy: {what_is_missing()}")


@pytest.fixture(scope="session", params=["numpy", "numba", pytest.param("cupy", marks=_needs_gpu)])
def backend(request):
    """Every test that takes this is part of the back ends' conformance suite."""
    return request.param

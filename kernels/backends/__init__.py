"""Back ends: the rules, lowered to code that runs. Each is imported when first asked for."""

from widelimit.kernels.errors import InputError, one_of

NAMES = ("auto", "numpy", "numba", "cupy")


def resolve(name: str) -> str:
    """The back end that `name` stands for on this machine."""
    name = one_of("backend", name, NAMES)
    if name in ("auto", "cupy"):
        from widelimit.kernels.backends.cupy import what_is_missing

        missing = what_is_missing()
        if missing and name == "cupy":
            raise InputError(f"backend 'cupy' {missing}")
        return "numba" if missing else "cupy"
    return name

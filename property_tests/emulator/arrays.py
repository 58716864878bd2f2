"""Arrays that, like CuPy's, do not mix with NumPy's, and that count what goes to the host."""

import operator

import numpy as np

copied_to_host = []  # the size of each copy
_SCALARS = (bool, int, float, np.generic)
_METHODS = "all any argmin astype max mean min ravel reshape std sum swapaxes take transpose view"
_BINARY = "add sub mul truediv pow matmul and or xor rshift"
_OTHERS = "lt le gt ge eq ne neg abs invert getitem setitem"


def _unwrapped(value):
    if isinstance(value, ndarray):
        return value.values
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, (*_SCALARS, str, slice, type, np.dtype)) or value is None or value is ...:
        return value
    raise TypeError(f"a {type(value)} cannot be used on the device")


def _wrapped(value):
    if isinstance(value, tuple):
        return tuple(map(_wrapped, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def lifted(function):
    def on_device(*arguments, **keys):
        values = {key: _unwrapped(value) for key, value in keys.items()}
        with np.errstate(all="ignore"):  # a GPU raises no flags
            return _wrapped(function(*_unwrapped(arguments), **values))

    return on_device


class ndarray:
    __array_ufunc__ = __hash__ = None

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        raise TypeError("implicit conversion to a NumPy array; use .get()")

    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "ndim", "itemsize", "nbytes", "T"):
            return _wrapped(getattr(self.values, name))
        if name in _METHODS.split():
            return lifted(getattr(self.values, name))
        raise AttributeError(name)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def get(self):
        copied_to_host.append(self.size)
        return self.values.copy()

    def tolist(self):
        return self.get().tolist()


for _name in _BINARY.split():
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(ndarray, _form, lifted(getattr(np.ndarray, _form)))
for _name in _OTHERS.split():
    setattr(ndarray, f"__{_name}__", lifted(getattr(operator, _name)))
for _function in (bool, int, float, len):
    setattr(ndarray, f"__{_function.__name__}__", lifted(_function))


def asarray(array, dtype=None, order=None):
    if isinstance(array, ndarray):
        return ndarray(np.asarray(array.values, dtype, order=order))
    return ndarray(np.array(array, dtype, order=order))


def empty(shape, dtype=float):
    """Filled with NaN, so that reading what was never written shows."""
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8).fill(0xFF)
    return ndarray(values)

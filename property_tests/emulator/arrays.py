"""Arrays that, like CuPy's, do not mix with NumPy's and flush float32 denormals to zero.

CuPy compiles with -ftz=true, so its arithmetic, comparisons and casts read and write a denormal as
0. Copies keep them. So does cuBLAS, but CuPy does not call it for a product with one entry.
float64 is never flushed.
"""

import operator

import numpy as np

from . import device

copied_to_host = []  # the size of each copy
_PLAIN = (bool, int, float, np.generic, str, slice, type, np.dtype, type(None), type(...))
_ATTRIBUTES = {"shape", "dtype", "size", "ndim", "itemsize", "nbytes", "T"}
_COPYING_METHODS = "copy diagonal flatten ravel repeat reshape squeeze swapaxes take transpose view"
_COMPUTING_METHODS = "all any argmax argmin clip cumsum max mean min nonzero prod round std sum"
_BINARY = "add sub mul truediv floordiv mod pow and or xor rshift"
_OTHERS = "lt le gt ge eq ne neg abs invert"
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _unwrapped(value):
    if isinstance(value, ndarray):
        return value.values
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    raise TypeError(f"a {type(value)} cannot be used on the device")


def _wrapped(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return tuple(map(_wrapped, value)) if isinstance(value, tuple) else value


def _flushed(value):
    """The value itself if it holds no float32 denormal, and otherwise a copy with zeros there."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype != np.float32:
        return value
    denormal = (np.abs(value) < _SMALLEST_NORMAL) & (value != 0)
    return np.where(denormal, np.copysign(np.float32(0), value), value) if denormal.any() else value


def copying(function):
    """`function` on the device's arrays, for one that leaves denormals as they are."""

    @np.errstate(all="ignore")  # a GPU raises no flags
    def on_device(*arguments, **keys):
        values = {key: _unwrapped(value) for key, value in keys.items()}
        return _wrapped(function(*map(_unwrapped, arguments), **values))

    return on_device


def computing(function):
    """`function` on the device's arrays, with denormals flushed on the way in and out."""

    def flushing(*arguments, **keys):
        result = function(*map(_flushed, arguments), **keys)
        if "out" in keys:
            keys["out"][...] = _flushed(result)
            return keys["out"]
        return _flushed(result)

    return copying(flushing)


def _in_place(function):
    def flushing(target, other):
        target[...] = _flushed(function(_flushed(target), _flushed(other)))
        return target

    return copying(flushing)


def _matmul(first, second, out=None):
    if first.size == second.size == first.shape[-1]:
        return np.matmul(_flushed(first), _flushed(second), out=out)
    return np.matmul(first, second, out=out)


matmul = copying(_matmul)


def _cast(values, dtype, order="K", copy=True):
    if dtype is None or values.dtype == dtype:
        return values.astype(values.dtype, order, copy=copy)
    return _flushed(_flushed(values).astype(dtype, order))


def _assign(target, index, values):
    is_array = isinstance(values, np.ndarray)
    target[index] = _cast(values, target.dtype, copy=False) if is_array else values


class ndarray:
    __array_ufunc__ = __hash__ = None
    __getitem__ = copying(operator.getitem)
    __setitem__ = copying(_assign)
    __matmul__ = matmul
    astype = copying(_cast)

    def __init__(self, values):
        if values.base is None:
            device.allocate(values.nbytes)
        self.values = values

    def __array__(self, dtype=None, copy=None):
        raise TypeError("implicit conversion to a NumPy array; use .get()")

    def __getattr__(self, name):
        if name in _ATTRIBUTES:
            return _wrapped(getattr(self.values, name))
        raise AttributeError(name)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def get(self):
        copied_to_host.append(self.size)
        return self.values.copy()

    def tolist(self):
        return self.get().tolist()


def _reflected(function):
    return lambda second, first: function(first, second)


for _name in _COPYING_METHODS.split():
    setattr(ndarray, _name, copying(getattr(np.ndarray, _name)))
for _name in _COMPUTING_METHODS.split():
    setattr(ndarray, _name, computing(getattr(np.ndarray, _name)))
for _name in _BINARY.split():
    _operator = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", computing(_operator))
    setattr(ndarray, f"__r{_name}__", computing(_reflected(_operator)))
    setattr(ndarray, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))
for _name in _OTHERS.split():
    setattr(ndarray, f"__{_name}__", computing(getattr(operator, _name)))
for _type in (bool, int, float):
    setattr(ndarray, f"__{_type.__name__}__", copying(_type))


class csr_matrix:
    """A copy of one of SciPy's, which can only multiply a dense array."""

    def __init__(self, matrix):
        self.shape = matrix.shape
        self._times = copying(matrix.copy().dot)

    def __matmul__(self, dense):
        return self._times(dense)


def asarray(array, dtype=None, order=None):
    if isinstance(array, ndarray):
        return array.astype(dtype, order or "K", copy=False)
    return ndarray(np.array(array, dtype, order=order))  # the host makes this cast


def empty(shape, dtype=float):
    """Filled with NaN, so that reading what was never written shows."""
    device.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize)  # before the host is asked
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8).fill(0xFF)
    return ndarray(values)

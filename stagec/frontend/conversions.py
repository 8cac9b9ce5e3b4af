"""How the values of a tensor reach Python, NumPy, DLPack and text."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError, user_location
from stagec.frontend.storage import TensorStorage
from stagec.frontend.tracing.capture import current_scope
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, Accelerator
from stagec.runtime.arrays import dlpack
from stagec.runtime.arrays.memory import allocating
from stagec.runtime.arrays.placement import copy_to, on_host
from stagec.runtime.calling import trees
from stagec.support.process import importing

#: The ufuncs behind an array's operators, each with the tensor's method for `array op tensor`.
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.pow: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.bitwise_left_shift: "__rlshift__",
    np.bitwise_right_shift: "__rrshift__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
}


class ReversedViewError(InvalidValueError, BufferError):
    """A view with a negative step cannot be exported through DLPack."""


class Conversions(TensorStorage):
    """The members of `Tensor` that read its values."""

    __slots__ = ()

    def to_numpy(self) -> Array:
        """A copy of the values in a NumPy array. `np.from_dlpack(tensor)` shares them instead."""
        return on_host(copy_to(self._memory("a NumPy array"), HOST))

    def item(self) -> Any:
        """The only element, as a Python number. Any other number of elements is a `ShapeError`."""
        return self._element("a Python number")

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        array = self._host_memory("a Python list")
        # A float takes an object beside its place in the list, and a small int does not.
        with allocating(array.size * (32 if self.dtype.is_float else 8), "a Python list"):
            return array.tolist()

    def __bool__(self) -> bool:
        return bool(self._element("a Python bool"))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if not self.dtype.is_integer or self.shape:
            raise InvalidTypeError(f"only an integer scalar is an index, not {self.type}")
        return int(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is not False:
            return np.asarray(self.to_numpy(), dtype)
        if self._traced_value is None and self.device != HOST:
            raise InvalidValueError(f"a tensor on {self.device} cannot reach NumPy without a copy")
        return np.asarray(on_host(self._share()).view(), dtype, copy=False)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        """Gives NumPy's functions the values, so that `np.sum(x)` is NumPy's sum and not ours."""
        if function not in (np.shape, np.ndim, np.size):
            structure, tensors = trees.flatten((args, kwargs), lambda v: isinstance(v, Conversions))
            args, kwargs = trees.unflatten(structure, map(_read_only_copy, tensors))
        return np.empty(0).__array_function__(function, (), args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """`array + x` gives a tensor, `array += x` writes the array, and all else is NumPy's."""
        targets = options.get("out", operands[:1] if method == "at" else ())
        if any(isinstance(target, Conversions) for target in targets):
            raise InvalidTypeError(
                f"np.{ufunc.__name__} cannot write a tensor; use the tensor's own operators, as in "
                "x += y, or share its memory through np.from_dlpack(x)"
            )
        first, last = operands[0], operands[-1]
        is_operator = method == "__call__" and ufunc in _REFLECTED and last is self
        if is_operator and isinstance(first, np.ndarray | np.generic):
            scope, is_in_place = current_scope(), bool(targets) and targets[0] is first
            if scope and is_in_place and self._traced_values():
                # An array cannot hold a traced result, so `+=` rebinds the name to a tensor.
                scope.capture.unwritten_arrays.append((np.asarray(first), user_location()))
                options = {}
            if not options:
                return getattr(self, _REFLECTED[ufunc])(first)
        options = {name: _for_numpy(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_for_numpy, operands), **options)

    def __dlpack__(self, **options: Any) -> Any:
        if self._steps and self._is_concrete and options.get("copy"):
            return copy.copy(self).__dlpack__(**options)  # The base need not become shared.
        # PyTorch ends the process at a negative stride. NumPy takes one, and passes `copy=None`.
        if self._view and options.get("copy", False) is not None and self._view.is_reversed:
            raise ReversedViewError(
                "a view with a negative step can share its memory only with NumPy; pass a copy, "
                "Tensor(x)"
            )
        if self._traced_value is None and self.device != HOST:
            with importing:
                from stagec.runtime.cuda.dlpack import export

            return export(self._memory, self._share, **options)
        return dlpack.to_capsule(on_host(self._share()), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = HOST if self._traced_value is not None else self.device
        return (dlpack.CUDA, device.id) if isinstance(device, Accelerator) else dlpack.HOST_DEVICE

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if style else repr(self)

    def __repr__(self) -> str:
        if self._traced_value is not None:
            return f"<traced {'buffer' if self.is_buffer else 'tensor'} {self.type}>"
        values = np.array2string(self._host_memory(), separator=", ", prefix="Tensor(")
        device = "" if self.device == HOST else f", device={self.device}"
        return f"Tensor({values}, dtype={self.dtype}{device})"

    def _element(self, use: str) -> Any:
        array = self._memory(use)
        if array.size != 1:
            raise ShapeError(f"only a tensor of one element can be {use}, not {self.type}")
        return on_host(array).item()


def _read_only_copy(tensor: Conversions) -> Array:
    """Read-only, since a write to it would not reach the tensor."""
    array = tensor.to_numpy()
    array.flags.writeable = False
    return array


def _for_numpy(value: object) -> object:
    return np.asarray(value) if isinstance(value, Conversions) else value

"""`Tensor`: concrete data, or a value or buffer of the program that is being traced."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

import stagec
from stagec.errors import (
    CaptureError,
    InvalidTypeError,
    InvalidValueError,
    ShapeError,
    UnsupportedError,
)
from stagec.frontend.capture import Scope, current_scope, tracing
from stagec.frontend.contents import Contents
from stagec.frontend.lazy.cells import Cell
from stagec.frontend.literals import array_of_numbers, copy_of_array
from stagec.frontend.methods import Methods
from stagec.frontend.operators import Operators, is_symbolic_number
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType, DTypeLike, as_dtype
from stagec.ir.graph import Value
from stagec.ir.types import HOST, BufferType, DeviceRef, ShapedType, TensorType, as_device
from stagec.runtime import dlpack, trees
from stagec.runtime.arrays import dense_copy, is_array, view_of


class Tensor(Contents, Operators, Methods):
    """An array of numbers. `Tensor(data)` copies `data`, and Python floats become float32."""

    __slots__ = ()

    def __init__(
        self, data: Any, dtype: DTypeLike | None = None, device: DeviceRef | None = None
    ) -> None:
        wanted = None if dtype is None else as_dtype(dtype)
        check_device(device)
        self.traced_value, self._cell, self._is_shared = None, None, False
        scope = current_scope()
        if scope is not None and _is_symbolic(data):
            converted = stagec.functional.asarray(data, dtype=wanted, copy=True)
            self.traced_value, self._scope = converted.value_in(scope), scope
        elif is_array(data):
            self._array = copy_of_array(memory_of(data), wanted)
        else:
            self._array = array_of_numbers(data, wanted)

    @staticmethod
    def from_dlpack(source: object) -> Tensor:
        """A tensor over the memory of an array or another DLPack object."""
        array = source._share() if isinstance(source, Tensor) else view_of(source).view()
        as_dtype(array.dtype)
        tensor = concrete(array)
        tensor._is_shared = True
        return tensor

    @staticmethod
    def zeros(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of zeros, float32 by default."""
        return stagec.functional.zeros(shape, dtype=dtype, device=device)

    @staticmethod
    def ones(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of ones, float32 by default."""
        return stagec.functional.ones(shape, dtype=dtype, device=device)

    @staticmethod
    def full(
        shape: Any, fill_value: Any, dtype: DTypeLike | None = None, device: Any = None
    ) -> Tensor:
        """A tensor that holds `fill_value` everywhere."""
        return stagec.functional.full(shape, fill_value, dtype=dtype, device=device)

    @staticmethod
    def arange(
        start: Any,
        stop: Any = None,
        step: Any = 1,
        dtype: DTypeLike | None = None,
        device: Any = None,
    ) -> Tensor:
        """Evenly spaced numbers from `start` up to `stop`, or from 0 up to `start`."""
        return stagec.functional.arange(start, stop, step, dtype=dtype, device=device)

    @property
    def type(self) -> ShapedType:
        """A `TensorType`, or a `BufferType` for a buffer."""
        if self.traced_value is None:
            return TensorType(self.dtype, self.shape)
        known = self.traced_value.type
        return known if self.device == HOST else type(known)(known.dtype, known.shape, self.device)

    @property
    def shape(self) -> Shape:
        """The size of each axis: an `int`, or a `Dim` if only the call decides it."""
        if self.traced_value is not None:
            return self.traced_value.type.shape
        cell = self._cell
        return self.memory().shape if cell is None else cell.layout[1]

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        if self.traced_value is not None:
            return self.traced_value.type.dtype
        cell = self._cell
        return as_dtype(self.memory().dtype) if cell is None else cell.layout[0]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return dims.product(self.shape)

    @property
    def device(self) -> DeviceRef:
        """Where the tensor lives."""
        return HOST if self.traced_value is None else self._scope.capture.device

    @property
    def is_buffer(self) -> bool:
        """Whether this is an argument that was staged as a `BufferType`."""
        return self.traced_value is not None and isinstance(self.traced_value.type, BufferType)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return stagec.functional.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return stagec.functional.matrix_transpose(self)

    def to(self, device: DeviceRef) -> Tensor:
        """The value on `device`."""
        return Tensor(self, device=device)

    to_device = to

    def to_numpy(self) -> Array:
        """A copy of the values. `np.from_dlpack(tensor)` shares them instead."""
        return dense_copy(self.memory("a NumPy array"))

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._element("a Python number")

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.memory("a Python list").tolist()

    def __getitem__(self, key: Any) -> Tensor:
        return stagec.functional.subscripts.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        scope = current_scope()
        is_known = self.traced_value is None and not _is_symbolic((key, value))
        happens_now = is_known and not (scope and scope.is_conditional)
        if not happens_now and not self.is_buffer:
            raise not_writable(self)
        with tracing(None if happens_now else scope):
            stagec.functional.subscripts.set_item(self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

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
        array = self._share().view() if copy is False else self.to_numpy()
        return np.asarray(array, dtype, copy=False if copy is False else None)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        """Gives NumPy's functions the values, so that `np.sum(x)` is NumPy's sum and not ours."""
        if function not in (np.shape, np.ndim, np.size):
            structure, tensors = trees.flatten((args, kwargs), lambda v: isinstance(v, Tensor))
            args, kwargs = trees.unflatten(structure, map(_read_only_copy, tensors))
        return np.empty(0).__array_function__(function, (), args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        version = stagec.functional.__array_api_version__
        if api_version not in (None, version):
            raise InvalidValueError(f"F follows the standard of {version}, not {api_version!r}")
        return stagec.functional

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.to_capsule(self._share(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST_DEVICE

    def __copy__(self) -> Tensor:
        return Tensor(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return Tensor(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.memory("a pickle"),)

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if style else repr(self)

    def __repr__(self) -> str:
        if self.traced_value is not None:
            return f"<traced {'buffer' if self.is_buffer else 'tensor'} {self.type}>"
        values = np.array2string(self.memory(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype})"

    def present_value(self) -> Tensor:
        """A concrete tensor that holds what this one does now, whatever is written later."""
        return concrete(self.frozen_memory()) if self._is_shared else holding(self.cell())

    def _element(self, use: str) -> Any:
        array = self.memory(use)
        if array.size != 1:
            raise ShapeError(f"only a tensor of one element can be {use}, not {self.type}")
        return array.item()


def concrete(array: Array) -> Tensor:
    """The tensor that takes over `array`, which nothing else may write."""
    tensor = object.__new__(Tensor)
    tensor.traced_value, tensor._array, tensor._cell, tensor._is_shared = None, array, None, False
    return tensor


def holding(cell: Cell) -> Tensor:
    """A concrete tensor with the value of `cell`."""
    tensor = object.__new__(Tensor)
    tensor.traced_value, tensor._array, tensor._cell, tensor._is_shared = None, None, cell, False
    cell.add_user(tensor)
    return tensor


def traced(value: Value, scope: Scope) -> Tensor:
    """The tensor for a value in the graph of `scope`."""
    tensor = object.__new__(Tensor)
    tensor.traced_value, tensor._scope = value, scope
    return tensor


def memory_of(data: object) -> Array:
    """The memory of a concrete tensor, an array or a DLPack object."""
    return data.memory() if isinstance(data, Tensor) else view_of(data)


def check_device(device: object) -> None:
    """Refuses a device other than the host and that of the program being traced."""
    scope = current_scope()
    if as_device(device) not in (HOST, scope and scope.capture.device):
        raise UnsupportedError(
            f"a tensor cannot be placed on {device}: concrete tensors live on the CPU, and a "
            "staged program on the device of its specs"
        )


def not_writable(tensor: Tensor) -> CaptureError:
    """The error for a write that a capture cannot record."""
    kind = "concrete" if tensor.traced_value is None else "traced"
    return CaptureError(
        f"only a buffer can be written in a capture, and this is a {kind} {tensor.type}; stage it "
        "as a BufferType argument, or build a new tensor with F.where, F.scatter or F.concat"
    )


def _read_only_copy(tensor: Tensor) -> Array:
    """Read-only, since a write to it would not reach the tensor."""
    array = tensor.to_numpy()
    array.flags.writeable = False
    return array


def _is_symbolic(data: object) -> bool:
    """Whether `data` holds something that only a capture can compute."""
    if isinstance(data, slice):
        return _is_symbolic((data.start, data.stop, data.step))
    if isinstance(data, tuple | list):
        return any(map(_is_symbolic, data))
    if isinstance(data, Tensor):
        return data.traced_value is not None
    return not is_array(data) and is_symbolic_number(data)

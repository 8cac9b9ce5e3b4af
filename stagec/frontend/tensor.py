"""`Tensor`: concrete data, or a value or buffer of the program that is being traced."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

import stagec
from stagec.errors import (
    CaptureError,
    InvalidTypeError,
    InvalidValueError,
    ShapeError,
    UnsupportedError,
)
from stagec.frontend.capture import Scope, current_scope, escaped, tracing
from stagec.frontend.cells import Cell
from stagec.frontend.evaluation import compute, release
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

#: Keeps two threads from giving one tensor two cells, of which a write would know only one.
_first_use = threading.Lock()


class Tensor(Operators, Methods):
    """An array of numbers. `Tensor(data)` copies `data`, and Python floats become float32.

    A concrete tensor is *pending* until its value is read. Then its memory is its own, or *shared*
    with another library through DLPack, or *frozen*: read-only, so that snapshots can use it too,
    and copied before the next write.
    """

    __slots__ = ("__weakref__", "_array", "_cell", "_is_shared", "_scope", "traced_value")

    #: The value in the graph, or None for a concrete tensor.
    traced_value: Value | None
    _scope: Scope
    #: A concrete tensor has an array, or a cell, or both if the cell holds that same array.
    _array: Array | None
    _cell: Cell | None
    _is_shared: bool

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
    def is_pending(self) -> bool:
        """Whether this is a concrete tensor whose value has not been computed yet."""
        cell = self._cell if self.traced_value is None else None
        return cell is not None and cell.array is None

    @property
    def is_shared(self) -> bool:
        """Whether another library or tensor may write this tensor's memory, through DLPack."""
        return self.traced_value is None and self._is_shared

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

    def memory(self, use: str = "data") -> Array:
        """The array behind a concrete tensor, for stagec to read at once and not to keep."""
        if self.traced_value is not None:
            self._refuse(self.traced_value, use)
        if self._array is None:
            cell = self.cell()
            if cell.array is None:
                compute([cell])
            assert cell.array is not None
            self._array = cell.array
        return self._array

    def writable_memory(self) -> Array:
        """The array behind a concrete tensor, for stagec to write, unless its owner forbids it."""
        array, cell = self.memory(), self._cell
        is_frozen = not array.flags.writeable and not self._is_shared
        if is_frozen or (cell is not None and not release(cell, self)):
            array = self._array = dense_copy(array)
        self._cell = None
        return array

    def frozen_memory(self) -> Array:
        """The present values of a concrete tensor, in an array that never changes."""
        array = self.memory()
        if self._is_shared:
            return snapshot_of(array)
        array.flags.writeable = False
        return array

    def cell(self) -> Cell:
        """What stands for a concrete tensor's present value in pending ops.

        That of a shared tensor is good only until others get to run.
        """
        cell = self._cell if self.traced_value is None else None
        if cell is None:
            array = self.memory()
            cell = Cell((as_dtype(array.dtype), array.shape), array)
            if not self._is_shared:
                cell.add_user(self)
                with _first_use:
                    cell = self._cell = self._cell or cell
        return cell

    def present_value(self) -> Tensor:
        """A concrete tensor that holds what this one does now, whatever is written later."""
        return concrete(self.frozen_memory()) if self._is_shared else holding(self.cell())

    def value_in(self, scope: Scope) -> Value:
        """What stands for this tensor in the graph of `scope`."""
        if self.traced_value is None:
            return scope.lift_array(self.frozen_memory())
        return scope.lift(self.traced_value, self._scope)

    def _share(self) -> Array:
        array = self.writable_memory()
        self._is_shared = True
        return array

    def _element(self, use: str) -> Any:
        array = self.memory(use)
        if array.size != 1:
            raise ShapeError(f"only a tensor of one element can be {use}, not {self.type}")
        return array.item()

    def _refuse(self, value: Value, use: str) -> NoReturn:
        scope = current_scope()
        if scope is None or not scope.is_within(self._scope):
            raise escaped(value, self._scope)
        raise CaptureError(
            f"a traced {self.type} has no value until the compiled function is called, so it "
            f"cannot be used as {use}; compute with F, branch with F.where or F.cond, loop with "
            "F.while_loop, or return it"
        )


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


def snapshot_of(array: Array) -> Array:
    """A copy of `array` that nothing will write while others hold it."""
    as_dtype(array.dtype)
    scope = current_scope()
    return dense_copy(array) if scope is None else scope.capture.snapshots.take(array)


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

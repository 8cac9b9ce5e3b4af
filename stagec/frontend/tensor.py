"""`Tensor`: concrete data, or a value or buffer of the program that is being traced."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

import stagec
from stagec.errors import (
    CaptureError,
    InvalidTypeError,
    InvalidValueError,
    ShapeError,
)
from stagec.frontend.contents import Contents
from stagec.frontend.habits import explaining_calls, unknown_name, way_to_tensor_member
from stagec.frontend.lazy.cells import Cell
from stagec.frontend.literals import array_of_numbers, copy_of_array, innermost_entries
from stagec.frontend.methods import Methods
from stagec.frontend.operators import Operators, is_symbolic_number
from stagec.frontend.temporaries import derived, is_temporary
from stagec.frontend.tracing.capture import Scope, current_scope, tracing
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType, DTypeLike, as_dtype
from stagec.ir.graph import Value
from stagec.ir.types import (
    HOST,
    Accelerator,
    BufferType,
    DeviceRef,
    ShapedType,
    TensorType,
    as_device,
)
from stagec.runtime import dlpack
from stagec.runtime.arrays import is_array
from stagec.runtime.calling import trees
from stagec.runtime.memory import allocating
from stagec.runtime.placement import Memory, copy_of, copy_to, device_of, memory_in, on_host

_LOST_WRITE = (
    "this writes a temporary copy, since x[i], x.T and x.reshape(...) are values and not views; "
    "write x[i, j] = value in place of x[i][j] = value"
)


class Tensor(Contents, Operators, Methods):
    """An array of numbers. `Tensor(data)` copies `data`, and Python floats become float32."""

    __slots__ = ()

    @explaining_calls
    def __init__(
        self, data: Any, dtype: DTypeLike | None = None, device: DeviceRef | None = None
    ) -> None:
        wanted = None if dtype is None else as_dtype(dtype)
        check_device(device)
        self._traced_value, self._cell, self._is_shared = None, None, False
        scope = current_scope()
        if scope is not None and _is_symbolic(data):
            converted = stagec.functional.asarray(data, dtype=wanted, copy=True)
            self._traced_value, self._scope = converted._value_in(scope), scope
        else:
            # In a capture the data stays where it is: the program takes a snapshot of it.
            self._array = _copy_of_data(data, wanted, None if scope else device)

    @staticmethod
    @explaining_calls
    def from_dlpack(source: object) -> Tensor:
        """A tensor over the memory of an array or another DLPack object."""
        array = source._share() if isinstance(source, Tensor) else memory_in(source)
        as_dtype(array.dtype)
        tensor = concrete(array.view() if isinstance(array, np.ndarray) else array)
        tensor._is_shared = True
        return tensor

    @staticmethod
    @explaining_calls
    def zeros(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of zeros, float32 by default."""
        return stagec.functional.zeros(shape, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
    def ones(shape: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
        """A tensor of ones, float32 by default."""
        return stagec.functional.ones(shape, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
    def full(
        shape: Any, fill_value: Any, dtype: DTypeLike | None = None, device: Any = None
    ) -> Tensor:
        """A tensor that holds `fill_value` everywhere."""
        return stagec.functional.full(shape, fill_value, dtype=dtype, device=device)

    @staticmethod
    @explaining_calls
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
        if self._traced_value is None:
            return TensorType(self.dtype, self.shape, self.device)
        known = self._traced_value.type
        return known if self.device == HOST else type(known)(known.dtype, known.shape, self.device)

    @property
    def shape(self) -> Shape:
        """The size of each axis: an `int`, or a `Dim` if only the call decides it."""
        if self._traced_value is not None:
            return self._traced_value.type.shape
        cell = self._cell
        return self._memory().shape if cell is None else cell.layout[1]

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        if self._traced_value is not None:
            return self._traced_value.type.dtype
        cell = self._cell
        return as_dtype(self._memory().dtype) if cell is None else cell.layout[0]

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
        if self._traced_value is not None:
            return self._scope.capture.device
        cell = self._cell
        return device_of(self._memory()) if cell is None else cell.device or HOST

    @property
    def is_buffer(self) -> bool:
        """Whether this is an argument that was staged as a `BufferType`."""
        return self._traced_value is not None and isinstance(self._traced_value.type, BufferType)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return derived(stagec.functional.matrix_transpose(self))

    @explaining_calls
    def to(self, device: DeviceRef) -> Tensor:
        """The value on `device`, as a tensor that later writes to this one do not change."""
        if isinstance(device, DType | np.dtype | type) or str(device) in DType.__members__:
            raise InvalidTypeError("`to` takes a device; use x.astype(dtype) for another dtype")
        if self._traced_value is None and current_scope() is None:
            return self._present_value()._placed(as_device(device))
        if self._traced_value is not None and as_device(device).place != self.device.place:
            raise InvalidValueError(
                f"a traced tensor cannot move from {self.device} to {device}, since a program "
                "runs on one device; move its arguments or its results instead"
            )
        return Tensor(self, device=device)

    to_device = to

    def _placed(self, device: DeviceRef | None) -> Tensor:
        """This tensor if it is on `device`, and otherwise its value there.

        With None it stays where it is, which for a value that had no device yet is the host.
        """
        check_device(device)
        if self._traced_value is not None or current_scope() is not None:
            return self
        cell = self._as_cell()
        place = (device or cell.device or HOST).place
        if cell.device == place:
            return self
        operands = cell.operands
        if cell.device is not None or cell.array is not None:
            return concrete(copy_to(self._memory(), place))
        if isinstance(place, Accelerator):
            from stagec.runtime.cuda.devices import driver_for

            driver_for(place.id)  # A missing GPU is reported at this line.
        twin = Cell.pending(cell.op, operands, cell.layout)
        twin.device, twin.location = place, cell.location
        return holding(twin)

    def to_numpy(self) -> Array:
        """A copy of the values. `np.from_dlpack(tensor)` shares them instead."""
        return on_host(copy_to(self._memory("a NumPy array"), HOST))

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._element("a Python number")

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        array = self._host_memory("a Python list")
        # A float takes an object beside its place in the list, and a small int does not.
        with allocating(array.size * (32 if self.dtype.is_float else 8), "a Python list"):
            return array.tolist()

    def __getitem__(self, key: Any) -> Tensor:
        return derived(stagec.functional.subscripts.get_item(self, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        is_lost = is_temporary(self) and not self.is_shared and not self.is_buffer
        scope = current_scope()
        is_known = self._traced_value is None and not _is_symbolic((key, value))
        happens_now = is_known and not (scope and scope.is_conditional)
        if not happens_now and not self.is_buffer:
            raise CaptureError(_LOST_WRITE) if is_lost else not_writable(self)
        with tracing(None if happens_now else scope):
            stagec.functional.subscripts.set_item(self, key, value)
        if is_lost:
            raise InvalidTypeError(_LOST_WRITE)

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
        if copy is not False:
            return np.asarray(self.to_numpy(), dtype)
        if self._traced_value is None and self.device != HOST:
            raise InvalidValueError(f"a tensor on {self.device} cannot reach NumPy without a copy")
        return np.asarray(on_host(self._share()).view(), dtype, copy=False)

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
        if self._traced_value is None and self.device != HOST:
            from stagec.runtime.cuda.dlpack import export

            return export(self._memory, self._share, **options)
        return dlpack.to_capsule(on_host(self._share()), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = HOST if self._traced_value is not None else self.device
        return (dlpack.CUDA, device.id) if isinstance(device, Accelerator) else dlpack.HOST_DEVICE

    def __copy__(self) -> Tensor:
        return Tensor(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return Tensor(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._host_memory("a pickle"), None, self.device)

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if style else repr(self)

    def __repr__(self) -> str:
        if self._traced_value is not None:
            return f"<traced {'buffer' if self.is_buffer else 'tensor'} {self.type}>"
        values = np.array2string(self._host_memory(), separator=", ", prefix="Tensor(")
        device = "" if self.device == HOST else f", device={self.device}"
        return f"Tensor({values}, dtype={self.dtype}{device})"

    if not TYPE_CHECKING:  # A type checker would take it that a tensor has every attribute.

        def __getattr__(self, name):
            if name.startswith("_") or hasattr(type(self), name):
                return object.__getattribute__(self, name)
            way_out = way_to_tensor_member(name, stagec.functional.__all__)
            raise unknown_name("a tensor", name, way_out)

    def _present_value(self) -> Tensor:
        """A concrete tensor that holds what this one does now, whatever is written later."""
        if not self._is_shared:
            return holding(self._as_cell())
        return concrete(self._frozen_memory() if self.device == HOST else copy_of(self._memory()))

    def _element(self, use: str) -> Any:
        array = self._memory(use)
        if array.size != 1:
            raise ShapeError(f"only a tensor of one element can be {use}, not {self.type}")
        return on_host(array).item()


def concrete(array: Memory) -> Tensor:
    """The tensor that takes over `array`, which nothing else may write."""
    tensor = object.__new__(Tensor)
    tensor._traced_value, tensor._array, tensor._cell, tensor._is_shared = None, array, None, False
    return tensor


def holding(cell: Cell) -> Tensor:
    """A concrete tensor with the value of `cell`."""
    tensor = object.__new__(Tensor)
    tensor._traced_value, tensor._array, tensor._cell, tensor._is_shared = None, None, cell, False
    cell.add_user(tensor)
    return tensor


def placeless(array: Array) -> Tensor:
    """Like `concrete`, for a host array that goes to the device of the tensors it meets."""
    return holding(Cell((as_dtype(array.dtype), array.shape), array))


def traced(value: Value, scope: Scope) -> Tensor:
    """The tensor for a value in the graph of `scope`."""
    tensor = object.__new__(Tensor)
    tensor._traced_value, tensor._scope = value, scope
    return tensor


def _copy_of_data(data: object, dtype: DType | None, device: DeviceRef | None) -> Memory:
    """Numbers or an array in new memory: on `device`, or with None where the data is."""
    if not is_array(data):
        array = array_of_numbers(data, dtype)
        return array if device in (None, HOST) else copy_to(array, as_device(device))
    memory = data._memory() if isinstance(data, Tensor) else memory_in(data)
    place = device or device_of(memory)
    if dtype in (None, as_dtype(memory.dtype)):
        return copy_to(memory, place)
    if isinstance(memory, np.ndarray):
        converted = copy_of_array(memory, dtype)
        return converted if place == HOST else copy_to(converted, place)
    with tracing(None):
        return stagec.functional.astype(concrete(memory), as_dtype(dtype))._placed(place)._memory()


def check_device(device: object) -> None:
    """Refuses what is no device, and in a capture a GPU other than that of the program."""
    if device is None:
        return
    scope, place = current_scope(), as_device(device).place
    if scope is not None and place not in (HOST, scope.capture.device.place):
        raise InvalidValueError(
            f"a tensor cannot be placed on {device} in a program that runs on "
            f"{scope.capture.device}, the device of its specs"
        )


def not_writable(tensor: Tensor) -> CaptureError:
    """The error for a write that a capture cannot record."""
    kind = "concrete" if tensor._traced_value is None else "traced"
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
        return any(map(_is_symbolic, innermost_entries(data)))
    if isinstance(data, Tensor):
        return data._traced_value is not None
    return not is_array(data) and is_symbolic_number(data)

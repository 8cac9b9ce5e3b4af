"""Functions that make tensors: from data, of one value, or in the pattern of a grid or a matrix."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions.arguments import ShapeLike, as_sizes, dtype_or, one_of
from stagec.frontend.functions.casts import convert, to_tensor
from stagec.frontend.functions.data_types import astype
from stagec.frontend.functions.manipulation import stack
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.views import flattened, positions, reshaped, stretched
from stagec.frontend.literals import array_of_numbers, copy_of_array, innermost_entries
from stagec.frontend.operands import TensorLike, as_operand, dtype_of, is_symbolic
from stagec.frontend.promotion import result_dtype
from stagec.frontend.tensor import Tensor, check_device, concrete
from stagec.frontend.tracing.capture import current_scope, tracing
from stagec.frontend.tracing.eager import sized_by
from stagec.frontend.tracing.emit import as_tensor, is_capturing
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.indices import replace_axis
from stagec.ir.types import HOST, DeviceRef, SizeLike, as_device
from stagec.runtime.arrays.dlpack import is_negated
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import Memory, copy_to, device_of, memory_in

__all__ = [
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "meshgrid",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]

#: Outside a capture, a tensor of up to this many bytes is filled at once, and is never pending. A
#: loop that starts from it then runs the same program in its first iteration as in the later ones.
_FILLED_AT_ONCE = 64 << 20


def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor from a tensor, an array, a number, a dim, or nested sequences of these.

    Without `dtype`, Python floats become float32 and Python ints int64. By default an array is
    copied, and a tensor that needs no conversion is returned itself. `copy=True` always copies.
    `copy=False` shares the memory, and raises `InvalidValueError` where it cannot.
    """
    check_device(device)
    if copy is False:
        if is_negated(obj):
            raise InvalidValueError(
                "this tensor's memory holds its values negated, so it cannot be shared without a "
                "copy; call resolve_neg() on it first"
            )
        tensor = obj if isinstance(obj, Tensor) else Tensor.from_dlpack(obj)
        if dtype_or(dtype, tensor.dtype) is not tensor.dtype:
            raise InvalidValueError(f"{tensor.dtype} cannot become {dtype} without a copy")
        if device is not None and not is_capturing() and device.place != tensor.device:
            raise InvalidValueError(
                f"data cannot go from {tensor.device} to {device} without a copy"
            )
        return tensor
    if isinstance(obj, list | tuple) and is_symbolic(obj):
        dtype = dtype_or(dtype, result_dtype(map(as_operand, innermost_entries(obj))))
        return stack([asarray(entry, dtype) for entry in obj])
    if isinstance(obj, Tensor) or is_symbolic(obj):
        return astype(obj, dtype_or(dtype, dtype_of(obj)), copy=bool(copy), device=device)
    return as_tensor(obj) if dtype is None and is_capturing() else Tensor(obj, dtype, device)


def fill_tensor(
    tensor: Tensor, data: Any, dtype: DTypeLike | None, device: DeviceRef | None
) -> None:
    """Gives a new tensor its contents, for `Tensor(data, dtype, device)`."""
    wanted, scope = None if dtype is None else as_dtype(dtype), current_scope()
    check_device(device)
    if scope is None:
        tensor._array = _copy_of_data(data, wanted, device)
    elif is_symbolic(data):
        tensor._traced_value = asarray(data, wanted, copy=True)._value_in(scope)
        tensor._scope = scope
    else:
        # The data stays where it is, since the program takes a snapshot of it.
        tensor._array = _copy_of_data(data, wanted, None)
        scope.note_concrete(tensor)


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
        return astype(concrete(memory), as_dtype(dtype))._placed(place)._memory()


def from_dlpack(
    x: object, /, *, device: DeviceRef | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor over the memory of a DLPack object, or with `copy` over a copy of it."""
    if copy is False:
        shared = Tensor.from_dlpack(x) if isinstance(x, Tensor) else x
        return asarray(shared, device=device, copy=False)
    return Tensor(x, device=device) if copy else Tensor.from_dlpack(x)._placed(device)


def full(
    shape: ShapeLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
) -> Tensor:
    """A tensor that holds `fill_value` everywhere. Its dtype is by default that of `fill_value`."""
    fill = as_operand(fill_value, None if dtype is None else as_dtype(dtype))
    element = convert(fill, dtype_or(dtype, dtype_of(fill)))
    result = stretched(element, as_sizes(shape))
    if isinstance(fill, int | float) and is_filled_at_once(result):
        sizes = [int(size) for size in result.shape]
        result = Tensor(np.broadcast_to(element._host_memory(), sizes), device=device)
    return sized_by(shape, result._placed(device))


def is_filled_at_once(tensor: Tensor) -> bool:
    """Whether a new tensor outside a capture is small enough to need no program."""
    return tensor.is_pending and int(tensor.size) * tensor.dtype.itemsize <= _FILLED_AT_ONCE


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(shape, 1.0, dtype, device=device)


def full_like(
    x: TensorLike,
    /,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
) -> Tensor:
    """`fill_value` in the shape and dtype of `x`, and on its device."""
    like = to_tensor(x)
    if device is None and like._is_concrete and not is_capturing():
        device = like.device
    return full(like.shape, fill_value, dtype_or(dtype, like.dtype), device=device)


def zeros_like(
    x: TensorLike, /, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """Zeros in the shape and dtype of `x`, and on its device."""
    return full_like(x, 0, dtype, device=device)


def ones_like(
    x: TensorLike, /, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """Ones in the shape and dtype of `x`, and on its device."""
    return full_like(x, 1, dtype, device=device)


def empty(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """The same as `zeros`, since no tensor is ever uninitialized."""
    return zeros(shape, dtype, device=device)


def empty_like(
    x: TensorLike, /, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """The same as `zeros_like`, since no tensor is ever uninitialized."""
    return zeros_like(x, dtype, device=device)


def meshgrid(*arrays: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """Coordinate grids from vectors. With "xy", the first two axes change places."""
    vectors = [flattened(to_tensor(array)) for array in arrays]
    axes = list(range(len(vectors)))
    if one_of(indexing, ("xy", "ij"), "indexing") == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].size for axis in axes]
    return [
        stretched(reshaped(vector, replace_axis((1,) * len(axes), axis, vector.size)), shape)
        for axis, vector in zip(axes, vectors, strict=True)
    ]


def _diagonal_offsets(rows: Size, columns: Size) -> Tensor:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return positions(columns) - positions(rows, 1)


def eye(
    n_rows: SizeLike,
    n_cols: SizeLike | None = None,
    /,
    k: int | Dim | Tensor = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k`, and zeros elsewhere. It is float32 by default."""
    rows, columns = as_sizes((n_rows, n_rows if n_cols is None else n_cols))
    is_on_diagonal = _diagonal_offsets(rows, columns) == to_tensor(k)
    return convert(is_on_diagonal, dtype_or(dtype, DType.float32))._placed(device)


def _triangle(x: TensorLike, k: int | Dim | Tensor, is_lower: bool) -> Tensor:
    matrices = to_tensor(x)
    if matrices.ndim < 2:
        raise ShapeError(f"a triangle needs at least two axes, not {matrices.type}")
    offsets = _diagonal_offsets(*matrices.shape[-2:])
    return where(offsets <= k if is_lower else offsets >= k, matrices, False)


def tril(x: TensorLike, /, k: int | Dim | Tensor = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return _triangle(x, k, is_lower=True)


def triu(x: TensorLike, /, k: int | Dim | Tensor = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return _triangle(x, k, is_lower=False)

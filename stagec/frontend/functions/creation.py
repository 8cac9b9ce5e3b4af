"""Functions that make tensors: from data, of one value, or of evenly spaced numbers."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.functions.arguments import ShapeLike, as_sizes, dtype_or, one_of
from stagec.frontend.functions.casts import convert, require_fit, to_tensor
from stagec.frontend.functions.data_types import astype
from stagec.frontend.functions.manipulation import stack
from stagec.frontend.functions.searching import where
from stagec.frontend.functions.views import flattened, positions, reshaped, stretched
from stagec.frontend.functions.windows import distance
from stagec.frontend.literals import array_of_numbers, copy_of_array, innermost_entries
from stagec.frontend.operands import Operand, TensorLike, as_operand, dtype_of, is_symbolic
from stagec.frontend.promotion import result_dtype
from stagec.frontend.tensor import Tensor, check_device, concrete
from stagec.frontend.tracing.capture import current_scope, tracing
from stagec.frontend.tracing.eager import sized_by
from stagec.frontend.tracing.emit import as_tensor, is_capturing, read_size, resolve_size
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType, DTypeLike, as_dtype
from stagec.ir.indices import replace_axis
from stagec.ir.limits import MAX_SIZE
from stagec.ir.types import HOST, DeviceRef, SizeLike, as_device
from stagec.runtime.arrays.dlpack import is_negated
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import Memory, copy_to, device_of, memory_in

__all__ = [
    "arange",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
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
    if isinstance(fill, int | float) and _is_filled_at_once(result):
        sizes = [int(size) for size in result.shape]
        result = Tensor(np.broadcast_to(element._host_memory(), sizes), device=device)
    return sized_by(shape, result._placed(device))


def _is_filled_at_once(tensor: Tensor) -> bool:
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


def arange(
    start: TensorLike | str,
    /,
    stop: TensorLike | str | None = None,
    step: TensorLike = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
) -> Tensor:
    """The numbers from `start` up to, but without, `stop`, `step` apart; or from 0 up to `start`.

    Each of the three may be a dim or a traced scalar. The length then depends on data, unless it
    follows from sizes, as in `arange(pos, pos + n)`. Python ints and dims give int64, and Python
    floats float32.
    """
    if stop is None:
        start, stop = 0, start
    first, end, gap = map(_as_scalar, (start, stop, step))
    natural = result_dtype([first, end, gap])
    if not natural.is_float and not any(isinstance(x, Tensor) for x in (first, end, gap)):
        natural = DType.int64
    dtype = dtype_or(dtype, natural)
    count = _count_steps(first, end, gap)
    may_not_fit = not isinstance(end, Tensor) or dtype is not end.dtype
    if isinstance(first, int | Dim) and isinstance(gap, int | Dim) and count != 0 and may_not_fit:
        last = first + (count - 1) * gap
        # An empty range reaches no number, so its ends count as 0, which every dtype holds.
        is_not_empty = dims.minimum(count, 1)
        for number in (first * is_not_empty, last * is_not_empty):
            require_fit(number, dtype, f"arange reaches {number}, which does not fit in {dtype}")
    exact = DType.float64 if natural.is_float else DType.int64
    values = convert(positions(count), exact)
    if not (isinstance(gap, int) and gap == 1):
        values = values * convert(gap, exact)
    if natural.is_float or not (isinstance(first, int) and first == 0):  # It makes -0.0 into 0.0.
        values = values + convert(first, exact)
    if isinstance(first, int) and isinstance(gap, int) and _is_filled_at_once(values):
        result = Tensor(np.arange(int(count)) * gap + first, dtype, device)
    else:
        result = convert(values, dtype)._placed(device)
    return sized_by((start, stop, step), result)


def _as_scalar(value: object) -> Operand:
    operand = resolve_size(value) if isinstance(value, str | Dim) else as_operand(value)
    if isinstance(operand, Tensor) and operand.ndim:
        raise ShapeError(f"the ends and the step of a range are scalars, not {operand.type}")
    if isinstance(operand, Tensor) and operand._is_concrete:
        return as_operand(operand.item())
    return operand


def _count_steps(start: Any, stop: Any, step: Any) -> Size:
    """How many numbers `arange` gives."""
    if isinstance(step, int | float) and step == 0:
        raise InvalidValueError("the step of arange cannot be zero")
    start, stop, step = (
        int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, stop, step)
    )
    given = start, stop, step
    if all(isinstance(x, int | float) for x in given) and any(isinstance(x, float) for x in given):
        if not math.isfinite(steps := (stop - start) / step):
            raise InvalidValueError(f"arange({start}, {stop}, {step}) has no finite length")
        return max(math.ceil(steps), 0)
    span: Size | None = None
    if isinstance(start, int | Dim) and isinstance(stop, int | Dim):
        span = dims.subtract(stop, start)
    elif all(isinstance(end, Tensor) and end.dtype.is_integer for end in (start, stop)):
        span = distance(start, stop)
    if span is None or not isinstance(step, int | Dim):
        return _read_steps(*given)
    rounded_up = -dims.floor_divide(-span, step)
    return dims.maximum(rounded_up, 0)


def _read_steps(start: Operand, stop: Operand, step: Operand) -> Size:
    """How many numbers `arange` gives, as a late size."""
    given = start, stop, step
    if not any(isinstance(x, Tensor) for x in given):
        raise InvalidTypeError(
            f"the length of arange({start}, {stop}, {step}) must follow from whole numbers and "
            "sizes, or from tensors; scale and shift F.arange(n) instead"
        )
    is_float = any(dtype_of(x).is_float for x in given)
    first, end, gap = (convert(x, DType.float64 if is_float else DType.int64) for x in given)
    is_valid = gap != 0
    if is_float:
        steps = -(-((end - first) / gap) // 1)
        is_valid &= abs(steps) < MAX_SIZE
        steps = steps.clip(0, None)
    else:
        is_empty = where(gap > 0, first >= end, first <= end)
        steps = where(is_empty, 0, -((first - end) // where(is_valid, gap, 1)))
        is_valid &= is_empty | (steps > 0)  # Otherwise the distance of the ends has wrapped around.
    count = convert(where(is_valid, steps, -1), DType.int64)
    reason = "arange needs a step that is not zero, and a finite length, over less than 2**63"
    return read_size(count, reason)


def linspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: SizeLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceRef | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, or short of it with `endpoint=False`."""
    ends, count = [as_operand(start), as_operand(stop)], resolve_size(num)
    dtype = dtype_or(dtype, result_dtype([*ends, 0.0]))
    first, last = (convert(end, DType.float64) for end in ends)
    gaps = dims.maximum(dims.subtract(count, 1 if endpoint else 0), 1)
    index = positions(count, max(first.ndim, last.ndim))
    spaced = index * ((last - first) / gaps) + first
    values = where(index == gaps, last, spaced)  # The last number is `stop` itself, not near it.
    return convert(values // 1 if dtype.is_integer else values, dtype)._placed(device)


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

"""Making tensors. Floats are float32 and integers int64, unless a dtype is given."""

from __future__ import annotations

from typing import Any

import numpy as np

from stagec.errors import InvalidValueError
from stagec.frontend.functions.arguments import ShapeLike, as_sizes, dtype_or
from stagec.frontend.functions.data_types import astype
from stagec.frontend.functions.manipulation import stack
from stagec.frontend.functions.promotion import (
    TensorLike,
    as_operand,
    convert,
    dtype_of,
    is_weak,
    result_dtype,
    to_tensor,
)
from stagec.frontend.functions.views import stretched
from stagec.frontend.literals import innermost_entries
from stagec.frontend.tensor import Tensor, check_device
from stagec.frontend.tracing.emit import as_tensor, is_capturing
from stagec.ir.dtypes import DTypeLike, as_dtype
from stagec.ir.types import DeviceRef
from stagec.runtime.arrays.dlpack import is_negated

#: Outside a capture, a tensor of up to this many bytes is filled with its numbers at once. A loop
#: that starts from it then has the same program in its first turn as in the others.
_FILLED_AT_ONCE = 64 << 20


def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceRef | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor from a tensor, an array, a number, a dim, or nested sequences of these."""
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
    if isinstance(obj, list | tuple) and not all(map(_is_known, innermost_entries(obj))):
        dtype = dtype_or(dtype, result_dtype(map(as_operand, innermost_entries(obj))))
        return stack([asarray(entry, dtype) for entry in obj])
    if isinstance(obj, Tensor) or not _is_known(obj):
        return astype(obj, dtype_or(dtype, dtype_of(obj)), copy=bool(copy), device=device)
    return as_tensor(obj) if dtype is None and is_capturing() else Tensor(obj, dtype, device)


def _is_known(value: object) -> bool:
    """Whether `value` has its numbers now, and not only at the call."""
    if isinstance(value, Tensor):
        return value._traced_value is None
    return isinstance(value, int | float | np.generic) or not is_weak(value)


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
    """A tensor that holds `fill_value` everywhere."""
    check_device(device)
    fill = as_operand(fill_value, None if dtype is None else as_dtype(dtype))
    element = convert(fill, dtype_or(dtype, dtype_of(fill)))
    result = stretched(element, as_sizes(shape))
    if isinstance(fill, int | float) and is_filled_at_once(result):
        sizes = [int(size) for size in result.shape]
        return Tensor(np.broadcast_to(element._host_memory(), sizes), device=device)
    return result._placed(device)


def is_filled_at_once(tensor: Tensor) -> bool:
    """Whether a new tensor outside a capture is small enough to need no program."""
    return tensor.is_pending and int(tensor.size) * tensor.dtype.itemsize <= _FILLED_AT_ONCE


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0.0, dtype, device=device)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: DeviceRef | None = None
) -> Tensor:
    """A tensor of ones."""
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
    if device is None and like._traced_value is None and not is_capturing():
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


#: No tensor is ever uninitialized.
empty, empty_like = zeros, zeros_like

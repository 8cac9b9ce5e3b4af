"""The dtype that an op is carried out in, where that of its result would round its operands."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.frontend.functions.promotion import Operand, convert, dtype_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, is_capturing
from stagec.frontend.unrounded import rounded, unrounded
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops import Constant

_LARGEST_FLOAT16 = 65504


def computed(
    op: Op, operands: Sequence[Operand], dtype: DType, *, can_cancel: bool = False
) -> Tensor:
    """`op` of operands that meet in `dtype`. Only its result is rounded to that dtype.

    An op `can_cancel` if its result may rest on the last digits of large operands.
    """
    working = working_dtype(operands, dtype, can_cancel=can_cancel)
    result = emit(op, *[convert(operand, working) for operand in operands])
    if working is dtype:
        return result
    return (
        rounded(result) if working is DType.float64 and not result.shape else convert(result, dtype)
    )


def are_ready(values: Sequence[object]) -> bool:
    """Whether `values` are tensors of one float dtype, which an op can take as they are."""
    first = values[0]
    if not isinstance(first, Tensor) or not _is_explicit_float(first):
        return False
    dtype = first.dtype
    return all(isinstance(other, Tensor) and other.dtype is dtype for other in values[1:])


def working_dtype(operands: Sequence[Operand], dtype: DType, *, can_cancel: bool = False) -> DType:
    """`dtype`, or a wider float if `operands` would lose digits in it that the result needs."""
    if dtype.is_half:
        return dtype if all(_is_exact_in(dtype, x) for x in operands) else DType.float32
    if dtype is not DType.float32 or any(map(_is_explicit_float, operands)):
        return dtype
    tensors = [x for x in operands if isinstance(x, Tensor) and x.shape]
    has_many_digits = any(x.dtype.itemsize > 2 for x in tensors)
    return DType.float64 if not tensors or (can_cancel and has_many_digits) else dtype


def _is_explicit_float(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and operand.dtype.is_float and unrounded(operand) is None


def _is_exact_in(half: DType, operand: Operand) -> bool:
    if not isinstance(operand, int | float):
        return dtype_of(operand).itemsize == 1 or (
            isinstance(operand, Tensor) and operand.dtype is half
        )
    # Outside a capture one program serves every number.
    if not is_capturing() or abs(operand) > _LARGEST_FLOAT16:
        return False
    return bool(Constant.scalar(operand, half).evaluate().item() == operand)

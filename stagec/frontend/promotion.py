"""The rules that choose dtypes: that of an op's result, and that in which it is computed.

An op rounds its result to the promoted dtype, but never rounds its operands to that dtype first.
Where they would lose digits in it, the op is computed in a wider *working dtype*.

A scalar such as `F.sqrt(0.1)` is float32 only because no operand was a float tensor. It remembers
its *unrounded* float64 value, which takes its place where it meets a float64 tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np

from stagec.frontend.lazy.values import LazyValue
from stagec.frontend.operands import (
    DEFAULT_DTYPES,
    Operand,
    WeakExpression,
    as_operand,
    dtype_of,
    kind_rank,
    numpy_dtype_of,
)
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.emit import emit, is_capturing
from stagec.ir import dims
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType, promote
from stagec.ir.ops import Cast, Constant

_LARGEST_FLOAT16 = 65504

#: The op of `rounded`. In a graph, its identity tells it from a cast that the user asked for.
_ROUNDING = Cast(DType.float32)
#: The unrounded values outside a capture. A write gives a tensor a new key, which has none.
_unrounded: WeakKeyDictionary[LazyValue, Tensor] = WeakKeyDictionary()


def as_operands(*values: object) -> list[Operand]:
    """`as_operand` for values that are promoted together."""
    operands = [as_operand(value) for value in values]
    if any(isinstance(x, list | tuple) for x in values) and result_dtype(operands) is DType.float64:
        return [as_operand(value, DType.float64) for value in values]
    return operands


def result_dtype(operands: Iterable[Operand | DType]) -> DType:
    """The dtype to which `operands` are promoted."""
    strong: list[DType] = []
    weak: list[Operand] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            strong.append(operand.dtype)
        elif isinstance(operand, DType):
            strong.append(operand)
        else:
            weak.append(operand)
    strong = strong or [dtype for scalar in weak if (dtype := numpy_dtype_of(scalar))]
    # Floats go first, so that the order of integers that have no common dtype does not matter.
    dtype = reduce(promote, sorted(strong, key=kind_rank, reverse=True), DType.bool)
    rank = max([kind_rank(dtype_of(scalar)) for scalar in weak], default=0)
    return dtype if rank <= kind_rank(dtype) else DEFAULT_DTYPES[rank]


def floating(dtype: DType) -> DType:
    """The dtype of a float that is computed from `dtype`."""
    return dtype if dtype.is_float else DType.float32


def fits(operand: Operand, dtype: DType) -> bool:
    """False only for a weak integer that may lie outside the range of an integer `dtype`."""
    if isinstance(operand, Tensor) or not dtype.is_integer or not dtype_of(operand).is_integer:
        return True
    if isinstance(operand, int):
        return dtype.lowest <= operand <= dtype.highest
    if isinstance(operand, WeakExpression) and operand.assume_within(dtype.lowest, dtype.highest):
        return True
    low, high = dims.bounds(operand) if isinstance(operand, Dim) else (-np.inf, np.inf)
    # Whatever its bounds say, the program holds it in int64.
    low, high = max(low, DType.int64.lowest), min(high, DType.int64.highest)
    return dtype.lowest <= low and high <= dtype.highest


def are_plain_floats(values: Sequence[object]) -> bool:
    """Whether `values` are tensors of one float dtype, which an op can take as they are."""
    first = values[0]
    if not isinstance(first, Tensor) or not _is_explicit_float(first):
        return False
    dtype = first.dtype
    return all(isinstance(other, Tensor) and other.dtype is dtype for other in values[1:])


def working_dtype(operands: Sequence[Operand], dtype: DType, *, can_cancel: bool = False) -> DType:
    """`dtype`, or a wider float if `operands` would lose digits in it that the result needs.

    An op `can_cancel` if the leading digits of large operands may cancel, as in a subtraction.
    """
    if dtype.is_half:
        return dtype if all(_is_exact_in(dtype, x) for x in operands) else DType.float32
    if dtype is not DType.float32 or any(map(_is_explicit_float, operands)):
        return dtype
    tensors = [x for x in operands if isinstance(x, Tensor) and x.shape]
    has_many_digits = any(x.dtype.itemsize > 2 for x in tensors)
    return DType.float64 if not tensors or (can_cancel and has_many_digits) else dtype


def _is_explicit_float(operand: Operand) -> bool:
    """Whether `operand` is a float tensor, and not one that is float32 only by default."""
    return isinstance(operand, Tensor) and operand.dtype.is_float and unrounded(operand) is None


def _is_exact_in(half: DType, operand: Operand) -> bool:
    """Whether `operand` certainly keeps its value in a 16-bit float."""
    if isinstance(operand, Tensor) and operand.dtype is half:
        return True
    if not isinstance(operand, int | float):
        return dtype_of(operand).itemsize == 1
    # Outside a capture, one program serves every number, so its dtypes cannot depend on this one.
    if not is_capturing() or abs(operand) > _LARGEST_FLOAT16:
        return False
    return bool(Constant.scalar(operand, half).evaluate().item() == operand)


def rounded(exact: Tensor) -> Tensor:
    """A float64 tensor as a float32 one, from which `unrounded` gives it back."""
    result = emit(_ROUNDING, exact)
    if result._traced_value is None:
        _unrounded[result._as_lazy()] = exact
    return result


def unrounded(x: Tensor) -> Tensor | None:
    """The tensor from which `rounded` made `x`, if it did."""
    value = x._traced_value
    if x._view is not None:  # What it holds may be from before a write to its base.
        return None
    if value is None:
        return None if x._lazy is None else _unrounded.get(x._lazy)
    return traced(value.operands[0], x._scope) if value.op is _ROUNDING else None

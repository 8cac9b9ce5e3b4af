"""Elementwise functions whose values are bools."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.frontend.functions.casts import convert, to_tensor
from stagec.frontend.functions.elementwise import apply, binary, unary
from stagec.frontend.functions.views import stretched
from stagec.frontend.operands import Operand, TensorLike, as_operand, dtype_of, numpy_dtype_of
from stagec.frontend.promotion import as_operands, fits, result_dtype, working_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import constant, emit
from stagec.ir.dtypes import DType
from stagec.ir.ops import FUNCTIONS, Elementwise

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "signbit",
]


def _everywhere(answer: bool, x: Tensor) -> Tensor:
    return stretched(constant(answer, DType.bool), x.shape)


def comparison_dtype(operands: Sequence[Operand]) -> DType:
    """The dtype in which `operands` are compared."""
    dtype = result_dtype(operands)
    are_floats = [x.dtype.is_float for x in operands if isinstance(x, Tensor)]
    if dtype.is_float and not any(are_floats):
        return DType.float64
    if dtype is DType.float32 and all(are_floats):  # So that `x == 0.1` can hold.
        return dtype
    return working_dtype(operands, dtype, can_cancel=True)


def _rounded_like(number: Operand, other: Operand) -> Operand:
    """A float beside a 16-bit tensor is rounded like its elements, so that `x == 0.1` can hold.

    One that would become zero or infinite stays as it is, and so does a NumPy scalar.
    """
    is_beside_half = isinstance(other, Tensor) and other.dtype.is_half
    if not is_beside_half or isinstance(number, Tensor) or not dtype_of(number).is_float:
        return number
    if numpy_dtype_of(number) is not None:
        return number
    exact = convert(number, DType.float32)
    rounded = convert(convert(exact, dtype_of(other)), DType.float32)
    is_kept = logical_and(isfinite(rounded), truth(rounded))
    return emit(Elementwise("where"), is_kept, rounded, exact)


def _compare(function: str, x1: TensorLike, x2: TensorLike) -> Tensor:
    """Compares with weak scalars by value, even where no common dtype holds both."""
    left, right = as_operands(x1, x2)
    operands = [_rounded_like(left, right), _rounded_like(right, left)]
    dtype = comparison_dtype(operands)
    for position, number in enumerate(operands):
        if fits(number, dtype):
            continue
        other = operands[1 - position]
        if isinstance(number, int) and fits(other, dtype):
            # Every value of the dtype lies on the same side of the number as 0 does.
            side = 1 if number > 0 else -1
            stand_ins = (side, 0) if position == 0 else (0, side)
            answer = FUNCTIONS[function].meaning(*stand_ins)
            return _everywhere(bool(answer), convert(other, dtype_of(other)))
        dtype = DType.float64 if dtype is DType.uint64 else DType.int64
    return emit(Elementwise(function), *(convert(operand, dtype) for operand in operands))


def truth(x: TensorLike) -> Tensor:
    """Whether each element differs from zero."""
    return convert(as_operand(x), DType.bool)


def _on_truths(name: str, *values: TensorLike) -> Tensor:
    """A logical function, which on bools is the same as the bitwise one."""
    function = "bitwise_invert" if name == "logical_not" else name.replace("logical", "bitwise")
    return apply(function, *map(truth, values))


def _classify(function: str, x: TensorLike) -> Tensor:
    """Tests floats for special values. Any other number is finite."""
    tensor = to_tensor(x)
    if tensor.dtype.is_float:
        return apply(function, tensor)
    return _everywhere(function == "isfinite", tensor)


equal = binary("equal", _compare, "`x1 == x2`.")
not_equal = binary("not_equal", _compare, "`x1 != x2`.")
less = binary("less", _compare, "`x1 < x2`.")
less_equal = binary("less_equal", _compare, "`x1 <= x2`.")
greater = binary("greater", _compare, "`x1 > x2`.")
greater_equal = binary("greater_equal", _compare, "`x1 >= x2`.")

logical_and = binary("logical_and", _on_truths, "Whether both are nonzero.")
logical_or = binary("logical_or", _on_truths, "Whether either is nonzero.")
logical_xor = binary("logical_xor", _on_truths, "Whether exactly one is nonzero.")
logical_not = unary("logical_not", _on_truths, "Whether `x` is zero.")

isnan = unary("isnan", _classify, "Whether `x` is NaN.")
isinf = unary("isinf", _classify, "Whether `x` is infinite.")
isfinite = unary("isfinite", _classify, "Whether `x` is neither infinite nor NaN.")


def signbit(x: TensorLike, /) -> Tensor:
    """Whether `x` has a minus sign, as -0.0 does."""
    tensor = to_tensor(x)
    return apply("signbit", tensor) if tensor.dtype.is_float else less(tensor, 0)

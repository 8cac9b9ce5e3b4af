"""Turns operands into tensors of the dtype that `frontend.promotion` has chosen.

A weak integer must fit the dtype that it is cast to. For a dim or for arithmetic on dims, only the
call can tell, so these casts add checks to the program.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.frontend.functions.views import unchanged
from stagec.frontend.operands import Operand, Weak, WeakExpression, as_operand, dtype_of, kind_rank
from stagec.frontend.promotion import (
    are_plain_floats,
    as_operands,
    fits,
    floating,
    result_dtype,
    rounded,
    unrounded,
    working_dtype,
)
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.control import cond
from stagec.frontend.tracing.emit import constant, emit, emit_all, resolve_size, size_as_tensor
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops import Cast, CheckSizes, Elementwise
from stagec.ir.rules import Check, Rules

_LARGEST_INT64 = int(DType.int64.highest)
#: A size with a larger fixed factor than this is taken for arithmetic, not for a count of elements.
_LARGEST_FACTOR = 2**31


def convert(operand: Operand, dtype: DType) -> Tensor:
    """`operand` as a tensor of `dtype`. A tensor that has that dtype is returned itself."""
    if isinstance(operand, Tensor):
        if operand.dtype is dtype:
            return operand
        exact = unrounded(operand) if dtype is DType.float64 else None
        return emit(Cast(dtype), operand) if exact is None else unchanged(exact)
    if isinstance(operand, int | float):
        require_fit(operand, dtype)
        return constant(operand, dtype)
    if isinstance(operand, WeakExpression):
        return _convert_expression(operand, dtype)
    if isinstance(operand, Dim):
        if dtype.is_float and _may_overflow(operand):
            return convert(_large_size_as_float64(operand), dtype)
        require_fit(operand, dtype)
    _require_int64(operand if isinstance(operand, Dim) else operand.margin)
    return convert(size_as_tensor(operand), dtype)


def to_tensor(value: object) -> Tensor:
    """`value` as a tensor of its own dtype."""
    if isinstance(value, Tensor):
        return value
    operand = as_operand(value)
    return convert(operand, dtype_of(operand))


def promoted(*values: object) -> list[Tensor]:
    """`values` as tensors of the dtype to which they are promoted."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) == len(values) and len({tensor.dtype for tensor in tensors}) == 1:
        return tensors
    operands = as_operands(*values)
    dtype = result_dtype(operands)
    return [convert(operand, dtype) for operand in operands]


def promoted_floats(*values: object) -> list[Tensor]:
    """`values` as tensors of the float dtype to which they are promoted."""
    operands = as_operands(*values)
    dtype = floating(result_dtype(operands))
    return [convert(operand, dtype) for operand in operands]


def assignable(value: object, dtype: DType) -> Tensor:
    """`value`, converted to be written into a tensor of `dtype`. It may round, not truncate."""
    operand = as_operand(value, dtype)
    if isinstance(operand, float) and operand.is_integer() and not dtype.is_float:
        operand = int(operand)
    is_truth_value = isinstance(operand, int) and operand in (0, 1)
    if kind_rank(dtype_of(operand)) > kind_rank(dtype) and not is_truth_value:
        given = operand.type if isinstance(operand, Tensor) else operand
        raise InvalidTypeError(f"{given} cannot be written into {dtype}; convert it with astype()")
    return convert(operand, dtype)


def emit_rounded(
    op: Op, operands: list[Operand], dtype: DType, *, can_cancel: bool = False
) -> Tensor:
    """`op`, computed in the `working_dtype` of `operands`, with its result rounded to `dtype`."""
    working = working_dtype(operands, dtype, can_cancel=can_cancel)
    result = emit(op, *[convert(operand, working) for operand in operands])
    if working is dtype:
        return result
    is_exact_scalar = working is DType.float64 and not result.shape
    return rounded(result) if is_exact_scalar else convert(result, dtype)


def emit_on_floats(op: Op, *values: Any, can_cancel: bool = False) -> Tensor:
    """An op that takes floats, on any operands. Integers and bools give float32."""
    if are_plain_floats(values):
        return emit(op, *values)
    operands = as_operands(*values)
    return emit_rounded(op, operands, floating(result_dtype(operands)), can_cancel=can_cancel)


def require_fit(number: float | Dim, dtype: DType, reason: str | None = None) -> None:
    """Refuses an int that an integer `dtype` cannot hold. For a dim, each call does."""
    if fits(number, dtype):
        return
    reason = reason or _does_not_fit(number, dtype)
    if not isinstance(number, Dim):
        raise InvalidValueError(reason)
    highest = int(dtype.highest) if dtype.bits < 64 else None
    _require_between(number, int(dtype.lowest), highest, reason)


def _does_not_fit(scalar: Weak, dtype: DType) -> str:
    return f"{scalar} does not fit in {dtype}; convert the tensor with astype() first"


def _require_between(size: Size, low: int, high: int | None, reason: str) -> None:
    rules, resolved = Rules(), resolve_size(size)
    rules.at_least(resolved, low, reason)
    if high is not None:
        rules.at_least(high, resolved, reason)
    for check in rules.checks:
        emit_all(CheckSizes.of(check))


def _convert_expression(expression: WeakExpression, dtype: DType) -> Tensor:
    """`expression` in `dtype`. If that is an integer which cannot hold it, the call fails."""
    value = _evaluate(expression, dtype, {})
    is_unchecked = dtype.is_integer and not expression.assume_within(dtype.lowest, dtype.highest)
    may_be_too_large = dtype is not DType.int64 or expression.symbol is operator.pow
    if not is_unchecked or not may_be_too_large or value.dtype.is_bool:
        return convert(value, dtype)

    def refuse() -> Tensor:
        emit_all(CheckSizes.of(Check(0, "==", 1, _does_not_fit(expression, dtype))))
        return constant(0, dtype)

    estimate = _evaluate(expression, DType.float64, {})
    is_inside = (estimate > dtype.lowest - 1) & (estimate < dtype.highest + 1)
    result: Tensor = cond(is_inside, lambda: convert(value, dtype), refuse)
    return result


def _evaluate(
    expression: WeakExpression, use: DType, known: dict[tuple[int, DType], Tensor]
) -> Tensor:
    """The value of `expression`, which the caller will convert to the dtype `use`.

    `known` has the parts that are computed so far, by `id`, since one may occur many times.
    """
    # A power soon overflows int64, which Python's own ints would not.
    is_power = expression.symbol is operator.pow and expression.precision.is_integer
    precision = DType.float64 if use.is_float and is_power else expression.precision
    key = id(expression), precision
    if key not in known:
        left, right = (
            _evaluate(side, precision, known) if isinstance(side, WeakExpression) else side
            for side in (expression.left, expression.right)
        )
        known[key] = expression.symbol(convert(left, precision), convert(right, precision))
    return known[key]


def _may_overflow(size: Size) -> bool:
    """Whether a size, such as `n ** 4`, may not fit in int64."""
    # A product of distinct dims and a small factor counts elements, and so fits.
    terms = dims.terms_of(size).items()
    has_power = any(len(set(atoms)) < len(atoms) for atoms, _ in terms)
    has_large_factor = any(atoms and abs(factor) > _LARGEST_FACTOR for atoms, factor in terms)
    if not has_power and not has_large_factor:
        return False
    return max(map(abs, dims.bounds(resolve_size(size)))) > _LARGEST_INT64


def _require_int64(size: Size) -> None:
    """Has each call check that int64 holds `size`, and the operands of its `//`, `%` and `max`."""
    inner = [operand for atom in dims.all_atoms(size) for operand in atom.operands]
    for part in filter(_may_overflow, [*inner, size]):
        reason = f"{part} does not fit in int64; compute with F.asarray(dim, F.float64) instead"
        _require_between(part, -_LARGEST_INT64, _LARGEST_INT64, reason)


def _large_size_as_float64(size: Dim) -> Tensor:
    """`size`, exact while it fits in int64, and otherwise summed from its terms in float64."""
    estimate = constant(0, DType.float64)
    for atoms, factor in dims.terms_of(resolve_size(size)).items():
        factors = [convert(dims.from_atom(atom), DType.float64) for atom in atoms]
        estimate = estimate + math.prod(factors, start=float(factor))
    exact = emit(Cast(DType.float64), size_as_tensor(size))
    return emit(Elementwise("where"), abs(estimate) < _LARGEST_INT64 / 2, exact, estimate)

"""How tensors, arrays and weak scalars meet in one dtype.

Numbers, dims and comparisons of dims are *weak*: they take the dtype of the tensors beside them
where they are of its kind. A NumPy scalar with no tensor beside it keeps its own dtype.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError
from stagec.frontend.functions.large_sizes import may_wrap, require_int64, size_as_float64
from stagec.frontend.operators import function_named
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.control import cond
from stagec.frontend.tracing.emit import (
    as_tensor,
    constant,
    emit,
    emit_all,
    resolve_size,
    size_as_tensor,
    tensor_of_numbers,
)
from stagec.frontend.unrounded import unrounded
from stagec.ir import dims
from stagec.ir.dims import Condition, Dim
from stagec.ir.dtypes import Array, DType, as_dtype, promote
from stagec.ir.ops import Cast, CheckSizes
from stagec.ir.rules import Check, Rules
from stagec.ir.types import DeviceRef
from stagec.runtime.arrays.host import is_array

Weak: TypeAlias = "bool | int | float | Dim | Condition | WeakExpression"
Operand: TypeAlias = "Tensor | Weak"
#: Whatever F accepts in place of a tensor.
TensorLike: TypeAlias = "Operand | Array | np.generic | Sequence[Any]"

_OPERATORS: dict[Callable[..., Any], str] = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.truediv: "divide",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.pow: "pow",
    operator.lt: "less",
    operator.le: "less_equal",
    operator.gt: "greater",
    operator.ge: "greater_equal",
    operator.eq: "equal",
    operator.ne: "not_equal",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor",
}
_BITWISE = (operator.and_, operator.or_, operator.xor)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
#: The dtype of a weak scalar that has no other to take, by `kind_rank`.
_DEFAULTS = (DType.bool, DType.int64, DType.float32)


class _NumPyInt(int):
    numpy_dtype: DType


class _NumPyFloat(float):
    numpy_dtype: DType


def _operator(symbol: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: self.apply(symbol, self, other)


def _both_ways(symbol: Callable[..., Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    return _operator(symbol), lambda self, other: self.apply(symbol, other, self)


@dataclass(frozen=True, eq=False)
class WeakExpression:
    """Arithmetic on dims that is no size, such as `n ** -0.5`.

    It is computed in `precision`, as Python would, and rounded to the dtype that it meets.
    """

    symbol: Callable[..., Any]
    left: Operand
    right: Operand
    precision: DType
    #: The dtype of the NumPy scalar that Python would have in its place, if it would have one.
    numpy_dtype: DType | None = field(default=None, kw_only=True)

    __array_ufunc__ = None

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, _COMPARISONS)

    def __hash__(self) -> int:
        dims.check_hashable(self)
        return object.__hash__(self)

    @staticmethod
    def apply(symbol: Callable[..., Any], left: object, right: object) -> Any:
        """What each of the operators does."""
        return weak_apply(symbol, left, right)

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return self ^ (True if dtype_of(self).is_bool else -1)

    def __pos__(self) -> WeakExpression:
        return self

    def __bool__(self) -> NoReturn:
        raise CaptureError(
            f"{self} is known only at the call, so it is no Python number; use it in arithmetic "
            "with tensors or through F.asarray(), or stage with fixed sizes"
        )

    __int__ = __float__ = __bool__

    def __repr__(self) -> str:
        return f"{_OPERATORS[self.symbol]}({self.left}, {self.right})"

    def assume_within(self, low: float, high: float) -> bool:
        """Has each call check these bounds, if that is possible, and says whether it is."""
        return False

    def compute(self, use: DType, known: dict[tuple[int, DType], Tensor] | None = None) -> Tensor:
        """The value, for a reader of the dtype `use`.

        `known` has the parts computed so far, by `id`, since one may be used many times.
        """
        known = {} if known is None else known
        # A power soon leaves int64, where Python's own ints go on.
        is_power = self.symbol is operator.pow and self.precision.is_integer
        precision = DType.float64 if use.is_float and is_power else self.precision
        if (id(self), precision) not in known:
            left, right = (
                side.compute(precision, known) if isinstance(side, WeakExpression) else side
                for side in (self.left, self.right)
            )
            function = function_named(_OPERATORS[self.symbol])
            known[id(self), precision] = function(
                convert(left, precision), convert(right, precision)
            )
        return known[id(self), precision]


def weak_apply(symbol: Callable[..., Any], left: object, right: object) -> Any:
    """A Python operator on a dim that acts as a scalar. Without a tensor, the result is weak."""
    if not all(is_weak(side) or is_array(side) for side in (left, right)):
        return NotImplemented
    first, second = as_operand(left), as_operand(right)
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return function_named(_OPERATORS[symbol])(first, second)
    dtype = _DEFAULTS[max(kind_rank(dtype_of(first)), kind_rank(dtype_of(second)))]
    if symbol in _BITWISE:
        return WeakExpression(symbol, first, second, dtype)
    gives_float = (
        symbol is operator.truediv
        or dtype.is_float
        or (symbol is operator.pow and isinstance(second, int) and second < 0)
    )
    if not gives_float:
        return WeakExpression(symbol, first, second, DType.int64)
    own = [typed for side in (first, second) if (typed := numpy_dtype_of(side))]
    if not own:
        return WeakExpression(symbol, first, second, DType.float64)
    dtype = reduce(promote, [typed if typed.is_float else DType.float64 for typed in own])
    numpy_dtype = None if symbol in _COMPARISONS else dtype
    return WeakExpression(symbol, first, second, dtype, numpy_dtype=numpy_dtype)


def is_weak(value: object) -> bool:
    """Whether `value` is a scalar that follows the tensors beside it."""
    return isinstance(value, int | float | np.generic | Dim | Condition | WeakExpression)


def as_operand(value: object, beside: DType | None = None) -> Operand:
    """`value` as a tensor, or as a weak scalar if it is one.

    A list's floats become float32, except `beside` float64.
    """
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.generic):
        return _as_python_number(value)
    if isinstance(value, int | float | Dim | Condition | WeakExpression):
        return value
    if is_array(value):
        return as_tensor(value)
    if isinstance(value, list | tuple | range):
        return tensor_of_numbers(value, beside if beside is DType.float64 else None)
    raise InvalidTypeError(f"a tensor, an array or a number is needed, not {value!r:.80}")


def as_operands(*values: object) -> list[Operand]:
    """`as_operand` for values that meet."""
    operands = [as_operand(value) for value in values]
    if any(isinstance(x, list | tuple) for x in values) and result_dtype(operands) is DType.float64:
        return [as_operand(value, DType.float64) for value in values]
    return operands


def _as_python_number(scalar: np.generic) -> bool | int | float:
    dtype, value = as_dtype(scalar.dtype), scalar.item()
    if dtype.is_bool:
        return bool(value)
    number = _NumPyFloat(value) if dtype.is_float else _NumPyInt(value)
    number.numpy_dtype = dtype
    return number


def numpy_dtype_of(operand: Operand) -> DType | None:
    is_typed = isinstance(operand, _NumPyInt | _NumPyFloat | WeakExpression)
    return operand.numpy_dtype if is_typed else None  # type: ignore[union-attr]


def dtype_of(operand: Operand) -> DType:
    """The dtype of a tensor, or that of a weak scalar with no tensor to follow."""
    if isinstance(operand, Tensor):
        return operand.dtype
    if (own := numpy_dtype_of(operand)) is not None:
        return own
    if isinstance(operand, WeakExpression):
        is_bool = operand.symbol in _COMPARISONS
        return DType.bool if is_bool else _DEFAULTS[kind_rank(operand.precision)]
    if isinstance(operand, bool | Condition):
        return DType.bool
    return DType.float32 if isinstance(operand, float) else DType.int64


def kind_rank(dtype: DType) -> int:
    """Orders the kinds: bools, then integers, then floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def result_dtype(operands: Iterable[Operand | DType]) -> DType:
    """The dtype in which `operands` meet."""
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
    return dtype if rank <= kind_rank(dtype) else _DEFAULTS[rank]


def floating(dtype: DType) -> DType:
    """The dtype of a float that is computed from `dtype`."""
    return dtype if dtype.is_float else DType.float32


def fits(operand: Operand, dtype: DType) -> bool:
    """Whether a weak integer certainly lies in the range of `dtype`. Anything else does."""
    if isinstance(operand, Tensor) or not dtype.is_integer or not dtype_of(operand).is_integer:
        return True
    if isinstance(operand, int):
        return dtype.lowest <= operand <= dtype.highest
    if isinstance(operand, WeakExpression) and operand.assume_within(dtype.lowest, dtype.highest):
        return True
    low, high = dims.bounds(operand) if isinstance(operand, Dim) else (-np.inf, np.inf)
    widest = DType.int64
    return dtype.lowest <= max(low, widest.lowest) and min(high, widest.highest) <= dtype.highest


def convert(operand: Operand, dtype: DType, device: DeviceRef | None = None) -> Tensor:
    """`operand` as a tensor of `dtype`. A tensor that has that dtype is returned itself."""
    if isinstance(operand, Tensor):
        if operand.dtype is dtype:
            return operand
        exact = unrounded(operand) if dtype is DType.float64 else None
        return emit(Cast(dtype), operand) if exact is None else unchanged(exact)
    if isinstance(operand, int | float):
        require_fit(operand, dtype)
        return constant(operand, dtype, device)
    if isinstance(operand, WeakExpression):
        return _checked_value(operand, dtype)
    if isinstance(operand, Dim):
        if dtype.is_float and may_wrap(operand):
            return convert(size_as_float64(operand), dtype)
        require_fit(operand, dtype)
    require_int64(operand if isinstance(operand, Dim) else operand.margin)
    return convert(size_as_tensor(operand), dtype)


def _misfit(scalar: Weak, dtype: DType) -> str:
    return f"{scalar} does not fit in {dtype}; convert the tensor with astype() first"


def require_fit(number: float | Dim, dtype: DType, reason: str | None = None) -> None:
    """Refuses an int that an integer `dtype` cannot hold. For a dim, each call does."""
    if fits(number, dtype):
        return
    reason = reason or _misfit(number, dtype)
    if not isinstance(number, Dim):
        raise InvalidValueError(reason)
    rules, value = Rules(), resolve_size(number)
    rules.at_least(value, int(dtype.lowest), reason)
    if dtype.bits < 64:
        rules.at_least(int(dtype.highest), value, reason)
    for check in rules.checks:
        emit_all(CheckSizes.of(check))


def _checked_value(expression: WeakExpression, dtype: DType) -> Tensor:
    """`expression` in `dtype`. If that is an integer which cannot hold it, the call fails."""
    value = expression.compute(dtype)
    is_open = dtype.is_integer and not expression.assume_within(dtype.lowest, dtype.highest)
    is_too_wide = dtype is not DType.int64 or expression.symbol is operator.pow
    if not is_open or not is_too_wide or value.dtype.is_bool:
        return convert(value, dtype)

    def refuse() -> Tensor:
        emit_all(CheckSizes.of(Check(0, "==", 1, _misfit(expression, dtype))))
        return constant(0, dtype)

    size = expression.compute(DType.float64)
    is_inside = (size > dtype.lowest - 1) & (size < dtype.highest + 1)
    result: Tensor = cond(is_inside, lambda: convert(value, dtype), refuse)
    return result


def to_tensor(value: object) -> Tensor:
    """`value` as a tensor of its own dtype."""
    if isinstance(value, Tensor):
        return value
    operand = as_operand(value)
    return convert(operand, dtype_of(operand))


def promoted(*values: object) -> list[Tensor]:
    """`values` as tensors of the dtype in which they meet."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) == len(values) and len({tensor.dtype for tensor in tensors}) == 1:
        return tensors
    operands = as_operands(*values)
    dtype = result_dtype(operands)
    return [convert(operand, dtype) for operand in operands]


def promoted_floats(*values: object) -> list[Tensor]:
    """`values` as tensors of the float dtype in which they meet."""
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


def unchanged(x: Tensor) -> Tensor:
    """The result of a function that has nothing to do: what `x` holds now, whatever comes later."""
    return x._present_value()

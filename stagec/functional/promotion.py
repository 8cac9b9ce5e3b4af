"""How tensors, arrays and weak scalars meet in one dtype.

Numbers, dims and comparisons of dims are *weak*: they take the dtype of the tensors beside them
where they are of its kind.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError
from stagec.frontend.operators import function_named
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.trace import as_tensor, constant, emit, size_as_tensor
from stagec.ir import dims
from stagec.ir.dims import Condition, Dim
from stagec.ir.dtypes import Array, DType, as_dtype, promote
from stagec.ir.ops import BufferLoad, Cast
from stagec.ir.types import DeviceRef
from stagec.runtime.arrays import is_array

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
    __hash__ = object.__hash__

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

    def compute(self, known: dict[int, Tensor] | None = None) -> Tensor:
        """`known` has the parts computed so far, by `id`, since one may be used many times."""
        known = {} if known is None else known
        if id(self) not in known:
            left, right = (
                side.compute(known) if isinstance(side, WeakExpression) else side
                for side in (self.left, self.right)
            )
            function = function_named(_OPERATORS[self.symbol])
            known[id(self)] = function(
                convert(left, self.precision), convert(right, self.precision)
            )
        return known[id(self)]


def weak_apply(symbol: Callable[..., Any], left: object, right: object) -> Any:
    """A Python operator on a dim that acts as a scalar. Without a tensor, the result is weak."""
    if not all(is_weak(side) or is_array(side) for side in (left, right)):
        return NotImplemented
    first, second = as_operand(left), as_operand(right)
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return function_named(_OPERATORS[symbol])(first, second)
    if symbol in _BITWISE:
        return WeakExpression(symbol, first, second, result_dtype([first, second]))
    gives_float = (
        symbol is operator.truediv
        or result_dtype([first, second]).is_float
        or (symbol is operator.pow and isinstance(second, int) and second < 0)
    )
    return WeakExpression(symbol, first, second, DType.float64 if gives_float else DType.int64)


def is_weak(value: object) -> bool:
    """Whether `value` is a scalar that follows the tensors beside it."""
    return isinstance(value, int | float | np.generic | Dim | Condition | WeakExpression)


def as_operand(value: object) -> Operand:
    """`value` as a tensor, or as a weak scalar if it is one."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.generic):
        number: Any = value.item()
        return float(number) if as_dtype(value.dtype).is_float else number
    if isinstance(value, int | float | Dim | Condition | WeakExpression):
        return value
    if isinstance(value, list | tuple | range) or is_array(value):
        return as_tensor(value)
    raise InvalidTypeError(f"a tensor, an array or a number is needed, not {value!r:.80}")


def dtype_of(operand: Operand) -> DType:
    """The dtype of a tensor, or that of a weak scalar with no tensor to follow."""
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, WeakExpression):
        if operand.symbol in _COMPARISONS or operand.precision.is_bool:
            return DType.bool
        return DType.float32 if operand.precision.is_float else DType.int64
    if isinstance(operand, bool | Condition):
        return DType.bool
    return DType.float32 if isinstance(operand, float) else DType.int64


def kind_rank(dtype: DType) -> int:
    """Orders the kinds: bools, then integers, then floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def result_dtype(operands: Iterable[Operand | DType]) -> DType:
    """The dtype in which `operands` meet."""
    strong, weak = [DType.bool], [DType.bool]
    for operand in operands:
        if isinstance(operand, DType):
            strong.append(operand)
        else:
            (strong if isinstance(operand, Tensor) else weak).append(dtype_of(operand))
    # Floats go first, so that the order of integers that have no common dtype does not matter.
    dtype = reduce(promote, sorted(strong, key=kind_rank, reverse=True))
    return max(dtype, *weak, key=kind_rank)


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
    if isinstance(operand, int | float):
        if not fits(operand, dtype):
            raise InvalidValueError(
                f"{operand} does not fit in {dtype}; convert the tensor with astype() first"
            )
        return constant(operand, dtype, device)
    if isinstance(operand, WeakExpression):
        if dtype.is_integer:
            operand.assume_within(dtype.lowest, dtype.highest)
        operand = operand.compute()
    elif not isinstance(operand, Tensor):
        operand = size_as_tensor(operand)
    return operand if operand.dtype is dtype else emit(Cast(dtype), operand)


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
    operands = [as_operand(value) for value in values]
    dtype = result_dtype(operands)
    return [convert(operand, dtype) for operand in operands]


def promoted_floats(*values: object) -> list[Tensor]:
    """`values` as tensors of the float dtype in which they meet."""
    operands = [as_operand(value) for value in values]
    dtype = result_dtype([*operands, 0.0])
    return [convert(operand, dtype) for operand in operands]


def assignable(value: object, dtype: DType) -> Tensor:
    """`value`, converted to be written into a tensor of `dtype`. It may round, not truncate."""
    operand = as_operand(value)
    if isinstance(operand, float) and operand.is_integer() and not dtype.is_float:
        operand = int(operand)
    is_truth_value = isinstance(operand, int) and operand in (0, 1)
    if kind_rank(dtype_of(operand)) > kind_rank(dtype) and not is_truth_value:
        given = operand.type if isinstance(operand, Tensor) else operand
        raise InvalidTypeError(f"{given} cannot be written into {dtype}; convert it with astype()")
    return convert(operand, dtype)


def unchanged(x: Tensor) -> Tensor:
    """The result of a function that has nothing to do: what `x` holds now, whatever comes later."""
    if x._traced_value is None:
        return x._present_value()
    return emit(BufferLoad(), x) if x.is_buffer else x

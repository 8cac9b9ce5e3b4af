"""The operands of F: tensors and weak scalars.

Numbers, dims, comparisons of dims and arithmetic on dims are *weak*. They have no dtype of their
own, and take that of the tensors beside them if it is of their kind or a higher one. A NumPy
scalar is weak too, but keeps its dtype where no tensor is beside it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from stagec.errors import CaptureError, InvalidTypeError
from stagec.frontend.literals import innermost_entries
from stagec.frontend.tensor import Tensor, function_named
from stagec.frontend.tracing.emit import as_tensor, tensor_of_numbers
from stagec.ir import dims
from stagec.ir.dims import Condition, Dim
from stagec.ir.dtypes import Array, DType, as_dtype, promote
from stagec.runtime.arrays.host import is_array

Weak: TypeAlias = "bool | int | float | Dim | Condition | WeakExpression"
Operand: TypeAlias = "Tensor | Weak"
#: Whatever F accepts in place of a tensor.
TensorLike: TypeAlias = "Operand | Array | np.generic | Sequence[Any]"

#: The function of F behind each operator.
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
DEFAULT_DTYPES = (DType.bool, DType.int64, DType.float32)


class _NumPyInt(int):
    """A NumPy integer as a Python one that remembers its dtype."""

    numpy_dtype: DType


class _NumPyFloat(float):
    """A NumPy float as a Python one that remembers its dtype."""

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
        """Applies one of the operators. A subclass can take note of it."""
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
        """Asks that each call check these bounds before it runs, and says whether it will."""
        return False


def weak_apply(symbol: Callable[..., Any], left: object, right: object) -> Any:
    """A Python operator on a dim that acts as a scalar. Without a tensor, the result is weak."""
    if not all(is_weak(side) or is_array(side) for side in (left, right)):
        return NotImplemented
    first, second = as_operand(left), as_operand(right)
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return function_named(_OPERATORS[symbol])(first, second)
    dtype = DEFAULT_DTYPES[max(kind_rank(dtype_of(first)), kind_rank(dtype_of(second)))]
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


# `Dim` lies below the front end, so it is told here how to compute `n / 2` or `n * tensor`.
Dim._as_scalar = staticmethod(weak_apply)


def is_symbolic_number(value: object) -> bool:
    """Whether `value` is a dim, a comparison of dims, or arithmetic such as `dim ** -0.5`."""
    return isinstance(value, Dim | Condition | WeakExpression)


def is_symbolic(data: object) -> bool:
    """Whether nested data or a subscript holds something that only the call can give a value."""
    if isinstance(data, slice):
        return is_symbolic((data.start, data.stop, data.step))
    if isinstance(data, tuple | list):
        return any(map(is_symbolic, innermost_entries(data)))
    return not data._is_concrete if isinstance(data, Tensor) else is_symbolic_number(data)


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


def _as_python_number(scalar: np.generic) -> bool | int | float:
    dtype, value = as_dtype(scalar.dtype), scalar.item()
    if dtype.is_bool:
        return bool(value)
    number = _NumPyFloat(value) if dtype.is_float else _NumPyInt(value)
    number.numpy_dtype = dtype
    return number


def numpy_dtype_of(operand: Operand) -> DType | None:
    """The dtype of the NumPy scalar that a weak scalar stands for, if it stands for one."""
    if isinstance(operand, _NumPyInt | _NumPyFloat | WeakExpression):
        return operand.numpy_dtype
    return None


def dtype_of(operand: Operand) -> DType:
    """The dtype of a tensor, or that of a weak scalar with no tensor to follow."""
    if isinstance(operand, Tensor):
        return operand.dtype
    if (own := numpy_dtype_of(operand)) is not None:
        return own
    if isinstance(operand, WeakExpression):
        is_bool = operand.symbol in _COMPARISONS
        return DType.bool if is_bool else DEFAULT_DTYPES[kind_rank(operand.precision)]
    if isinstance(operand, bool | Condition):
        return DType.bool
    return DType.float32 if isinstance(operand, float) else DType.int64


def kind_rank(dtype: DType) -> int:
    """Orders the kinds: bools, then integers, then floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)

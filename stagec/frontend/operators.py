"""Python's operators on tensors, and on dims that act as scalars. Each one is a function of F."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import stagec
from stagec.ir.dims import Condition, Dim

if TYPE_CHECKING:
    import stagec.frontend.functions.buffers
    from stagec.frontend.tensor import Tensor


@cache
def function_named(name: str) -> Callable[..., Tensor]:
    """A function of F. It is looked up on use, since F is built on `Tensor`."""
    function: Callable[..., Tensor] = getattr(stagec.functional, name)
    return function


def _unary(name: str) -> Callable[[Any], Tensor]:
    return lambda self: function_named(name)(self)


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: function_named(name)(self, other)


def _reflected(name: str) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: function_named(name)(other, self)


def _augmented(name: str) -> Callable[[Any, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        return stagec.functional._buffers.update(self, function_named(name)(self, other))

    return apply


def _equality(name: str) -> Callable[[Any, Any], Any]:
    """Leaves `x == None` and the like to Python, so that `x in (None, "all")` works."""

    def apply(self: Tensor, other: Any) -> Any:
        if other is None or other is ... or isinstance(other, str):
            return NotImplemented
        return function_named(name)(self, other)

    return apply


def _arithmetic(name: str) -> tuple[Callable[[Any, Any], Tensor], ...]:
    return _binary(name), _reflected(name), _augmented(name)


class Operators:
    """The operators of `Tensor`."""

    __slots__ = ()

    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __abs__ = _unary("abs")
    __invert__ = _unary("bitwise_invert")

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")

    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __eq__ = _equality("equal")
    __ne__ = _equality("not_equal")
    __hash__ = object.__hash__

    def __contains__(self, value: Any) -> bool:
        return bool(function_named("any")(function_named("equal")(self, value)))


def is_symbolic_number(value: object) -> bool:
    """Whether `value` is a dim, a comparison of dims, or arithmetic such as `dim ** -0.5`."""
    if value is None or isinstance(value, int | float | str):
        return False
    return isinstance(value, Dim | Condition | stagec.functional._promotion.WeakExpression)


def _dim_as_scalar(operator: Callable[[Any, Any], Any], left: object, right: object) -> Any:
    return stagec.functional._promotion.weak_apply(operator, left, right)


Dim._as_scalar = staticmethod(_dim_as_scalar)

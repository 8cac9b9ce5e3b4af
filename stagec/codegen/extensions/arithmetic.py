"""The arithmetic that elemental rules and whole kernels have in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from stagec.codegen import conversions, elementwise
from stagec.codegen.values import Operand, Val
from stagec.errors import InvalidTypeError
from stagec.ir.dtypes import DTypeLike, as_dtype
from stagec.ir.ops import FUNCTIONS

if TYPE_CHECKING:
    from stagec.codegen.builder import Builder


class MathBuilder:
    """Computes with `Val`s, of which a 16-bit float is held as a float32.

    Each elementwise op of the `stage` dialect is a method: `b.exp(x)`, `b.where(x < 0, 0, x)`.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def constant(self, number: float, dtype: DTypeLike) -> Val:
        """`number` as a scalar. Operators and functions also take Python numbers as they are."""
        return self._builder.constant(number, as_dtype(dtype).widened)

    def cast(self, x: Val, dtype: DTypeLike) -> Val:
        """`x` converted as by `F.astype`."""
        return conversions.convert(x, x.dtype, as_dtype(dtype))

    def fma(self, a: Operand, b: Operand, c: Operand) -> Val:
        """`a * b + c`, rounded once where the target has the instruction."""
        return self._builder.fma(a, b, c)

    def __getattr__(self, name: str) -> Callable[..., Val]:
        if name not in FUNCTIONS:
            raise AttributeError(f"{type(self).__name__} has no function {name!r}")
        return partial(self._apply, name)

    def _apply(self, name: str, *operands: Operand) -> Val:
        facts = FUNCTIONS[name]
        if len(operands) != facts.arity:
            raise InvalidTypeError(f"{name} takes {facts.arity} operands, not {len(operands)}")
        conditions = [self._condition(operands[0])] if name == "where" else []
        values = self._builder.unify(*operands[len(conditions) :])
        if values[0].dtype not in facts.dtypes:
            raise InvalidTypeError(f"{name} is not defined for {values[0].dtype}")
        return elementwise.apply(name, *conditions, *values)

    def _condition(self, value: object) -> Val:
        if isinstance(value, bool):
            return self.constant(value, "bool")
        if not (isinstance(value, Val) and value.dtype.is_bool):
            raise InvalidTypeError(f"a condition is a bool value, not {describe(value)}")
        return value


def describe(value: object) -> str:
    """What an error says about something that should be a value of a kernel."""
    if not isinstance(value, Val):
        return f"a {type(value).__name__}"
    return f"{value.dtype}" if value.lanes == 1 else f"{value.lanes} lanes of {value.dtype}"

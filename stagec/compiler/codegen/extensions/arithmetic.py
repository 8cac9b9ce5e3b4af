"""The arithmetic that elemental rules and whole kernels have in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from stagec.compiler.codegen.extensions.values import Operand, Val, as_own, compute, unify
from stagec.compiler.codegen.numerics import conversions
from stagec.ir.dtypes import DTypeLike, as_dtype
from stagec.ir.ops import FUNCTIONS

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.core import Builder


class MathBuilder:
    """Computes with `Val`s, of which a 16-bit float is held as a float32.

    Each elementwise op of the `stage` dialect is a method: `b.exp(x)`, `b.where(x < 0, 0, x)`.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def constant(self, number: float, dtype: DTypeLike) -> Val:
        """`number` as a scalar. Operators and functions also take Python numbers as they are."""
        return Val(as_own(self._builder, number, as_dtype(dtype)))

    def cast(self, x: Operand, dtype: DTypeLike) -> Val:
        """`x` converted as by `F.astype`."""
        (value,) = unify(self._builder, x)
        return Val(conversions.convert(value, value.dtype, as_dtype(dtype)))

    def fma(self, a: Operand, b: Operand, c: Operand) -> Val:
        """`a * b + c`, rounded once where the target has the instruction."""
        return Val(self._builder.fma(*unify(self._builder, a, b, c)))

    def __getattr__(self, name: str) -> Callable[..., Val]:
        if name not in FUNCTIONS:
            raise AttributeError(f"{type(self).__name__} has no function {name!r}")
        return partial(compute, self._builder, name)

"""The Python numbers that a jitted function is called with.

While the function is traced, each is a `Scalar`, which the program takes as an operand. At each
call, `NumberGuards` check that the program computes with the new numbers as Python would.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagec.frontend.operands import WeakExpression, weak_apply
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims.comparing import compares_values
from stagec.ir.dtypes import DType, as_dtype

_FLOATS = {float, *(dtype.dtype.type for dtype in DType if dtype.is_float)}
_INTEGERS = {int, *(dtype.dtype.type for dtype in DType if dtype.is_integer)}


class NumberGuards:
    """Tells whether a program computes with a call's numbers as Python would.

    It does not if Python would raise, or if an int does not fit where it goes. To tell, this does
    the arithmetic of the trace again. Each number in that has a *slot*. The slot of an argument is
    its position among the inputs, and all other slots are negative.
    """

    def __init__(self, specialized: set[int]) -> None:
        #: The positions of the arguments whose values the trace has used so far.
        self.specialized = specialized
        #: By slot, the constants and the results of the trace.
        self._values: dict[int, Any] = {}
        #: Each operator, with the slots of its operands and of its result.
        self._steps: list[tuple[Callable[..., Any], int, int, int]] = []
        self._ranges: set[tuple[int, float, float]] = set()

    def add_value(self, value: Any) -> int:
        slot = -1 - len(self._values)
        self._values[slot] = value
        return slot

    def add_step(self, symbol: Callable[..., Any], left: int, right: int, result: Any) -> int:
        slot = self.add_value(result)
        self._steps.append((symbol, left, right, slot))
        if type(result) is int:
            self.add_range(slot, DType.int64.lowest, DType.int64.highest)
        return slot

    def add_range(self, slot: int, low: float, high: float) -> None:
        self._ranges.add((slot, low, high))

    @property
    def always_hold(self) -> bool:
        return not self._steps and not self._ranges

    def hold_for(self, numbers: dict[int, Any]) -> bool:
        """`numbers` are those of a call, by their positions among its inputs."""
        if not self._steps and not self._ranges:
            return True
        values = self._values | numbers
        if self._steps and not self._take_steps(values):
            return False
        return all(low <= values[slot] <= high for slot, low, high in self._ranges)

    @np.errstate(over="raise")  # A narrow NumPy integer wraps around where the program does not.
    def _take_steps(self, values: dict[int, Any]) -> bool:
        """Computes the results anew, and says whether they have the types of those in the trace."""
        for symbol, left, right, slot in self._steps:
            try:
                result = symbol(values[left], values[right])
            except ArithmeticError:
                return False
            if type(result) is not type(values[slot]):  # A negative float has a complex root.
                return False
            values[slot] = result
        return True


def operand_dtype(value: Any) -> DType | None:
    """The dtype in which a number goes to the program. None for a bool, and for anything else."""
    if type(value) in _FLOATS:
        return DType.float64
    is_integer = type(value) in _INTEGERS and -(2**63) <= value < 2**63
    return DType.int64 if is_integer else None


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: function(self.specialize(), *args, **options)


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(WeakExpression):
    """A number that each call passes to the program, while the function only computes with it.

    Where Python needs its value, as for a size or a branch, it gets that of the present call. The
    program is then *specialized* on the arguments that it came from, which join the signature.
    """

    value: Any
    #: The arguments that it is computed from, as positions among the call's inputs.
    sources: frozenset[int]
    #: The guards of the trace, which all its scalars share, and the slot of this one in them.
    guards: NumberGuards
    slot: int

    def __post_init__(self) -> None:
        if isinstance(self.value, np.generic):
            object.__setattr__(self, "numpy_dtype", as_dtype(self.value.dtype))

    @staticmethod
    def of_argument(parameter: Tensor, value: Any, position: int, guards: NumberGuards) -> Scalar:
        expression = operator.mul, parameter, 1, parameter.dtype  # That is, `parameter * 1`.
        return Scalar(*expression, value, frozenset([position]), guards, position)

    def assume_within(self, low: float, high: float) -> bool:
        self.guards.add_range(self.slot, low, high)
        return True

    def specialize(self) -> Any:
        """The value in the present call."""
        self.guards.specialized.update(self.sources)
        return self.value

    @staticmethod
    @dims.by_form
    def apply(symbol: Callable[..., Any], left: Any, right: Any) -> Any:
        """A Python operator, whose result is a `Scalar` again if it involves only numbers."""
        result = weak_apply(symbol, left, right)
        if not all(isinstance(side, Scalar | int | float | np.generic) for side in (left, right)):
            return result
        if symbol is operator.pow and result.precision.is_integer and isinstance(right, Scalar):
            return left ** right.specialize()  # The sign of the exponent decides the type.
        scalars = [side for side in (left, right) if isinstance(side, Scalar)]
        sources = frozenset[int]().union(*(scalar.sources for scalar in scalars))
        guards = scalars[0].guards
        try:
            value = symbol(*(x.value if isinstance(x, Scalar) else x for x in (left, right)))
        except ArithmeticError:  # If the function catches it, its trace is for these values alone.
            guards.specialized.update(sources)
            raise
        left_slot, right_slot = (
            x.slot if isinstance(x, Scalar) else guards.add_value(x) for x in (left, right)
        )
        slot = guards.add_step(symbol, left_slot, right_slot, value)
        expression = symbol, result.left, result.right, result.precision
        return Scalar(*expression, value, sources, guards, slot)

    __bool__, __int__, __float__, __index__ = map(_on_value, (bool, int, float, operator.index))
    __hash__, __abs__, __round__ = _on_value(hash), _on_value(abs), _on_value(round)
    __str__, __repr__, __format__ = _on_value(str), _on_value(repr), _on_value(format)
    __array__, __invert__ = _on_value(np.asarray), _on_value(operator.invert)

    __lshift__, __rshift__ = _on_value(operator.lshift), _on_value(operator.rshift)
    __divmod__ = _on_value(divmod)

    def __getattr__(self, name: str) -> Any:
        """A user's `n.bit_length()`, and the like."""
        if name.startswith("_") or not compares_values() or not hasattr(self.value, name):
            raise AttributeError(f"a {type(self.value).__name__} has no attribute {name!r}")
        return getattr(self.specialize(), name)

    def __deepcopy__(self, memo: object) -> Scalar:
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes a user's `isinstance(n, int)` true, while stagec's own sees a traced number."""
        return type(self.value) if compares_values() else Scalar

"""What a traced program takes for granted about the numbers of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stagec.ir.dtypes import DType


class _Step(NamedTuple):
    """A Python operator on the values in two slots, and the type that it gave in the trace."""

    symbol: Callable[..., Any]
    left: int
    right: int
    kind: type


class Assumptions:
    """Tells whether a program computes with a call's numbers as Python would.

    It does not if Python would raise, or if an int does not fit where it goes. To tell, the
    arithmetic of the trace is done again. Each number in it has a *slot*.
    """

    def __init__(self) -> None:
        #: By slot: the numbers written in the code, the positions of arguments, and the results.
        self._values: list[Any] = []
        self._arguments: dict[int, int] = {}
        self._steps: dict[int, _Step] = {}
        self._ranges: set[tuple[int, float, float]] = set()

    def add_constant(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def add_argument(self, position: int) -> int:
        slot = self.add_constant(None)
        self._arguments[slot] = position
        return slot

    def add_step(self, symbol: Callable[..., Any], left: int, right: int, result: Any) -> int:
        slot = self.add_constant(None)
        self._steps[slot] = _Step(symbol, left, right, type(result))
        if type(result) is int:
            self.add_range(slot, DType.int64.lowest, DType.int64.highest)
        return slot

    def add_range(self, slot: int, low: float, high: float) -> None:
        self._ranges.add((slot, low, high))

    def hold_for(self, numbers: Mapping[int, Any]) -> bool:
        """`numbers` are those of a call, by their positions among its leaves."""
        if not self._steps and not self._ranges:
            return True
        values = self._values.copy()
        for slot, position in self._arguments.items():
            values[slot] = numbers[position]
        try:
            if self._steps and not self._take_steps(values):
                return False
        except ArithmeticError:
            return False
        return all(low <= values[slot] <= high for slot, low, high in self._ranges)

    @np.errstate(over="raise")  # A narrow NumPy integer wraps around where the program does not.
    def _take_steps(self, values: list[Any]) -> bool:
        """Fills in the results, and says whether they have the types that they had in the trace."""
        for slot, (symbol, left, right, kind) in self._steps.items():
            values[slot] = symbol(values[left], values[right])
            if type(values[slot]) is not kind:  # A negative float has a complex root.
                return False
        return True

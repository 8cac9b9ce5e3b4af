"""Lets a converter use a definition that the IR has written in terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stagec.frontend.tracing.emit import emit
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term


def traced_by_terms(function: Callable[..., Term], *operands: Any) -> Any:
    """The tensor that `function` makes of these tensors, which stand in for its values."""

    def add(op: Op, inputs: Sequence[Any]) -> Any:
        return emit(op, *inputs)

    return function(*(Term(add, x) for x in operands)).value

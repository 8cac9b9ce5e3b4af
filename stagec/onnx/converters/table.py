"""The table in which a module lists its converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

#: `converter(node, *inputs)` gives a tensor, or a tuple with an entry for each output.
Converter: TypeAlias = Callable[..., Any]

C = TypeVar("C", bound=Converter)


class Table:
    """`@table("Relu")` lists a converter. `since` is an opset before 11 for which it holds too."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[Converter, int]] = {}

    def __call__(self, *op_types: str, since: int = 0) -> Callable[[C], C]:
        def add(converter: C) -> C:
            self.entries.update(dict.fromkeys(op_types, (converter, since)))
            return converter

        return add


def filled_up(inputs: Sequence[Any], count: int) -> list[Any]:
    """`inputs` with None for the optional ones that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]

"""The table in which a module lists its converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from stagec.errors import UnsupportedError
from stagec.ir.dims import Size

_MOST_PARTS = 10_000

#: `converter(node, *inputs)` gives a tensor, or a tuple with an entry for each output.
Converter: TypeAlias = Callable[..., Any]

C = TypeVar("C", bound=Converter)


class Table:
    """`@table("Relu")` lists a converter. `since` is an opset before 7 for which it holds too."""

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


def part_count(count: Size, role: str) -> int:
    """A number of things that each become nodes of their own."""
    if not isinstance(count, int):
        raise UnsupportedError(f"the number of its {role} is dynamic; fix it with dims=")
    if count > _MOST_PARTS:
        raise UnsupportedError(f"it has {count} {role}, and at most {_MOST_PARTS} are supported")
    return count

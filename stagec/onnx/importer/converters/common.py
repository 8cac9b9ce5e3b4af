"""The table in which a module lists its converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Shape, Size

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


def _stretches(size: Size) -> bool:
    """A size such as that of `x[-1:]` is 1 unless it is 0."""
    return size == 1 or (not isinstance(size, int) and dims.bounds(size)[1] <= 1)


def common_shape(*shapes: Shape) -> Shape:
    """A size is a fixed one if any is, or else as the shape with the most long axes spells it."""
    rank = max(map(len, shapes))
    ranked = sorted(shapes, key=lambda shape: -sum(not _stretches(size) for size in shape))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in ranked], strict=True)
    return tuple(
        min(sizes, key=lambda n: (n == 1, _stretches(n), not isinstance(n, int)))
        for sizes in columns
    )


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """`x` with its dynamic sizes as `shape` spells them. A run checks that they are the same."""
    own = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    sizes = [n if isinstance(n, int) or n == m else 1 if _stretches(n) else m for n, m in own]
    return views.stretched(x, sizes)


def aligned(*tensors: Tensor) -> list[Tensor]:
    """The operands of an elementwise op."""
    shape = common_shape(*(x.shape for x in tensors))
    return [fitted(x, shape) for x in tensors]

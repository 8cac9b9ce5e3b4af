"""What converters share: the table that lists them, broadcasting, and reading inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.onnx.importer.node import OnnxNode

_MOST_PARTS = 10_000

#: `converter(node, *inputs)` gives a tensor, or a tuple with an entry for each output.
Converter: TypeAlias = Callable[..., Any]

C = TypeVar("C", bound=Converter)


class ConverterTable:
    """The converters of one file. Calling the table gives a decorator that lists a converter.

    `since` is an opset before 7 from which on the converter is right too.
    """

    def __init__(self) -> None:
        self.entries: dict[str, tuple[Converter, int]] = {}

    def __call__(self, *op_types: str, since: int = 0) -> Callable[[C], C]:
        def add(converter: C) -> C:
            self.entries.update(dict.fromkeys(op_types, (converter, since)))
            return converter

        return add


def padded_with_none(inputs: Sequence[Any], count: int) -> list[Any]:
    """`inputs` with None for the optional ones that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def part_count(count: Size, role: str) -> int:
    """Checks the number of things that each become nodes of their own."""
    if not isinstance(count, int):
        raise UnsupportedError(f"the number of its {role} is dynamic; fix it with dims=")
    if count > _MOST_PARTS:
        raise UnsupportedError(f"it has {count} {role}, and at most {_MOST_PARTS} are supported")
    return count


def _acts_as_one(size: Size) -> bool:
    """A size such as that of `x[-1:]` is 1 unless it is 0."""
    return size == 1 or (not isinstance(size, int) and dims.bounds(size)[1] <= 1)


def common_shape(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to, though they may write one size in several ways.

    A fixed size is preferred, and then that of the shape with the most axes longer than 1.
    """

    def preference(size: Size) -> tuple[bool, ...]:
        return size == 1, _acts_as_one(size), not isinstance(size, int)

    rank = max(map(len, shapes))
    longest_first = sorted(shapes, key=lambda shape: sum(map(_acts_as_one, shape)) - len(shape))
    padded = [(1,) * (rank - len(shape)) + shape for shape in longest_first]
    return tuple(min(sizes, key=preference) for sizes in zip(*padded, strict=True))


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """`x` with its dynamic sizes as `shape` writes them. A run checks that they are the same."""
    sizes: list[Size] = []
    for own, wanted in zip(x.shape, shape[len(shape) - x.ndim :], strict=True):
        if isinstance(own, int) or own == wanted:
            sizes.append(own)
        else:
            sizes.append(1 if _acts_as_one(own) else wanted)
    return views.stretched(x, sizes)


def aligned(*tensors: Tensor) -> list[Tensor]:
    """The operands of an elementwise op, each fitted to their common shape."""
    shape = common_shape(*(x.shape for x in tensors))
    return [fitted(x, shape) for x in tensors]


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of `x`."""
    return F.reshape(values, (values.size, *[1] * (x.ndim - 2)))


def axes_of(node: OnnxNode, axes: Tensor | None) -> list[int] | None:
    """The axes that earlier opsets give as an attribute, and later ones as an input."""
    found: list[int] | None = node["axes"] if axes is None else node.numbers(axes, "axes")
    return found

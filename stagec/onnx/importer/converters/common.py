"""What converters share: the decorator that marks them, broadcasting, and reading inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.node import OnnxNode

_MOST_PARTS = 10_000

#: `converter(node, *inputs)` gives a tensor, or a tuple or a list with an entry for each output.
Converter: TypeAlias = Callable[..., Any]

C = TypeVar("C", bound=Converter)


def converts(*op_types: str) -> Callable[[C], C]:
    """Marks a function as the converter of these ops, by which `converters_in` finds it."""

    def mark(converter: C) -> C:
        vars(converter)["op_types"] = op_types
        return converter

    return mark


def converters_in(*modules: ModuleType) -> dict[str, Converter]:
    """The functions of `modules` that `converts` has marked, by the names of their ops."""
    return {
        op_type: function
        for module in modules
        for _, function in inspect.getmembers(module, inspect.isfunction)
        for op_type in getattr(function, "op_types", ())
    }


def padded_with_none(inputs: Sequence[Any], count: int) -> list[Any]:
    """`inputs` with None for the optional ones that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def part_count(count: Size, role: str) -> int:
    """Checks a count that a converter unrolls, with nodes for each part."""
    if not isinstance(count, int):
        raise UnsupportedError(f"the number of its {role} is dynamic; fix it with dims=")
    if count > _MOST_PARTS:
        raise UnsupportedError(f"it has {count} {role}, and at most {_MOST_PARTS} are supported")
    return count


def _acts_as_one(size: Size) -> bool:
    """Whether a size broadcasts. That includes one that can only be 0 or 1, as in `x[-1:]`."""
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


def along_axis(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along an axis of `x`."""
    return F.reshape(values, (values.size, *[1] * (x.ndim - 1 - axis)))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return along_axis(values, 1, x)


def as_float(x: Tensor) -> Tensor:
    """A float as it is, and any other dtype as float64."""
    return x if x.dtype.is_float else convert(x, DType.float64)


def axes_of(node: OnnxNode, axes: Tensor | None) -> list[int] | None:
    """The axes that earlier opsets give as an attribute, and later ones as an input."""
    return node["axes"] if axes is None else node.numbers(axes, "axes")

"""What converters share: the decorator that marks them, broadcasting, and reading inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import read_size
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.cases import current_case, is_one
from stagec.onnx.importer.node import OnnxNode, fixed_size
from stagec.onnx.importer.questions import demand_equal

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


def part_count(node: OnnxNode, size: Size, role: str) -> int:
    """A count that a converter unrolls, with nodes for each part."""
    count = fixed_size(node, size, f"number of {role}")
    if count > _MOST_PARTS:
        raise UnsupportedError(f"it has {count} {role}, and at most {_MOST_PARTS} are supported")
    return count


def _is_at_most_one(size: Size) -> bool:
    """Whether a size is 1, or can only be 0 or 1, as in `x[-1:]`."""
    return size == 1 or (not isinstance(size, int) and dims.bounds(size)[1] <= 1)


def _is_stretched(size: int, other: int) -> bool:
    return size == 1 and other != 1


def _acts_as_one(size: Size, other: Size) -> bool:
    """Whether `size` is 1 in the current case, and so gives way to `other`."""
    if isinstance(size, int) or size == other or other == 1:
        return size == 1
    case = current_case()
    if dims.is_late(size):
        return case.may_assume() and _is_at_most_one(size)
    if _is_at_most_one(size) or dims.is_late(other):
        return case.ask(is_one, size, usual=_is_at_most_one(size))
    return case.ask(_is_stretched, size, other, usual=False)


def _may_stretch(size: Size) -> bool:
    """Whether only the run tells if `size` is 1, and the current case has to serve both ways."""
    return dims.is_late(size) and not current_case().may_assume()


def _broadcast(size: Size, other: Size) -> Size:
    """The size that two broadcast to. If they are equal, it is written as the first."""
    if size == other or _acts_as_one(other, size):
        return size
    if _acts_as_one(size, other):
        return other
    if not _may_stretch(size):
        return size
    if not dims.is_late(other):
        return other
    return read_size(F.where(F.asarray(size) == 1, F.asarray(other), F.asarray(size)))


def common_shape(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to, though they may write one size in several ways.

    A fixed size is preferred, and then that of the shape with the most axes longer than 1.
    """

    def preference(size: Size) -> tuple[bool, ...]:
        return size == 1, _is_at_most_one(size), not isinstance(size, int)

    rank = max(map(len, shapes))
    longest_first = sorted(shapes, key=lambda shape: sum(map(_is_at_most_one, shape)) - len(shape))
    padded = [(1,) * (rank - len(shape)) + shape for shape in longest_first]
    axes = zip(*padded, strict=True)
    return tuple(reduce(_broadcast, sorted(sizes, key=preference)) for sizes in axes)


def demand_broadcast(size: Size, wanted: Size) -> None:
    """Demands that `size` is 1 or `wanted`."""
    misfit = dims.multiply(dims.subtract(size, 1), dims.subtract(size, wanted))
    demand_equal(misfit, 0, f"the sizes {size} and {wanted} do not broadcast")


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """`x` with its dynamic sizes as `shape` writes them, or as 1. A run checks that they are."""
    sizes: list[Size] = []
    for axis, (own, wanted) in enumerate(zip(x.shape, shape[len(shape) - x.ndim :], strict=True)):
        if isinstance(own, int) or own == wanted:
            sizes.append(own)
        elif _acts_as_one(own, wanted):
            sizes.append(1)
        else:
            sizes.append(wanted)
            if _may_stretch(own):
                demand_broadcast(own, wanted)
                x = F.take(x, views.positions(wanted) * (F.asarray(own) != 1), axis=axis)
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

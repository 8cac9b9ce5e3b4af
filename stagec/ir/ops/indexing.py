"""Ops that choose each element by its position or by run-time indices.

A negative run-time index counts from the end. One that is out of range raises `IndexError`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, as_dtype, convert
from stagec.ir.indices import replace_axis
from stagec.ir.op import Batching, Category, Op
from stagec.ir.ops.views import window_slices
from stagec.ir.rules import Rules, check_axes, check_indices, check_lengths, check_rank, same_dtype
from stagec.ir.types import ShapedType, TensorType


class IndexRange(NamedTuple):
    """Demands that `span` elements from each index in an `operand` fit an axis of size `extent`.

    With `is_length`, a negative index is an error, and does not count from the end.
    """

    operand: int
    extent: Size
    span: Size
    is_length: bool = False


class Indexed(Op):
    """An op with run-time indices, which a program checks before it runs the op."""

    category = Category.LAYOUT
    batching = Batching.CUSTOM
    may_fail = True

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        """What each operand that holds indices must satisfy."""
        raise NotImplementedError


def check_starts(
    rules: Rules, window: Shape, axes: Sequence[int], starts: Sequence[TensorType]
) -> None:
    """Demands a run-time start for each of `axes`. A start may vary along the other axes."""
    check_lengths(len(axes), starts=starts)
    check_indices(*starts)
    others = tuple(1 if axis in axes else size for axis, size in enumerate(window))
    for start in starts:
        rules.broadcasts_to(start.shape, others, "a slice's start does not fit its other axes")


def shifted_index(
    whole: Shape, window: Shape, axes: Sequence[int], starts: Sequence[Array]
) -> tuple[Array, ...]:
    """The NumPy index of a window with static sizes that run-time starts move along `axes`."""
    index = list(np.indices(tuple(map(int, window)), sparse=True))
    for axis, start in zip(axes, starts, strict=True):
        extent, span = int(whole[axis]), int(window[axis])
        for entry in start.ravel().tolist():
            from_start = entry + extent if entry < 0 else entry
            if not 0 <= from_start <= extent - span:
                raise OutOfRangeError(
                    f"{span} elements from {entry} do not fit an axis of size {extent}"
                )
        index[axis] = index[axis] + start.astype(np.int64) + np.where(start < 0, extent, 0)
    return tuple(index)


class Pad(Op):
    """`x` with `before[i]` and `after[i]` copies of the scalar `fill` around each axis `i`."""

    mnemonic = "pad"
    category = Category.LAYOUT
    batching = Batching.CUSTOM
    operand_defaults: ClassVar = {1: 0}
    before: Shape
    after: Shape

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(("before", "after"), (0,) * len(shape))

    def infer(self, rules: Rules, x: TensorType, fill: TensorType) -> TensorType:
        check_rank(fill, 0, "the fill value")
        check_lengths(x.rank, before=self.before, after=self.after)
        for width in self.before + self.after:
            rules.at_least(width, 0, "a padding width is negative")
        shape = map(dims.add, x.shape, map(dims.add, self.before, self.after))
        return TensorType(same_dtype(x, fill), shape)

    def evaluate(self, x: Array, fill: Array) -> Array:
        shape = [sum(map(int, axis)) for axis in zip(self.before, x.shape, self.after, strict=True)]
        result = np.full(shape, fill, x.dtype)
        result[window_slices(self.before, x.shape, (1,) * x.ndim)] = x
        return result


class Concat(Op):
    """The operands joined along `axis`. Their other sizes are equal."""

    mnemonic = "concat"
    category = Category.LAYOUT
    batching = Batching.NAMED_AXES
    axis: int = 0

    def infer(self, rules: Rules, first: TensorType, *rest: TensorType) -> TensorType:
        check_axes([self.axis], first.rank)
        others, total = replace_axis(first.shape, self.axis, 1), first.shape[self.axis]
        for part in rest:
            check_rank(part, first.rank, "every operand")
            shape = replace_axis(part.shape, self.axis, 1)
            others = rules.same_shape(others, shape, "sizes differ outside the joined axis")
            total += part.shape[self.axis]
        return TensorType(same_dtype(first, *rest), replace_axis(others, self.axis, total))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def _from_axis(axis: int, indices: Sequence[Array]) -> Any:
    return (*[slice(None)] * axis, *indices)


def _ranges_from_axis(
    axis: int, operands: Sequence[ShapedType], first_index: int
) -> list[IndexRange]:
    """The operands from `first_index` on each index one axis of the first, from `axis` on."""
    positions, extents = range(first_index, len(operands)), operands[0].shape[axis:]
    return [IndexRange(i, extent, 1) for i, extent in zip(positions, extents, strict=False)]


class Gather(Indexed):
    """`x[:, ..., i, j]`. The `indices` broadcast together, and index the axes from `axis` on."""

    mnemonic = "gather"
    axis: int = 0

    def infer(self, rules: Rules, x: TensorType, *indices: TensorType) -> TensorType:
        if not indices:
            raise InvalidTypeError("at least one index tensor is needed")
        check_axes(range(self.axis, self.axis + len(indices)), x.rank)
        check_indices(*indices)
        picked = rules.broadcast(*(index.shape for index in indices))
        before, after = x.shape[: self.axis], x.shape[self.axis + len(indices) :]
        return TensorType(x.dtype, (*before, *picked, *after))

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        return _ranges_from_axis(self.axis, operands, first_index=1)

    def evaluate(self, x: Array, *indices: Array) -> Array:
        return np.asarray(x[_from_axis(self.axis, indices)])


Combiner: TypeAlias = Literal["replace", "add", "multiply", "maximum", "minimum"]


class Scatter(Indexed):
    """`x` with `updates` combined, in their order, into the elements that `Gather` would pick.

    `axis` and `indices` are those of `Gather`. `combiner` is "replace", "add", "multiply",
    "maximum" or "minimum". Each element's total is rounded to a 16-bit float only once.
    """

    mnemonic = "scatter"
    is_sequential = True
    keeps_type = True
    axis: int = 0
    combiner: Combiner = "replace"

    def infer(
        self, rules: Rules, x: TensorType, updates: TensorType, *indices: TensorType
    ) -> TensorType:
        if x.dtype.is_bool and self.combiner in ("add", "multiply"):
            raise InvalidValueError(f"bools cannot be combined by {self.combiner}")
        picked = Gather(self.axis).infer(rules, x, *indices)
        rules.same_shape(updates.shape, picked.shape, "the updates do not fit the indices")
        return TensorType(same_dtype(x, updates), x.shape)

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        return _ranges_from_axis(self.axis, operands, first_index=2)

    def evaluate(self, x: Array, updates: Array, *indices: Array) -> Array:
        dtype, where = as_dtype(x.dtype), _from_axis(self.axis, indices)
        if self.combiner == "replace":
            result = x.copy()
            result[where] = updates
            return result
        totals = x.astype(np.float64 if dtype.is_float else x.dtype)
        with np.errstate(all="ignore"):
            getattr(np, self.combiner).at(totals, where, updates.astype(totals.dtype))
        return convert(totals, dtype)


class DynamicSlice(Indexed):
    """Along `axes[i]` of `x`, `sizes[i]` elements from the run-time index `starts[i]` on.

    The starts are operands. Each is a scalar, or broadcasts against the other axes to give each row
    its own.
    """

    mnemonic = "dynamic_slice"
    axes: tuple[int, ...]
    sizes: Shape

    def infer(self, rules: Rules, x: TensorType, *starts: TensorType) -> TensorType:
        check_axes(self.axes, x.rank)
        check_lengths(len(self.axes), sizes=self.sizes)
        check_starts(rules, x.shape, self.axes, starts)
        if not starts:
            raise ShapeError("at least one start is needed")
        shape = x.shape
        for axis, size in zip(self.axes, self.sizes, strict=True):
            rules.at_least(shape[axis], size, "the slice is longer than its axis", OutOfRangeError)
            shape = replace_axis(shape, axis, size)
        return TensorType(x.dtype, shape)

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        return [
            IndexRange(1 + i, operands[0].shape[axis], self.sizes[i])
            for i, axis in enumerate(self.axes)
        ]

    def evaluate(self, x: Array, *starts: Array) -> Array:
        sizes = dict(zip(self.axes, self.sizes, strict=True))
        window = tuple(sizes.get(axis, extent) for axis, extent in enumerate(x.shape))
        return np.asarray(x[shifted_index(x.shape, window, self.axes, starts)])

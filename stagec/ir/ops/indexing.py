"""Ops that choose each element by its position or by run-time indices.

A negative run-time index counts from the end. One that is out of range raises `IndexError`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from stagec.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, as_dtype, convert
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.rules import (
    Rules,
    check_axes,
    check_indices,
    check_lengths,
    check_rank,
    same_dtype,
)
from stagec.ir.types import ShapedType, TensorType


class IndexRange(NamedTuple):
    """Each element of an operand starts `span` elements that must lie in an axis of `extent`.

    A length, or an index that is read as unsigned, cannot count from the end.
    """

    operand: int
    extent: Size
    span: Size
    is_length: bool = False


class Indexed(Op):
    """An op with run-time indices, which a program checks before it runs the op."""

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        """What each operand that holds indices must satisfy."""
        raise NotImplementedError


def check_starts(
    rules: Rules, window: Shape, axes: Sequence[int], starts: Sequence[TensorType]
) -> None:
    """Demands a run-time start for each of `axes`, which may vary along the window's others."""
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
            if not 0 <= entry + (extent if entry < 0 else 0) <= extent - span:
                raise OutOfRangeError(
                    f"{span} elements from {entry} do not fit an axis of size {extent}"
                )
        index[axis] = index[axis] + start.astype(np.int64) + np.where(start < 0, extent, 0)
    return tuple(index)


class Pad(Op):
    """The first operand with `before` and `after` copies of a scalar around each axis."""

    mnemonic = "pad"
    before: Shape
    after: Shape

    def infer(self, rules: Rules, x: TensorType, fill: TensorType) -> TensorType:
        check_rank(fill, 0, "the fill value")
        check_lengths(x.rank, before=self.before, after=self.after)
        for width in self.before + self.after:
            rules.at_least(width, 0, "a padding width is negative")
        shape = map(dims.add, x.shape, map(dims.add, self.before, self.after))
        return TensorType(same_dtype(x, fill), shape)

    def evaluate(self, x: Array, fill: Array) -> Array:
        widths = list(zip(map(int, self.before), map(int, self.after), strict=True))
        shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
        result = np.full(shape, fill, x.dtype)
        result[tuple(slice(w[0], w[0] + n) for w, n in zip(widths, x.shape, strict=True))] = x
        return result


class Concat(Op):
    """The operands joined along `axis`."""

    mnemonic = "concat"
    axis: int

    def infer(self, rules: Rules, first: TensorType, *rest: TensorType) -> TensorType:
        check_axes([self.axis], first.rank)
        others, total = replace_axis(first.shape, self.axis, 1), first.shape[self.axis]
        for part in rest:
            check_rank(part, first.rank, "every operand")
            shape = replace_axis(part.shape, self.axis, 1)
            others = rules.same_shape(others, shape, "sizes differ outside the joined axis")
            total = dims.add(total, part.shape[self.axis])
        return TensorType(same_dtype(first, *rest), replace_axis(others, self.axis, total))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def _from_axis(axis: int, indices: Sequence[Array]) -> Any:
    return (*[slice(None)] * axis, *indices)


class Gather(Indexed):
    """`x[:, ..., i, j]`: index tensors, broadcast together, for consecutive axes from `axis`."""

    mnemonic = "gather"
    axis: int

    def infer(self, rules: Rules, x: TensorType, *indices: TensorType) -> TensorType:
        if not indices:
            raise InvalidTypeError("at least one index tensor is needed")
        check_axes(range(self.axis, self.axis + len(indices)), x.rank)
        check_indices(*indices)
        picked = rules.broadcast(*(index.shape for index in indices))
        return TensorType(
            x.dtype, (*x.shape[: self.axis], *picked, *x.shape[self.axis + len(indices) :])
        )

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        return [
            IndexRange(i, operands[0].shape[self.axis + i - 1], 1) for i in range(1, len(operands))
        ]

    def evaluate(self, x: Array, *indices: Array) -> Array:
        return np.asarray(x[_from_axis(self.axis, indices)])


Combiner: TypeAlias = Literal["replace", "add", "multiply", "maximum", "minimum"]


class Scatter(Indexed):
    """`x` with `updates` combined into the elements that `Gather` would pick, in their order.

    Each element's total is rounded to a 16-bit float only once.
    """

    mnemonic = "scatter"
    axis: int
    combiner: Combiner

    def infer(
        self, rules: Rules, x: TensorType, updates: TensorType, *indices: TensorType
    ) -> TensorType:
        if x.dtype.is_bool and self.combiner in ("add", "multiply"):
            raise InvalidValueError(f"bools cannot be combined by {self.combiner}")
        picked = Gather(self.axis).infer(rules, x, *indices)
        rules.same_shape(updates.shape, picked.shape, "the updates do not fit the indices")
        return TensorType(same_dtype(x, updates), x.shape)

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        return [
            IndexRange(i, operands[0].shape[self.axis + i - 2], 1) for i in range(2, len(operands))
        ]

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
    """Along each of `axes`, `sizes[i]` elements from a start that is an operand.

    A start is a scalar, or broadcasts against the other axes to give each row its own.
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

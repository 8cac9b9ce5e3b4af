"""Ops that combine or order the elements along an axis."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from stagec.errors import InvalidTypeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.indices import replace_axis
from stagec.ir.op import Batching, Category, Op
from stagec.ir.rules import Rules, check_axes
from stagec.ir.types import TensorType

Reducer: TypeAlias = Literal["sum", "prod", "max", "min"]

#: The elementwise function that each reducer folds with.
FOLDS: dict[str, str] = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def identity_of(reducer: Reducer, dtype: DType) -> float:
    """What `reducer` gives for no elements."""
    return {"sum": 0, "prod": 1, "max": dtype.lowest, "min": dtype.highest}[reducer]


def _check_reducer(reducer: Reducer, dtype: DType) -> None:
    if dtype.is_bool and reducer in ("sum", "prod"):
        raise InvalidTypeError(f"{reducer} is not defined for bool")


def _widened(x: Array) -> Array:
    return x.astype(np.float64) if as_dtype(x.dtype).is_float else x


class Reduction(Op):
    """An op that combines the elements along some `axes`, which stay with size 1."""

    category = Category.REDUCTION
    batching = Batching.NAMED_AXES

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"axes": tuple(range(len(shape)))}

    def normalized(self, shape: Shape) -> Self:
        op = super().normalized(shape)
        return op.replace(axes=tuple(sorted(op.attributes["axes"])))


class Reduce(Reduction):
    """Folds the `axes` of `x`, which stay with size 1.

    `reducer` is "sum", "prod", "max" or "min". NaN wins a maximum or a minimum.
    """

    mnemonic = "reduce"
    reducer: Reducer
    axes: tuple[int, ...]

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return super().defaults(shape, given) | {"reducer": "sum"}

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        check_axes(self.axes, x.rank)
        _check_reducer(self.reducer, x.dtype)
        shape = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        return TensorType(x.dtype, shape)

    def evaluate(self, x: Array) -> Array:
        fold, wide = getattr(np, FOLDS[self.reducer]), _widened(x)
        initial = identity_of(self.reducer, as_dtype(x.dtype))
        with np.errstate(all="ignore"):
            result = fold.reduce(wide, self.axes, wide.dtype, keepdims=True, initial=initial)
            return np.asarray(result).astype(x.dtype)


class Extremum(Reduce):
    """A `Reduce` by "max" or "min" as users ask for it: an empty axis is an error."""

    mnemonic = "extremum"
    reducer: Literal["max", "min"]

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return Reduction.defaults(shape, given)

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        result = super().infer(rules, x)
        for axis in self.axes:
            rules.at_least(x.shape[axis], 1, f"an empty axis has no {self.reducer}")
        return result


class PartialReduce(Reduce):
    """Like `Reduce`, but `axis`, one of `axes`, keeps a result for each `block` of its elements."""

    mnemonic = "partial_reduce"
    batching = Batching.NONE
    is_internal = True
    axis: int
    block: Size

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        whole = super().infer(rules, x)
        if self.axis not in self.axes or dims.bounds(self.block)[0] < 1:
            raise ShapeError("the parts must lie along a reduced axis, and must not be empty")
        parts = dims.ceil_divide(x.shape[self.axis], self.block)
        return TensorType(x.dtype, replace_axis(whole.shape, self.axis, parts))

    def evaluate(self, x: Array) -> Array:
        starts = range(0, x.shape[self.axis], int(self.block))
        whole = Reduce(self.reducer, self.axes)
        parts = [whole.evaluate(part) for part in np.split(x, starts[1:], self.axis)]
        return np.concatenate(parts, self.axis).take(range(len(starts)), self.axis)


class Scan(Op):
    """The running fold of `x` by `reducer` along `axis`, which includes each element itself."""

    mnemonic = "scan"
    is_sequential = True
    category = Category.REDUCTION
    batching = Batching.NAMED_AXES
    keeps_type = True
    reducer: Reducer
    axis: int

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"reducer": "sum"}

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        check_axes([self.axis], x.rank)
        _check_reducer(self.reducer, x.dtype)
        return x

    def evaluate(self, x: Array) -> Array:
        fold, wide = getattr(np, FOLDS[self.reducer]), _widened(x)
        with np.errstate(all="ignore"):
            return np.asarray(fold.accumulate(wide, self.axis, wide.dtype)).astype(x.dtype)


class ScanBlocks(Op):
    """A `Scan` of `x` that is given the `totals` of each `block` of elements along `axis`.

    They are what `PartialReduce` gives for the same `reducer`, and float64 for a sum of floats.
    """

    mnemonic = "scan_blocks"
    is_sequential = True
    category = Category.REDUCTION
    is_internal = True
    reducer: Reducer
    axis: int
    block: Size

    def infer(self, rules: Rules, x: TensorType, totals: TensorType) -> TensorType:
        parts = PartialReduce(self.reducer, (self.axis,), self.axis, self.block).infer(rules, x)
        rules.same_shape(totals.shape, parts.shape, "each block needs one total")
        return x


class ArgSort(Op):
    """The first `count` int64 positions of a stable sort of the last axis of `x`.

    The order ascends unless `descending` is set. NaN is greater than every number.
    """

    mnemonic = "argsort"
    is_sequential = True
    category = Category.REDUCTION
    batching = Batching.LAST_AXES
    descending: bool
    count: Size

    @classmethod
    def defaults(cls, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"descending": False, "count": shape[-1] if shape else 0}

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        if x.rank == 0:
            raise ShapeError("a scalar has no axis to sort")
        rules.at_least(x.shape[-1], self.count, "more elements are asked for than the axis has")
        return TensorType(DType.int64, (*x.shape[:-1], self.count))

    def evaluate(self, x: Array) -> Array:
        keys = _widened(x)
        if self.descending:
            # Reversing before and after an ascending sort keeps equal keys in their order.
            from_the_end = np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
            order = x.shape[-1] - 1 - from_the_end
        else:
            order = np.argsort(keys, kind="stable")
        return np.asarray(order[..., : int(self.count)], np.int64)

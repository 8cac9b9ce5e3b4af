"""Constant folding of the small traced values that follow from constants and sizes alone.

Exporters compute shapes with ordinary ops. Those are traced like any others, and a converter that
needs a shape has it folded here. The result is a NumPy array. If it depends on dims, it is an array
of objects, on which `size_arithmetic` computes.

Sizes never wrap around. A result that was computed in int32 is therefore right only while certain
sizes fit that dtype, and the folder keeps track of them.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import TypeGuard

import numpy as np

from stagec.errors import StagecError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import Scope, current_scope
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import View
from stagec.ir.ops.reductions import FOLDS
from stagec.onnx.importer import size_arithmetic

MOST_ELEMENTS = 128
#: How many operands of an op are data. The others are indices.
DATA_OPERANDS: dict[type, int] = {ops.Gather: 1, ops.Scatter: 2}
_NO_SIZES = np.asarray({})


def traced_value(tensor: Tensor) -> Value:
    """The value of a tensor in the trace. A converter's own array becomes a constant of it."""
    return tensor._traced_value or tensor._value_in(active_scope())


def active_scope() -> Scope:
    scope = current_scope()
    assert scope is not None
    return scope


class ConstantFolder:
    """Folds the values of one trace on demand, and remembers the results."""

    def __init__(self) -> None:
        self._results: dict[Value, Array | None] = {}
        self._arguments: dict[Value, Value] = {}
        #: For each element of a value, a dict of the sizes that must fit int32, by their keys.
        self._int32_sizes: dict[Value, Array] = {}

    def fold(self, value: Value) -> Array | None:
        """The elements of `value`, or None if they depend on data or are too many."""
        if value not in self._results:
            is_small = value.type.is_static and int(value.type.size) <= MOST_ELEMENTS
            is_constant = isinstance(value.op, ops.Constant)
            self._results[value] = array = self._compute(value) if is_small or is_constant else None
            if array is not None:
                self._track_int32_sizes(value, array)
        return self._results[value]

    def int32_sizes(self, value: Value) -> tuple[Size, ...]:
        """The sizes that must fit int32 for the result of `fold` to be right."""
        elements = self._int32_sizes[value].flat if value in self._int32_sizes else ()
        return tuple({key: size for sizes in elements for key, size in sizes.items()}.values())

    def _track_int32_sizes(self, value: Value, array: Array) -> None:
        sizes = self._inherited_sizes(value)
        if value.dtype is DType.int32 and array.dtype == object:
            sizes = sizes | np.frompyfunc(_if_it_may_overflow, 1, 1)(array)
        sizes = np.broadcast_to(sizes, array.shape)
        if any(sizes.flat):
            self._int32_sizes[value] = sizes

    def _inherited_sizes(self, value: Value) -> Array:
        """For each element, the sizes of the operands' elements that it is computed from.

        So a fixed size that is picked from an int32 shape needs no check for the dynamic ones.
        """
        tracked, op, operands = self._int32_sizes, value.op, value.operands
        if outer := self._outside(value):
            return tracked.get(outer, _NO_SIZES)
        if not any(operand in tracked for operand in operands):
            return _NO_SIZES
        sizes = [np.broadcast_to(tracked.get(x, _NO_SIZES), _shape_of(x)) for x in operands]
        if isinstance(op, ops.Elementwise | ops.Cast):
            return np.asarray(reduce(np.bitwise_or, sizes))
        data = DATA_OPERANDS.get(type(op), len(operands))
        if only_moves(op) and not any(index in tracked for index in operands[data:]):
            indices = [np.asarray(self.fold(index)) for index in operands[data:]]
            return np.asarray(op.evaluate(*sizes[:data], *indices))
        return np.asarray(
            {dims.key_of(size): size for x in operands for size in self.int32_sizes(x)}
        )

    def bind_parameter(self, parameter: Value, argument: Value) -> None:
        """Notes what a function's parameter is at the call for which it is being traced."""
        self._arguments[parameter] = argument

    def bind_result(self, result: Value, inner: Value) -> None:
        """Lets the result of a call fold to the same as `inner`, which the function returns."""
        if size_arithmetic.is_late(self._results[inner]):
            return  # Such a size has another name outside the function.
        self._results[result] = self._results[inner]
        if inner in self._int32_sizes:
            self._int32_sizes[result] = self._int32_sizes[inner]

    def _outside(self, value: Value) -> Value | None:
        """The value of an enclosing graph that a parameter stands for."""
        scope = current_scope()
        while scope is not None and value.node is None:
            for outer, (_, parameter) in scope.captured.items():
                if parameter is value:
                    return outer
            scope = scope.parent
        return self._arguments.get(value)

    def _compute(self, value: Value) -> Array | None:
        node = value.node
        if node is None:
            outer = self._outside(value)
            return None if outer is None else self.fold(outer)
        if isinstance(node.op, ops.DimValue):
            return size_arithmetic.simplified(size_arithmetic.as_objects(node.op.size), DType.int64)
        if node.op.symbolic_sizes or not hasattr(node.op, "evaluate"):
            return None
        operands = []
        for operand in node.inputs:
            if (array := self.fold(operand)) is None:
                return None
            operands.append(array)
        try:
            if all(array.dtype != object for array in operands):
                return np.asarray(node.op.evaluate(*operands))
            return size_arithmetic.simplified(_evaluate_on_sizes(node, operands), value.dtype)
        except (size_arithmetic.NotFoldable, IndexError, OverflowError, StagecError):
            return None


def _if_it_may_overflow(size: Size) -> dict[str, Size]:
    low, high = dims.bounds(size)
    always_fits = DType.int32.lowest <= low and high <= DType.int32.highest
    return {} if always_fits else {dims.key_of(size): size}


def _shape_of(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.shape))


def only_moves(op: object) -> TypeGuard[View | ops.Concat | ops.Gather | ops.Scatter]:
    if isinstance(op, ops.Scatter):
        return op.combiner == "replace"
    return isinstance(op, View | ops.Concat | ops.Gather)


def _evaluate_on_sizes(node: Node, operands: list[Array]) -> object:
    op = node.op
    data = DATA_OPERANDS.get(type(op), len(operands))
    if any(index.dtype == object for index in operands[data:]):
        raise size_arithmetic.NotFoldable
    arrays = list(map(size_arithmetic.as_objects, operands[:data]))
    match op:
        case ops.Elementwise(function):
            return size_arithmetic.apply(function, node.inputs[-1].dtype, *arrays)
        case ops.Cast(dtype):
            return size_arithmetic.cast(arrays[0], dtype)
        case ops.Reduce(reducer, axes):
            combine = partial(size_arithmetic.apply, FOLDS[reducer], node.output.dtype)
            (x,) = arrays
            for axis in axes:
                x = reduce(combine, np.split(x, x.shape[axis], axis))
            return x
    if only_moves(op):
        return op.evaluate(*arrays, *operands[data:])
    raise size_arithmetic.NotFoldable

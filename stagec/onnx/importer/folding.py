"""Computes the small traced values that follow from constants and sizes alone.

Exporters compute shapes with ordinary ops. Those are traced like any others, and a converter that
needs a size asks here. A result is an array; if it depends on dims, one of objects. These are
sizes, with 0 and 1 for bools, or else a `Ratio` for each float.

Sizes never wrap. A result that went through int32 therefore holds only while its `narrowed` sizes
fit that dtype.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import TypeGuard

import numpy as np

from stagec.errors import StagecError
from stagec.frontend.tracing.capture import current_scope
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import View
from stagec.ir.ops.reductions import FOLDS
from stagec.onnx.importer import size_arithmetic

_MOST_ELEMENTS = 128
#: The operands after these are indices.
_DATA_OPERANDS: dict[type, int] = {ops.Gather: 1, ops.Scatter: 2}
_NO_NOTE = np.asarray({})


class Known:
    """What is known of the values of one capture."""

    def __init__(self) -> None:
        self._found: dict[Value, Array | None] = {}
        self._arguments: dict[Value, Value] = {}
        #: For each entry a note: the sizes that must fit int32, by their keys.
        self._narrowed: dict[Value, Array] = {}

    def of(self, value: Value) -> Array | None:
        if value not in self._found:
            size = value.type.size
            is_small = value.type.is_static and int(size) <= _MOST_ELEMENTS
            is_given = isinstance(value.op, ops.Constant)
            self._found[value] = array = self._compute(value) if is_small or is_given else None
            if array is not None:
                self._note_narrowed(value, array)
        return self._found[value]

    def narrowed(self, value: Value) -> tuple[Size, ...]:
        """The sizes that must fit int32 for what `of` has found to be right."""
        notes = self._narrowed[value].flat if value in self._narrowed else ()
        return tuple({key: size for note in notes for key, size in note.items()}.values())

    def _note_narrowed(self, value: Value, array: Array) -> None:
        notes = self._inherited_notes(value)
        if value.dtype is DType.int32 and array.dtype == object:
            notes = notes | np.frompyfunc(_note_for, 1, 1)(array)
        notes = np.broadcast_to(notes, array.shape)
        if any(notes.flat):
            self._narrowed[value] = notes

    def _inherited_notes(self, value: Value) -> Array:
        """An entry rests only on those that went into it, so a shape's fixed sizes rest on none."""
        if outer := self._outside(value):
            return self._narrowed.get(outer, _NO_NOTE)
        if not any(operand in self._narrowed for operand in value.operands):
            return _NO_NOTE
        op, operands = value.op, value.operands
        notes = [np.broadcast_to(self._narrowed.get(x, _NO_NOTE), _shape_of(x)) for x in operands]
        if isinstance(op, ops.Elementwise | ops.Cast):
            return np.asarray(reduce(np.bitwise_or, notes))
        data = _DATA_OPERANDS.get(type(op), len(operands))
        if _only_moves(op) and not any(index in self._narrowed for index in operands[data:]):
            indices = [np.asarray(self.of(index)) for index in operands[data:]]
            return np.asarray(op.evaluate(*notes[:data], *indices))
        return np.asarray({dims.key_of(size): size for x in operands for size in self.narrowed(x)})

    def pass_back(self, inner: Value, result: Value) -> None:
        """Gives a call's result what has been found for the body's."""
        self._found[result] = self._found[inner]
        if inner in self._narrowed:
            self._narrowed[result] = self._narrowed[inner]

    def pass_on(self, argument: Value, parameter: Value) -> None:
        """Notes what a body's parameter is at the site for which the body is being traced."""
        self._arguments[parameter] = argument

    def parameters_behind(self, value: Value) -> Iterator[Value]:
        """The parameters that keep `value` from being known."""
        return (leaf for leaf in self._leaves(value) if leaf.node is None)

    def is_from_sizes(self, value: Value) -> bool:
        """Whether dynamic sizes, and nothing else but constants, go into `value`."""
        kinds = {type(leaf.op) for leaf in self._leaves(value)}
        return kinds - {ops.Constant} == {ops.DimValue}

    def _leaves(self, value: Value) -> Iterator[Value]:
        seen, pending = {value}, [value]
        while pending:
            value = pending.pop()
            if outer := self._outside(value):
                sources: tuple[Value, ...] = (outer,)
            elif not (sources := value.operands):
                yield value
            pending += set(sources) - seen
            seen.update(sources)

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
            return None if outer is None else self.of(outer)
        if isinstance(node.op, ops.DimValue):
            return size_arithmetic.settled(size_arithmetic.objects(node.op.size), DType.int64)
        if node.op.symbolic_sizes or not hasattr(node.op, "evaluate"):
            return None
        operands = []
        for operand in node.inputs:
            if (array := self.of(operand)) is None:
                return None
            operands.append(array)
        try:
            if all(array.dtype != object for array in operands):
                return np.asarray(node.op.evaluate(*operands))
            return size_arithmetic.settled(_over_sizes(node, operands), value.dtype)
        except (size_arithmetic.Undecided, IndexError, OverflowError, StagecError):
            return None


def _note_for(size: Size) -> dict[str, Size]:
    low, high = dims.bounds(size)
    always_fits = DType.int32.lowest <= low and high <= DType.int32.highest
    return {} if always_fits else {dims.key_of(size): size}


def _shape_of(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.shape))


def _only_moves(op: object) -> TypeGuard[View | ops.Concat | ops.Gather | ops.Scatter]:
    if isinstance(op, ops.Scatter):
        return op.combiner == "replace"
    return isinstance(op, View | ops.Concat | ops.Gather)


def _over_sizes(node: Node, operands: list[Array]) -> object:
    op = node.op
    data = _DATA_OPERANDS.get(type(op), len(operands))
    if any(index.dtype == object for index in operands[data:]):
        raise size_arithmetic.Undecided
    arrays = list(map(size_arithmetic.objects, operands[:data]))
    match op:
        case ops.Elementwise(function):
            return size_arithmetic.apply(function, node.inputs[-1].dtype, *arrays)
        case ops.Cast(dtype):
            return size_arithmetic.cast(arrays[0], dtype)
        case ops.Reduce(reducer, axes):
            x = arrays[0]
            for axis in axes:
                parts = np.split(x, x.shape[axis], axis)
                x = reduce(
                    lambda a, b: size_arithmetic.apply(FOLDS[reducer], node.output.dtype, a, b),
                    parts,
                )
            return x
    if _only_moves(op):
        return op.evaluate(*arrays, *operands[data:])
    raise size_arithmetic.Undecided

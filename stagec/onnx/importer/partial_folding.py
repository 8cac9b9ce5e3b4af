"""Folds the elements of an integer tensor one by one, when some of them are data.

A shape is often joined from sizes and from numbers that only a run gives. The sizes then stay in
the algebra of dims, and each other element is traced back to the value that it was copied from. So
all the shapes that hold one number read it as the same size.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagec.errors import StagecError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor, traced
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.graph import Value
from stagec.onnx.importer import size_arithmetic
from stagec.onnx.importer.folding import (
    DATA_OPERANDS,
    MOST_ELEMENTS,
    ConstantFolder,
    active_scope,
    only_moves,
)

#: How many ops back an element is traced.
_DEPTH = 32


@dataclass(frozen=True)
class _Unknown:
    """The element of `value` at this position in row-major order."""

    value: Value
    position: int

    def read(self) -> Tensor:
        flat = views.flattened(traced(self.value, active_scope()))
        return convert(views.reshaped(views.narrowed(flat, 0, self.position, 1), ()), DType.int64)


def partly_folded(folder: ConstantFolder, vector: Tensor) -> list[Size | Tensor]:
    """The elements of a short vector of fixed length. Each is a size, or else an int64 scalar."""
    elements = _Elements(folder).of(vector._value_in(active_scope()), _DEPTH)
    return [x.read() if isinstance(x, _Unknown) else x for x in elements]


def _is_small_integer(value: Value) -> bool:
    is_small = value.type.is_static and int(value.type.size) <= MOST_ELEMENTS
    return is_small and not value.dtype.is_float


class _Elements:
    """Gives values as arrays of objects, each of which is a size or an `_Unknown`."""

    def __init__(self, folder: ConstantFolder) -> None:
        self._folder = folder
        self._arrays: dict[Value, Array] = {}

    def of(self, value: Value, depth: int) -> Array:
        if value not in self._arrays:
            shape = tuple(map(int, value.shape))
            array = np.array([_Unknown(value, i) for i in range(int(value.type.size))], object)
            array = array.reshape(shape)
            folded = self._folder.fold(value)
            if folded is not None and not self._folder.int32_sizes(value):
                array = size_arithmetic.as_objects(folded)
            elif depth and value.operands and all(map(_is_small_integer, value.operands)):
                array = self._computed(value, array, depth - 1)
            self._arrays[value] = array
        return self._arrays[value]

    def _computed(self, value: Value, unknown: Array, depth: int) -> Array:
        op, operands = value.op, value.operands
        if op == ops.Cast(DType.int64) and operands[0].dtype is not DType.uint64:
            return self.of(operands[0], depth)
        if isinstance(op, ops.Elementwise) and value.dtype in (DType.int64, DType.bool):
            arrays = np.broadcast_arrays(*(self.of(x, depth) for x in operands))
            for index in np.ndindex(unknown.shape):
                result = _applied(op.function, operands[-1].dtype, [x[index] for x in arrays])
                unknown[index] = unknown[index] if result is None else result
        elif only_moves(op) and not op.symbolic_sizes:
            data = DATA_OPERANDS.get(type(op), len(operands))
            indices: list[Any] = [self._folder.fold(x) for x in operands[data:]]
            if all(x is not None and x.dtype != object for x in indices):
                arrays = tuple([self.of(x, depth) for x in operands[:data]])
                with suppress(IndexError):
                    return size_arithmetic.as_objects(op.evaluate(*arrays, *indices))
        return unknown


def _applied(function: str, dtype: DType, operands: list[Any]) -> object:
    """The result of an elementwise function on single elements, or None if it is not known."""
    if function == "where" and isinstance(operands[0], int):
        return operands[1 if operands[0] else 2]
    if not any(isinstance(x, _Unknown) for x in operands):
        arrays = map(size_arithmetic.as_objects, operands)
        with suppress(size_arithmetic.NotFoldable, StagecError):
            return size_arithmetic.apply(function, dtype, *arrays).item()
    return None

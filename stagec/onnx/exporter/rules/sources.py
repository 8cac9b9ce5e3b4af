"""Rules for weights, sizes, buffers and checks."""

from __future__ import annotations

from typing import NoReturn

from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType
from stagec.ir.weights import WeightName
from stagec.onnx.exporter import assertions, sizes
from stagec.onnx.exporter.scope import NoFormError, Rule, Scope


def _weight(scope: Scope, op: ops.Weight) -> Term:
    return scope.weight(WeightName.of(op), op.type)


def _dim_value(scope: Scope, op: ops.DimValue) -> Term:
    return sizes.size_of(scope, op.size).reshape()


def _iota(scope: Scope, op: ops.Iota) -> Term:
    limits = (scope.make(ops.DimValue(size)) for size in (0, op.size, 1))
    return scope.native("Range", *limits, dtype=DType.int64, shape=(op.size,))


def _load(scope: Scope, op: ops.BufferLoad, buffer: Term) -> Term:
    """No exported graph writes a buffer, so one is an input like any other."""
    return scope.adopt(buffer, TensorType(buffer.dtype, buffer.shape))


def _store(scope: Scope, op: ops.BufferWrite, *operands: Term) -> NoReturn:
    raise NoFormError(
        "it rewrites a state buffer in place, and ONNX has no state; export a graph that takes "
        "the old value as an input and returns the new one"
    )


def _check_sizes(scope: Scope, op: ops.CheckSizes) -> list[Term]:
    assertions.check_sizes(scope, op.check)
    return []


def _read_size(scope: Scope, op: ops.ReadSize, value: Term) -> list[Term]:
    size = value.reshape(1)
    assertions.check_bounds(scope, size, dims.bounds(op.size), op.reason)
    scope.define_sizes([op.size], [size])
    return []


def _true_positions(scope: Scope, op: ops.TruePositions, mask: Term) -> Term:
    """`NonZero` gives all of them, however many are asked for, so its result is filled and cut."""
    found = scope.native("NonZero", mask, dtype=DType.int64, shape=(1, mask.shape[0]))
    filling = scope.make(ops.DimValue(mask.shape[0] - 1)).broadcast(1, op.count)
    filled = scope.native("Concat", found, filling, shape=(1, mask.shape[0] + op.count), axis=1)
    limits = (sizes.vector(scope, [size]) for size in (0, op.count, 1))
    return scope.native("Slice", filled, *limits, shape=(1, op.count)).reshape(op.count)


RULES: dict[type[Op], Rule] = {
    ops.Weight: _weight,
    ops.DimValue: _dim_value,
    ops.Iota: _iota,
    ops.BufferLoad: _load,
    ops.BufferScatter: _store,
    ops.BufferStore: _store,
    ops.CheckSizes: _check_sizes,
    ops.ReadSize: _read_size,
    ops.TruePositions: _true_positions,
}

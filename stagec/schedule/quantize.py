"""Decides which weights a `Quantization` applies to, and multiplies by their smaller forms."""

from __future__ import annotations

from functools import cache

from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.quantization import Quantization
from stagec.ir.terms import Term
from stagec.ir.weights import WeightName, visible_weights
from stagec.schedule.stored import packed_matmul
from stagec.target import CpuTarget

#: A matrix with fewer rows or columns, such as a router's or a low-rank factor, saves too little.
_SMALLEST_SIDE = 32
_INT8_PEAK = 127


def find_quantized(entry: Graph, quantization: Quantization) -> tuple[Graph, set[Value]]:
    """A copy of `entry`, and the values in it that depend on weights, none of them skipped.

    A body whose sites skip different weights is copied once for each such choice.
    """
    visible = visible_weights(entry)
    chosen: set[Value] = set()

    @cache
    def copy(old: Graph, skipped: frozenset[WeightName]) -> Graph:
        new = Graph(old.name, [value.type for value in old.parameters])
        renamed = dict(zip(old.parameters, new.parameters, strict=True))
        exact: set[Value] = set()
        for node in old.nodes:
            callees = {}
            for callee in node.op.graphs:
                names = [name for name, _ in visible[callee] if name.seen_from(node.op) in skipped]
                callees[callee] = copy(callee, frozenset(names))
            inputs = [renamed[value] for value in node.inputs]
            outputs = new.add(node.op.with_graphs(callees), inputs, node.location).outputs
            renamed.update(zip(node.outputs, outputs, strict=True))
            if isinstance(node.op, ops.Weight):
                (exact if WeightName.of(node.op) in skipped else chosen).update(outputs)
            elif not exact.isdisjoint(inputs):
                exact.update(outputs)
            elif not chosen.isdisjoint(inputs):
                chosen.update(outputs)
        new.results = tuple(renamed[value] for value in old.results)
        return new

    names = [name for name, _ in visible[entry] if quantization.skips(name.text)]
    return copy(entry, frozenset(names)), chosen


def quantized_matmul(left: Term, right: Term, request: Quantization, target: CpuTarget) -> Term:
    """`left @ right`, with `right` stored as requested if it is a large enough matrix of floats."""
    depth, columns = map(int, right.shape[-2:])
    if left.dtype is not DType.float32 or min(depth, columns) < _SMALLEST_SIDE:
        return packed_matmul(left, right, target)
    if request.group_size is not None:
        words = right.widen().apply(ops.QuantizeInt4(request.group_size, target.lanes(left.dtype)))
        rows = left.reshape(*left.shape[:-1], depth)
        return rows.apply(ops.Int4MatMul(columns, request.group_size), words)
    if request.format == "int8":
        scales = right.map("abs").reduce("max", -2).widen() / _INT8_PEAK
        codes = (right.widen() / scales).map("round").cast(DType.int8)
        return packed_matmul(left, codes, target) * scales
    narrow = right if right.dtype.is_half else right.cast(DType[request.format])
    return packed_matmul(left, narrow, target)

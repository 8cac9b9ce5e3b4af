"""The checks of a run that an ONNX runtime would not make by itself.

ONNX has no assertions. In place of one stands a `Gather` that is out of range if the check fails,
and whose name says why.
"""

from __future__ import annotations

import numpy as np

from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Check
from stagec.onnx.exporter import sizes
from stagec.onnx.exporter.scope import Scope


def _refuse(scope: Scope, is_wrong: Term, reason: str) -> None:
    table = scope.make(ops.Constant.of(np.zeros(1, np.int64)))
    scope.add_assertion(table, is_wrong.cast(DType.int64), reason)


def _size(scope: Scope, size: Size) -> Term:
    return sizes.vector(scope, [size])


def check_sizes(scope: Scope, check: Check) -> None:
    failure = "not_equal" if check.relation == "==" else "less"
    _refuse(scope, _size(scope, check.left).map(failure, _size(scope, check.right)), check.reason)


def check_inputs(scope: Scope) -> None:
    """Each dim must be within its bounds, and each axis have the size that the dims give it."""
    model = scope.context.parameters
    for name in sorted(model.dim_names):
        symbol, *_, rest = model.solution(name)
        size, (low, high) = _size(scope, dims.from_atom(symbol)), symbol.bounds
        if low > 0 or rest != 0:
            _refuse(scope, size.map("less", int(low)), f"{name} must be at least {low}")
        if high < DType.int64.highest:
            _refuse(scope, size.map("greater", int(high)), f"{name} must be at most {high}")
    for path, type in zip(model.paths, model.types, strict=True):
        for axis, wanted in enumerate(type.shape):
            if isinstance(wanted, int):
                continue
            given, needed = (
                sizes.axis_size(scope, scope.term(path, type), axis),
                _size(scope, wanted),
            )
            if scope.name(given) != scope.name(needed):
                reason = f"axis {axis} of {path} must have the size {wanted}"
                _refuse(scope, given.map("not_equal", needed), reason)


def check_indices(scope: Scope, node: Node) -> None:
    """A runtime checks only single indices, and lets every negative one count from the end."""
    if not isinstance(node.op, ops.Indexed):
        return
    for operand, extent, span, is_length in node.op.index_ranges(*(x.type for x in node.inputs)):
        indices = Term(scope.emit, node.inputs[operand])
        is_unsigned = is_length or indices.dtype is DType.uint64
        if is_unsigned or isinstance(node.op, ops.DynamicSlice):
            starts = indices.cast(DType.int64)
            if not is_unsigned:
                starts = (starts + extent).where(starts.map("less", 0), starts)
            is_late = starts.map("greater", scope.make(ops.DimValue(dims.subtract(extent, span))))
            is_outside = starts.map("less", 0).map("bitwise_or", is_late)
            _refuse(scope, is_outside, f"an index of {node.op.name} is out of range")

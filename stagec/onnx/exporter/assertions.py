"""The checks of a run that an ONNX runtime would not make by itself.

ONNX has no assertions. In place of one stands a `Gather` that is out of range if the check fails,
and whose name says why.
"""

from __future__ import annotations

import numpy as np

from stagec.ir import dims, ops
from stagec.ir.dims import Bounds
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.ops.terms import Term
from stagec.ir.rules import Check
from stagec.onnx.exporter.scope import Scope
from stagec.onnx.exporter.sizes import axis_size, size_of


def _fail_if(scope: Scope, is_wrong: Term, reason: str) -> None:
    table = scope.make(ops.Constant.of(np.zeros(1, np.int64)))
    scope.add_assertion(table, is_wrong.cast(DType.int64), reason)


def check_sizes(scope: Scope, check: Check) -> None:
    left, right = size_of(scope, check.left), size_of(scope, check.right)
    is_wrong = left.map("not_equal", right) if check.relation == "==" else left < right
    _fail_if(scope, is_wrong, check.reason)


def check_bounds(scope: Scope, size: Term, bounds: Bounds, reason: str) -> None:
    low, high = bounds
    has_limit = high < DType.int64.highest
    _fail_if(
        scope, (size < int(low)) | (size > int(high)) if has_limit else size < int(low), reason
    )


def check_inputs(scope: Scope) -> None:
    """Each dim must be within its bounds, and each axis have the size that the dims give it."""
    parameters = scope.context.parameters
    for name in sorted(parameters.dim_names):
        symbol, *_, rest = parameters.solution(name)
        size, (low, high) = size_of(scope, dims.from_atom(symbol)), symbol.bounds
        if low > 0 or rest != 0:
            _fail_if(scope, size < int(low), f"{name} must be at least {low}")
        if high < DType.int64.highest:
            _fail_if(scope, size > int(high), f"{name} must be at most {high}")
    for path, type in zip(parameters.paths, parameters.types, strict=True):
        for axis, wanted in enumerate(type.shape):
            if isinstance(wanted, int):
                continue
            given, needed = axis_size(scope, scope.term(path, type), axis), size_of(scope, wanted)
            if scope.name(given) != scope.name(needed):
                reason = f"axis {axis} of {path} must have the size {wanted}"
                _fail_if(scope, given.map("not_equal", needed), reason)


def check_indices(scope: Scope, node: Node) -> None:
    """Checks windows and unsigned indices. A runtime itself checks only single, signed ones."""
    if not isinstance(node.op, ops.Indexed):
        return
    for operand, extent, span, is_length in node.op.index_ranges(*(x.type for x in node.inputs)):
        indices = Term(scope.emit, node.inputs[operand])
        is_unsigned = is_length or indices.dtype is DType.uint64
        if is_unsigned or isinstance(node.op, ops.DynamicSlice):
            starts = indices.cast(DType.int64)
            if not is_unsigned:
                starts = (starts + extent).where(starts < 0, starts)
            is_late = starts > scope.make(ops.DimValue(dims.subtract(extent, span)))
            is_outside = (starts < 0) | is_late
            _fail_if(scope, is_outside, f"an index of {node.op.name} is out of range")

"""Applies ops to lazy values. The result is pending, unless its chain has grown too large."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stagec.errors import user_location
from stagec.frontend.lazy.evaluation import check_indices, compute
from stagec.frontend.lazy.values import FixedType, LazyValue, pending_in_order
from stagec.frontend.views import Step
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import Op
from stagec.ir.types import HOST, TensorType
from stagec.runtime.arrays.placement import copy_to

#: A pending chain is computed once it is between this long and twice as long.
_LONG_CHAIN = 192
#: A chain that goes on after such a cut is likely a loop, so it is cut again after this many ops.
#: Shorter segments compile sooner.
_NEXT_SEGMENT = 40
#: A pending chain is computed once it keeps this many bytes alive, and eight times its result's.
_MANY_BYTES = 256 << 20


@lru_cache(maxsize=4096)
def infer(op: Op, fixed_types: tuple[FixedType, ...]) -> tuple[FixedType, ...]:
    """The types of the outputs of `op`, for operands of these types."""
    node = Node(op, [Value(TensorType(*fixed_type)) for fixed_type in fixed_types])
    return tuple((output.dtype, tuple(map(int, output.shape))) for output in node.outputs)


def apply(op: Op, operands: Sequence[LazyValue], fixed_type: FixedType) -> LazyValue:
    """The only output of `op`, whose type is known already."""
    if type(op) is ops.Slice:
        value = _slice(op, operands[0])
    else:
        value = LazyValue.pending(op, operands, fixed_type)
        if isinstance(op, ops.Indexed):
            value.location = user_location()
            check_indices(value)
    if value.array is not None:
        return value
    if value.held_bytes > _MANY_BYTES and value.held_bytes > 8 * value.nbytes:
        compute([value])
    elif value.depth >= _LONG_CHAIN:
        _cut_if_due(value)
    elif value.depth <= _LONG_CHAIN - _NEXT_SEGMENT:
        value.peak_hash = 0  # The start of a chain does not repeat, so it marks no cut.
    return value


def follow(value: LazyValue, steps: Sequence[Step]) -> LazyValue:
    """The value that the steps of a view lead to. They are known to fit."""
    for step in steps:
        shape: Any = step.shape
        value = apply(step.op, [value], (value.fixed_type[0], shape))
    return value


def _cut_if_due(value: LazyValue) -> None:
    """Computes a long chain if it ends in the largest hash that has come along it.

    This is content-defined chunking. The segments begin at the same point of the loop that makes
    the chain, even if each op occurs in the loop several times, and so one program serves them all.
    """
    is_at_peak = value.chain_hash == value.peak_hash
    due = _LONG_CHAIN if is_at_peak else 2 * _LONG_CHAIN
    if value.depth >= due and _true_depth(value) >= due:
        compute([value])
        value.depth, value.peak_hash = (
            _LONG_CHAIN - _NEXT_SEGMENT,
            value.chain_hash if is_at_peak else 0,
        )


def _true_depth(end: LazyValue) -> int:
    """Counts the pending ops again, as `depth` may include some that a cut has computed since."""
    for value in pending_in_order([end]):
        value.depth = 1 + max([operand.depth for operand in value.operands], default=0)
    return end.depth


def _slice(op: ops.Slice, source: LazyValue) -> LazyValue:
    """A slice whose starts are operands, so that `x[i]` is one program for every `i`."""
    dtype, extents = source.fixed_type
    if 0 in op.shape:
        sizes = tuple(map(int, op.shape))
        empty = np.empty(sizes, dtype.dtype)
        return LazyValue((dtype, sizes), copy_to(empty, source.device or HOST), source.device)
    for part, starts, shape in _parts_of_slice(op, extents):
        source = LazyValue.pending(part, [source, *map(position, starts)], (dtype, shape))
    return source


@lru_cache(maxsize=1024)
def _parts_of_slice(
    op: ops.Slice, extents: tuple[int, ...]
) -> list[tuple[Op, list[int], tuple[int, ...]]]:
    """A window and then strides within it, where needed: each op, its starts and its shape."""
    sizes = tuple(map(int, op.shape))
    # The window reaches from the lowest element to the highest. A negative step starts at its end.
    spans = tuple((size - 1) * abs(step) + 1 for size, step in zip(sizes, op.steps, strict=True))
    offsets = tuple(span - 1 if step < 0 else 0 for span, step in zip(spans, op.steps, strict=True))
    axes = tuple(axis for axis, span in enumerate(spans) if span != extents[axis])
    parts: list[tuple[Op, list[int], tuple[int, ...]]] = []
    if axes:
        starts = [int(op.starts[axis]) - offsets[axis] for axis in axes]
        parts.append((ops.DynamicSlice(axes, tuple(spans[axis] for axis in axes)), starts, spans))
    if not axes or any(step != 1 for step in op.steps):
        parts.append((ops.Slice(offsets, sizes, op.steps), [], sizes))
    return parts


def position(index: int) -> LazyValue:
    """An index as an operand."""
    return LazyValue((DType.int64, ()), np.array(index, np.int64))

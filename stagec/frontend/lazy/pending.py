"""Ops on values: each gives a value that is pending, unless its chain has grown long enough."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stagec.errors import user_location
from stagec.frontend.lazy.evaluation import check_indices, compute
from stagec.frontend.lazy.values import Layout, LazyValue, pending_in_order
from stagec.frontend.views import Step
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import Op
from stagec.ir.types import HOST, TensorType
from stagec.runtime.arrays.placement import copy_to

#: A pending chain is computed once it is between this long and twice as long.
_LONG_CHAIN = 192
#: One that goes on from such a cut is likely a loop's, and shorter pieces of it compile sooner.
_NEXT_PIECE = 40
#: A pending chain is computed once it keeps this many bytes, and eight times those of its end.
_MANY_BYTES = 256 << 20


@lru_cache(maxsize=4096)
def infer(op: Op, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """The layouts of the outputs of `op`."""
    node = Node(op, [Value(TensorType(*layout)) for layout in layouts])
    return tuple((output.dtype, tuple(map(int, output.shape))) for output in node.outputs)


def apply(op: Op, operands: Sequence[LazyValue], layout: Layout) -> LazyValue:
    """The only output of `op`, which has `layout`."""
    if type(op) is ops.Slice:
        value = _slice(op, operands[0])
    else:
        value = LazyValue.pending(op, operands, layout)
        if isinstance(op, ops.Indexed):
            value.location = user_location()
            check_indices(value)
    if value.array is not None:
        return value
    if value.held_bytes > _MANY_BYTES and value.held_bytes > 8 * value.nbytes:
        compute([value])
    elif value.depth >= _LONG_CHAIN:
        _cut_if_due(value)
    elif value.depth <= _LONG_CHAIN - _NEXT_PIECE:
        value.landmark = 0  # How a chain began does not come again.
    return value


def follow(value: LazyValue, steps: Sequence[Step]) -> LazyValue:
    """The value that the steps of a view lead to. They are known to fit."""
    for step in steps:
        shape: Any = step.shape
        value = apply(step.op, [value], (value.layout[0], shape))
    return value


def _cut_if_due(value: LazyValue) -> None:
    """Computes a long chain if it ends in the largest history that has come along it.

    The pieces thus begin at the same point of the loop that makes the chain, even if each op of the
    loop occurs in it several times, and one program serves them all.
    """
    is_landmark = value.history == value.landmark
    due = _LONG_CHAIN if is_landmark else 2 * _LONG_CHAIN
    if value.depth >= due and _true_depth(value) >= due:
        compute([value])
        value.depth, value.landmark = _LONG_CHAIN - _NEXT_PIECE, value.history if is_landmark else 0


def _true_depth(end: LazyValue) -> int:
    """Counts the ops again: a branch beside the last cut still counts those that it computed."""
    for value in pending_in_order([end]):
        value.depth = 1 + max([operand.depth for operand in value.operands], default=0)
    return end.depth


def _slice(op: ops.Slice, source: LazyValue) -> LazyValue:
    """A slice whose starts are operands, so that `x[i]` is one program for every `i`."""
    dtype, extents = source.layout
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

"""Ops on cells: each gives a cell that is pending, unless its chain has grown long enough."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stagec.errors import user_location
from stagec.frontend.lazy.cells import Cell, Layout
from stagec.frontend.lazy.evaluation import check_indices, compute
from stagec.ir import ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import Op
from stagec.ir.types import HOST, TensorType
from stagec.runtime.placement import copy_to

#: A pending chain is computed once it is between this long and twice as long.
_LONG_CHAIN = 192
#: A pending chain is computed once it keeps this many bytes, and eight times those of its end.
_MANY_BYTES = 256 << 20


@lru_cache(maxsize=4096)
def infer(op: Op, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """The layouts of the outputs of `op`."""
    node = Node(op, [Value(TensorType(*layout)) for layout in layouts])
    return tuple((output.dtype, tuple(map(int, output.shape))) for output in node.outputs)


def apply(op: Op, operands: Sequence[Cell], layout: Layout) -> Cell:
    """The only output of `op`, which has `layout`."""
    if isinstance(op, ops.Slice):
        cell = _slice(op, operands[0])
    else:
        cell = Cell.pending(op, operands, layout)
        if isinstance(op, ops.Indexed):
            cell.location = user_location()
            check_indices(cell)
    if cell.array is None and _is_due(cell):
        compute([cell])
    return cell


def _is_due(cell: Cell) -> bool:
    """Whether the chain that ends in `cell` should not grow any further.

    A long chain is cut at its op with the largest key. Its pieces thus begin at the same point of
    the loop that makes it, and one program serves them all.
    """
    if cell.depth >= _LONG_CHAIN:
        return cell.op.key == cell.landmark or cell.depth >= 2 * _LONG_CHAIN
    return cell.held_bytes > _MANY_BYTES and cell.held_bytes > 8 * cell.nbytes


def _slice(op: ops.Slice, source: Cell) -> Cell:
    """A slice whose starts are operands, so that `x[i]` is one program for every `i`."""
    dtype, extents = source.layout
    sizes = tuple(map(int, op.shape))
    if 0 in sizes:
        empty = np.empty(sizes, dtype.dtype)
        return Cell((dtype, sizes), copy_to(empty, source.device or HOST), source.device)
    spans = tuple((size - 1) * abs(step) + 1 for size, step in zip(sizes, op.steps, strict=True))
    offsets = tuple(span - 1 if step < 0 else 0 for span, step in zip(spans, op.steps, strict=True))
    axes = tuple(axis for axis, span in enumerate(spans) if span != extents[axis])
    if axes:
        starts = [position(int(op.starts[axis]) - offsets[axis]) for axis in axes]
        window = ops.DynamicSlice(axes, tuple(spans[axis] for axis in axes))
        source = Cell.pending(window, [source, *starts], (dtype, spans))
        if all(step == 1 for step in op.steps):
            return source
    return Cell.pending(ops.Slice(offsets, sizes, op.steps), [source], (dtype, sizes))


def position(index: int) -> Cell:
    """An index as an operand."""
    return Cell((DType.int64, ()), np.array(index, np.int64))

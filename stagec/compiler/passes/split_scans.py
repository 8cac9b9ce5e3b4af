"""Cuts a long running total of few rows into blocks that threads can share.

One kernel finds the total of each block, and a second scans each block from the total of those
before it. The blocks follow from the shape alone, so every thread count gives the same result.
"""

from __future__ import annotations

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.ops.terms import Term

#: With this many rows, or strips of so many columns, the threads can share those instead.
_ENOUGH_ROWS, _STRIP = 8, 16
_MOST_BLOCKS = 64
#: A block has at least this many elements, and is a whole number of vectors on every CPU.
_BLOCK_ELEMENTS, _BLOCK_ALIGNMENT = 1 << 14, 64
#: Fewer blocks than this would not make up for reading the operand twice.
_FEWEST_BLOCKS = 4


def split_scans(entry: Graph) -> Graph:
    """Turns each such scan into a partial reduction and a `ScanBlocks`."""
    blocks = {node: block for node in entry.all_nodes() if (block := _block(node)) is not None}

    def split(rewriter: Rewriter, node: Node) -> Term | None:
        if node not in blocks:
            return None
        assert isinstance(node.op, ops.Scan)
        (x,), reducer, axis = rewriter.operands(node), node.op.reducer, node.op.axis
        wide = x.cast(DType.float64) if x.dtype.is_float and reducer == "sum" else x
        totals = wide.apply(ops.PartialReduce(reducer, (axis,), axis, blocks[node]))
        return x.apply(ops.ScanBlocks(reducer, axis, blocks[node]), totals)

    return rewrite(entry, split) if blocks else entry


def _block(node: Node) -> Size | None:
    """The length of the blocks that a node is cut into, if it is a scan that gains by that."""
    if not isinstance(node.op, ops.Scan):
        return None
    dtype, shape, axis = node.output.dtype, node.output.shape, node.op.axis
    # Parts of a product could overflow where the whole does not. A float64 sum would show the
    # change of order, and might even fall where nothing negative is added.
    if dtype is DType.float64 or (dtype.is_float and node.op.reducer == "prod"):
        return None
    rows, columns = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
    if dims.bounds(rows * dims.ceil_divide(columns, _STRIP))[1] >= _ENOUGH_ROWS:
        return None
    least = dims.ceil_divide(_BLOCK_ELEMENTS, dims.maximum(columns, 1))
    block = dims.maximum(dims.maximum(least, dims.ceil_divide(shape[axis], _MOST_BLOCKS)), 1)
    if dims.bounds(shape[axis] // dims.maximum(least, 1))[1] < _FEWEST_BLOCKS:
        return None
    return dims.round_up(block, _BLOCK_ALIGNMENT)

"""How large the tiles of attention are, and in which dtype they are multiplied."""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.codegen.gpu.attention.operands import narrow_dtype
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.wgmma import STRIP
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node

THREADS = 128
#: The longest row of a tile of queries or keys. Longer ones are multiplied in parts.
_DEPTH_BYTES = 512
#: The most columns of values that a block takes. Further ones go to other blocks.
_MOST_COLUMNS = 128


class Blocking(NamedTuple):
    """What a block holds at once: queries, keys, terms of their products, and columns of values."""

    dtype: DType
    queries: int
    keys: int
    depth: int
    columns: int
    #: The warpgroups that multiply by `wgmma`, if any.
    warp_groups: int = 0
    #: The blocks that a multiprocessor must have the registers for.
    residents: int = 1

    @property
    def threads(self) -> int:
        return THREADS * max(self.warp_groups, 1)


def choose_blocking(kernel: GpuKernel, node: Node) -> Blocking:
    """The largest tiles that fit the registers, with fewer queries if blocks would be scarce."""
    dtype = _multiplied_dtype(kernel, node)
    *batch, queries, value_size = node.output.shape
    depth = _covering(node.inputs[0].shape[-1], 16, _DEPTH_BYTES // dtype.itemsize)
    columns = _covering(value_size, 32 if dtype is DType.float32 else 16, _MOST_COLUMNS)
    keys = 64 if max(depth, columns) <= 64 else 32

    def may_fill_gpu(height: int) -> bool:
        blocks = dims.product((*batch, dims.floor_divide(queries, height)))
        return dims.bounds(blocks)[1] >= 2 * kernel.target.multiprocessors

    if dtype is DType.float64:
        return Blocking(dtype, 32, 32, depth, min(columns, _MOST_COLUMNS // 2))
    if dtype is DType.float32:
        return Blocking(dtype, 64 if may_fill_gpu(64) else 32, keys, depth, columns)
    # Tall tiles halve the reads of shared memory, but leave no registers for a mask or for bounds.
    is_plain = all(dims.product(x.shape[-2:]) == 1 or x.dtype.is_integer for x in node.inputs[3:])
    fills_strips = node.inputs[0].shape[-1] == depth and {depth, columns} <= {STRIP, 2 * STRIP}
    if kernel.target.is_hopper and is_plain and fills_strips:
        return Blocking(dtype, 64, 64, depth, columns, warp_groups=1)
    if is_plain and depth <= 128 and isinstance(queries, int) and may_fill_gpu(128):
        return Blocking(dtype, 128, keys, depth, columns)
    return Blocking(dtype, 64, 64, depth, columns)


def _multiplied_dtype(kernel: GpuKernel, node: Node) -> DType:
    """A 16-bit float if the operands are, and the result is rounded as the weights then will be."""
    dtype, *others = {narrow_dtype(value) for value in node.inputs[:3]}
    readers = [reader.op for reader in kernel.graph.readers()[node.output]]
    return dtype if not others and readers == [ops.Cast(dtype)] else node.output.dtype


def _covering(size: Size, multiple: int, most: int) -> int:
    """A tile's side for an axis of `size`. For a symbolic one it is a middling guess."""
    wanted = min(max(size, 1), most) if isinstance(size, int) else most // 2
    return -(-wanted // multiple) * multiple

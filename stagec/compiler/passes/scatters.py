"""The *free* axes of a scatter, along which each update goes to the place that it has itself.

No update crosses such an axis, so threads can share it, and a kernel can finish one *slab* of the
result after another. A slab has one index along each of the free axes that come before all others.
"""

from __future__ import annotations

from stagec.compiler.passes.accesses import Variables, behind_views, picked_index, variables_in
from stagec.ir import dims, ops
from stagec.ir.dims import Shape
from stagec.ir.graph import Node
from stagec.ir.indices import broadcast_index

#: A slab of up to this many bytes stays in the second cache.
_SMALL_SLAB = 256 << 10


def scatter_of(node: Node) -> ops.Scatter:
    """The scatter that `node` makes, in a tensor or in a buffer."""
    op = node.op.scatter if isinstance(node.op, ops.BufferScatter) else node.op
    assert isinstance(op, ops.Scatter)
    return op


def free_axes(node: Node) -> dict[int, int]:
    """For each free axis of the operand, that of the updates. Axes of size 1 are left out."""
    (x, updates, *indices), axis = node.inputs, scatter_of(node).axis
    point = Variables("s").over(updates.shape)
    end, picks = axis + len(indices), picked_index(axis, point, x.shape, len(indices))
    free = {other: other for other in range(axis)}
    free |= {other: other - end + axis + len(picks) for other in range(end, len(x.shape))}
    for other, index in enumerate(indices, axis):
        source, at = behind_views(index, broadcast_index(picks, index.shape))
        if isinstance(source.op, ops.Iota) and variables_in(at) and at[0] in point:
            own = point.index(at[0])
            if updates.shape[own] == x.shape[other] and own not in free.values():
                free[other] = own
    return {other: free[other] for other in sorted(free) if x.shape[other] != 1}


def slab_shape(node: Node) -> Shape:
    """The last axes of the operand, from the first one that is picked."""
    shape, free = node.inputs[0].shape, free_axes(node)
    picked = (axis for axis, size in enumerate(shape) if size != 1 and axis not in free)
    return shape[next(picked, 0) :]


def has_small_slabs(node: Node) -> bool:
    """Whether `node` is a scatter that a CPU's thread can make in its scratch memory."""
    if not isinstance(node.op, ops.Scatter):
        return False
    nbytes = dims.product(slab_shape(node)) * node.output.dtype.itemsize
    return dims.bounds(nbytes)[1] <= _SMALL_SLAB

"""Moves a permute from the operands of one op to its result: `op(permute(x))` is `permute(op'(x))`.

The op then works on its operand in the order in which that lies in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Node, Value
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term

_Entry = TypeVar("_Entry")


def moves_last_axis(op: Op | None) -> bool:
    """Whether `op` is a permute that breaks up the rows of its operand."""
    return isinstance(op, ops.Permute) and op.axes[-1:] != (len(op.axes) - 1,)


def leading_operands(node: Node) -> Sequence[Value]:
    """The operands whose permute can move past `node`."""
    match node.op:
        case ops.Pointwise() | ops.Cast():
            return [x for x in node.inputs if x.shape == node.output.shape]
        case ops.Concat():
            return node.inputs
        case ops.Broadcast(shape) if len(shape) != len(node.inputs[0].shape):
            return ()
        case (
            ops.Broadcast() | ops.Reshape() | ops.Slice() | ops.Windows() | ops.Pad() | ops.Gather()
        ):
            return node.inputs[:1]
        case ops.Reduce() if not isinstance(node.op, ops.PartialReduce):
            return node.inputs
    return ()


def sink_permute(permute: ops.Permute, op: Op, operands: Sequence[Term]) -> Term | None:
    """`op` on `operands`, of which `permute` makes a leading one, with that permute coming last."""
    x, *others = operands
    order = _inverse(permute.axes)
    match op:
        case ops.Reshape(shape):
            return _reshape(x, permute, shape)
        case ops.Gather(axis):
            return _gather(x.permute(*order), permute, axis, others)
        case ops.Windows():
            windows = x.permute(*order).apply(op.map_axes(permute.axes.__getitem__))
            return windows.permute(*permute.axes, *range(x.rank, windows.rank))
        case ops.Broadcast(shape):
            op = ops.Broadcast(_reordered(shape, order))
        case ops.Slice(starts, shape, steps):
            op = ops.Slice(
                _reordered(starts, order), _reordered(shape, order), _reordered(steps, order)
            )
        case ops.Pad(before, after):
            op = ops.Pad(_reordered(before, order), _reordered(after, order))
        case ops.Reduce() | ops.Concat():
            op = op.map_axes(permute.axes.__getitem__).normalized(x.shape)
    moved = [
        y.reshape(*[1] * (len(order) - y.rank), *y.shape).permute(*order) if y.rank else y
        for y in operands
    ]
    return x.make(op, *moved).apply(permute)


def _gather(source: Term, permute: ops.Permute, axis: int, indices: list[Term]) -> Term | None:
    """The gather from `source` before its `permute`, if the indexed axes are adjacent there too."""
    start, end = permute.axes[axis], axis + len(indices)
    if permute.axes[axis:end] != tuple(range(start, start + len(indices))):
        return None
    y = source.apply(ops.Gather(start), *indices)
    growth = y.rank - source.rank
    kept = [place + growth if place > start else place for place in permute.axes]
    return y.permute(*kept[:axis], *range(start, start + len(indices) + growth), *kept[end:])


def _reshape(x: Term, permute: ops.Permute, shape: Shape) -> Term | None:
    """Splits and joins the axes of the permuted `x` where they lie in memory.

    Axes that are joined but lie apart, as in a pixel shuffle, move to the longest of them.
    """
    if 0 in x.shape:
        return None
    cuts = _starts(x.shape).keys() & _starts(shape).keys()
    old, new = _groups(x.shape, cuts), _groups(shape, cuts)
    places = {
        cut: permute.axes[max(axes, key=lambda axis: dims.bounds(x.shape[axis])[1])]
        for cut, axes in old.items()
    }
    groups = sorted(places, key=places.__getitem__)
    joined = [axis for cut in groups for axis in old[cut]]
    source = x.permute(*_inverse(permute.axes))
    if joined != sorted(joined, key=permute.axes.__getitem__):
        if groups[-1] == list(old)[-1]:
            return None  # The same axis comes last in either order, so nothing is gained.
        source = x.permute(*(axis for axis in range(x.rank) if axis not in joined), *joined)
    order = _with_unit_axes([axis for cut in groups for axis in new[cut]], len(shape))
    return source.reshape(*_reordered(shape, order)).permute(*_inverse(order))


def _starts(shape: Shape) -> dict[Size, int]:
    """The axes of several elements, each under the number of elements in the axes before it."""
    return {dims.product(shape[:axis]): axis for axis, size in enumerate(shape) if size != 1}


def _groups(shape: Shape, cuts: set[Size]) -> dict[Size, list[int]]:
    """The axes of several elements, in runs that each begin at one of the `cuts`."""
    groups: dict[Size, list[int]] = {}
    run: list[int] = []
    for count, axis in _starts(shape).items():
        if count in cuts:
            run = groups[count] = []
        run.append(axis)
    return groups


def _with_unit_axes(order: list[int], rank: int) -> list[int]:
    """`order` with the missing axes. Leading ones stay first, and others stay with a neighbor."""
    first, last = min(order, default=rank), max(order, default=rank)
    for axis in reversed(range(first, last)):
        if axis not in order:
            order.insert(order.index(axis + 1), axis)
    for axis in range(last + 1, rank):
        order.insert(order.index(axis - 1) + 1, axis)
    return [*range(first), *order]


def _reordered(entries: Sequence[_Entry], order: Sequence[int]) -> tuple[_Entry, ...]:
    return tuple(entries[axis] for axis in order)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)

"""Has a scatter combine its updates in a wider dtype, so that each total is rounded once."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.passes.patterns import behind
from stagec.ir import dims, ops
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.rules import Rules
from stagec.ir.terms import Term

#: A scatter that may combine more updates than this in one place carries its totals in float64.
_MOST_FLOAT32_UPDATES = 256
#: Sorting one pick takes about as long as widening this many elements and narrowing them again.
_SORTING_COST = 256
#: So few picks are sorted if the tensor may be large, although it may also turn out to be small.
_FEW_PICKS = 4096


def totals_dtype(scatter: Node) -> DType:
    """The dtype in which a scatter's updates to one place combine without drifting."""
    dtype, indices = scatter.output.dtype, scatter.inputs[2:]
    picks = list(Rules().broadcast(*(index.shape for index in indices)))
    for index in indices:
        long_axes = [axis for axis in range(-len(index.shape), 0) if index.shape[axis] != 1]
        if len(long_axes) == 1 and isinstance(behind(index, ops.Reshape).op, ops.Iota):
            picks[long_axes[0]] = 1  # Picks that differ along this axis go to different places.
    most = dims.bounds(dims.product(picks))[1]
    if not dtype.is_float or most <= 1:
        return dtype
    return dtype.widened if most <= _MOST_FLOAT32_UPDATES else DType.float64


def scatter_in(wide: DType, op: ops.Scatter, x: Term, updates: Term, *indices: Term) -> Term:
    """`op` with totals of `wide`. If it picks few places only those are widened.

    It then ends in a plain scatter into `x`, which a loop can make in place.
    """
    picks = Rules().broadcast(*(index.shape for index in indices))
    most_picks = dims.bounds(dims.product(picks))[1]
    fewest, most = dims.bounds(x.value.type.size)
    if not most_picks * _SORTING_COST < (most if most_picks <= _FEW_PICKS else fewest):
        return x.cast(wide).apply(op, updates.cast(wide), *indices).cast(x.dtype)
    axis, end = op.axis, op.axis + len(indices)
    slots = _first_equal(_places(indices, x.shape[axis:end], picks))
    flat = (*x.shape[:axis], *slots.shape, *x.shape[end:])
    old = x.apply(ops.Gather(axis), *indices)
    totals = old.reshape(*flat).cast(wide).apply(op, updates.reshape(*flat).cast(wide), slots)
    new = totals.apply(ops.Gather(axis), slots).cast(x.dtype).reshape(*old.shape)
    return x.apply(ops.Scatter(axis, "replace"), new, *indices)


def _places(indices: Sequence[Term], extents: Shape, picks: Shape) -> Term:
    """A vector with the row-major position that each pick has in the indexed axes."""
    places = indices[0].make(ops.Constant.scalar(0, DType.int64))
    for index, extent in zip(indices, extents, strict=True):
        places = places * extent + index.cast(DType.int64).map("remainder", extent)
    return places.broadcast(*picks).reshape(dims.product(picks))


def _first_equal(keys: Term) -> Term:
    """For each element of a vector, the position of the first one that equals it."""
    ranks, order = keys.positions(0), keys.apply(ops.ArgSort(False, *keys.shape))
    ordered = keys.apply(ops.Gather(0), order)
    is_first = ordered.map("not_equal", ordered.apply(ops.Gather(0), ranks - 1))
    firsts = order.apply(ops.Gather(0), ranks.where(is_first, 0).apply(ops.Scan("max", 0)))
    return ranks.apply(ops.Scatter(0, "replace"), firsts, order)

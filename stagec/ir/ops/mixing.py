"""Applies the tables of a resize: to all axes at once, or in a pass for each.

Along the last axis a kernel loads each lane by itself, and along any other it loads whole vectors.
So one pass suffices unless the last axis is resized, and then that one's pass should be short.
"""

from __future__ import annotations

from collections.abc import Sequence

from stagec.ir import dims
from stagec.ir.indices import replace_axis
from stagec.ir.ops.indexing import Gather
from stagec.ir.ops.samplers import Taps
from stagec.ir.ops.taps import FEW_TAPS, Stored, sum_of_taps, tap_of
from stagec.ir.ops.terms import Term

#: The last axis is transposed if it has more taps than this, and at least so many rows.
_MOST_TAPS_BY_LANES, _FEWEST_ROWS = 2, 16


def resampled(x: Term, axes: Sequence[Taps]) -> Term:
    """`x`, with each of `axes` sampled as its tables say. They are in the order of the axes."""
    if not axes:
        return x
    if _suit_one_pass(axes, x.rank):
        return _mixed(x, axes).cast(x.dtype)
    y = x
    for taps in sorted(axes, key=lambda taps: _turn(taps, x.rank)):
        y = _pass(y, taps)
    return y.cast(x.dtype)


def _are_few(axes: Sequence[Taps]) -> bool:
    count = dims.product(taps.per_sample for taps in axes)
    return isinstance(count, int) and count <= FEW_TAPS


def _suit_one_pass(axes: Sequence[Taps], rank: int) -> bool:
    first, last = axes[0].axis.number, axes[-1].axis.number
    only_picks = axes[0].weights is None and not any(taps.axis.may_grow for taps in axes[:-1])
    are_adjacent = last - first == len(axes) - 1
    return are_adjacent and _are_few(axes) and (last < rank - 1 or only_picks)


def _turn(taps: Taps, rank: int) -> int:
    """The last axis is resized when the tensor is smallest."""
    if taps.axis.number == rank - 1:
        return 1
    return 2 if taps.axis.may_grow else 0


def _pass(x: Term, taps: Taps) -> Term:
    """Resizes one axis. If that is the last and has many taps, transposing it is cheaper."""
    number = taps.axis.number
    has_rows = 0 < number == x.rank - 1 and dims.bounds(x.shape[-2])[1] >= _FEWEST_ROWS
    if has_rows and dims.bounds(taps.per_sample)[1] > _MOST_TAPS_BY_LANES:
        moved = taps._replace(axis=taps.axis._replace(number=number - 1))
        return _pass(x.apply(Stored()).transpose(), moved).apply(Stored()).transpose()
    return _mixed(x, [taps]) if _are_few([taps]) else _reduced(x, taps)


def _mixed(x: Term, axes: Sequence[Taps]) -> Term:
    """One elementwise pass over adjacent `axes`."""
    source = x.apply(Stored()) if any(a.weights or a.axis.may_grow for a in axes) else x

    def mix(indices: list[Term]) -> Term:
        """The samples for which the taps of the first axes are chosen."""
        if len(indices) == len(axes):
            return source.apply(Gather(axes[0].axis.number), *indices)
        taps, later = axes[len(indices)], [1] * (len(axes) - 1 - len(indices))

        def weighted(number: int) -> Term:
            elements = mix([*indices, tap_of(taps.indices, number).reshape(taps.axis.new, *later)])
            if taps.weights is None:
                return elements
            return _weighted(elements, tap_of(taps.weights, number), taps)

        return sum_of_taps(int(taps.per_sample), weighted)

    return mix([])


def _reduced(x: Term, taps: Taps) -> Term:
    """A pass that sums over an axis of taps."""
    assert taps.weights is not None
    number = taps.axis.number
    elements = x.apply(Stored()).apply(Gather(number), taps.indices)
    total = _weighted(elements, taps.weights, taps).reduce("sum", number)
    return total.reshape(*replace_axis(x.shape, number, taps.axis.new))


def _weighted(elements: Term, weights: Term, taps: Taps) -> Term:
    later_axes = elements.rank - taps.axis.number - weights.rank
    weights = weights.reshape(*weights.shape, *[1] * later_axes)
    products = elements.widen() * weights
    return products.where(weights.map("not_equal", 0), 0) if taps.has_idle_taps else products

"""Finds the first few entries of a long row, in scratch memory that grows with their number alone.

One pass finds a bound on the keys that can be among them. A second collects the few elements within
that bound, and only those are sorted.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes
from stagec.compiler.codegen.cpu.sorting.entries import Layout, key_dtype, lane_bits
from stagec.compiler.codegen.cpu.sorting.merge_sort import Room, fits_one_chunk, sort, sort_chunk
from stagec.compiler.codegen.cpu.sorting.rows import Stretch
from stagec.ir import dims
from stagec.ir.dims import Size

#: What making a key and comparing it costs, in the units of `cost_of`.
KEY_COST = 8


def first_entries(kernel: Kernel, layout: Layout, stretch: Stretch, count: Size) -> Ptr:
    """The first `count` entries of `stretch` in order, or all if it has fewer."""
    b, dtype, wanted = kernel.builder, key_dtype(stretch.dtype), kernel.value(count)
    vectors = kernel.vectors_for(KEY_COST + kernel.cost)
    width = vectors * kernel.target.lanes(dtype)
    most_held = 2 * count + width
    room, staged = Room.of(kernel, layout, most_held + width), kernel.scratch(dtype, width)

    def keep_first(held: Val) -> list[Val]:
        """Drops all but the first entries. A later element must then have a lesser key."""
        sort(layout, room, held)
        last = layout.key(layout.load(room.entries, (wanted - 1).maximum(0))).to(dtype)
        return [wanted, last.maximum(dtype.lowest + 1) - 1]

    def collect(lanes: Lanes, state: list[Val]) -> list[Val]:
        (held, bound), keys = state, stretch.keys(lanes)
        first = kernel.value(stretch.span.start + lanes.offset)

        def append(state: list[Val]) -> list[Val]:
            held, pending = state
            lane = pending.unary("math.cttz")
            layout.store(room.entries, held, layout.entry(staged[lane], first + lane))
            return [held + 1, pending & (pending - 1)]

        def append_all() -> list[Val]:
            staged.store(keys)
            total, _ = b.repeat([held, lane_bits(passes)], lambda state: state[1].ne(0), append)
            is_full = total > kernel.value(most_held)
            return b.choose(is_full, lambda: keep_first(total), lambda: [total, bound])

        passes = keys <= bound if lanes.mask is None else (keys <= bound) & lanes.mask.lanes
        return b.choose(passes.any(), append_all, lambda: state)

    bound = _bound_on_keys(kernel, stretch, count, width)
    held, _ = kernel.fold(stretch.span, width, [b.index(0), bound], collect)
    sort(layout, room, held)
    return room.entries


def _bound_on_keys(kernel: Kernel, stretch: Stretch, count: Size, width: int) -> Val:
    """A key that at least `count` elements do not exceed, and seldom many more.

    The elements are dealt into twice as many groups. The least of each group is an element, so the
    first `count` of those are a sample that is close to the first `count` of all.
    """
    b, groups = kernel.builder, dims.round_up(dims.maximum(2 * count, 1), width)
    layout = Layout.of(kernel.target, "values", stretch.dtype, groups)
    room, highest = Room.of(kernel, layout, groups), layout.dtype.highest
    minima, end = room.entries, kernel.value(groups)

    def lower(lanes: Lanes, group: Val) -> Val:
        keys = lanes.masked(stretch.keys(lanes), highest)
        (minima + group).store((minima + group).load(width).minimum(keys))
        return (group + width < end).select(group + width, 0)

    minima.fill(0, end.maximum(layout.chunk), b.constant(highest, layout.dtype, layout.lanes))
    kernel.accumulate(stretch.span, width, b.index(0), lower)
    if fits_one_chunk(layout, groups):
        sort_chunk(layout, minima, minima)
    else:
        sort(layout, room, end)
    return minima[(kernel.value(count) - 1).maximum(0)]

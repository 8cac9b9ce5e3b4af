"""The generator of scatters.

Tasks cut the result along the free axes of `passes/scatters.py`. If each index picks a long row,
they also take a range of those rows each, and skip the others. So all updates of one element fall
to one task, which applies them in their order. If the kernel goes on to round the totals, a task
keeps them in scratch memory, one slab at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along
from stagec.compiler.codegen.cpu.kernel import THREADS, Kernel, even_tasks, split_evenly
from stagec.compiler.codegen.math import conversions
from stagec.compiler.codegen.math.elementwise import apply_rounded
from stagec.compiler.passes.accesses import (
    Variables,
    behind_views,
    cost_of,
    picked_index,
    variables_in,
)
from stagec.compiler.passes.scatters import free_axes, scatter_of, slab_shape
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, broadcast_index, flatten_index, replace_axis

#: What an update costs besides computing it, in the units of `cost_of`: in a vector, and alone.
_VECTOR_COST, _SCALAR_COST = 4, 24
#: A loop scatters in place, so a copy counts as no more than this many times its updates.
_MOST_COPY_WEIGHT = 64
#: A task takes at least so many neighboring elements of each row that it updates. Threads slow each
#: other down on narrow strips, so those are wider if the task can take a range of rows instead.
_LEAST_STRIP, _LEAST_WIDE_STRIP = 64, 1024
#: What it costs to find that an update goes to another task's range.
_LOOKING_COST = 64

_Body = Callable[[Index, Mask | None], None]


def emit_scatter(kernel: Kernel, node: Node) -> None:
    """Each task copies its part of the operand, and then updates that part."""
    _Scatter(kernel, node).emit()


class _Scatter:
    """The loops of a scatter. `free`, `trailing` and `picked` name axes of its operand."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        self.kernel, self.node, self.op = kernel, node, scatter_of(node)
        self.x, self.updates, *self.indices = node.inputs
        self.result = node.output if node.outputs else self.x
        # The `memory` that is updated has the last axes of the result, whose sizes are `held`.
        if node is kernel.root:
            self.memory, self.held = kernel.memory[self.result], self.x.shape
        else:
            self.held = slab_shape(node)
            self.memory = kernel.scratch(self.x.dtype, dims.product(self.held))
        self.free = free_axes(node)
        self.trailing = self._find_trailing_axes()
        self.picked = [axis for axis in _long_axes(self.x.shape) if axis not in self.free]
        self.has_vectors = bool(self.trailing) and not self._picks_vary_along(self.trailing[-1:])
        picks_rows = self.has_vectors and not self._picks_vary_along(self.trailing)
        self.has_ranges = picks_rows and bool(self.picked)

    def _picks(self, index: Index) -> Index:
        return picked_index(self.op.axis, index, self.x.shape, len(self.indices))

    def _find_trailing_axes(self) -> list[int]:
        """The free axes that come after all others, in the operand and in the updates."""
        own, theirs = _long_axes(self.x.shape), _long_axes(self.updates.shape)
        trailing: list[int] = []
        while own and theirs and self.free.get(own[-1]) == theirs.pop():
            trailing.insert(0, own.pop())
        return trailing

    def _picks_vary_along(self, axes: Sequence[int]) -> bool:
        """Whether the run-time indices vary along any of these free axes."""
        point = Variables("s").over(self.updates.shape)
        variables = variables_in(tuple(point[self.free[axis]] for axis in axes))
        picks, axes_of_indices = self._picks(point), enumerate(self.indices, self.op.axis)
        given = [indices for axis, indices in axes_of_indices if axis not in self.free]
        read = (behind_views(x, broadcast_index(picks, x.shape))[1] for x in given)
        return any(variables & variables_in(index) for index in read)

    def emit(self) -> None:
        kernel, shape = self.kernel, self.x.shape
        outer = [axis for axis in self.free if axis not in self.trailing]
        rows, cost = count_of(shape, outer), self._cost(outer)
        strips = self._count_strips(rows, cost)
        ranges = self._count_ranges(rows * strips, cost // strips, outer)
        grid = rows, strips, ranges
        with kernel.each(split_evenly(kernel, dims.product(grid), cost // strips // ranges)) as at:
            row, strip, number = kernel.unflatten(at, grid)
            index = index_along(shape, outer, row)
            part = {axis: Span(shape[axis], index[axis], index[axis] + 1) for axis in outer}
            for axis in self.trailing[:1]:
                unit = kernel.width if len(self.trailing) == 1 else 1
                part[axis] = kernel.share(shape[axis], unit, strips, strip)
            if ranges != 1:
                part[self.picked[0]] = kernel.share(shape[self.picked[0]], 1, ranges, number)
            if self.result is not self.x:
                self._copy(part)
            self._update_all(part)
            if self.node is not kernel.root:
                self._each_element(part, self._finish)

    def _updates_in_row(self, outer: Sequence[int]) -> Size:
        taken = [self.free[axis] for axis in outer]
        return dims.product(n for axis, n in enumerate(self.updates.shape) if axis not in taken)

    def _cost(self, outer: Sequence[int]) -> Size:
        """The cost of all that has one index along the `outer` axes."""
        updates = self._updates_in_row(outer)
        elements = dims.product(n for axis, n in enumerate(self.x.shape) if axis not in outer)
        copied = 0 if self.result is self.x else dims.minimum(elements, updates * _MOST_COPY_WEIGHT)
        each = _VECTOR_COST if self.has_vectors else _SCALAR_COST
        return updates * (each + sum(map(cost_of, self.kernel.graph.nodes))) + copied

    def _count_strips(self, rows: Size, cost: Size) -> Size:
        """Into how many parts the trailing axes of each of `rows` are cut."""
        if not self.trailing:
            return 1
        shape, least = self.x.shape, _LEAST_WIDE_STRIP if self.has_ranges else _LEAST_STRIP
        most = dims.minimum(count_of(shape, self.trailing) // least, shape[self.trailing[0]])
        return _parts_of_each(rows, cost, most)

    def _count_ranges(self, rows: Size, cost: Size, outer: Sequence[int]) -> Size:
        """Into how many ranges the picked axis is cut. Each range has to look at every index."""
        if not self.has_ranges:
            return 1
        picks = self._updates_in_row([*outer, *self.trailing])
        most = cost // dims.maximum(picks * _LOOKING_COST, 1)
        for_threads = dims.ceil_divide(THREADS, dims.maximum(rows, 1))
        return _parts_of_each(rows, cost, dims.minimum(most, for_threads))

    def _copy(self, part: dict[int, Span]) -> None:
        kernel = self.kernel

        def copy(index: Index, mask: Mask | None) -> None:
            self._store(index, kernel.elements.at(self.x, index, mask), mask)

        # In a loop the result may be the operand's own memory: see `updated_in_place`.
        source = kernel.memory.get(self.x)
        is_apart = None if source is None else source.to_integer().ne(self.memory.to_integer())
        with nullcontext() if is_apart is None else kernel.builder.when(is_apart):
            self._each_element(part, copy)

    def _each_element(self, part: dict[int, Span], body: _Body) -> None:
        shape = self.x.shape
        _visit(self.kernel, shape, (0,) * len(shape), _long_axes(shape), part, True, body)

    def _finish(self, index: Index, mask: Mask | None) -> None:
        self.kernel.write_from(self.node, index, self._load(index, mask), mask)

    def _update_all(self, part: dict[int, Span]) -> None:
        kernel, shape = self.kernel, self.updates.shape
        spans = {self.free[axis]: span for axis, span in part.items() if axis in self.free}
        inner = [self.free[axis] for axis in self.trailing]
        outer = [axis for axis in _long_axes(shape) if axis not in inner]

        def update_row(index: Index, _: Mask | None) -> None:
            is_own = None
            if self.picked and (own := part.get(self.picked[0])):
                place = kernel.value(self._place(index, None)[self.picked[0]] - own.start)
                is_own = place.to(DType.uint64) < kernel.value(own.length).to(DType.uint64)
            with nullcontext() if is_own is None else kernel.builder.when(is_own):
                _visit(kernel, shape, index, inner, spans, self.has_vectors, self._update)

        _visit(kernel, shape, (0,) * len(shape), outer, spans, False, update_row)

    def _place(self, index: Index, mask: Mask | None) -> Index:
        """The element of the operand that the update at `index` goes to."""
        shape, position = self.x.shape, self.kernel.elements.position
        place = [index[self.free[axis]] if axis in self.free else 0 for axis in range(len(shape))]
        for axis, indices in enumerate(self.indices, self.op.axis):
            if axis in self.picked:
                place[axis] = position(indices, self._picks(index), shape[axis], mask)
        return tuple(place)

    def _update(self, index: Index, mask: Mask | None) -> None:
        kernel, place, combiner = self.kernel, self._place(index, mask), self.op.combiner
        value = kernel.elements.at(self.updates, index, mask)
        if combiner != "replace":
            value = apply_rounded(combiner, [self._load(place, mask), value], self.x.dtype)
        self._store(place, value, mask)

    def _offset(self, place: Index) -> Size:
        return flatten_index(place[len(place) - len(self.held) :], self.held)

    def _load(self, place: Index, mask: Mask | None) -> Val:
        stored = self.kernel.indexer.load(self.memory, self._offset(place), mask, constant=False)
        return conversions.from_storage(stored)

    def _store(self, place: Index, value: Val, mask: Mask | None) -> None:
        stored = conversions.to_storage(value, self.x.dtype)
        self.kernel.indexer.store(self.memory, self._offset(place), stored, mask)


def _parts_of_each(count: Size, cost: Size, most: Size) -> Size:
    """Into how many parts, up to `most`, to cut each of `count` things that have this `cost`."""
    most = dims.maximum(most, 1)
    tasks = even_tasks(count * most, cost // most)
    return dims.maximum(dims.minimum(dims.ceil_divide(tasks, dims.maximum(count, 1)), most), 1)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _visit(
    kernel: Kernel,
    shape: Shape,
    index: Index,
    axes: Sequence[int],
    spans: dict[int, Span],
    has_vectors: bool,
    body: _Body,
) -> None:
    """Runs `body` with `index` moving along `axes` in order, within any `spans` of theirs."""
    if not axes:
        body(index, None)
        return
    axis, *rest = axes
    span = spans.get(axis, Span.whole(shape[axis]))
    if has_vectors and not rest and span.length != 1:
        kernel.sweep(
            span, kernel.width, lambda at: body(replace_axis(index, axis, at.position), at.mask)
        )
    else:
        with kernel.each(span) as position:
            moved = replace_axis(index, axis, position)
            _visit(kernel, shape, moved, rest, spans, has_vectors, body)

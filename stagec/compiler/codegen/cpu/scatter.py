"""The generator of scatters.

Along a *free* axis, each update goes to the place that it has itself. Tasks cut the result along
those axes alone. So all updates of one element fall to one task, which applies them in their order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import Span, count_of, index_along
from stagec.compiler.codegen.cpu.kernel import Kernel, even_tasks, split_evenly
from stagec.compiler.codegen.math import conversions
from stagec.compiler.codegen.math.elementwise import apply_rounded
from stagec.compiler.passes.accesses import Variables, cost_of, picked_index, variables_in
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import Index, broadcast_index, flatten_index, replace_axis
from stagec.ir.op import View

#: What an update costs besides computing it, in the units of `cost_of`: in a vector, and alone.
_VECTOR_COST, _SCALAR_COST = 4, 24
#: A loop scatters in place, so a copy counts as no more than this many times its updates.
_MOST_COPY_WEIGHT = 64
#: A task takes at least so many neighboring elements of each row that it updates.
_LEAST_STRIP = 64


def emit_scatter(kernel: Kernel, node: Node) -> None:
    """Each task copies its part of the operand, and then updates that part."""
    _Scatter(kernel, node).emit()


class _Scatter:
    """The loops of a scatter. `free` and `trailing` name axes of its operand."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        op = node.op.scatter if isinstance(node.op, ops.BufferScatter) else node.op
        assert isinstance(op, ops.Scatter)
        self.kernel, self.op = kernel, op
        self.x, self.updates, *self.indices = node.inputs
        self.result = node.output if node.outputs else self.x
        #: For each free axis of the operand, that of the updates.
        self.free = self._find_free_axes()
        self.trailing = self._find_trailing_axes()
        self.has_vectors = bool(self.trailing) and self._picks_whole_rows()

    def _find_free_axes(self) -> dict[int, int]:
        axis, shape, update_shape = self.op.axis, self.x.shape, self.updates.shape
        point = Variables("s").over(update_shape)
        end, picks = axis + len(self.indices), self._picks(point)
        free = {other: other for other in range(axis)}
        free |= {other: other - end + axis + len(picks) for other in range(end, len(shape))}
        for other, indices in enumerate(self.indices, axis):
            source, at = _behind_views(indices, picks)
            if isinstance(source.op, ops.Iota) and variables_in(at) and at[0] in point:
                own = point.index(at[0])
                if update_shape[own] == shape[other] and own not in free.values():
                    free[other] = own
        return {other: free[other] for other in sorted(free) if shape[other] != 1}

    def _picks(self, index: Index) -> Index:
        return picked_index(self.op.axis, index, self.x.shape, len(self.indices))

    def _find_trailing_axes(self) -> list[int]:
        """The free axes that come after all others, in the operand and in the updates."""
        own, theirs = _long_axes(self.x.shape), _long_axes(self.updates.shape)
        trailing: list[int] = []
        while own and theirs and self.free.get(own[-1]) == theirs.pop():
            trailing.insert(0, own.pop())
        return trailing

    def emit(self) -> None:
        kernel, shape, trailing = self.kernel, self.x.shape, self.trailing
        outer = [axis for axis in self.free if axis not in trailing]
        rows, cost = count_of(shape, outer), self._cost(outer)
        strips: Size = 1
        if trailing:
            most = dims.minimum(count_of(shape, trailing) // _LEAST_STRIP, shape[trailing[0]])
            most = dims.maximum(most, 1)
            tasks = even_tasks(rows * most, cost // most)
            strips = dims.minimum(dims.ceil_divide(tasks, dims.maximum(rows, 1)), most)
        with kernel.each(split_evenly(kernel, rows * strips, cost // dims.maximum(strips, 1))) as n:
            row, strip = kernel.unflatten(n, (rows, strips))
            index = index_along(shape, outer, row)
            part = {axis: Span(shape[axis], index[axis], index[axis] + 1) for axis in outer}
            for axis in trailing[:1]:
                unit = kernel.width if len(trailing) == 1 else 1
                part[axis] = kernel.share(shape[axis], unit, strips, strip)
            if self.result is not self.x:
                self._copy(part)
            update_part = {self.free[axis]: span for axis, span in part.items()}
            _visit(kernel, self.updates.shape, update_part, self.has_vectors, self._update)

    def _cost(self, outer: Sequence[int]) -> Size:
        """The cost of all that has one index along the `outer` axes of the operand."""
        shape, update_shape = self.x.shape, self.updates.shape
        taken = [self.free[axis] for axis in outer]
        updates = dims.product(n for axis, n in enumerate(update_shape) if axis not in taken)
        elements = dims.product(n for axis, n in enumerate(shape) if axis not in outer)
        copied = 0 if self.result is self.x else dims.minimum(elements, updates * _MOST_COPY_WEIGHT)
        each = _VECTOR_COST if self.has_vectors else _SCALAR_COST
        return updates * (each + sum(map(cost_of, self.kernel.graph.nodes))) + copied

    def _picks_whole_rows(self) -> bool:
        """Whether the run-time indices stay the same along the last axis of the updates."""
        point = Variables("s").over(self.updates.shape)
        last = variables_in((point[_long_axes(self.updates.shape)[-1]],))
        return all(
            axis in self.free or not last & variables_in(_behind_views(x, self._picks(point))[1])
            for axis, x in enumerate(self.indices, self.op.axis)
        )

    def _copy(self, part: dict[int, Span]) -> None:
        kernel = self.kernel

        def copy(index: Index, mask: Mask | None) -> None:
            kernel.store(self.result, index, kernel.elements.at(self.x, index, mask), mask)

        # In a loop the result may be the operand's own memory: see `updated_in_place`.
        source, target = kernel.memory.get(self.x), kernel.memory[self.result]
        is_apart = None if source is None else source.to_integer().ne(target.to_integer())
        with nullcontext() if is_apart is None else kernel.builder.when(is_apart):
            _visit(kernel, self.x.shape, part, True, copy)

    def _update(self, index: Index, mask: Mask | None) -> None:
        kernel, shape, combiner = self.kernel, self.x.shape, self.op.combiner
        place = [index[self.free[axis]] if axis in self.free else 0 for axis in range(len(shape))]
        for axis, indices in enumerate(self.indices, self.op.axis):
            if axis not in self.free:
                place[axis] = kernel.elements.position(
                    indices, self._picks(index), shape[axis], mask
                )
        value = kernel.elements.at(self.updates, index, mask)
        if combiner != "replace":
            offset = flatten_index(tuple(place), shape)
            old = kernel.indexer.load(kernel.memory[self.result], offset, mask, constant=False)
            value = apply_rounded(combiner, [conversions.from_storage(old), value], self.x.dtype)
        kernel.store(self.result, tuple(place), value, mask)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _behind_views(indices: Value, picks: Index) -> tuple[Value, Index]:
    """What `indices` are a view of, and the element of it that `picks` reads."""
    index = broadcast_index(picks, indices.shape)
    while isinstance(view := indices.op, View):
        (indices,) = indices.operands
        index = view.source_index(index, indices.shape)
    return indices, index


def _visit(
    kernel: Kernel,
    shape: Shape,
    part: dict[int, Span],
    has_vectors: bool,
    body: Callable[[Index, Mask | None], None],
) -> None:
    """Runs `body` in row-major order. `part` has a span for each axis that is not taken whole."""

    def visit(index: Index, axes: Sequence[int]) -> None:
        if not axes:
            body(index, None)
            return
        axis, span = axes[0], part.get(axes[0], Span.whole(shape[axes[0]]))
        if has_vectors and len(axes) == 1 and span.length != 1:
            kernel.sweep(
                span, kernel.width, lambda at: body(replace_axis(index, axis, at.position), at.mask)
            )
        else:
            with kernel.each(span) as position:
                visit(replace_axis(index, axis, position), axes[1:])

    visit((0,) * len(shape), _long_axes(shape))

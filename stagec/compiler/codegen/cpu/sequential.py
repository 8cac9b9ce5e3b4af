"""The generators of scans, scatters and sorts, whose elements depend on earlier ones."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import count_of, index_along
from stagec.compiler.codegen.cpu.kernel import Kernel, Lanes, distribute
from stagec.compiler.codegen.math import conversions
from stagec.compiler.codegen.math.elementwise import apply_rounded
from stagec.compiler.codegen.math.reductions import Accumulator, Entry, ordered_key, precedes
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import ops
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index, replace_axis

#: What sorting costs for each element, in the units of `cost_of`.
_ELEMENT_COST = 256


def emit_scan(kernel: Kernel, node: Node) -> None:
    """Walks along the axis, with the lanes on a later axis if there is one."""
    assert isinstance(node.op, ops.Scan)
    (x,), axis = node.inputs, node.op.axis
    accumulator = Accumulator(kernel.builder, node.op.reducer, x.dtype, x.shape[axis])
    others = [other for other, size in enumerate(x.shape) if other != axis and size != 1]
    columns = [other for other in others[-1:] if other > axis]

    def scan(index: Index, mask: Mask | None) -> None:
        def step(lanes: Lanes, total: Val) -> Val:
            at = replace_axis(index, axis, lanes.position)
            total = accumulator.add(total, kernel.elements.at(x, at, mask))
            kernel.store(node.output, at, accumulator.finish(total), mask)
            return total

        start = accumulator.start(kernel.indexer.width(*index))
        kernel.accumulate(x.shape[axis], 1, start, step)

    width = kernel.width if columns else 1
    # Without vectors, each element costs as much as a whole vector would.
    element_cost = sum(map(cost_of, kernel.graph.nodes)) * kernel.width // width
    rows = [other for other in others if other not in columns]
    distribute(kernel, x.shape, rows, columns, width, x.shape[axis] * element_cost, scan)


def emit_scatter(kernel: Kernel, node: Node) -> None:
    """Copies, then updates. It is one task, so that equal indices combine in their order."""
    op = node.op.scatter if isinstance(node.op, ops.BufferScatter) else node.op
    assert isinstance(op, ops.Scatter)
    (x, updates, *indices), axis, combiner = node.inputs, op.axis, op.combiner
    elements, result = kernel.elements, node.output if node.outputs else x

    def copy(index: Index, mask: Mask | None) -> None:
        kernel.store(result, index, elements.at(x, index, mask), mask)

    def update(index: Index, mask: Mask | None) -> None:
        place = elements.picked(axis, x, indices, index, mask)
        value = elements.at(updates, index, mask)
        if combiner != "replace":
            offset = flatten_index(place, x.shape)
            old = kernel.indexer.load(kernel.memory[result], offset, mask, constant=False)
            value = apply_rounded(combiner, [conversions.from_storage(old), value], x.dtype)
        kernel.store(result, place, value, mask)

    if result is not x:
        # In a loop the result may be the operand's own memory: see `updated_in_place`.
        source, target = kernel.memory.get(x), kernel.memory[result]
        is_apart = None if source is None else source.to_integer().ne(target.to_integer())
        with nullcontext() if is_apart is None else kernel.builder.when(is_apart):
            _visit_in_order(kernel, x.shape, bool(x.shape), copy)
    _visit_in_order(kernel, updates.shape, axis + len(indices) < len(x.shape), update)


def _visit_in_order(
    kernel: Kernel, shape: Shape, with_vectors: bool, body: Callable[[Index, Mask | None], None]
) -> None:
    rows = range(len(shape) - with_vectors)
    with kernel.each(count_of(shape, rows)) as row:
        index = index_along(shape, rows, row)
        if with_vectors:
            outer = index[:-1]
            kernel.sweep(shape[-1], kernel.width, lambda at: body((*outer, at.position), at.mask))
        else:
            body(index, None)


def emit_argsort(kernel: Kernel, node: Node) -> None:
    """A heapsort of each row, which serves a full sort and the first few of a long row alike."""
    assert isinstance(node.op, ops.ArgSort)
    (x,), count, descending = node.inputs, node.op.count, node.op.descending
    b, length, value = kernel.builder, x.shape[-1], kernel.value
    entries = kernel.scratch(DType.int64, length * 2)

    def sort_row(index: Index, _: Mask | None) -> None:
        with kernel.each(length) as i:
            key = ordered_key(kernel.elements.at(x, (*index[:-1], i)))
            _put(entries, value(i), (~key if descending else key, value(i)))
        b.call_routine("sort_first", _sort_first, entries, value(length), value(count))
        with kernel.each(count) as i:
            kernel.store(node.output, (*index[:-1], i), _get(entries, value(i))[1], None)

    cost = length * _ELEMENT_COST
    distribute(kernel, x.shape, range(len(x.shape) - 1), [], 1, cost, sort_row)


def _get(entries: Ptr, i: Val) -> Entry:
    return entries[i * 2], entries[i * 2 + 1]


def _put(entries: Ptr, i: Val, entry: Entry) -> None:
    entries[i * 2], entries[i * 2 + 1] = entry


def _sort_first(b: Builder, entries: Ptr, length: Val, count: Val) -> None:
    """Leaves the `count` least entries at the front, in order."""
    sift_down, top = partial(b.call_routine, "sift_down", _sift_down, entries), b.index(0)
    with b.loop(0, count // 2) as i:  # Makes a heap of the first `count` entries.
        parent = count // 2 - 1 - i
        sift_down(count, parent, *_get(entries, parent))
    with b.loop(count, (count > 0).select(length, 0)) as i:  # Lesser ones replace its top.
        entry = _get(entries, i)
        with b.when(precedes(entry, _get(entries, top))):
            sift_down(count, top, *entry)
    with b.loop(1, count) as i:  # Moves its top to its end, over and over.
        last = count - i
        entry = _get(entries, last)
        _put(entries, last, _get(entries, top))
        sift_down(last, top, *entry)


def _sift_down(b: Builder, heap: Ptr, size: Val, hole: Val, key: Val, position: Val) -> None:
    """Puts an entry into a heap with the greatest on top, at `hole` or below it."""

    def descend(state: list[Val]) -> list[Val]:
        parent, left = state
        right = (left + 1).minimum(size - 1)
        child = precedes(_get(heap, left), _get(heap, right)).select(right, left)
        greater = _get(heap, child)
        sinks = precedes((key, position), greater)
        _put(heap, parent, greater)
        return [sinks.select(child, parent), sinks.select(child * 2 + 1, size)]

    place, _ = b.repeat([hole, hole * 2 + 1], lambda state: state[1] < size, descend)
    _put(heap, place, (key, position))

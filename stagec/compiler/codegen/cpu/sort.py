"""The generator of sorts. One heap serves a full sort and the first few of a long row alike."""

from __future__ import annotations

from stagec.compiler.codegen.builder.core import Builder
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.grid import distribute
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.kernel.axes import Span
from stagec.compiler.codegen.kernel.indexer import Mask
from stagec.compiler.codegen.numerics.ordering import Entry, ordered_key, precedes
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.indices import Index

_ELEMENT_COST = 256
_WORDS = PointerTo(DType.int64)


def emit_argsort(kernel: Kernel, node: Node) -> None:
    assert isinstance(node.op, ops.ArgSort)
    (x,), count, descending = node.inputs, node.op.count, node.op.descending
    b, length, value = kernel.builder, x.shape[-1], kernel.indexer.value
    entries = kernel.scratch(DType.int64, dims.multiply(length, 2))
    sort_first = b.unit.routine("sort_first", [_WORDS, DType.int64, DType.int64], _sort_first)

    def sort_row(index: Index, _: Mask | None) -> None:
        with kernel.each(Span.whole(length)) as i:
            key = ordered_key(kernel.elements.at(x, (*index[:-1], i)))
            _put(entries, value(i), (~key if descending else key, value(i)))
        b.call(sort_first, entries, value(length), value(count))
        with kernel.each(Span.whole(count)) as i:
            kernel.store(node.output, (*index[:-1], i), _get(entries, value(i))[1], None)

    cost = dims.multiply(length, _ELEMENT_COST)
    distribute(kernel, x.shape, range(len(x.shape) - 1), [], 1, cost, sort_row)


def _get(entries: Ptr, i: Val) -> Entry:
    return entries[i * 2], entries[i * 2 + 1]


def _put(entries: Ptr, i: Val, entry: Entry) -> None:
    entries[i * 2], entries[i * 2 + 1] = entry


def _sort_first(b: Builder, entries: Ptr, length: Val, count: Val) -> None:
    """Leaves the `count` least entries at the front, in order."""
    sift = b.unit.routine("sift_down", [_WORDS, *[DType.int64] * 4], _sift_down)
    top = b.index(0)
    with b.loop(0, count // 2) as i:
        parent = count // 2 - 1 - i
        b.call(sift, entries, count, parent, *_get(entries, parent))
    with b.loop(count, (count > 0).select(length, 0)) as i:
        entry = _get(entries, i)
        with b.when(precedes(entry, _get(entries, top))):
            b.call(sift, entries, count, top, *entry)
    with b.loop(1, count) as i:
        last = count - i
        entry = _get(entries, last)
        _put(entries, last, _get(entries, top))
        b.call(sift, entries, last, top, *entry)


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

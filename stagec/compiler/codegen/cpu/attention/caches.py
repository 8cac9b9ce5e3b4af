"""Reads the keys or the values of one head where they lie, and fetches them ahead."""

from __future__ import annotations

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import Span, estimate
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.passes.accesses import variables_in
from stagec.compiler.passes.patterns import behind, either_order
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Value
from stagec.ir.indices import Index, broadcast_index, flatten_index
from stagec.ir.op import View

#: The most cache lines that are asked for at a time.
_MOST_LINES = 8
_TYPICAL_HEAD_SIZE = 64


class Cache:
    """The head `batch` of `value`, which has `size` terms for each key.

    If those are 8-bit codes times a scale for each key, it gives the codes and the scales apart.
    One multiplication then serves all the terms of a key.
    """

    def __init__(self, kernel: Kernel, value: Value, batch: Index, is_transposed: bool) -> None:
        self.kernel, self._value, self._is_transposed = kernel, value, is_transposed
        self._leading = broadcast_index(batch, value.shape[:-2])
        self.key_count, self.size = value.shape[-2:][:: -1 if is_transposed else 1]
        self._numbers, self._scales = self._factors()

    @property
    def is_scaled(self) -> bool:
        return self._scales is not None

    def at(self, key: Size, term: Size, mask: Mask | None) -> Val:
        """An element, without its scale."""
        return self.kernel.elements.broadcast_at(self._numbers, self._index(key, term), mask)

    def scale_at(self, key: Size, mask: Mask | None) -> Val:
        assert self._scales is not None
        return self.kernel.elements.broadcast_at(self._scales, self._index(key, 0), mask)

    def fetch(self, key: Size, term: Size = 0, count: int | None = None) -> None:
        """Asks for `count` terms of a key, by default for all."""
        count = count or estimate(self.size, _TYPICAL_HEAD_SIZE)
        self._fetch(self._numbers, self._index(key, term), count)

    def fetch_scales(self, keys: Span) -> None:
        """Asks for the first scales of `keys`."""
        if self._scales is not None:
            self._fetch(self._scales, self._index(keys.start, 0), _MOST_LINES * CACHE_LINE)

    def _index(self, key: Size, term: Size) -> Index:
        """Where an element is ahead of the last views."""
        value = self._value
        index = (*self._leading, *((term, key) if self._is_transposed else (key, term)))
        while isinstance(value.op, View):
            index, value = value.op.source_index(index, value.operands[0].shape), value.operands[0]
        return index

    def _factors(self) -> tuple[Value, Value | None]:
        source = behind(self._value, View)
        key, term = self.kernel.indexer.variables.over((self.key_count, self.size))
        for codes, scales in either_order(source, "multiply"):
            used = variables_in(broadcast_index(self._index(key, term), scales.shape))
            are_bytes = behind(codes, ops.Cast, ops.Gather, View).dtype in ops.BYTES
            if are_bytes and used.isdisjoint(variables_in((term,))):
                return codes, scales
        return source, None

    def _fetch(self, value: Value, index: Index, count: int) -> None:
        if found := self._address(value, broadcast_index(index, value.shape)):
            start = self.kernel.indexer.offset(*found)
            start.prefetch_run(min(count, _MOST_LINES * CACHE_LINE // start.dtype.itemsize))

    def _address(self, value: Value, index: Index) -> tuple[Ptr, Size] | None:
        """Where the element lies that `value[index]` is picked, converted or scaled from."""
        elements = self.kernel.elements
        while value.node is not None:
            match value.op:
                case View() as view:
                    index = view.source_index(index, value.operands[0].shape)
                case ops.Gather(axis):
                    index = elements.picked(
                        axis, value.operands[0], value.operands[1:], index, None
                    )
                case ops.DynamicSlice(axes):
                    whole, *starts = value.operands
                    shifts = elements.shifts(whole, axes, starts, index, None)
                    index = tuple(map(dims.add, index, shifts))
                case ops.Elementwise() | ops.Cast() | ops.BufferLoad():
                    whole_operands = [x for x in value.operands if x.shape == value.shape]
                    if not whole_operands:
                        return None
                    value = whole_operands[0]
                    continue
                case _:
                    return None
            value = value.operands[0]
        return self.kernel.memory[value], dims.expand_remainders(flatten_index(index, value.shape))

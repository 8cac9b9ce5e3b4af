"""Reads and writes one group of a panel, in the layout that `ir.block_formats` describes.

A *half* is one of the panel's two vectors of columns. A *field* is the scale, or the offset.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import TypeVar

from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.math.conversions import from_storage
from stagec.ir.block_formats import CHUNK, STEP, BlockFormat
from stagec.ir.dtypes import DType

V = TypeVar("V", int, Val)

HALVES = range(2)
SCALE, OFFSET = range(2)
CHUNK_STEPS = CHUNK // STEP


def in_each_byte(bits: int) -> int:
    """A mask for the lowest `bits` of each byte of a word."""
    return ((1 << bits) - 1) * 0x01010101


class Group:
    """The group with this `number`, counted from the block at `start`."""

    def __init__(self, format: BlockFormat, lanes: int, start: Ptr, number: Val) -> None:
        self.format, self.lanes = format, lanes
        self._place = number & (format.groups - 1)
        block = number >> (format.groups.bit_length() - 1)
        self._head = start.cast(DType.uint32) + block * (format.vectors(format.span) * lanes)
        self._codes = self._head + format.head_vectors * lanes
        if format.is_nested:
            self._codes += self._place * (format.group_vectors * lanes)

    def chunks(self) -> range:
        return range(self.format.group_size // CHUNK)

    def codes(self, chunk: Val | int, step: int, half: int) -> Val:
        """The words of a `step` of a chunk. Each byte is a code."""
        parts = []
        for place, bits, stored, wanted in self._planes(chunk, step * 2 + half):
            words = place.load(self.lanes, constant=True)
            if stored != wanted:
                words = (
                    words >> (stored - wanted) if stored > wanted else words << (wanted - stored)
                )
            parts.append(words if bits == 8 else words & (in_each_byte(bits) << wanted))
        return reduce(operator.or_, parts).bitcast(DType.int32)

    def field(self, field: int, half: int) -> Val:
        """The scales or the offsets, as float32."""
        factor = from_storage(self.floats(field, half).load(self.lanes))
        if not self.format.is_nested:
            return factor
        multiples = self.multiples(field, half).load(self.lanes)
        return factor * multiples.to(DType.int32).to(DType.float32)

    def floats(self, field: int, half: Val | int) -> Ptr:
        """Where the block has the floats of a field."""
        return self._head.cast(self.format.dtype) + (field * 2 + half) * self.lanes

    def multiples(self, field: int, half: Val | int) -> Ptr:
        """Where a nested group has its multiples of those."""
        start = (self._head + self.format.fields * self.lanes).cast(DType.int8)
        number = field * self.format.scales + (self._place >> (self.format.sharing - 1))
        return start + (number * 2 + half) * self.lanes

    def fetch(self, ahead: Val) -> None:
        """Prefetches the group's share of the block that lies so many words `ahead`."""
        format = self.format
        share = -(-format.vectors(format.span) * self.lanes // format.groups)
        start = self._head + ahead + (self._place * share if format.is_nested else 0)
        for word in range(0, share, CACHE_LINE // DType.uint32.itemsize):
            (start + word).prefetch(2)

    def add_codes(self, step: Val, half: Val, codes: Val) -> None:
        """Writes the words of a `step` of the group, over zeros."""
        chunk, vector = step // CHUNK_STEPS, step % CHUNK_STEPS * 2 + half
        for place, bits, stored, wanted in self._planes(chunk, vector):
            part = (codes >> wanted) & in_each_byte(bits)
            place.store(place.load(self.lanes) | (part << stored.to(DType.uint32)))

    def _planes(self, chunk: Val | int, vector: V) -> Iterator[tuple[Ptr, int, V, int]]:
        """For each plane of a chunk's `vector`: its words, its bits, and their two shifts.

        The first shift is that within the stored bytes, and the second that within the code.
        """
        start, below = self._codes + chunk * (self.format.bits * self.lanes), 0
        for bits in self.format.planes:
            sharing = 8 // bits
            words = start + (vector // sharing + below) * self.lanes
            yield words, bits, vector % sharing * bits, below
            below += bits

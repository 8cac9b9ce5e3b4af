"""What a sort moves for each element, and how that lies in memory and in registers.

An entry has an integer key that ascends in the order asked for. If it has the element's position
too, no two entries are equal, so any method of sorting them is stable.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Operand, Val
from stagec.compiler.codegen.common.sizes import power_of_two
from stagec.compiler.codegen.math.reductions import ordered_key
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.sorting import POSITION_BITS, EntryForm
from stagec.runtime.target import CpuTarget

#: The words of one entry, or of a vector of entries, with the most significant first.
Entry: TypeAlias = tuple[Val, ...]

#: A chunk fills at most half of the registers of any CPU, and has a bit of an int64 for each entry.
_CHUNK_REGISTERS, _MOST_IN_CHUNK = 8, 64
#: Added to a packed entry, this makes its bits those of a positive, normal float64.
_PACKED_BIAS = 1 << 62
_INFINITY_BITS = 0x7FF << 52


def key_dtype(dtype: DType) -> DType:
    return DType.int32 if dtype.bits <= 32 else DType.int64


def key_of(x: Val, descending: bool) -> Val:
    key = ordered_key(x, key_dtype(x.dtype))
    return ~key if descending else key


def precedes(first: Entry, second: Entry) -> Val:
    is_less = first[0] < second[0]
    if len(first) == 1:
        return is_less
    return is_less | (first[0].eq(second[0]) & precedes(first[1:], second[1:]))


def shuffled(first: Entry, second: Entry, lanes: list[int]) -> Entry:
    """`Val.shuffle` of two vectors of entries."""
    return tuple(x.shuffle(y, lanes) for x, y in zip(first, second, strict=True))


def selected(condition: Val, if_true: Entry, if_false: Entry) -> Entry:
    return tuple(condition.select(x, y) for x, y in zip(if_true, if_false, strict=True))


def lane_bits(condition: Val) -> Val:
    """An int64 with a bit for each lane of a vector of bools, from the lowest bit up."""
    b = condition.builder
    bits, scope = b.place("llvm.bitcast", [condition], b.unit.type(f"i{condition.lanes}"), {})
    narrow = Val(b, bits, scope, DType.int64, 1)
    return narrow if condition.lanes == 64 else b.pure("arith.extui", [narrow], DType.int64, 1)


@dataclass(frozen=True)
class Layout:
    """Entries of one `form`, in words of `dtype`. They are sorted a *chunk* at a time."""

    form: EntryForm
    dtype: DType
    #: A chunk is so many vectors of so many entries.
    vectors: int
    lanes: int

    @staticmethod
    def of(target: CpuTarget, form: EntryForm, elements: DType, count: Size) -> Layout:
        """The layout for sorting `count` elements. Few of them get a small chunk."""
        dtype = key_dtype(elements) if form == "values" else DType.int64
        most = max(dims.bounds(count)[1], 2)
        lanes = power_of_two(most, target.lanes(dtype))
        fitting = min(_CHUNK_REGISTERS // (2 if form == "pairs" else 1), _MOST_IN_CHUNK // lanes)
        vectors = power_of_two(most / lanes, fitting)
        return Layout(form, dtype, vectors, lanes)

    @property
    def words(self) -> int:
        return 2 if self.form == "pairs" else 1

    @property
    def chunk(self) -> int:
        return self.vectors * self.lanes

    @property
    def name(self) -> str:
        """Tells apart the routines of different layouts."""
        return f"{self.form}_{self.dtype}_{self.chunk}"

    # Single entries, or vectors of them

    def entry(self, key: Val, position: Val) -> Entry:
        if self.form == "values":
            return (key,)
        if self.form == "pairs":
            return key.to(DType.int64), position
        return ((key.to(DType.int64) << POSITION_BITS) + (position + _PACKED_BIAS),)

    def key(self, entry: Entry) -> Val:
        return (entry[0] - _PACKED_BIAS) >> POSITION_BITS if self.form == "packed" else entry[0]

    def position(self, entry: Entry) -> Val:
        return entry[0] & ((1 << POSITION_BITS) - 1) if self.form == "packed" else entry[1]

    def padding(self, b: Builder, lanes: int) -> Entry:
        """Entries that precede no other."""
        word = _INFINITY_BITS if self.form == "packed" else self.dtype.highest
        return (b.constant(word, self.dtype, lanes),) * self.words

    def compared(self, entry: Entry) -> Entry:
        """`entry` in the dtype in which vectors compare fastest.

        AVX2 has a minimum and a maximum of float64, but none of int64.
        """
        return (entry[0].bitcast(DType.float64),) if self.form == "packed" else entry

    def ordered(self, first: Entry, second: Entry) -> tuple[Entry, Entry]:
        """The lesser and the greater entry in each lane."""
        if self.dtype is DType.int32:
            return (first[0].minimum(second[0]),), (first[0].maximum(second[0]),)
        first, second = self.compared(first), self.compared(second)
        is_less = precedes(first, second)
        lesser, greater = (
            tuple(word.bitcast(self.dtype) for word in selected(is_less, *pair))
            for pair in ((first, second), (second, first))
        )
        return lesser, greater

    # Memory, where the words of an entry lie side by side

    def moved(self, entries: Ptr, count: Operand) -> Ptr:
        return entries + count * self.words

    def load(self, entries: Ptr, at: Operand, lanes: int = 1) -> Entry:
        start = self.moved(entries, at)
        if self.words == 1 or lanes == 1:
            return tuple((start + word).load(lanes) for word in range(self.words))
        both = start.load(2 * lanes)
        return tuple(both.shuffle(both, list(range(word, 2 * lanes, 2))) for word in (0, 1))

    def store(self, entries: Ptr, at: Operand, entry: Entry) -> None:
        start, lanes = self.moved(entries, at), entry[0].lanes
        if self.words == 1 or lanes == 1:
            for word, value in enumerate(entry):
                start[word] = value
        else:
            in_turn = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
            start.store(entry[0].shuffle(entry[1], in_turn))

    def load_chunk(self, entries: Ptr, at: Operand) -> list[Entry]:
        start = self.moved(entries, at)
        return [self.load(start, i * self.lanes, self.lanes) for i in range(self.vectors)]

    def store_chunk(self, entries: Ptr, at: Operand, chunk: list[Entry]) -> None:
        start = self.moved(entries, at)
        for i, entry in enumerate(chunk):
            self.store(start, i * self.lanes, entry)

    def pad(self, entries: Ptr, at: Operand) -> None:
        """Stores a chunk of padding."""
        self.store_chunk(entries, at, [self.padding(entries.builder, self.lanes)] * self.vectors)

    def copy(self, source: Ptr, target: Ptr, count: Val) -> None:
        operands = [target, source, count * (self.words * self.dtype.itemsize)]
        source.builder.emit("llvm.intr.memcpy", operands, [], {"isVolatile": "false"})

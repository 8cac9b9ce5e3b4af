"""The generator of `PackBlocks`, and where each format of GGUF keeps its numbers in a block.

Each lane works on the row of the file that becomes its column.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocks.layout import Group, in_each_byte
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.ir import ops
from stagec.ir.block_formats import GGUF_FORMATS, STEP
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node


class _Block(NamedTuple):
    """A block of the file in each lane, which lie so many bytes `apart` from the one at `start`."""

    start: Ptr
    apart: Val

    def read(self, byte: Val | int, dtype: DType = DType.uint8) -> Val:
        places = (self.start + byte + self.apart.lane(i) for i in range(self.apart.lanes))
        return self.start.builder.join([x.cast(dtype).load() for x in places]).to(DType.uint32)

    def bits(self, first: int, bits: int, run: int, number: Val, dtype: DType = DType.uint8) -> Val:
        """One of the numbers of `bits` bits from the byte `first` on, or a word of four.

        They fill the lowest bits of a `run` of bytes, then the next bits, and so on.
        """
        sharing = 8 // bits
        stored = self.read(first + number // (run * sharing) * run + number % run, dtype)
        return (stored >> (number // run % sharing * bits).to(DType.uint32)) & in_each_byte(bits)

    def plane(self, first: int, bits: int, run: int, term: Val) -> Val:
        """Those bits of the step that begins with `term`."""
        return self.bits(first, bits, run, term, DType.uint32)

    def flags(self, first: int, term: Val) -> Val:
        """The same for a word that has a bit for each term."""
        four = (self.read(first, DType.uint32) >> term.to(DType.uint32)) & 0xF
        return (four * 0x00204081) & in_each_byte(1)

    def six_bits(self, field: int, group: Val) -> Val:
        """One of eight scales or minimums. The last four fill the bits that the first leave."""
        early = self.read(4 + 4 * field + group % 4)
        late = (self.read(12 + group % 4) >> 4 * field) & 0xF
        return (group < 4).select(early & 0x3F, late | (early >> 6 << 4))


_Read: TypeAlias = Callable[[_Block, Val], Val]


class _Source(NamedTuple):
    #: The byte at which each field has its float16.
    floats: tuple[int, ...]
    #: Gives the words of the step that begins with a term.
    codes: _Read
    #: Give a group's multiple for each field. GGUF subtracts a minimum where we add an offset.
    multiples: tuple[_Read, ...] = ()


_SIX_BITS = (lambda x, group: x.six_bits(0, group), lambda x, group: -x.six_bits(1, group))
_SOURCES = {
    "Q4_0": _Source((0,), lambda x, term: x.plane(2, 4, 16, term)),
    "Q4_1": _Source((0, 2), lambda x, term: x.plane(4, 4, 16, term)),
    "Q5_0": _Source((0,), lambda x, term: x.plane(6, 4, 16, term) | (x.flags(2, term) << 4)),
    "Q5_1": _Source((0, 2), lambda x, term: x.plane(8, 4, 16, term) | (x.flags(4, term) << 4)),
    "Q8_0": _Source((0,), lambda x, term: x.plane(2, 8, 32, term) ^ 0x80808080),
    "Q2_K": _Source(
        (80, 82),
        lambda x, term: x.plane(16, 2, 32, term),
        (lambda x, group: x.read(group) & 0xF, lambda x, group: -(x.read(group) >> 4)),
    ),
    "Q3_K": _Source(
        (108,),
        lambda x, term: x.plane(32, 2, 32, term) | (x.plane(0, 1, 32, term) << 2),
        (lambda x, group: (x.bits(96, 4, 8, group) | (x.bits(104, 2, 4, group) << 4)) - 32,),
    ),
    "Q4_K": _Source((0, 2), lambda x, term: x.plane(16, 4, 32, term), _SIX_BITS),
    "Q5_K": _Source(
        (0, 2),
        lambda x, term: x.plane(48, 4, 32, term) | (x.plane(16, 1, 32, term) << 4),
        _SIX_BITS,
    ),
    "Q6_K": _Source(
        (208,),
        lambda x, term: x.plane(0, 4, 64, term) | (x.plane(128, 2, 32, term) << 4),
        (lambda x, group: x.read(192 + group),),
    ),
}


def emit_pack_blocks(kernel: Kernel, node: Node) -> None:
    """A task makes one panel."""
    assert isinstance(node.op, ops.PackBlocks)
    op, (rows,) = node.op, node.inputs
    *batch, panel = kernel.split_into_tasks(*node.output.shape[:-2])
    columns = kernel.block(rows.shape[-2], 2 * op.lanes, panel)
    first_row = kernel.elements.address(rows, (*batch, columns.start, 0))
    assert first_row is not None
    kernel.builder.call_routine(
        f"pack_{op.format}x{op.lanes}",
        partial(_pack_panel, op),
        kernel.pointer(*first_row),
        kernel.value(columns.length),
        int(rows.shape[-1]),
        kernel.address(node.output, (*batch, panel, 0, 0)),
    )


def _pack_panel(
    op: ops.PackBlocks, b: Builder, rows: Ptr, count: Val, size: Val, panel: Ptr
) -> None:
    """There are `count` rows of `size` bytes. The last of them also fills up the panel."""
    (format, block_bytes), source, lanes = GGUF_FORMATS[op.format], _SOURCES[op.format], op.lanes
    words, steps = format.vectors(format.span) * lanes, format.group_size // STEP
    with b.loop(0, size // block_bytes) as number:
        target = panel + number * words
        target.fill(0, words, b.constant(0, DType.int32, lanes))
        with b.loop(0, 2) as half, b.loop(0, format.groups) as place:
            columns = b.vector(range(lanes), DType.int64) + half * lanes
            block = _Block(rows + number * block_bytes, columns.minimum(count - 1) * size)
            group = Group(format, lanes, target, place)
            for field, byte in enumerate(source.floats):
                bits = block.read(byte, DType.uint16).to(DType.uint16)
                group.floats(field, half).cast(DType.uint16).store(bits)
            for field, multiple in enumerate(source.multiples):
                group.multiples(field, half).store(multiple(block, place).to(DType.int8))
            with b.loop(0, steps) as step:
                group.add_codes(step, half, source.codes(block, (place * steps + step) * STEP))

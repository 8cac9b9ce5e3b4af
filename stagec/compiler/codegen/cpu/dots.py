"""The dot-product instructions of CPUs, and the register tiles that multiply with them.

An instruction takes the terms of one step as a 32-bit word. So these tiles are the ordinary ones,
with a word in the place of each number.
"""

from __future__ import annotations

from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.blocking import blocking_for
from stagec.compiler.codegen.cpu.rows import Matrix, Rows, Runs
from stagec.compiler.codegen.cpu.tiles import BlockProduct, Tiling
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.dots import DOTS
from stagec.runtime.target import CpuTarget, enabled_features

_WORDS = {2: DType.int16, 4: DType.int32, 8: DType.int64}
_TWO_ONES = 0x0001_0001


class Intrinsic(NamedTuple):
    """LLVM's name for an instruction, and the feature that its width needs, if any more."""

    name: str
    feature: str | None = None


#: For each instruction, by the lanes of its sums.
INTRINSICS = {
    "pmaddwd": {
        4: Intrinsic("llvm.x86.sse2.pmadd.wd"),
        8: Intrinsic("llvm.x86.avx2.pmadd.wd", "avx2"),
        16: Intrinsic("llvm.x86.avx512.pmaddw.d.512", "avx512bw"),
    },
    "pmaddubsw": {
        4: Intrinsic("llvm.x86.ssse3.pmadd.ub.sw.128"),
        8: Intrinsic("llvm.x86.avx2.pmadd.ub.sw", "avx2"),
        16: Intrinsic("llvm.x86.avx512.pmaddubs.w.512", "avx512bw"),
    },
    "vpdpbusd": {
        4: Intrinsic("llvm.x86.avx512.vpdpbusd.128"),
        8: Intrinsic("llvm.x86.avx512.vpdpbusd.256"),
        16: Intrinsic("llvm.x86.avx512.vpdpbusd.512", "avx512vnni"),
    },
    "vdpbf16ps": {
        4: Intrinsic("llvm.x86.avx512bf16.dpbf16ps.128"),
        8: Intrinsic("llvm.x86.avx512bf16.dpbf16ps.256"),
        16: Intrinsic("llvm.x86.avx512bf16.dpbf16ps.512"),
    },
    "sdot": {4: Intrinsic("llvm.aarch64.neon.sdot")},
    "bfdot": {4: Intrinsic("llvm.aarch64.neon.bfdot")},
}


def add_products(instruction: str, left: Val, right: Val, sums: Val) -> Val:
    """Adds to each lane of `sums` the products of the terms in that word of `left` and `right`."""
    b = sums.builder
    assert isinstance(b.target, CpuTarget)
    intrinsic = INTRINSICS[instruction].get(sums.lanes)
    if intrinsic is None or intrinsic.feature not in {None, *enabled_features(b.target.features)}:
        halves = zip(left.halves(), right.halves(), sums.halves(), strict=True)
        low, high = (add_products(instruction, *operands) for operands in halves)
        return low.shuffle(high, list(range(sums.lanes)))
    dtype = DOTS[instruction].left
    element = "bf16" if dtype is DType.bfloat16 else b.type_name(dtype)
    terms = f"vector<{sums.lanes * DOTS[instruction].terms}x{element}>"
    operands = [b.retyped(x, terms) for x in (left, right)]
    if instruction == "pmaddwd":  # It only multiplies.
        return sums + b.intrinsic(intrinsic.name, operands, sums.dtype, sums.lanes)
    if instruction == "pmaddubsw":  # It gives two halves of each sum.
        pairs = b.intrinsic(intrinsic.name, operands, DType.int16, 2 * sums.lanes)
        words = b.reinterpret(pairs, DType.int32)
        return add_products("pmaddwd", words, words.like(_TWO_ONES), sums)
    return b.intrinsic(intrinsic.name, [sums, *operands], sums.dtype, sums.lanes)


class DotTiling(Tiling):
    """Products of `rows` rows by `instruction`, with panels of `width` columns."""

    def __init__(self, target: CpuTarget, rows: Size, instruction: str, width: int) -> None:
        self.instruction, dot = instruction, DOTS[instruction]
        word = _WORDS[dot.terms * dot.right.itemsize]
        super().__init__(target, rows, dot.accumulator, word, width)
        self.factors, self.terms = dot.left, dot.terms
        if instruction in ("pmaddwd", "pmaddubsw"):
            self._unroll = 1  # LLVM would regroup the sums of several steps, and spill.
        if instruction == "pmaddubsw":  # Its ones and its pairs take the registers of some sums.
            sums, vectors = blocking_for(target).sums * 3 // 4, width // target.lanes(DType.int32)
            self.height = min(self.height, sums // vectors)

    def locate(self, row: Size, column: Size) -> tuple[Size, Size]:
        return column // self.width, row // self.terms

    def multiply(self, b: Builder, block: BlockProduct) -> None:
        super().multiply(b, self._in_words(block))

    def _in_words(self, block: BlockProduct) -> BlockProduct:
        left, terms, word = block.left, self.terms, _WORDS[self.terms * self.factors.itemsize]
        if isinstance(left, Runs):
            left = Runs(left.table, left.length // terms, left.model.cast(word))
        else:
            assert isinstance(left, Matrix)
            left = Matrix(left.start.cast(word), left.stride // terms)
        panels = Matrix(block.panels.start.cast(self.stored), block.panels.stride // terms)
        return block._replace(depth=block.depth // terms, left=left, panels=panels)

    def _name_for(self, left: Rows) -> str:
        return f"{self.instruction}_{super()._name_for(left)}"

    def _load_row(self, place: Ptr) -> Val:
        words = place.load(self._piece)
        if words.dtype is DType.int32:
            return words
        b = words.builder  # Pairs of bytes are multiplied as pairs of 16 bits.
        return b.reinterpret(b.reinterpret(words, DType.int8).to(DType.int16), DType.int32)

    def _multiply_add(self, factor: Val, row: Val, sums: Val) -> Val:
        factors = factor.spread(row.lanes)
        if self.factors is DOTS[self.instruction].right:  # Only the last operand can be a lane.
            return add_products(self.instruction, row, factors, sums)
        return add_products(self.instruction, factors, row, sums)

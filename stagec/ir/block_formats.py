"""The formats in which weights are small codes, and each group of them shares a scale.

All of them have one layout, which is int32 words, `[..., panels, vectors, lanes]`. A panel
has two vectors of columns, and is cut along the depth into *blocks* of `span` terms. A block holds:

1. A float for each column, as its scale. If the format has offsets, another follows.
2. If the format is nested, an int8 for each group and column, which multiplies that scale. The
   same follows for the offsets.
3. The codes, in *chunks* of 16 terms.

Four terms are a *step*, and their codes are the bytes of a word. So a chunk has eight vectors of
bytes: those of both halves of the panel, for each of four steps. Their bits are cut into `planes`.
A plane of `n` bits takes `n` vectors, which the eight fill in turn from the low bits up. The last
block ends with its last group.
"""

from __future__ import annotations

from typing import NamedTuple

from stagec.ir.dtypes import DType
from stagec.ir.quantization import GROUP_SIZES

STEP, CHUNK = 4, 16
#: The lanes of a vector on a GPU, which are one load of a thread.
GPU_LANES = 4
_NESTED_SPAN = 256


class BlockFormat(NamedTuple):
    """A weight stands for `(code - zero) * scale + offset`, with a code of `bits` bits."""

    bits: int
    group_size: int
    #: That of the floats in a block.
    dtype: DType
    has_offsets: bool = False
    #: Whether a block has several groups, whose scales and offsets are multiples of its own.
    is_nested: bool = False
    #: How many groups in a row have one scale. It is 1 unless the format was `halved`.
    sharing: int = 1

    def halved(self) -> BlockFormat:
        """The same nested layout, with each half of a group taken for a group."""
        assert self.is_nested
        return self._replace(group_size=self.group_size // 2, sharing=2 * self.sharing)

    @property
    def zero(self) -> int:
        """Codes of 8 bits always have one, since some instructions take signed bytes."""
        return 0 if self.has_offsets and self.bits < 8 else 1 << (self.bits - 1)

    @property
    def planes(self) -> list[int]:
        """The bits of each plane, from the lowest bits of a code up."""
        return [bits for bits in (8, 4, 2, 1) if self.bits & bits]

    @property
    def span(self) -> int:
        return _NESTED_SPAN if self.is_nested else self.group_size

    @property
    def groups(self) -> int:
        """The groups of a block."""
        return self.span // self.group_size

    @property
    def scales(self) -> int:
        """The scales of a column in a block."""
        return self.groups // self.sharing

    @property
    def fields(self) -> int:
        """How many numbers a group has beside its codes: a scale, and perhaps an offset."""
        return 1 + self.has_offsets

    @property
    def float_vectors(self) -> int:
        """The vectors that a float for each column takes."""
        return self.dtype.itemsize // 2

    @property
    def head_vectors(self) -> int:
        """The vectors of a block that come before its codes."""
        return self.fields * (self.float_vectors + self.scales // 2)

    @property
    def group_vectors(self) -> int:
        """The vectors that the codes of a group take."""
        return self.group_size // CHUNK * self.bits

    def vectors(self, depth: int) -> int:
        """The vectors of a panel of `depth` terms."""
        blocks, scales = -(-depth // self.span), -(-depth // (self.group_size * self.sharing))
        return blocks * self.head_vectors + scales * self.sharing * self.group_vectors

    def bits_for(self, depth: int) -> float:
        """The bits that each weight of such a panel takes."""
        return self.vectors(depth) * 16 / depth


#: The formats of GGUF that are used as they are, and the bytes of a column's block in a file.
GGUF_FORMATS = {
    "Q4_0": (BlockFormat(4, 32, DType.float16), 18),
    "Q4_1": (BlockFormat(4, 32, DType.float16, has_offsets=True), 20),
    "Q5_0": (BlockFormat(5, 32, DType.float16), 22),
    "Q5_1": (BlockFormat(5, 32, DType.float16, has_offsets=True), 24),
    "Q8_0": (BlockFormat(8, 32, DType.float16), 34),
    "Q2_K": (BlockFormat(2, 16, DType.float16, has_offsets=True, is_nested=True), 84),
    "Q3_K": (BlockFormat(3, 16, DType.float16, is_nested=True), 110),
    "Q4_K": (BlockFormat(4, 32, DType.float16, has_offsets=True, is_nested=True), 144),
    "Q5_K": (BlockFormat(5, 32, DType.float16, has_offsets=True, is_nested=True), 176),
    "Q6_K": (BlockFormat(6, 16, DType.float16, is_nested=True), 210),
}
#: The formats that binding rounds weights to. With bfloat16 they have the range of float32.
FITTED_FORMATS = {
    **{f"int4_{n}": BlockFormat(4, n, DType.bfloat16, has_offsets=True) for n in GROUP_SIZES},
    **{f"nested{n}": BlockFormat(n, 32, DType.bfloat16, is_nested=True) for n in (4, 5, 6)},
    "nested4_offsets": BlockFormat(4, 32, DType.bfloat16, has_offsets=True, is_nested=True),
}


def coded_format(bits: int, size: int, dtype: DType, has_offsets: bool) -> tuple[str, BlockFormat]:
    """The name and the format of codes that a model brings along with their scales."""
    name = f"coded{bits}_{size}_{dtype}{'_offsets' * has_offsets}"
    return name, BlockFormat(bits, size, dtype, has_offsets)


CODED_GROUP_SIZES = 16, 32, 64, 128, 256
CODED_FORMATS = dict(
    coded_format(bits, size, *fields)
    for bits in (2, 4, 8)
    for size in CODED_GROUP_SIZES
    for fields in ((DType.float16, False), (DType.float32, False), (DType.float32, True))
)
BLOCK_FORMATS = (
    {name: format for name, (format, _) in GGUF_FORMATS.items()} | FITTED_FORMATS | CODED_FORMATS
)


def source_of_blocks(weight: str, format: str) -> str:
    """The name by which a program asks for the bytes of a weight that has a format of GGUF."""
    return f"{weight}#{format}"


def split_source(source: str) -> tuple[str, str | None]:
    """The inverse of `source_of_blocks`. Any other name has no format."""
    weight, mark, format = source.rpartition("#")
    return (weight, format) if mark and format in GGUF_FORMATS else (source, None)

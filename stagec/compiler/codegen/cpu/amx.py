"""AMX, the matrix unit of x86-64: eight *tile registers* of up to 16 rows of 16 words.

The registers' shapes are a state of the thread, which any other library may change between two
calls. So each routine sets them before it multiplies, and releases the unit before it returns.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Handle, Val
from stagec.compiler.codegen.cpu.rows import Matrix
from stagec.ir.dtypes import DType
from stagec.runtime.target import CpuTarget, enabled_features

#: The most rows of a tile register, and the most words in each.
SIDE = 16
#: The rows that are multiplied together.
BAND = 2 * SIDE

#: By the dtypes of the left and the right operand.
_INSTRUCTIONS = {
    (DType.int8, DType.int8): "tdpbssd",
    (DType.int8, DType.uint8): "tdpbsud",
    (DType.uint8, DType.int8): "tdpbusd",
    (DType.bfloat16, DType.bfloat16): "tdpbf16ps",
}
#: The registers of the sums by their half of a band and of a panel, and those of the operands.
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
#: A configuration names its palette, and has each register's bytes of a row and its rows.
_CONFIGURATION_BYTES, _PALETTE, _ROW_BYTES_AT, _ROWS_AT = 64, 1, 16, 48
_WORD_BYTES = 4


def serves(target: CpuTarget, factors: DType) -> bool:
    """Whether AMX multiplies `factors` on `target`, whose vectors must be rows of a register."""
    needed = {"amx-tile", "amx-bf16" if factors.is_float else "amx-int8"}
    return needed <= enabled_features(target.features) and target.lanes(DType.int32) == SIDE


class Band:
    """The sums of `count` rows with one or two vectors of columns, in tile registers.

    A register has half of the rows, so an odd count's middle row is summed twice. One instruction
    takes `steps` words of each row. All matrices count their strides in words.
    """

    def __init__(self, count: Val, steps: int, left: DType, right: DType) -> None:
        self.count, self.steps, self._instruction = count, steps, _INSTRUCTIONS[left, right]
        self._builder, self._half = count.builder, (count + 1) >> 1

    def configure(self) -> None:
        """Gives the registers the shapes of this band."""
        b, fixed, has_half = self._builder, [0] * _CONFIGURATION_BYTES, [0] * _CONFIGURATION_BYTES
        fixed[0] = _PALETTE
        for register in (*_SUMS[0], *_SUMS[1], *_LEFT, *_RIGHT):
            words = self.steps if register in _LEFT else SIDE
            fixed[_ROW_BYTES_AT + 2 * register] = words * _WORD_BYTES
            if register in _RIGHT:
                fixed[_ROWS_AT + register] = self.steps
            else:
                has_half[_ROWS_AT + register] = 1
        half, place = self._half.to(DType.uint8), b.stack(DType.uint8, _CONFIGURATION_BYTES)
        place.store(b.vector(has_half, DType.uint8).ne(0).select(half, b.vector(fixed, half.dtype)))
        _run(b, "ldtilecfg", place)

    def clear(self, vectors: int) -> None:
        for registers in _SUMS:
            for register in registers[:vectors]:
                _run(self._builder, "tilezero", register)

    def load(self, sums: Matrix, vectors: int) -> None:
        self._move_sums("tileloadd64", sums, vectors)

    def store(self, sums: Matrix, vectors: int) -> None:
        self._move_sums("tilestored64", sums, vectors)

    def add(self, left: Matrix, right: Matrix, vectors: int, streams: bool = False) -> None:
        """Adds `steps` steps. If `right` `streams` by, it does not displace `left` in the cache."""
        for half, rows in enumerate(self._halves(left)):
            self._move("tileloadd64", _LEFT[half], rows, left.stride)
            for vector in range(vectors):
                if half == 0:
                    load = "tileloaddt164" if streams else "tileloadd64"
                    self._move(load, _RIGHT[vector], right.start + vector * SIDE, right.stride)
                registers = _SUMS[half][vector], _LEFT[half], _RIGHT[vector]
                _run(self._builder, self._instruction, *registers)

    def _halves(self, matrix: Matrix) -> tuple[Ptr, Ptr]:
        return matrix.start, matrix.row(self.count - self._half)

    def _move_sums(self, name: str, sums: Matrix, vectors: int) -> None:
        for registers, rows in zip(_SUMS, self._halves(sums), strict=True):
            for vector in range(vectors):
                self._move(name, registers[vector], rows + vector * SIDE, sums.stride)

    def _move(self, name: str, register: int, start: Ptr, stride: Val) -> None:
        _run(self._builder, name, register, start, stride * _WORD_BYTES)


@contextmanager
def each_band(rows: Val, steps: int, left: DType, right: DType) -> Iterator[tuple[Val, Band]]:
    """A loop over `rows` in bands. It gives the first row of each, and the band, configured."""
    b = rows.builder
    with b.loop(0, rows, BAND) as first:
        band = Band((rows - first).minimum(BAND), steps, left, right)
        with b.when(first.eq(0) | (band.count < BAND)):  # That takes hundreds of cycles.
            band.configure()
        yield first, band


@contextmanager
def releasing(b: Builder) -> Iterator[None]:
    """Releases the unit afterwards, which spares the system from saving its registers."""
    yield
    _run(b, "tilerelease")


def _run(b: Builder, name: str, *operands: Handle | int) -> None:
    """An int is the number of a register."""
    values = [b.constant(x, DType.int8) if isinstance(x, int) else x for x in operands]
    attributes = {
        "intrin": f'"llvm.x86.{name}"',
        "op_bundle_sizes": "array<i32>",
        "operandSegmentSizes": f"array<i32: {len(values)}, 0>",
    }
    b.emit("llvm.call_intrinsic", values, [], attributes)

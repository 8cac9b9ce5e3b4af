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
_LOAD, _STREAM = "tileloadd ($0,$1), %tmm{}", "tileloaddt1 ($0,$1), %tmm{}"
_STORE = "tilestored %tmm{}, ($0,$1)"
#: The registers of the sums by their half of a band and of a panel, and those of the operands.
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
#: A configuration names its palette, and has each register's bytes of a row and its rows.
_CONFIGURATION_BYTES, _PALETTE, _ROW_BYTES_AT, _ROWS_AT = 64, 1, 16, 48
_WORD_BYTES = 4
_STEPS_AHEAD = 64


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
        _run(b, "ldtilecfg ($0)", place)

    def clear(self, vectors: int) -> None:
        for registers in _SUMS:
            for register in registers[:vectors]:
                _run(self._builder, f"tilezero %tmm{register}")

    def load(self, sums: Matrix, vectors: int) -> None:
        self._move_sums(_LOAD, sums, vectors)

    def store(self, sums: Matrix, vectors: int) -> None:
        self._move_sums(_STORE, sums, vectors)

    def add(self, left: Matrix, right: Matrix, vectors: int, streams: bool = False) -> None:
        """Adds `steps` steps. If `right` `streams` by, it does not displace `left` in the cache."""
        for half, rows in enumerate(self._halves(left)):
            self._move(_LOAD, _LEFT[half], rows, left.stride)
            for vector in range(vectors):
                if half == 0:
                    load = _STREAM if streams else _LOAD
                    self._move(load, _RIGHT[vector], right.start + vector * SIDE, right.stride)
                registers = _RIGHT[vector], _LEFT[half], _SUMS[half][vector]
                _run(
                    self._builder, self._instruction + " %tmm{}, %tmm{}, %tmm{}".format(*registers)
                )

    def _halves(self, matrix: Matrix) -> tuple[Ptr, Ptr]:
        return matrix.start, matrix.row(self.count - self._half)

    def _move_sums(self, move: str, sums: Matrix, vectors: int) -> None:
        for registers, rows in zip(_SUMS, self._halves(sums), strict=True):
            for vector in range(vectors):
                self._move(move, registers[vector], rows + vector * SIDE, sums.stride)

    def _move(self, move: str, register: int, start: Ptr, stride: Val) -> None:
        _run(self._builder, move.format(register), start, stride * _WORD_BYTES)


def strips(width: int) -> list[tuple[int, int]]:
    """The parts of a panel that a band sums at once: the first column of each, and its vectors."""
    return [(column, min((width - column) // SIDE, 2)) for column in range(0, width, 2 * SIDE)]


def fetch_ahead(first: Val, panel: Matrix, steps: int) -> None:
    """Asks for `steps` rows further down a panel, if the band's `first` row is 0.

    Later bands find the panel in the cache.
    """
    assert panel.stride.known is not None
    width = int(panel.stride.known)
    with first.builder.when(first.eq(0)):
        for word in range(_STEPS_AHEAD * width, (_STEPS_AHEAD + steps) * width, SIDE):
            (panel.start + word).prefetch(2)


@contextmanager
def each_band(rows: Val, steps: int, left: DType, right: DType) -> Iterator[tuple[Val, Band]]:
    """A loop over `rows` in bands. It gives the first row of each, and the band, configured."""
    b = rows.builder
    with b.loop(0, rows, BAND) as first:
        band = Band((rows - first).minimum(BAND), steps, left, right)
        with b.when(first.eq(0) | (band.count < BAND)):  # That takes hundreds of cycles.
            band.configure()
        yield first, band
    _run(b, "tilerelease")  # That spares the system from saving the registers.


def _run(b: Builder, instruction: str, *operands: Handle) -> None:
    """Emits an instruction in AT&T's syntax, in which `$0` and `$1` are the `operands`.

    LLVM's intrinsics would not do. After it has allocated registers, it may rename a tile register
    to another one that seems free, but has a different shape.
    """
    attributes = {
        "asm_string": f'"{instruction}"',
        "constraints": f'"{"r," * len(operands)}~{{memory}}"',
        "has_side_effects": "unit",
    }
    b.emit("llvm.inline_asm", operands, [], attributes)

"""Brings an operand into shared memory, a block of the depth at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import constant_part
from stagec.compiler.codegen.gpu import mma
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.matmul.operands import Operand
from stagec.compiler.codegen.gpu.shared_memory import BANK_CHUNKS, Strips
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index

_SMALLEST_COPY = 4

#: A piece on its way into shared memory. Calling it ends the move.
Move = Callable[[], None]


@dataclass(frozen=True)
class Tile:
    """`lines` x `depth` elements of `dtype`, swizzled, with the major axis that the operand has.

    A thread moves pieces of `width` neighbors. If `is_copied`, they go by `cp.async`. Otherwise
    they are evaluated early and wait in registers.
    """

    operand: Operand
    dtype: DType
    lines: int
    depth: int
    threads: int
    width: int
    is_copied: bool
    #: Zero for the sizes at which the copies are aligned.
    obstacle: Size = 0

    @staticmethod
    def plan(
        operand: Operand, dtype: DType, lines: int, depth: int, threads: int, *, hopeful: bool
    ) -> Tile:
        """A `hopeful` tile takes symbolic sizes to be aligned, and says when they are."""
        most = lines * depth // threads
        width = min(most, mma.CHUNK_BYTES // dtype.itemsize)
        while operand.value.dtype is dtype and width * dtype.itemsize >= _SMALLEST_COPY:
            obstacle = operand.copy_obstacle(width)
            if obstacle == 0 or (hopeful and dims.bounds(obstacle)[0] <= 0):
                return Tile(operand, dtype, lines, depth, threads, width, True, obstacle)
            width //= 2
        return Tile(operand, dtype, lines, depth, threads, min(most, operand.load_width), False)

    @property
    def nbytes(self) -> int:
        return self.lines * self.depth * self.dtype.itemsize

    @property
    def chunk(self) -> int:
        """The elements of a chunk."""
        return mma.CHUNK_BYTES // self.dtype.itemsize

    @property
    def pieces(self) -> int:
        """How many each thread moves."""
        return self.lines * self.depth // (self.width * self.threads)

    @property
    def registers(self) -> int:
        """Roughly, those that a thread holds for its pieces: addresses, conditions and data."""
        if not self.is_copied:
            return self.pieces * (3 + self.width)
        operand = self.operand
        if operand.divides_by_dims:
            return self.pieces * 6
        if operand.is_padded:
            return self.pieces * 5
        if isinstance(operand.depth, int) and isinstance(operand.lines, int):
            return self.pieces
        return self.pieces * (2 if self.width == self.chunk else 3)

    def in_stage(self, stage: Ptr) -> Strips:
        """The tile at `stage`. Panels of 16-bit floats lie there as they do in global memory."""
        operand = self.operand
        rows, columns = (self.lines, self.depth)[:: 1 if operand.is_depth_major else -1]
        is_narrow = operand.is_panels and self.dtype.is_half
        chunks = 1 if is_narrow else min(columns // self.chunk, BANK_CHUNKS)
        return Strips(stage.cast(self.dtype), rows, chunks)

    def address(self, kernel: GpuKernel, stage: Ptr, line: Size, term: Size) -> Ptr:
        row, column = (line, term) if self.operand.is_depth_major else (term, line)
        return self.in_stage(stage).at(kernel, row, column)

    def fetch(
        self,
        kernel: GpuKernel,
        stage: Ptr,
        batch: Index,
        corner: Index,
        piece: int,
        is_needed: Val,
    ) -> Move:
        """Starts to move one piece of the block at `corner`."""
        operand, (line, term) = self.operand, self._place(kernel, piece)
        source = dims.add(corner[0], line), dims.add(corner[1], term)
        if self.is_copied:
            target = self.address(kernel, stage, line, term)
            self._copy(kernel, target, batch, source, is_needed)
            return lambda: None
        stored = operand.read_as(self.dtype, kernel, batch, *source, self.width)

        def store() -> None:
            for i in range(0, self.width, self.chunk):
                lanes = list(range(i, i + self.chunk))
                chunk = stored if self.width <= self.chunk else stored.shuffle(stored, lanes)
                down, across = (0, i) if operand.is_depth_major else (i, 0)
                place = self.address(kernel, stage, dims.add(line, down), dims.add(term, across))
                place.store(chunk)

        return store

    def _place(self, kernel: GpuKernel, piece: int) -> tuple[Size, Size]:
        """The line and the term of a piece. Consecutive threads take consecutive memory."""
        number, operand = dims.add(kernel.thread, piece * self.threads), self.operand
        if operand.is_depth_major:
            across = self.depth // self.width
            term = dims.multiply(dims.modulo(number, across), self.width)
            return dims.floor_divide(number, across), term
        if operand.is_panels:
            line = dims.multiply(dims.floor_divide(number, self.depth), self.width)
            return line, dims.modulo(number, self.depth)
        across = self.lines // self.width
        line = dims.multiply(dims.modulo(number, across), self.width)
        return line, dims.floor_divide(number, across)

    def _copy(
        self, kernel: GpuKernel, target: Ptr, batch: Index, source: Index, is_needed: Val
    ) -> None:
        operand = self.operand
        place = operand.locate_neighbors(batch, source[0], source[1], self.width)
        conditions = [
            kernel.is_below(source[0], operand.lines),
            *map(kernel.indexer.is_negative, place.margins),
            kernel.is_below(source[1], operand.depth),
        ]
        is_real = reduce(Val.__and__, [c for c in conditions if c is not True], is_needed)
        constant = constant_part(place.offset)
        start = kernel.memory[place.parameter]
        pointer = kernel.pointer(start, dims.subtract(place.offset, constant), constant)
        mma.copy_async(target, pointer, is_real, self.width * self.dtype.itemsize)

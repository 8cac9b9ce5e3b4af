"""Brings a tile of an operand from global memory into a stage of shared memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import constant_part
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.matmul.operands import Operand
from stagec.compiler.codegen.gpu.shared_memory import BANK_VECTORS, SwizzledTile, Tile, copy_async
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.indices import Index

_SMALLEST_COPY = 4

#: Puts a vector that waits in registers into shared memory.
Store = Callable[[], None]


class TileLoader:
    """Loads `block_mn` x `block_k` elements as `dtype`, with the major axis that the operand has.

    A thread moves vectors of `width`. If `is_copied`, they go by `cp.async`. Otherwise they are
    evaluated early and wait in registers.
    """

    def __init__(
        self, operand: Operand, dtype: DType, mn: int, k: int, threads: int, assume_aligned: bool
    ) -> None:
        self.kernel, self.operand, self.dtype = operand.kernel, operand, dtype
        self.block_mn, self.block_k = mn, k
        self.nbytes, self.full_width = mn * k * dtype.itemsize, VECTOR_BYTES // dtype.itemsize
        per_thread = mn * k // threads
        copies = self._widest_copies(min(per_thread, self.full_width), assume_aligned)
        self.is_copied = copies is not None
        #: `misalignment` is zero for the sizes at which the copies are aligned.
        self.width, self.misalignment = copies or (min(per_thread, operand.load_width), 0)
        #: How many vectors each thread moves.
        self.vectors = per_thread // self.width

    def _widest_copies(self, width: int, assume_aligned: bool) -> tuple[int, Size] | None:
        """Their width and misalignment: zero for all sizes, or with `assume_aligned` for some."""
        itemsize = self.dtype.itemsize
        while self.operand.value.dtype is self.dtype and width * itemsize >= _SMALLEST_COPY:
            misaligned = self.operand.copy_misalignment(width)
            if misaligned == 0 or (assume_aligned and dims.bounds(misaligned)[0] <= 0):
                return width, misaligned
            width //= 2
        return None

    @property
    def registers(self) -> int:
        """Roughly, those that a thread holds for its vectors: addresses, conditions and data."""
        operand = self.operand
        if not self.is_copied:
            return self.vectors * (3 + self.width)
        if operand.divides_by_dims:
            return self.vectors * 6
        if operand.is_padded:
            return self.vectors * 5
        if isinstance(operand.size_k, int) and isinstance(operand.size_mn, int):
            return self.vectors
        return self.vectors * (2 if self.width == self.full_width else 3)

    def tile_at(self, start: Ptr) -> SwizzledTile:
        """Its tile in a stage. Panels of 16-bit floats lie there as they do in global memory."""
        rows, columns = self.operand.major_last(self.block_mn, self.block_k)
        is_narrow = self.operand.is_panels and self.dtype.is_half
        strip_vectors = 1 if is_narrow else min(columns // self.full_width, BANK_VECTORS)
        return SwizzledTile(self.kernel, start.cast(self.dtype), rows, columns, strip_vectors)

    def fetch(self, tile: Tile, batch: Index, corner: Index, number: int, is_needed: Val) -> Store:
        """Starts to move one of the thread's vectors of the tile that begins at `corner`."""
        operand, kernel = self.operand, self.kernel
        own_mn, own_k = self._place(number * kernel.threads + kernel.thread)
        mn, k = corner[0] + own_mn, corner[1] + own_k
        row, column = operand.major_last(own_mn, own_k)
        if self.is_copied:
            self._copy(tile.at(row, column), batch, mn, k, is_needed)
            return lambda: None
        vector = operand.read_as(self.dtype, batch, mn, k, self.width)

        def store() -> None:
            for i in range(0, self.width, tile.width):
                lanes = list(range(i, i + tile.width))
                part = vector if self.width <= tile.width else vector.shuffle(vector, lanes)
                tile.at(row, column + i).store(part)

        return store

    def _place(self, number: Size) -> tuple[Size, Size]:
        """The mn and the k of a tile's vector. Consecutive ones are consecutive in memory."""
        if self.operand.is_k_major:
            across = self.block_k // self.width
            return number // across, number % across * self.width
        if self.operand.is_panels:
            return number // self.block_k * self.width, number % self.block_k
        across = self.block_mn // self.width
        return number % across * self.width, number // across

    def _copy(self, target: Ptr, batch: Index, mn: Size, k: Size, is_needed: Val) -> None:
        kernel, location = self.kernel, self.operand.locate_vector(batch, mn, k, self.width)
        conditions = [
            kernel.is_below(mn, self.operand.size_mn),
            *map(kernel.indexer.is_negative, location.margins),
            kernel.is_below(k, self.operand.size_k),
        ]
        is_real = reduce(Val.__and__, [c for c in conditions if c is not True], is_needed)
        immediate = constant_part(location.offset)
        memory = kernel.memory[location.parameter]
        source = kernel.pointer(memory, location.offset - immediate, immediate)
        copy_async(target, source, is_real, self.width * self.dtype.itemsize)

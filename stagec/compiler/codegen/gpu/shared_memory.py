"""The layout in shared memory that both `ldmatrix` and `wgmma` read without bank conflicts."""

from __future__ import annotations

from dataclasses import dataclass

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.common.sizes import constant_part, multiple_of
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.mma import CHUNK_BYTES
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

#: The chunks that cover each bank of shared memory once. The swizzle repeats after as many rows.
BANK_CHUNKS = 8


@dataclass(frozen=True)
class Strips:
    """A matrix of `rows`, cut into strips of 1, 2, 4 or 8 `chunks` that follow each other.

    A strip is row-major, and its chunks are swizzled: the same chunk of eight consecutive rows lies
    in different banks, and so do eight consecutive chunks.
    """

    start: Ptr
    rows: int
    chunks: int

    def at(self, kernel: GpuKernel, row: Size, column: Size) -> Ptr:
        """Where an element lies. Whole periods and strips become the access's own offset."""
        size, chunks = self.start.dtype.itemsize, self.chunks
        width = CHUNK_BYTES // size
        chunk = dims.floor_divide(column, width)
        skipped_rows = constant_part(row) // BANK_CHUNKS * BANK_CHUNKS
        skipped_strips = constant_part(chunk) // chunks
        chunk = dims.subtract(chunk, skipped_strips * chunks)
        strip, down, across, inside = (
            kernel.indexer.value(part).to(DType.uint32)
            for part in (
                dims.floor_divide(chunk, chunks),
                dims.subtract(row, skipped_rows),
                dims.modulo(chunk, chunks),
                dims.modulo(column, width),
            )
        )
        swizzled = across ^ (down // (BANK_CHUNKS // chunks) & (chunks - 1))
        offset = ((strip * self.rows + down) * chunks + swizzled) * width + inside
        pointer = self.start + offset + (skipped_strips * self.rows + skipped_rows) * chunks * width
        return pointer.aligned(multiple_of(dims.multiply(column, size), CHUNK_BYTES))

"""Matrices in shared memory that are free of bank conflicts, and `cp.async`, which fills them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.sizes import constant_part, multiple_of
from stagec.compiler.codegen.gpu.builder import GLOBAL, SHARED, in_space
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

#: The vectors that cover each bank of shared memory once. The swizzle repeats after as many rows.
BANK_VECTORS = 8


@dataclass(frozen=True)
class Tile:
    """A row-major matrix. A spare vector after each row spreads a column over the banks."""

    kernel: GpuKernel
    start: Ptr
    rows: int
    columns: int

    @staticmethod
    def bytes_for(dtype: DType, rows: int, columns: int) -> int:
        return rows * (columns * dtype.itemsize + VECTOR_BYTES)

    @property
    def width(self) -> int:
        """The elements of a vector."""
        return VECTOR_BYTES // self.start.dtype.itemsize

    def at(self, row: Size, column: Size) -> Ptr:
        pitch = self.columns + self.width
        return self.kernel.pointer(self.start.aligned(VECTOR_BYTES), row * pitch + column)

    def read(self, row: Size, column: Size) -> list[Val]:
        """The elements of one vector."""
        vector = self.at(row, column).load(self.width)
        return [vector.lane(i) for i in range(self.width)]

    @contextmanager
    def each_vector(self) -> Iterator[tuple[Size, Size]]:
        """A block-stride loop over the vectors. It gives each one's row and number in the row."""
        across = self.columns // self.width
        with self.kernel.block_stride_loop(self.rows * across) as number:
            yield number // across, number % across


@dataclass(frozen=True)
class SwizzledTile(Tile):
    """The layout that both `ldmatrix` and `wgmma` read: strips of columns, one after another.

    A strip is row-major, and its vectors are swizzled: the same vector of eight consecutive rows
    lies in different banks, and so do eight consecutive vectors.
    """

    #: The vectors in a row of a strip: 1, 2, 4 or 8.
    strip_vectors: int = BANK_VECTORS

    @staticmethod
    def bytes_for(dtype: DType, rows: int, columns: int) -> int:
        return rows * columns * dtype.itemsize

    def at(self, row: Size, column: Size) -> Ptr:
        width, across, value = self.width, self.strip_vectors, self.kernel.value
        # Whole periods and strips leave the swizzle as it is, so they become an immediate offset.
        skipped_rows = constant_part(row) // BANK_VECTORS * BANK_VECTORS
        skipped_strips = constant_part(column // width) // across
        skipped = (skipped_strips * self.rows + skipped_rows) * across * width
        vector = column // width - skipped_strips * across
        parts = vector // across, row - skipped_rows, vector % across, column % width
        strip, in_strip, in_row, in_vector = (value(x).to(DType.uint32) for x in parts)

        rows_per_phase = BANK_VECTORS // across
        swizzled = in_row ^ (in_strip // rows_per_phase & (across - 1))
        offset = ((strip * self.rows + in_strip) * across + swizzled) * width + in_vector
        alignment = multiple_of(column * self.start.dtype.itemsize, VECTOR_BYTES)
        return (self.start + offset + skipped).aligned(alignment)


def copy_async(shared: Ptr, source: Ptr, is_real: Val, nbytes: int = VECTOR_BYTES) -> None:
    """Starts to copy 4, 8 or 16 bytes, aligned to their number, from global memory.

    Unless `is_real`, it reads nothing and writes zeros.
    """
    b = shared.builder
    places = in_space(shared, SHARED), in_space(source, GLOBAL)
    read_bytes = is_real.select(b.constant(nbytes, DType.int32), 0)
    cache = "cg" if nbytes == VECTOR_BYTES else "ca"
    attributes = {"modifier": f"#nvvm<load_cache_modifier {cache}>", "size": f"{nbytes} : i32"}
    b.emit("nvvm.cp.async.shared.global", [*places, read_bytes], [], attributes)


def commit_copies(b: Builder) -> None:
    """Makes a group of the copies that this thread has started since the last one."""
    b.emit("nvvm.cp.async.commit.group")


def wait_for_copies(b: Builder, pending: int = 0) -> None:
    """Waits for all but this thread's last `pending` groups. Others see them after a barrier."""
    b.emit("nvvm.cp.async.wait.group", [], [], {"n": f"{pending} : i32"})

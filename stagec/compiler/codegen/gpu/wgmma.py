"""Hopper's `wgmma`, by which four warps multiply operands that stay in shared memory.

Each warp of a warpgroup has 16 of the 64 rows. Its sums are the fragments of `mma.py`, one for each
eight columns. The products run in the background, from `multiply` until the `wait` that covers
them. All 128 threads must reach each function here together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu import mma, warp
from stagec.compiler.codegen.gpu.builder import SHARED, in_space
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.shared_memory import BANK_CHUNKS, Strips
from stagec.ir.dtypes import DType

WARPS, ROWS, DEPTH = 4, 64, 16
#: The elements in a row of a swizzled strip.
STRIP = 64


class Descriptor(NamedTuple):
    """The lines of an operand from one on, and 16 of their terms."""

    bits: Val
    is_depth_major: bool


def describe(matrix: Strips, is_depth_major: bool, line: Val | int, term: int) -> Descriptor:
    """The rows of `matrix` are its lines if `is_depth_major`, and else its terms.

    Its strips have eight chunks, or one if the rows are terms. `line` is a multiple of 64.
    """
    b, row_chunks = matrix.start.builder, matrix.chunks
    strip_chunks, group_chunks = matrix.rows * row_chunks, BANK_CHUNKS * row_chunks
    if is_depth_major:
        per_line, moved = row_chunks, term // STRIP * strip_chunks + term % STRIP // 8
    else:
        per_line, moved = matrix.rows // 8, term * row_chunks
    if row_chunks == BANK_CHUNKS:
        fields = 1 << 62 | group_chunks << 32 | strip_chunks << 16
    else:
        fields = strip_chunks << 32 | group_chunks << 16
    address = b.pure("llvm.ptrtoint", [in_space(matrix.start, SHARED)], DType.uint32, 1)
    start = ((address >> 4) & 0x3FFF) + line * per_line + moved
    return Descriptor(start.to(DType.uint64) | fields, is_depth_major)


def first_row(kernel: GpuKernel) -> Val:
    """That of the running warpgroup. The shuffle tells the assembler that a warp's lanes agree."""
    own = kernel.indexer.value(kernel.warp).to(DType.uint32)
    return warp.shuffle(own // WARPS * ROWS, "idx", 0)


def publish_writes(b: Builder) -> None:
    """Lets products read what this thread has written to shared memory, after a barrier."""
    kind, space = "#nvvm.proxy_kind<async.shared>", "#nvvm.shared_space<cta>"
    b.emit("nvvm.fence.proxy", [], [], {"kind": kind, "space": space})


def begin(b: Builder, registers: Sequence[Val]) -> list[Val]:
    """Comes before a group of products, whose sums and left operands must pass through it."""
    return mma.inline_ptx(b, "wgmma.fence.sync.aligned;", registers)


def multiply(
    dtype: DType, left: Descriptor | Sequence[Val], right: Descriptor, sums: Sequence[Val]
) -> list[Val]:
    """Starts `sums + left @ right`. `left` may be a fragment in registers.

    It is inline PTX, since the op of the `nvvm` dialect takes no such fragment.
    """
    b, count, kind = sums[0].builder, len(sums), mma.PTX_TYPES[dtype]
    if isinstance(left, Descriptor):
        operands, source, majors = [left.bits], f"${2 * count + 1}", [left, right]
    else:
        operands, source, majors = list(left), _registers(2 * count + 1, len(left)), [right]
    turned = ", ".join(str(int(not x.is_depth_major)) for x in majors)
    text = (
        f"wgmma.mma_async.sync.aligned.m{ROWS}n{2 * count}k{DEPTH}.f32.{kind}.{kind} "
        f"{_registers(0, count)}, {source}, ${2 * count}, 1, 1, 1, {turned};"
    )
    return mma.inline_ptx(b, text, sums, [right.bits, *operands])


def commit(b: Builder) -> None:
    """Makes a group of the products that were started since the last one."""
    b.emit("nvvm.wgmma.commit.group.sync.aligned")


def wait(b: Builder, sums: Sequence[Val], pending: int = 0) -> list[Val]:
    """`sums`, once all but the last `pending` groups are done."""
    return mma.inline_ptx(b, f"wgmma.wait_group.sync.aligned {pending};", sums)


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"

"""Hopper's `wgmma`, by which a warpgroup of four warps multiplies tiles in shared memory.

Each warp has 16 of the 64 rows. Its accumulators are the fragments of `mma.py`, one for each eight
columns. The products are asynchronous: they run from `multiply` until the `wait` that covers them.
All 128 threads must reach each function here together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu import mma
from stagec.compiler.codegen.gpu.builder import SHARED, in_space, shuffle
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.shared_memory import BANK_VECTORS, SwizzledTile
from stagec.ir.dtypes import DType

WARPS, M, K = 4, 64, 16
#: The 16-bit elements in a vector, and in a row of a strip with the 128-byte swizzle.
_VECTOR, STRIP = 8, 64
_CONSTRAINTS = {DType.float32: "f", DType.uint32: "r", DType.uint64: "l"}


class Descriptor(NamedTuple):
    """PTX's matrix descriptor: where an operand lies in shared memory, and how."""

    bits: Val
    is_k_major: bool


def describe(tile: SwizzledTile, is_k_major: bool, mn: Val | int, k: int) -> Descriptor:
    """The operand that begins at `mn`, a multiple of 64, and at `k`.

    The rows of `tile` run along k if `is_k_major`. Its strips have eight vectors, or else one.
    """
    # A descriptor counts in vectors of 16 bytes.
    row = tile.strip_vectors
    strip, eight_rows = tile.rows * row, BANK_VECTORS * row
    if is_k_major:
        mn_stride, k_offset = row, k // STRIP * strip + k % STRIP // _VECTOR
    else:
        mn_stride, k_offset = tile.rows // _VECTOR, k * row
    is_swizzled = row == BANK_VECTORS
    leading_offset, stride_offset = (strip, eight_rows) if is_swizzled else (eight_rows, strip)
    fields = int(is_swizzled) << 62 | stride_offset << 32 | leading_offset << 16
    b = tile.start.builder
    address = b.pure("llvm.ptrtoint", [in_space(tile.start, SHARED)], DType.uint32, 1)
    start = ((address >> 4) & 0x3FFF) + mn * mn_stride + k_offset
    return Descriptor(start.to(DType.uint64) | fields, is_k_major)


def first_row(kernel: GpuKernel) -> Val:
    """The running warpgroup's first row. The shuffle tells the assembler that the lanes agree."""
    own = kernel.value(kernel.warp).to(DType.uint32)
    return shuffle(own // WARPS * M, "idx", 0)


def fence_shared_writes(b: Builder) -> None:
    """Lets products read what this thread has written to shared memory, after a barrier."""
    kind, space = "#nvvm.proxy_kind<async.shared>", "#nvvm.shared_space<cta>"
    b.emit("nvvm.fence.proxy", [], [], {"kind": kind, "space": space})


def fence(registers: Sequence[Val]) -> list[Val]:
    """Comes before `multiply`, whose accumulators and fragments must pass through it."""
    return _inline_ptx("wgmma.fence.sync.aligned;", registers)


def multiply(
    dtype: DType,
    lefts: Sequence[Descriptor | list[Val]],
    rights: Sequence[Descriptor],
    acc: list[Val],
) -> list[Val]:
    """Starts `acc += left @ right` for each pair, as one group. `left` may be a fragment.

    It is inline PTX, since the op of the `nvvm` dialect takes no such fragment.
    """
    b, count, kind = acc[0].builder, len(acc), mma.PTX_TYPES[dtype]
    name = f"wgmma.mma_async.sync.aligned.m{M}n{2 * count}k{K}.f32.{kind}.{kind}"
    for left, right in zip(lefts, rights, strict=True):
        if isinstance(left, Descriptor):
            operands, source, in_memory = [left.bits], f"${2 * count + 1}", [left, right]
        else:
            operands, source, in_memory = left, _registers(2 * count + 1, len(left)), [right]
        transposes = ", ".join("0" if x.is_k_major else "1" for x in in_memory)
        text = f"{name} {_registers(0, count)}, {source}, ${2 * count}, 1, 1, 1, {transposes};"
        acc = _inline_ptx(text, acc, [right.bits, *operands])
    b.emit("nvvm.wgmma.commit.group.sync.aligned")
    return acc


def wait(acc: Sequence[Val], pending: int = 0) -> list[Val]:
    """`acc`, once all but the last `pending` groups are done."""
    return _inline_ptx(f"wgmma.wait_group.sync.aligned {pending};", acc)


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _inline_ptx(text: str, changed: Sequence[Val], read: Sequence[Val] = ()) -> list[Val]:
    """Adds an instruction that LLVM may not move, and gives the new values of `changed`.

    In `text`, those are `$0` and so on. The operands in `read` begin at `2 * len(changed)`.
    """
    constraints = [
        *(f"={_CONSTRAINTS[x.dtype]}" for x in changed),
        *map(str, range(len(changed))),
        *(_CONSTRAINTS[x.dtype] for x in read),
        "~{memory}",
    ]
    attributes = {
        "asm_string": f'"{text}"',
        "constraints": f'"{",".join(constraints)}"',
        "has_side_effects": "unit",
    }
    dtypes = [x.dtype for x in changed]
    return mma.emit_unpacked("llvm.inline_asm", [*changed, *read], attributes, dtypes)

"""The instructions that feed and run the tensor cores: `cp.async`, `ldmatrix` and `mma.sync`.

A fragment is a list of registers in each thread of a warp. Those of operands are uint32: two 16-bit
floats, the earlier in the low half, or one TF32. With `g = lane // 4` and `t = lane % 4`, and with
`u` standing for the terms `2t, 2t + 1` (for TF32, the term `t`) and `h` for half of the depth:

| Fragment | Shape | Its registers hold |
|---|---|---|
| left | 16 x depth | `[g, u]`, `[g + 8, u]`, `[g, h + u]`, `[g + 8, h + u]` |
| right | depth x 8 | `[u, g]`, `[h + u, g]` |
| sums | 16 x 8, float32 | `[g, 2t]`, `[g, 2t + 1]`, `[g + 8, 2t]`, `[g + 8, 2t + 1]` |

All 32 threads of a warp must reach `load_matrices` and `multiply` together.
"""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.codegen.builder.builder import Attributes, Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Handle, Val
from stagec.compiler.codegen.gpu.builder import GLOBAL, SHARED, in_space
from stagec.compiler.codegen.math import conversions
from stagec.ir.dtypes import DType

#: The bytes of one asynchronous copy, and of one row of a matrix that `ldmatrix` reads.
CHUNK_BYTES = 16
PTX_TYPES = {DType.float16: "f16", DType.bfloat16: "bf16", DType.float32: "tf32"}
_CONSTRAINTS = {DType.float32: "f", DType.uint32: "r", DType.uint64: "l"}


def depth_of(dtype: DType) -> int:
    """The terms that one `multiply` sums."""
    return 2 * CHUNK_BYTES // dtype.itemsize


def copy_async(shared: Ptr, source: Ptr, is_real: Val, nbytes: int = CHUNK_BYTES) -> None:
    """Starts to copy 4, 8 or 16 bytes, aligned to their number, from global memory.

    Unless `is_real`, it reads nothing and writes zeros.
    """
    b = shared.builder
    places = in_space(shared, SHARED), in_space(source, GLOBAL)
    read_bytes = is_real.select(b.constant(nbytes, DType.int32), 0)
    cache = "cg" if nbytes == CHUNK_BYTES else "ca"
    attributes = {"modifier": f"#nvvm<load_cache_modifier {cache}>", "size": f"{nbytes} : i32"}
    b.emit("nvvm.cp.async.shared.global", [*places, read_bytes], [], attributes)


def commit_copies(b: Builder) -> None:
    """Makes a group of the copies that this thread has started since the last one."""
    b.emit("nvvm.cp.async.commit.group")


def wait_for_copies(b: Builder, pending: int = 0) -> None:
    """Waits for all but this thread's last `pending` groups. Others see them after a barrier."""
    b.emit("nvvm.cp.async.wait.group", [], [], {"n": f"{pending} : i32"})


def load_matrices(row: Ptr, *, transposed: bool = False) -> list[Val]:
    """Reads four matrices of 8 x 8 16-bit elements from shared memory, a register for each.

    Lane `8i + r` gives the aligned address of row `r` of matrix `i`. A lane receives the elements
    `[g, 2t]` and `[g, 2t + 1]`, or `[2t, g]` and `[2t + 1, g]` if `transposed`.
    """
    b = row.builder
    attributes = {
        "eltType": "#nvvm.ld_st_matrix_elt_type<b16>",
        "layout": f"#nvvm.mma_layout<{'col' if transposed else 'row'}>",
        "num": "4 : i32",
        "shape": "#nvvm.ld_st_matrix_shape<m = 8, n = 8>",
    }
    return _fields(b, "nvvm.ldmatrix", [in_space(row, SHARED)], attributes, [DType.uint32] * 4)


def multiply(
    dtype: DType, left: Sequence[Val], right: Sequence[Val], sums: Sequence[Val]
) -> list[Val]:
    """`sums + left @ right`, for fragments of float16, bfloat16, or float32 as TF32."""
    b, factors = sums[0].builder, [*left, *right]
    if dtype is DType.float16:
        factors = [_retyped(register, "vector<2xf16>") for register in factors]
    attributes = {
        "layoutA": "#nvvm.mma_layout<row>",
        "layoutB": "#nvvm.mma_layout<col>",
        "multiplicandAPtxType": f"#nvvm.mma_type<{PTX_TYPES[dtype]}>",
        "multiplicandBPtxType": f"#nvvm.mma_type<{PTX_TYPES[dtype]}>",
        "operandSegmentSizes": "array<i32: 4, 2, 4>",
        "shape": f"#nvvm.shape<m = 16, n = 8, k = {depth_of(dtype)}>",
    }
    return _fields(b, "nvvm.mma.sync", [*factors, *sums], attributes, [DType.float32] * 4)


def pack(first: Val, second: Val, dtype: DType) -> Val:
    """The register of two float32 values, rounded to the 16-bit `dtype`."""
    b = first.builder
    return b.reinterpret(conversions.to_storage(b.join([first, second]), dtype), DType.uint32)


def to_tf32(x: Val) -> Val:
    """The register of a float32, or of its bits, rounded to the nearest TF32."""
    operands, nearest = [x.bitcast(DType.float32)], "#nvvm.fp_rnd_mode<rna>"
    return x.builder.pure("nvvm.convert.float.to.tf32", operands, DType.uint32, 1, rnd=nearest)


def inline_ptx(
    b: Builder, text: str, changed: Sequence[Val], read: Sequence[Val] = ()
) -> list[Val]:
    """Adds an instruction that keeps its place, and gives the new values of what it has `changed`.

    In `text`, those are `$0` and so on. What it has `read` counts on from twice their number.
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
    return _fields(b, "llvm.inline_asm", [*changed, *read], attributes, dtypes)


def _fields(
    b: Builder, name: str, operands: Sequence[Handle], attributes: Attributes, dtypes: list[DType]
) -> list[Val]:
    """Adds an op whose result is a struct, and gives its fields."""
    struct = b.unit.type(f"!llvm.struct<({', '.join(map(b.type_name, dtypes))})>")
    whole = Handle(b, b.emit(name, operands, [struct], attributes).result, b.scope, dtypes[0])
    return [
        b.pure("llvm.extractvalue", [whole], dtype, 1, position=f"array<i64: {field}>")
        for field, dtype in enumerate(dtypes)
    ]


def _retyped(register: Val, type_name: str) -> Val:
    b = register.builder
    return register.alike(*b.place("llvm.bitcast", [register], b.unit.type(type_name), {}))

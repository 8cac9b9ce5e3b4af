"""`mma.sync`, by which a warp multiplies on the tensor cores, and `ldmatrix`, which feeds it.

A fragment is a list of registers in each thread of a warp. Those of operands are uint32: two 16-bit
floats, the earlier in the low half, or one TF32. With `g = lane // 4` and `t = lane % 4`, and with
`u` standing for `2t` and `2t + 1` (for TF32, just `t`) and `h` for half of K:

    Fragment      Shape     Its registers hold
    left (A)      16 x K    [g, u], [g + 8, u], [g, h + u], [g + 8, h + u]
    right (B)     K x 8     [u, g], [h + u, g]
    accumulator   16 x 8    [g, 2t], [g, 2t + 1], [g + 8, 2t], [g + 8, 2t + 1]

All 32 threads of a warp must reach `load_fragments` and `multiply` together.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from stagec.compiler.codegen.builder.builder import Attributes
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Handle, Val
from stagec.compiler.codegen.gpu.builder import SHARED, in_space
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.shared_memory import Tile
from stagec.compiler.codegen.math import conversions
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

T = TypeVar("T")

#: The rows and the columns of one `mma.sync`.
M, N = 16, 8
#: The two operands, as positions in a pair.
LEFT, RIGHT = 0, 1
PTX_TYPES = {DType.float16: "f16", DType.bfloat16: "bf16", DType.float32: "tf32"}


def k_of(dtype: DType) -> int:
    """The terms that one `multiply` sums."""
    return 2 * VECTOR_BYTES // dtype.itemsize


def chunked(items: Sequence[T], length: int) -> list[list[T]]:
    """Registers, which a loop carries as one flat list, in fragments or rows of `length`."""
    return [list(items[i : i + length]) for i in range(0, len(items), length)]


def flatten(chunks: Iterable[Iterable[T]]) -> list[T]:
    return [item for chunk in chunks for item in chunk]


def accumulator_corner(kernel: GpuKernel) -> tuple[Size, Size]:
    """The row and the column of a thread's first accumulator within a fragment."""
    return kernel.lane // 4, kernel.lane % 4 * 2


def load_fragments(tile: Tile, side: int, mn: Size, k: Size, is_k_major: bool) -> list[Val]:
    """One left fragment from the row `mn` on, or two right ones from that column on.

    The rows of `tile` run along k if `is_k_major`, and else along m or n.
    """

    def corner(register: Size) -> tuple[Size, Size]:
        low, high = register % 2, register // 2
        mn_half, k_half = (low, high) if side == LEFT else (high, low)
        return mn + 8 * mn_half, k + tile.width * k_half

    lane = tile.kernel.lane
    own_mn, own_k = corner(lane // 8)
    if is_k_major:
        return _ldmatrix(tile.at(own_mn + lane % 8, own_k), transposed=False)
    if tile.start.dtype.is_half:
        return _ldmatrix(tile.at(own_k + lane % 8, own_mn), transposed=True)
    # `ldmatrix` cannot transpose 32-bit elements.
    g, t = lane // 4, lane % 4
    places = (tile.at(j + t, i + g) for i, j in map(corner, range(4)))
    return [place.cast(DType.uint32).load() for place in places]


def _ldmatrix(row: Ptr, *, transposed: bool) -> list[Val]:
    """Reads four matrices of 8 x 8 16-bit elements from shared memory, a register for each.

    Lane `8i + r` gives the aligned address of row `r` of matrix `i`. A lane receives the elements
    `[g, 2t]` and `[g, 2t + 1]`, or `[2t, g]` and `[2t + 1, g]` if `transposed`.
    """
    attributes = {
        "eltType": "#nvvm.ld_st_matrix_elt_type<b16>",
        "layout": f"#nvvm.mma_layout<{'col' if transposed else 'row'}>",
        "num": "4 : i32",
        "shape": "#nvvm.ld_st_matrix_shape<m = 8, n = 8>",
    }
    return emit_unpacked("nvvm.ldmatrix", [in_space(row, SHARED)], attributes, [DType.uint32] * 4)


def multiply(
    dtype: DType, left: Sequence[Val], right: Sequence[Val], acc: Sequence[Val]
) -> list[Val]:
    """`acc + left @ right`, for fragments of float16, bfloat16, or float32 as TF32."""
    factors = [*left, *right]
    if dtype is DType.float16:
        factors = [_retyped(register, "vector<2xf16>") for register in factors]
    attributes = {
        "layoutA": "#nvvm.mma_layout<row>",
        "layoutB": "#nvvm.mma_layout<col>",
        "multiplicandAPtxType": f"#nvvm.mma_type<{PTX_TYPES[dtype]}>",
        "multiplicandBPtxType": f"#nvvm.mma_type<{PTX_TYPES[dtype]}>",
        "operandSegmentSizes": "array<i32: 4, 2, 4>",
        "shape": f"#nvvm.shape<m = {M}, n = {N}, k = {k_of(dtype)}>",
    }
    return emit_unpacked("nvvm.mma.sync", [*factors, *acc], attributes, [DType.float32] * 4)


def pack(first: Val, second: Val, dtype: DType) -> Val:
    """The register of two float32 values, rounded to the 16-bit `dtype`."""
    b = first.builder
    return b.reinterpret(conversions.to_storage(b.join([first, second]), dtype), DType.uint32)


def to_tf32(x: Val) -> Val:
    """The register of a float32, or of its bits, rounded to the nearest TF32."""
    operands, nearest = [x.bitcast(DType.float32)], "#nvvm.fp_rnd_mode<rna>"
    return x.builder.pure("nvvm.convert.float.to.tf32", operands, DType.uint32, 1, rnd=nearest)


def emit_unpacked(
    name: str, operands: Sequence[Handle], attributes: Attributes, dtypes: list[DType]
) -> list[Val]:
    """Adds an op whose result is a struct, and gives its fields."""
    b = operands[0].builder
    struct = b.unit.type(f"!llvm.struct<({', '.join(map(b.type_name, dtypes))})>")
    whole = Handle(b, b.emit(name, operands, [struct], attributes).result, b.scope, dtypes[0])
    return [
        b.pure("llvm.extractvalue", [whole], dtype, 1, position=f"array<i64: {field}>")
        for field, dtype in enumerate(dtypes)
    ]


def _retyped(register: Val, type_name: str) -> Val:
    b = register.builder
    return register.alike(*b.place("llvm.bitcast", [register], b.unit.type(type_name), {}))

"""Converters of the ops on weights that ONNX Runtime's quantizers cut into blocks."""

from __future__ import annotations

import numpy as np

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.coded import CODE_BITS
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.converters.microsoft.signatures import by_signature, refuse
from stagec.onnx.importer.converters.narrow_numbers import packed, unpacked, unsigned
from stagec.onnx.importer.converters.tables import table
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.narrow_types import narrow_type_of
from stagec.onnx.importer.node import OnnxNode

#: The `accuracy_level` at which activations may be rounded to 8 bits.
_INT8_LEVEL = 4
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
#: What the codes of bitsandbytes stand for, in FP4 and in NF4.
_BNB_NUMBERS = (
    np.concatenate([_FP4, -_FP4]),
    np.array([
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ], np.float32),
)  # fmt: skip


def _check_blocks(bits: int, size: Size) -> None:
    if bits not in CODE_BITS or dims.bounds(size)[1] < 1:
        raise InvalidModelError(f"it cannot have blocks of {size} codes of {bits} bits")


def _spread(numbers: Tensor, size: int, axis: int, length: Size) -> Tensor:
    """The number of each block of `size`, for each element of an axis of this `length`."""
    return views.narrowed(F.repeat(numbers, size, axis=axis), axis, 0, length)


@converts("MatMulNBits")
@by_signature
def matmul_in_blocks(
    node: OnnxNode,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    block_numbers: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    refuse(weight_prepacked=weight_prepacked)
    _check_blocks(bits, block_size)
    op = ops.DecodeBlocks(bits, block_size, K, accuracy_level == _INT8_LEVEL)
    if codes.size == 0:
        y = F.zeros((*x.shape[:-1], N), dtype=DType.float32)
    else:
        y = convert(x, DType.float32) @ _weight(op, N, codes, scales, zeros, block_numbers).T
    return convert(y if bias is None else y + bias, x.dtype)


def _weight(
    op: ops.DecodeBlocks,
    count: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    block_numbers: Tensor | None,
) -> Tensor:
    """`count` rows of floats. With `block_numbers`, each term names the block that it is in."""
    blocks = dims.ceil_divide(op.depth, op.block_size)
    rows, scales = F.reshape(codes, (count, -1)), F.reshape(scales, (count, blocks))
    if zeros is not None:
        zeros = F.reshape(zeros, (count, -1))
        if not zeros.dtype.is_float:
            zeros = convert(views.narrowed(unpacked(zeros, op.bits), 1, 0, blocks), DType.float32)
    if block_numbers is None:
        return emit(op, rows, scales, *([] if zeros is None else [zeros]))
    own = block_numbers[: op.depth]
    floats = convert(unpacked(rows, op.bits)[:, : op.depth], DType.float32)
    return (floats - (1 << (op.bits - 1) if zeros is None else zeros[:, own])) * scales[:, own]


@converts("MatMulBnb4")
@by_signature
def matmul_bnb(
    node: OnnxNode,
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """Its blocks run through the whole matrix, and a byte has its first code in the high bits."""
    _check_blocks(4, block_size)
    codes = views.flattened(F.flip(unpacked(data[:, None], 4), axis=1))[: N * K]
    numbers = table(_BNB_NUMBERS[quant_type])[F.clip(convert(codes, DType.int32), 0, 15)]
    weight = F.reshape(numbers * _spread(scales, block_size, 0, N * K), (N, K))
    return convert(convert(x, DType.float32) @ (weight.T if transB else weight), x.dtype)


@converts("GatherBlockQuantized")
@by_signature
def gather_in_blocks(
    node: OnnxNode,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    """An index that is out of range gives zeros."""
    axis, along = (as_axis(number, data.ndim) for number in (gather_axis, quantize_axis))
    extent, narrow = data.shape[axis], narrow_type_of(node.proto)
    size = block_size or int(data.shape[along])
    _check_blocks(bits, size)
    wrapped = convert(indices, DType.int64)
    wrapped = F.where(wrapped < 0, wrapped + extent, wrapped)
    places = F.clip(wrapped, 0, extent - 1)

    def picked(x: Tensor) -> Tensor:
        return emit(ops.Gather(axis), x, places)

    def by_element(numbers: Tensor) -> Tensor:
        """What each picked element has of the `numbers` of the blocks."""
        if axis == along:
            return emit(ops.Gather(axis), numbers, places // size)
        own = emit(ops.Gather(axis), numbers, F.clip(places, 0, numbers.shape[axis] - 1))
        moved = along + (indices.ndim - 1) * (along > axis)
        return _spread(own, size, moved, codes.shape[moved])

    zero: Tensor | int = 0
    if narrow is None:
        codes, zero = unpacked(picked(data), bits), 1 << (bits - 1)
        zeros = zeros if zeros is None else unpacked(zeros, bits)[..., : scales.shape[-1]]
    elif data.dtype.is_integer and axis < data.ndim - 1 and data.shape[-1] * narrow.bits % 8 == 0:
        # Binding packs the codes again, so that the table stays as small as it is in the file.
        codes = unpacked(picked(packed(unsigned(data, narrow.bits), narrow.bits)), narrow.bits)
        zero = data.dtype.is_signed << (narrow.bits - 1)
        zeros = zeros if zeros is None else unsigned(zeros, narrow.bits)
    else:
        codes = picked(data)
    centered = convert(codes, DType.float32) - (zero if zeros is None else by_element(zeros))
    is_inside = F.reshape(places == wrapped, (*indices.shape, *[1] * (data.ndim - 1 - axis)))
    return convert(F.where(is_inside, centered * by_element(scales), 0), scales.dtype)

"""Rounds to ONNX's narrow types, and packs and decodes codes that are quantized in blocks."""

from __future__ import annotations

import math
from functools import partial, reduce

import ml_dtypes
import numpy as np

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dtypes import DType
from stagec.ir.ops import coded
from stagec.onnx.importer.converters.terms import traced_by_terms
from stagec.onnx.importer.narrow_types import NarrowType

_FLOAT64_EXPONENT = 0x7FF << 52


def to_narrow_float(x: Tensor, type: NarrowType, saturates: bool) -> Tensor:
    """The nearest number of a narrow float type. A type without NaN always saturates."""
    if not type.held_as.is_float or type.name == "float8e8m0":
        raise UnsupportedError(f"a cast to {type.name} is not supported")
    info, wide = ml_dtypes.finfo(type.numpy_dtype), convert(x, DType.float64)
    largest, least = float(info.max), float(info.smallest_normal)
    # What these become shows whether the type has an infinity, and a zero with a sign.
    overflow, zero = np.array([math.inf, -0.0]).astype(type.numpy_dtype).astype(float).tolist()
    bits = emit(ops.BitCast(DType.int64), F.clip(abs(wide), least, largest))
    step = emit(ops.BitCast(DType.float64), bits & _FLOAT64_EXPONENT) * float(info.eps)
    nearest = F.round(wide / step) * step
    beyond = F.sign(wide) * (largest if saturates else overflow)
    nearest = F.where(abs(nearest) > largest, beyond, nearest)
    if math.copysign(1, zero) > 0:
        nearest = F.where(nearest == 0, 0, nearest)
    return convert(nearest, type.held_as)


def saturated(codes: Tensor, type: NarrowType) -> Tensor:
    """Bytes, brought into the range of a narrow integer type."""
    info = ml_dtypes.iinfo(type.numpy_dtype)
    return F.clip(codes, int(info.min), int(info.max))


def unsigned(codes: Tensor, bits: int) -> Tensor:
    """Codes as uint8. Signed ones grow by half their range."""
    return convert(codes, DType.uint8) + (1 << (bits - 1)) if codes.dtype.is_signed else codes


def packed(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes, which fill each byte from its low bits up, along the last axis."""
    count = 8 // bits
    split = F.reshape(codes, (*codes.shape[:-1], codes.shape[-1] // count, count))
    return reduce(F.bitwise_or, (split[..., i] << (i * bits) for i in range(count)))


def unpacked(data: Tensor, bits: int) -> Tensor:
    """The inverse of `packed`."""
    codes: Tensor = traced_by_terms(partial(coded.unpacked, bits=bits), data)
    return codes


def decoded_rows(codes: Tensor, bits: int, size: int, scales: Tensor, zero: Tensor | int) -> Tensor:
    """The floats of a matrix whose rows have blocks of `size` codes. A matmul keeps it narrow."""
    depth, half = int(codes.shape[1]), 1 << (bits - 1)
    zero = zero + half if codes.dtype.is_signed else zero
    is_usual = isinstance(zero, int) and zero == half
    zeros = [] if is_usual else [F.broadcast_to(convert(zero, DType.float32), scales.shape)]
    whole = F.pad(unsigned(codes, bits), {1: (0, dims.round_up(depth, size) - depth)})
    return emit(ops.DecodeBlocks(bits, size, depth), packed(whole, bits), scales, *zeros)

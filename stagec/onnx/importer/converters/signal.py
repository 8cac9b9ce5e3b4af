"""Converters of Fourier transforms and of their window functions.

A transform is a product with the DFT matrix. A last axis of 2 holds a complex number.
"""

from __future__ import annotations

import math
from functools import reduce

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts, padded_with_none
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.schemas import dtype_of


def _dft_matrix(terms: Size, count: Size, period: Size, is_inverse: bool) -> Tensor:
    """`[terms, 2, count, 2]`: what each part of a term adds to each part of a result."""
    steps = views.positions(terms, 1) * views.positions(count) % period
    angles = F.astype(steps, DType.float64) * (math.tau if is_inverse else -math.tau) / period
    cos, sin = F.cos(angles), F.sin(angles)
    return F.stack([F.stack([cos, sin], axis=-1), F.stack([-sin, cos], axis=-1)], axis=1)


def _transform(x: Tensor, length: Size, is_onesided: bool, is_inverse: bool = False) -> Tensor:
    """Along the axis before the last, which is cut or filled with zeros to `length`."""
    *batch, given, parts = x.shape
    if parts not in (1, 2):
        raise ShapeError(f"the last axis of {x.type} must be 1 for real, or 2 for complex numbers")
    half, gives_real = length // 2 + 1, is_onesided and is_inverse
    terms = dims.minimum(given, half if gives_real else length)
    count = half if is_onesided and not is_inverse else length
    matrix = _dft_matrix(terms, count, length, is_inverse)[:, :parts]
    if gives_real:
        has_mirror = views.positions(terms, 3) * 2 % length != 0
        matrix = F.where(has_mirror, 2 * matrix, matrix)[..., :1]
    table = matrix / length if is_inverse else matrix
    rows = F.reshape(views.narrowed(x, x.ndim - 2, 0, terms), (*batch, terms * parts))
    columns = F.reshape(table, (terms * parts, count * table.shape[3]))
    product = convert(rows, DType.float64) @ columns  # In float32, large terms would not cancel.
    return convert(F.reshape(product, (*batch, *table.shape[2:])), x.dtype)


def _positive(size: Size, role: str) -> Size:
    if dims.bounds(size)[1] < 1:
        raise InvalidModelError(f"its {role} must be positive, not {size}")
    return size


@converts("DFT")
def dft(
    node: OnnxNode, x: Tensor, length: Tensor | None = None, along: Tensor | None = None
) -> Tensor:
    axis = as_axis(node.get("axis", -2) if along is None else node.number(along, "axis"), x.ndim)
    if axis == x.ndim - 1:
        raise InvalidModelError("its axis cannot be the last, which holds the parts of a number")
    is_onesided, is_inverse = bool(node["onesided"]), bool(node["inverse"])
    whole = 2 * (x.shape[axis] - 1) if is_onesided and is_inverse else x.shape[axis]
    size = _positive(whole if length is None else node.size(length, "length"), "length")
    return F.moveaxis(_transform(F.moveaxis(x, axis, -2), size, is_onesided, is_inverse), -2, axis)


@converts("STFT")
def stft(node: OnnxNode, *inputs: Tensor | None) -> Tensor:
    signal, step, window, length = padded_with_none(inputs, 4)
    signal = signal[..., None] if signal.ndim == 2 else signal  # PyTorch leaves that axis out.
    _, total, _ = signal.shape
    usual = total if window is None else window.size
    size = _positive(usual if length is None else node.size(length, "length"), "length")
    hop = _positive(node.size(step, "step"), "step")
    starts = views.positions((total - size) // hop + 1, 1) * hop
    frames = F.take(signal, starts + views.positions(size), axis=1)
    windowed = frames if window is None else frames * window[:, None]
    return _transform(windowed, size, bool(node["onesided"]))


#: Each window is a sum of cosines. These are their factors, from frequency 0 on.
_WINDOWS = {
    "HannWindow": (0.5, 0.5),
    "HammingWindow": (25 / 46, 21 / 46),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


@converts(*_WINDOWS)
def cosine_window(node: OnnxNode, size: Tensor) -> Tensor:
    """ONNX's function bodies compute in float32, also for a result in float64."""
    factors = _WINDOWS[node.op_type] if node["alpha"] is None else (node["alpha"], node["beta"])
    count = node.size(size, "size")
    period = count if node["periodic"] else count - 1
    angles = F.astype(views.positions(count), DType.float64) * math.tau / period
    terms = (F.cos(angles * k) * (factor * (-1) ** k) for k, factor in enumerate(factors))
    return convert(reduce(F.add, terms), dtype_of(node["output_datatype"]))

"""Converters of Fourier transforms and of their window functions.

A last axis of 2 holds a complex number.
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
from stagec.onnx.importer.converters.fourier import conjugate, fft
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.schemas import dtype_of


def _resized(x: Tensor, length: Size) -> Tensor:
    """`x` with the axis before the last cut, or filled with zeros, to `length`."""
    kept = dims.minimum(x.shape[-2], length)
    return F.pad(views.narrowed(x, x.ndim - 2, 0, kept), {-2: (0, length - kept)})


def _transform(x: Tensor, length: Size, is_onesided: bool, is_inverse: bool = False) -> Tensor:
    """Along the axis before the last, which is brought to `length`."""
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis of {x.type} must be 1 for real, or 2 for complex numbers")
    half, wide = length // 2 + 1, convert(x, DType.float64)
    if not is_inverse:
        y = fft(_resized(wide, length))
        return convert(_resized(y, half) if is_onesided else y, x.dtype)
    if is_onesided:  # The real part of a term counts twice, for its mirror image.
        has_mirror = views.positions(half, 1) * 2 % length != 0
        wide = _resized(wide, half) * F.where(has_mirror, 2, 1)
    y = conjugate(fft(conjugate(_resized(wide, length)))) / length
    return convert(y[..., :1] if is_onesided else y, x.dtype)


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

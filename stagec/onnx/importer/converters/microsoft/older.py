"""Converters of older ops that ONNX has dropped or taken over, and that ONNX Runtime still runs."""

from __future__ import annotations

from collections.abc import Sequence

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.common import Converter, converts, per_channel
from stagec.onnx.importer.converters.microsoft.signatures import by_signature
from stagec.onnx.importer.node import OnnxNode


@converts("GridSample")
@by_signature
def grid_sample(
    node: OnnxNode,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    return F.grid_sample(
        x,
        grid,
        mode=one_of(mode, ("bilinear", "nearest", "bicubic"), "mode"),
        padding_mode=one_of(padding_mode, ("zeros", "border", "reflection"), "padding_mode"),
        align_corners=bool(align_corners),
    )


@converts("Trilu")
@by_signature
def trilu(node: OnnxNode, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (F.triu if upper else F.tril)(x, 0 if k is None else F.reshape(k, ()))


@converts("ExpandDims")
@by_signature
def expand_dims(node: OnnxNode, x: Tensor, axis: Tensor) -> Tensor:
    return F.expand_dims(x, node.number(axis, "axis"))


@by_signature
def _affine(node: OnnxNode, x: Tensor, *, alpha: float = 1, beta: float = 0) -> Tensor:
    return x * alpha + beta


@by_signature
def _scale(node: OnnxNode, x: Tensor, *, scale: float = 1) -> Tensor:
    return x * scale


@by_signature
def _scale_image(node: OnnxNode, x: Tensor, *, bias: Sequence[float], scale: float = 1) -> Tensor:
    return x * scale + per_channel(F.asarray(bias, dtype=x.dtype), x)


@by_signature
def _scaled_tanh(node: OnnxNode, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * F.tanh(beta * x)


@by_signature
def _scaled_softplus(node: OnnxNode, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * F.logaddexp(beta * x, 0)


@by_signature
def _crop(node: OnnxNode, x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """With a `scale`, that is the size of the result, and two of the borders do not count."""
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return views.sliced(x, (0, 0, top, left), (*x.shape[:2], height, width), (1,) * 4)


#: ONNX's first versions had these as experiments, in the standard domain.
DROPPED: dict[str, Converter] = {
    "Affine": _affine,
    "Crop": _crop,
    "ImageScaler": _scale_image,
    "ParametricSoftplus": _scaled_softplus,
    "Scale": _scale,
    "ScaledTanh": _scaled_tanh,
}

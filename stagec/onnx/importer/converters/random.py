"""Converters of the ops that draw random numbers. ONNX leaves the generator to the runtime."""

from __future__ import annotations

from stagec import functional as F
from stagec import random
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode, state_of
from stagec.onnx.importer.schemas import dtype_of

_USUAL_RATIO = 0.5


def _key(node: OnnxNode) -> Tensor:
    return state_of(node).keys.next_key(node["seed"])


def _result_type(node: OnnxNode, like: Tensor | None) -> tuple[Shape, DType]:
    if like is None:
        return tuple(node["shape"]), dtype_of(node["dtype"])
    return like.shape, dtype_of(node["dtype"]) if node["dtype"] else like.dtype


@converts("RandomNormal", "RandomNormalLike")
def normal(node: OnnxNode, like: Tensor | None = None) -> Tensor:
    shape, dtype = _result_type(node, like)
    drawn = random.normal(_key(node), shape, dtype.widened)
    return convert(drawn * node["scale"] + node["mean"], dtype)


@converts("RandomUniform", "RandomUniformLike")
def uniform(node: OnnxNode, like: Tensor | None = None) -> Tensor:
    return random.uniform(
        _key(node), *_result_type(node, like), *sorted([node["low"], node["high"]])
    )


@converts("Bernoulli")
def bernoulli(node: OnnxNode, chances: Tensor) -> Tensor:
    _, dtype = _result_type(node, chances)
    return convert(random.bernoulli(_key(node), chances), dtype)


@converts("Multinomial")
def multinomial(node: OnnxNode, logits: Tensor) -> Tensor:
    batch, _ = logits.shape
    drawn = random.categorical(_key(node), logits[:, None], shape=(batch, node["sample_size"]))
    return convert(drawn, dtype_of(node["dtype"]))


@converts("Dropout")
def dropout(
    node: OnnxNode, x: Tensor, ratio: Tensor | None = None, is_training: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    mode = False if is_training is None else node.known(is_training)
    fixed = _USUAL_RATIO if ratio is None else node.known(ratio)
    if is_training is None or any(known is not None and not known for known in (mode, fixed)):
        return x, F.ones(x.shape, dtype=DType.bool if node.opset >= 10 else x.dtype)
    if fixed is not None and not 0 <= fixed < 1:
        raise InvalidModelError(f"its ratio must be at least 0 and below 1, not {fixed}")
    wide = convert(x, x.dtype.widened)
    share = convert(_USUAL_RATIO if ratio is None else F.reshape(ratio, ()), wide.dtype)
    kept = 1 - F.where(F.reshape(is_training, ()), share, 0)
    mask = random.bernoulli(_key(node), kept, x.shape)
    return convert(wide * convert(mask, wide.dtype) / kept, x.dtype), mask

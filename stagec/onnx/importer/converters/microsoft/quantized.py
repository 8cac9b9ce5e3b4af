"""Converters of the ops on 8-bit integers that ONNX Runtime's quantizer writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stagec import functional as F
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters import convolution, quantization
from stagec.onnx.importer.converters.common import Converter, aligned, padded_with_none
from stagec.onnx.importer.converters.microsoft import norms
from stagec.onnx.importer.converters.quantization import codes_of, per_column, zero_point
from stagec.onnx.importer.node import OnnxNode, standard_op
from stagec.onnx.importer.quantized import Quantized, rounded_to


def _floats(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return Quantized(codes_of(node, x, zero), per_column(scale)).floats()


def _codes(node: OnnxNode, y: Tensor, dtype: DType, scale: Tensor, zero: Tensor | None) -> Tensor:
    return rounded_to(dtype, y / per_column(scale), zero_point(node, zero))


def _on_floats(function: Callable[..., Tensor], arity: int = 1) -> Callable[..., Tensor]:
    """The converter of an op that dequantizes its operands, and quantizes what `function` gives."""

    def converter(node: OnnxNode, *inputs: Any) -> Tensor:
        *given, scale, zero = padded_with_none(inputs, 3 * arity + 2)
        operands = [_floats(node, *given[i : i + 3]) for i in range(0, len(given), 3)]
        return _codes(node, function(node, *operands), inputs[0].dtype, scale, zero)

    return converter


def _in_any_layout(converter: Converter, is_last: bool = False) -> Converter:
    """Lets a converter take and give images whose channels are last, if the node says so."""

    def moving_channels(node: OnnxNode, x: Tensor, *inputs: Any) -> Any:
        if not node.get("channels_last", is_last):
            return converter(node, x, *inputs)
        return F.moveaxis(converter(node, F.moveaxis(x, -1, 1), *inputs), 1, -1)

    return moving_channels


def _conv(node: OnnxNode, *inputs: Any) -> Tensor:
    attributes = {name: x for name, x in node.attributes.items() if name != "channels_last"}
    return standard_op(node, "QLinearConv", *inputs, **attributes)


def _embed(node: OnnxNode, ids: Tensor, segment_ids: Tensor | None, *inputs: Any) -> Any:
    """The codes of three tables, gamma and beta come first, then a mask, scales and zero points."""
    given = padded_with_none(inputs, 16)
    parts = zip(given[:5], given[6:11], given[11:], strict=True)
    floats = [None if x is None else _floats(node, x, scale, zero) for x, scale, zero in parts]
    return norms.embed_layer_norm(node, ids, segment_ids, *floats, given[5])


def _softmax(node: OnnxNode, x: Tensor) -> Tensor:
    """Before opset 13, the op merges its axis with all later ones."""
    axis = node.get("axis", -1)
    if node["opset"] >= 13:
        return F.softmax(x, axis)
    return F.reshape(F.softmax(F.reshape(x, (*x.shape[:axis], -1)), -1), x.shape)


def _concat(node: OnnxNode, scale: Tensor, zero: Tensor, *inputs: Any) -> Tensor:
    parts = [_floats(node, *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return F.concat([_codes(node, x, zero.dtype, scale, zero) for x in parts], axis=node["axis"])


def _where(node: OnnxNode, condition: Tensor, *inputs: Any) -> Tensor:
    return _on_floats(lambda _, a, b: F.where(*aligned(condition, a, b)), 2)(node, *inputs)


def _gemm(node: OnnxNode, *inputs: Any) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = padded_with_none(inputs, 9)
    left, right = a.mT if node["transA"] else a, b.mT if node["transB"] else b
    sums = quantization.matmul_integer(node, left, right, a_zero, b_zero)
    sums = sums if bias is None else sums + bias
    factor: Tensor = node.get("alpha", 1.0) * per_column(a_scale) * per_column(b_scale)
    if scale is None:
        return convert(sums, DType.float32) * factor
    return quantization.requantized(node, sums, factor / per_column(scale), zero)


def matmul_to_float(node: OnnxNode, *inputs: Any) -> Tensor:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = padded_with_none(inputs, 7)
    sums = quantization.matmul_integer(node, a, b, a_zero, b_zero)
    factor = convert(a_scale, DType.float32) * convert(b_scale, DType.float32)
    y = convert(sums, DType.float32) * per_column(factor)
    return convert(y if bias is None else y + bias, b_scale.dtype)


def _dynamic_matmul(node: OnnxNode, *inputs: Any) -> Tensor:
    x, b, b_scale, b_zero, bias = padded_with_none(inputs, 5)
    a, a_scale, a_zero = quantization.dynamic_quantize(node, x)
    return matmul_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": quantization.quantize,
    "DequantizeLinear": quantization.dequantize,
    "QLinearAdd": _on_floats(lambda _, a, b: F.add(*aligned(a, b)), 2),
    "QLinearMul": _on_floats(lambda _, a, b: F.multiply(*aligned(a, b)), 2),
    "QLinearSigmoid": _on_floats(lambda _, x: F.sigmoid(x)),
    "QLinearLeakyRelu": _on_floats(lambda node, x: F.leaky_relu(x, node.get("alpha", 0.01))),
    "QLinearSoftmax": _on_floats(_softmax),
    "QLinearAveragePool": _in_any_layout(_on_floats(convolution.average_pool)),
    "QLinearGlobalAveragePool": _in_any_layout(_on_floats(convolution.global_pool)),
    "QLinearConv": _in_any_layout(_conv),
    "NhwcMaxPool": _in_any_layout(convolution.max_pool, is_last=True),
    "QEmbedLayerNormalization": _embed,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QGemm": _gemm,
    "MatMulIntegerToFloat": matmul_to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
}

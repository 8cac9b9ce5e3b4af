"""Converters of GELU's variants, and of products with what ONNX Runtime has fused into them."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.common import aligned, converts
from stagec.onnx.importer.converters.dequantized import matmul_of
from stagec.onnx.importer.converters.microsoft.signatures import by_signature, widening
from stagec.onnx.importer.node import OnnxNode, standard_op


@converts("Gelu", "BiasGelu", "FastGelu")
@widening
@by_signature
def gelu(node: OnnxNode, x: Tensor, bias: Tensor | None = None) -> Tensor:
    total = x if bias is None else x + bias
    return F.gelu(total, approximate="tanh" if node.op_type == "FastGelu" else "none")


@converts("QuickGelu")
@widening
@by_signature
def quick_gelu(node: OnnxNode, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return F.silu(x) if alpha == 1 else x * F.sigmoid(alpha * x)


@converts("FusedMatMul", "TransposeMatMul")
@widening
@by_signature
def fused_matmul(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def oriented(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
        x = F.moveaxis(x, 0, -2) if has_rows_first else x
        return x.mT if is_transposed and x.ndim > 1 else x

    y = matmul_of(node, oriented(a, transBatchA, transA), oriented(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@converts("FusedGemm")
@widening
def fused_gemm(node: OnnxNode, *inputs: Tensor | None) -> Tensor:
    """Its attributes are those of `Gemm`, and those of the activation behind a prefix."""
    attributes, prefix = node.attributes, "activation_"
    activation = attributes.pop("activation", "Identity")
    prefixed = [name for name in attributes if name.startswith(prefix)]
    settings = {name.removeprefix(prefix): attributes.pop(name) for name in prefixed}
    y = standard_op(node, "Gemm", *inputs, **attributes)
    return standard_op(node, activation, y, **settings)


@converts("FusedConv")
@widening
def fused_convolution(node: OnnxNode, *inputs: Any) -> Tensor:
    """A fourth input is added before the activation, whose attributes are one list."""
    attributes = node.attributes
    activation = attributes.pop("activation", "Identity")
    numbers = attributes.pop("activation_params", ())
    y = standard_op(node, "Conv", *inputs[:3], **attributes)
    for residual in inputs[3:]:
        y = y if residual is None else F.add(*aligned(y, residual))
    if activation == "Clip":
        return F.clip(y, *numbers)
    if activation == "HardSwish":  # The model's opset may be older than this op.
        return y * standard_op(node, "HardSigmoid", y, alpha=1 / 6, beta=0.5)
    return standard_op(node, activation, y, **dict(zip(("alpha", "beta"), numbers, strict=False)))

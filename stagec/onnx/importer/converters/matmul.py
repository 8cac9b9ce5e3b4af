"""Converters of matrix products."""

from __future__ import annotations

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.common import (
    as_float,
    converts,
    fitted,
)
from stagec.onnx.importer.converters.dequantized import matmul_of
from stagec.onnx.importer.node import OnnxNode


@converts("MatMul")
def matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    return matmul_of(node, a, b)


@converts("Gemm")
def gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"its second operand must be a matrix, not {b.type}")
    left = a.mT if node["transA"] and a.ndim > 1 else a
    right = b.T if node["transB"] else b
    total = _scaled(matmul_of(node, left, right), node["alpha"])
    if c is not None and node["beta"]:
        total = total + _scaled(fitted(c, total.shape), node["beta"])
    return convert(total, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else as_float(x) * factor


@converts("Einsum")
def einsum(node: OnnxNode, *operands: Tensor) -> Tensor:
    return convert(F.einsum(node["equation"].replace(" ", ""), *operands), operands[0].dtype)

"""Products of matrices."""

from __future__ import annotations

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions.promotion import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.broadcasting import common_shape, fitted
from stagec.onnx.importer.converters.table import Table
from stagec.onnx.importer.node import OnnxNode

converts = Table()


@converts("MatMul")
def matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    if min(a.ndim, b.ndim) > 2:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        a, b = (fitted(x, batch + x.shape[-2:]) for x in (a, b))
    return F.matmul(a, b)


@converts("Gemm")
def gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"its second operand must be a matrix, not {b.type}")
    product = F.matmul(a.mT if node["transA"] and a.ndim > 1 else a, b.T if node["transB"] else b)
    total = _scaled(product, node["alpha"])
    if c is not None and node["beta"]:
        total = total + _scaled(fitted(c, total.shape), node["beta"])
    return convert(total, a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return (x if x.dtype.is_float else F.astype(x, DType.float64)) * factor


@converts("Einsum")
def einsum(node: OnnxNode, *operands: Tensor) -> Tensor:
    return convert(F.einsum(node["equation"].replace(" ", ""), *operands), operands[0].dtype)

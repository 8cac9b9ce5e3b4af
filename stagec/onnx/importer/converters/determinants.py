"""The converter of `Det`."""

from __future__ import annotations

from stagec import functional as F
from stagec.errors import ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.node import OnnxNode


@converts("Det")
def determinant(node: OnnxNode, x: Tensor) -> Tensor:
    """Gaussian elimination in float64. Each column's pivot is its largest remaining element."""
    if x.ndim < 2:
        raise ShapeError(f"it takes square matrices, not {x.type}")
    *batch, size, _ = x.shape
    rows = views.positions(size, 1)

    def eliminate(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        step, a, product = state
        magnitudes = F.where(rows >= step, abs(a[..., step, None]), -1)
        best = F.argmax(magnitudes, -2, keepdims=True)
        line = F.take_along_axis(a, best, -2)
        pivot, others = line[..., step, None], F.where(rows == best, a[..., step, None, :], a)
        factors = F.where(pivot == 0, 0, others[..., step, None] / pivot)
        signed = F.where(best == step, pivot, -pivot)
        return step + 1, others - factors * line, product * signed[..., 0, 0]

    matrices = convert(F.reshape(x, (*batch, size, size)), DType.float64)
    start = F.zeros((), dtype=DType.int64), matrices, F.ones(batch, dtype=DType.float64)
    return convert(F.while_loop(lambda state: state[0] < size, eliminate, start)[2], x.dtype)

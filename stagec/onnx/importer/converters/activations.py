"""Activations: functions of one float, whose parameters are attributes."""

from __future__ import annotations

from collections.abc import Callable

from stagec import functional as F
from stagec.frontend.functions.promotion import convert
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.broadcasting import aligned
from stagec.onnx.importer.converters.table import Table
from stagec.onnx.importer.node import OnnxNode

converts = Table()


def _elu(x: Tensor, alpha: float) -> Tensor:
    return F.where(x < 0, F.expm1(x) * alpha, x)


def _softplus(x: Tensor) -> Tensor:
    return F.logaddexp(x, 0)


#: Each takes the attributes of its op by their names.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Celu": lambda x, alpha: F.where(x < 0, F.expm1(x / alpha) * alpha, x),
    "Elu": _elu,
    "Gelu": F.gelu,
    "HardSigmoid": lambda x, alpha, beta: F.clip(x * alpha + beta, 0, 1),
    "LeakyRelu": lambda x, alpha: F.where(x < 0, x * alpha, x),
    "Mish": lambda x: x * F.tanh(_softplus(x)),
    "Selu": lambda x, alpha, gamma: _elu(x, alpha) * gamma,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (F.abs(x) + 1),
    "ThresholdedRelu": lambda x, alpha: F.where(x > alpha, x, 0),
}


@converts(*ACTIVATIONS)
def activation(node: OnnxNode, x: Tensor) -> Tensor:
    return ACTIVATIONS[node.op_type](x, **node.attributes)


@converts("PRelu")
def leaky(node: OnnxNode, x: Tensor, slope: Tensor) -> Tensor:
    x, slope = aligned(x, slope)
    return F.where(x < 0, x * slope, x)


@converts("Shrink")
def shrink(node: OnnxNode, x: Tensor) -> Tensor:
    """ONNX's function body casts the attributes to the dtype of `x`, which may not hold them."""
    real = x if x.dtype.is_float else convert(x, DType.float64)
    limit, bias = node["lambd"], node["bias"]
    shrunk = F.where(real < -limit, real + bias, F.where(real > limit, real - bias, 0))
    return convert(shrunk, x.dtype)

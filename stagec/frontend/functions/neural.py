"""Activations, softmax, norms and attention. Each stays one node until the compiler expands it."""

from __future__ import annotations

from typing import Literal

from stagec.errors import InvalidTypeError
from stagec.frontend.functions.arguments import as_axis, as_float, one_of
from stagec.frontend.functions.casts import (
    convert,
    emit_on_floats,
    emit_rounded,
    promoted_floats,
    to_tensor,
)
from stagec.frontend.operands import TensorLike, as_operand, dtype_of
from stagec.frontend.promotion import as_operands, floating, result_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import ops
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType

__all__ = [
    "attention",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
]

_GELU_FORMS: tuple[Literal["none", "tanh"], ...] = ("none", "tanh")


@replayed
def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`, which keeps NaN."""
    operand = as_operand(x)
    return emit_rounded(ops.Relu(), [operand], dtype_of(operand))


@replayed
def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x * negative_slope` where `x` is negative, and otherwise `x`."""
    return emit_on_floats(ops.LeakyRelu(as_float(negative_slope, "negative_slope")), x)


@replayed
def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return emit_on_floats(ops.Sigmoid(), x)


@replayed
def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    return emit_on_floats(ops.Silu(), x)


@replayed
def gelu(x: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function of `x`.

    It is exact by default. `approximate="tanh"` gives the common approximation.
    """
    return emit_on_floats(ops.Gelu(one_of(approximate, _GELU_FORMS, "approximate")), x)


@replayed
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x)` over its sum along `axis`."""
    tensor = to_tensor(x)
    return emit_on_floats(ops.Softmax(as_axis(axis, tensor.ndim)), tensor, can_cancel=True)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    tensor = to_tensor(x)
    return emit_on_floats(ops.LogSoftmax(as_axis(axis, tensor.ndim)), tensor, can_cancel=True)


def _normalize(
    kind: type[ops.LayerNorm | ops.RmsNorm], eps: float, axis: int, x: Tensor, *parameters: object
) -> Tensor:
    weight = parameters[0]
    if isinstance(weight, tuple | list) and len(weight) == 1 and isinstance(weight[0], int | Dim):
        raise InvalidTypeError(
            f"the second argument is the weight, not a shape such as {weight}; leave it out to "
            "normalize the last axis, or pass axis="
        )
    op = kind(as_float(eps, "eps"), x.ndim - as_axis(axis, x.ndim))
    given = [parameter for parameter in parameters if parameter is not None]
    if x.dtype.is_integer and x.dtype.itemsize > 2:
        dtype = floating(result_dtype(as_operands(x, *given)))
        return convert(emit_on_floats(op, convert(x, DType.float64), *given), dtype)
    return emit_on_floats(op, x, *given)


@replayed
def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
    *,
    axis: int = -1,
) -> Tensor:
    """`x` with mean 0 and variance 1 over the axes from `axis` on, times `weight` plus `bias`.

    `eps` is added to the variance.
    """
    scale = 1 if weight is None and bias is not None else weight
    return _normalize(ops.LayerNorm, eps, axis, to_tensor(x), scale, bias)


@replayed
def rms_norm(
    x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-6, *, axis: int = -1
) -> Tensor:
    """`x` with a mean square of 1 over the axes from `axis` on, times `weight`.

    `eps` is added to the mean square. Unlike `layer_norm`, it does not take off the mean.
    """
    return _normalize(ops.RmsNorm, eps, axis, to_tensor(x), weight)


@replayed
def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    mask: TensorLike | None = None,
    causal: bool = False,
    scale: TensorLike | None = None,
    kv_length: TensorLike | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale + mask) @ v` for operands of `[batch, heads, seq, head_dim]`.

    `k` and `v` may have fewer heads than `q`. `scale` defaults to `head_dim ** -0.5`. A bool mask
    keeps what is true, a float mask is added, and a fully masked row gives zeros.

    `kv_length`, a scalar or one for each batch row, says how much of a cache is filled. The other
    keys and values are never read. `causal` aligns the last query with the last filled key.

    A cache may be narrower than `q`, and is widened as it is read, with no copy. The same holds for
    8 bits with a scale for each token and head, written `F.astype(k8, "float32") * k_scales`, and
    for rows that are picked from a larger cache, written `k[slots]`.
    """
    queries, keys, values = promoted_floats(q, k, v)
    dtype, factor = queries.dtype, None if scale is None else as_operand(scale)
    if factor is not None and not isinstance(factor, int | float):
        queries, keys, values = (convert(x, dtype.widened) for x in (queries, keys, values))
        queries, factor = queries * convert(factor, queries.dtype), 1.0
    op = ops.Attention(
        None if factor is None else float(factor),
        bool(causal),
        has_mask=mask is not None,
        has_length=kv_length is not None,
    )
    optional = [to_tensor(operand) for operand in (mask, kv_length) if operand is not None]
    return convert(emit(op, queries, keys, values, *optional), dtype)

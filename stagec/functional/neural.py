"""Activations, softmax, norms and attention. Each stays one node until the compiler expands it."""

from __future__ import annotations

from typing import Literal

from stagec.errors import InvalidTypeError
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.recordings import replayed
from stagec.frontend.tracing.trace import emit
from stagec.functional.arguments import as_axis, as_float, one_of
from stagec.functional.promotion import (
    TensorLike,
    as_operand,
    convert,
    promoted_floats,
    to_tensor,
)
from stagec.ir.dims import Dim
from stagec.ir.ops import (
    Attention,
    Gelu,
    LayerNorm,
    LogSoftmax,
    Relu,
    RmsNorm,
    Sigmoid,
    Silu,
    Softmax,
)

_GELU_FORMS: tuple[Literal["none", "tanh"], ...] = ("none", "tanh")


@replayed
def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`, which keeps NaN."""
    return emit(Relu(), to_tensor(x))


@replayed
def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return emit(Sigmoid(), *promoted_floats(x))


@replayed
def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    return emit(Silu(), *promoted_floats(x))


@replayed
def gelu(x: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, exact or in its tanh form."""
    return emit(Gelu(one_of(approximate, _GELU_FORMS, "approximate")), *promoted_floats(x))


@replayed
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x)` over its sum along `axis`."""
    (tensor,) = promoted_floats(x)
    return emit(Softmax(as_axis(axis, tensor.ndim)), tensor)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    (tensor,) = promoted_floats(x)
    return emit(LogSoftmax(as_axis(axis, tensor.ndim)), tensor)


def _normalize(kind: type[LayerNorm | RmsNorm], eps: float, axis: int, *values: object) -> Tensor:
    weight = values[1]
    if isinstance(weight, tuple | list) and len(weight) == 1 and isinstance(weight[0], int | Dim):
        raise InvalidTypeError(
            f"the second argument is the weight, not a shape such as {weight}; leave it out to "
            "normalize the last axis, or pass axis="
        )
    x, *parameters = promoted_floats(*(value for value in values if value is not None))
    return emit(kind(as_float(eps, "eps"), x.ndim - as_axis(axis, x.ndim)), x, *parameters)


@replayed
def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
    *,
    axis: int = -1,
) -> Tensor:
    """`x` with mean 0 and variance 1 over the axes from `axis` on, times `weight` plus `bias`."""
    scale = 1 if weight is None and bias is not None else weight
    return _normalize(LayerNorm, eps, axis, to_tensor(x), scale, bias)


@replayed
def rms_norm(
    x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-6, *, axis: int = -1
) -> Tensor:
    """`x` with a mean square of 1 over the axes from `axis` on, times `weight`."""
    return _normalize(RmsNorm, eps, axis, to_tensor(x), weight)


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
    keeps what is true, and a fully masked row gives zeros. `kv_length`, a scalar or one for each
    batch row, says how many keys are filled; `causal` aligns the last query with the last of them.
    """
    queries, keys, values = promoted_floats(q, k, v)
    factor = None if scale is None else as_operand(scale)
    if factor is not None and not isinstance(factor, int | float):
        queries, factor = queries * convert(factor, queries.dtype), 1.0
    op = Attention(
        None if factor is None else float(factor),
        bool(causal),
        has_mask=mask is not None,
        has_length=kv_length is not None,
    )
    optional = [to_tensor(operand) for operand in (mask, kv_length) if operand is not None]
    return emit(op, queries, keys, values, *optional)

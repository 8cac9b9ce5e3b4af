"""Norms of the channels of `[batch, channels, ...]`, with PyTorch's arguments."""

from __future__ import annotations

from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_float, as_int
from stagec.frontend.functions.casts import convert, to_tensor
from stagec.frontend.operands import TensorLike
from stagec.frontend.promotion import floating, result_dtype
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import constant, emit
from stagec.frontend.tracing.recordings import replayed
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

__all__ = ["group_norm", "instance_norm"]


@replayed
def group_norm(
    x: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`x` with mean 0 and variance 1 in each group of channels, times `weight` plus `bias`.

    `x` is `[batch, channels, ...]`, and its channels form `num_groups` groups of adjacent ones.
    Each example has its own statistics. `weight` and `bias` have an entry for each channel, and
    `eps` is added to the variance.
    """
    op = ops.GroupNorm(as_float(eps, "eps"), as_int(num_groups, "num_groups"))
    return _normalize(op, to_tensor(x), weight, bias)


@replayed
def instance_norm(
    x: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`x` with mean 0 and variance 1 in each channel of each example, times `weight` plus `bias`.

    `x` is `[batch, channels, ...]` with at least three axes, and the other tensors have an entry
    for each channel. `eps` is added to the variance. With `use_input_stats=False`, the statistics
    are `running_mean` and `running_var`. Those are never updated, so `momentum` has no effect.
    """
    images, op = to_tensor(x), ops.InstanceNorm(as_float(eps, "eps"))
    if images.ndim < 3:
        raise ShapeError(
            f"an instance norm needs [batch, channels, length, ...], not {images.type}"
        )
    if use_input_stats:
        return _normalize(op, images, weight, bias)
    if running_mean is None or running_var is None:
        raise InvalidValueError("use_input_stats=False needs both running_mean and running_var")
    given = _checked(
        images, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    dtype = floating(result_dtype([images, *given.values()]))
    shape = images.shape[1], *[1] * (images.ndim - 2)
    wide = {name: views.reshaped(convert(y, dtype.widened), shape) for name, y in given.items()}
    scale = emit(ops.Elementwise("rsqrt"), wide["running_var"] + op.eps) * wide.get("weight", 1)
    y = (convert(images, dtype.widened) - wide["running_mean"]) * scale
    return convert(y if bias is None else y + wide["bias"], dtype)


def _checked(x: Tensor, **parameters: TensorLike | None) -> dict[str, Tensor]:
    """The `parameters` that are given. Each must have an entry for each channel of `x`."""
    if x.ndim < 2:
        raise ShapeError(f"the input needs the axes [batch, channels, ...], not {x.type}")
    given = {role: to_tensor(y) for role, y in parameters.items() if y is not None}
    for role, y in given.items():
        if y.ndim != 1 or _differ(y.shape[0], x.shape[1]):
            raise ShapeError(f"{role} needs one number for each channel of {x.type}, not {y.type}")
    return given


def _differ(first: Size, second: Size) -> bool:
    """Whether two sizes are fixed and unequal. The call checks any others."""
    return isinstance(first, int) and isinstance(second, int) and first != second


def _normalize(
    op: ops.ChannelNorm, x: Tensor, weight: TensorLike | None, bias: TensorLike | None
) -> Tensor:
    affine = list(_checked(x, weight=weight, bias=bias).values())
    dtype = floating(result_dtype([x, *affine]))
    if weight is None and bias is not None:
        affine.insert(0, constant(1, dtype))
    # Wide integers may differ only in bits that a float32 lacks.
    working = DType.float64 if x.dtype.is_integer and x.dtype.itemsize > 2 else dtype
    return convert(emit(op, *(convert(y, working) for y in (x, *affine))), dtype)

"""Tables that a node holds in its attributes."""

from __future__ import annotations

from stagec import functional as F
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.ir.dtypes import Array


def table(numbers: Array) -> Tensor:
    return emit(ops.Constant.of(numbers))


def looked_up(keys: Array, x: Tensor) -> Tensor:
    """The position of each element of `x` among the ascending `keys`, or else -1."""
    ordered = table(keys)
    places = F.clip(F.searchsorted(ordered, x), 0, len(keys) - 1)
    return F.where(ordered[places] == x, places, -1)

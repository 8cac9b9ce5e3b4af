"""What a bool mask selects, whose size depends on data."""

from __future__ import annotations

from stagec.frontend.functions import views
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.eager import as_one_program
from stagec.frontend.tracing.emit import as_tensor, emit, read_size
from stagec.frontend.tracing.sums import identity
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.ops import Cast, Gather, Reduce, TruePositions


def true_positions(mask: Tensor) -> Tensor:
    """The int64 positions at which the flattened `mask` is true.

    In one graph, masks that are computed alike give the same size.
    """
    scope = current_scope()
    if scope is None:
        return _positions(mask)[0]
    if mask._is_concrete:  # The size is known at once, and so is fixed.
        return as_tensor(mask._host_memory().reshape(-1).nonzero()[0])
    key = TruePositions, identity(read(mask, scope))
    flat = views.flattened(mask)
    if key not in scope.read_sizes:
        count = emit(Reduce("sum", (0,)), emit(Cast(DType.int64), flat))
        most = dims.bounds(flat.size)[1]
        scope.read_sizes[key] = read_size(views.reshaped(count, ()), "a count is wrong", most)
    return emit(TruePositions(scope.read_sizes[key]), flat)


@as_one_program
def _positions(mask: Tensor) -> tuple[Tensor]:
    return (true_positions(mask),)


@as_one_program
def selected(x: Tensor, mask: Tensor) -> tuple[Tensor]:
    """`x[mask]`, for a mask that fits the first axes of `x`."""
    rows = views.reshaped(x, (mask.size, *x.shape[mask.ndim :]))
    return (emit(Gather(0), rows, true_positions(mask)),)

"""One recurrent layer, as both `nn` and the ONNX importer emit it."""

from __future__ import annotations

from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.ir.dims import Size


def recur(op: ops.Recurrence, given: ops.RecurrenceOperands[Tensor]) -> list[Tensor]:
    """The outputs `[time, batch, directions, size]`, then each state `[directions, batch, size]`.

    The operands are computed with in the dtype of the input, which is float32 or float64.
    """
    *floats, lengths = given
    operands = [convert(x, given.x.dtype) for x in floats if x is not None]
    flags = {
        "has_peepholes": given.peepholes is not None,
        "has_projection": given.projection is not None,
        "has_lengths": lengths is not None,
    }
    joined = emit(op.replace(**flags), *operands, *([] if lengths is None else [lengths]))
    time = given.x.shape[0]

    def rows(start: Size, count: Size, like: Tensor) -> Tensor:
        shape = (count, *joined.shape[1:3], like.shape[2])
        return emit(ops.Slice((start, 0, 0, 0), shape, (1, 1, 1, 1)), joined)

    last = [rows(time + i, 1, first)[0].permute(1, 0, 2) for i, first in enumerate(given.state)]
    return [rows(0, time, given.hidden), *last]

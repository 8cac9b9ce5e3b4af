"""The converter of an LSTM with 8-bit weights, which rounds its input and each hidden state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stagec import functional as F
from stagec.errors import InvalidTypeError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.ir.dims import by_form
from stagec.ir.dtypes import DType
from stagec.ir.op import Op
from stagec.ir.ops.terms import Term
from stagec.onnx.importer.converters.common import converts, padded_with_none
from stagec.onnx.importer.converters.integer_products import integer_matmul
from stagec.onnx.importer.converters.microsoft.signatures import refuse
from stagec.onnx.importer.converters.quantization import codes_of, dynamic_quantize
from stagec.onnx.importer.converters.recurrent import checked_lengths, ops_of
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.quantized import Codes, Quantized

_GATES = 4


@converts("DynamicQuantizeLSTM")
def dynamic_lstm(node: OnnxNode, *inputs: Any) -> list[Tensor]:
    """As in ONNX Runtime on one thread, all the rows of a batch share the scale of a step."""
    x, weights, matrices, biases, lengths, hidden, memory, peepholes, *rest = padded_with_none(
        inputs, 12
    )
    refuse(layout=node["layout"])
    if len(rest) != 4 or any(y is None for y in (x, weights, matrices, *rest)):
        raise InvalidModelError("it needs an input, and two weights with scales and zero points")
    cells = ops_of(node, "lstm")
    directions, units = sum(op.directions for op in cells), node["hidden_size"]
    if x.ndim != 3 or matrices.shape != (directions, units, _GATES * units):
        raise InvalidModelError("its input and its weights do not fit its attributes")
    if lengths is not None:
        lengths = checked_lengths(lengths, x.shape[0])
        x = F.where(views.positions(x.shape[0], 2) < F.max(lengths), x, 0)
    rounded = _rounded(node, x)
    zeros = F.zeros((directions, x.shape[1], units), dtype=x.dtype)

    def run(direction: int) -> list[Tensor]:
        op = cells[direction % len(cells)]
        shares = _product(node, rounded, _matrix(node, direction, weights, *rest[:2]))
        if biases is not None:
            shares = shares + F.add(*F.unstack(F.reshape(biases[direction], (2, -1))))
        is_reversed = bool(direction) or op.direction == "reverse"
        y, *last = _steps(
            op,
            _reversed(shares, lengths) if is_reversed else shares,
            lambda y: _product(
                node, _rounded(node, y), _matrix(node, direction, matrices, *rest[2:])
            ),
            [(zeros if y is None else y)[direction] for y in (hidden, memory)],
            [] if peepholes is None else F.unstack(F.reshape(peepholes[direction], (3, units))),
            lengths,
        )
        return [_reversed(y, lengths) if is_reversed else y, *last]

    outputs, *last = zip(*map(run, range(directions)), strict=True)
    return [F.stack(outputs, axis=1), *map(F.stack, last)]


def _steps(
    op: ops.Recurrence,
    shares: Tensor,
    multiply: Callable[[Tensor], Tensor],
    first: list[Tensor],
    peepholes: Sequence[Tensor],
    lengths: Tensor | None,
) -> list[Tensor]:
    """The outputs of one direction, and its last states. `shares` are those of the input."""
    ends = None if lengths is None else lengths[:, None]

    @by_form
    def step(state: list[Tensor], entry: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        time, share = entry
        # A row that has ended gives zeros, and only those count for the scale.
        products = multiply(state[0] if ends is None else F.where(time <= ends, state[0], 0))
        new = _advance(op, share, products, state, peepholes)
        if ends is None:
            return new, new[0]
        kept = [F.where(time < ends, *pair) for pair in zip(new, state, strict=True)]
        return kept, F.where(time < ends, new[0], 0)

    last, outputs = F.scan(step, first, (views.positions(shares.shape[0]), shares))
    return [outputs, *(y if ends is None else F.where(ends > 0, y, 0) for y in last)]


def _advance(
    op: ops.Recurrence,
    share: Tensor,
    products: Tensor,
    state: Sequence[Tensor],
    peepholes: Sequence[Tensor],
) -> list[Any]:
    """Traces the formulas of the cell. Tensors stand in for their values."""

    def add(part: Op, inputs: Sequence[Any]) -> Any:
        return emit(part, *inputs)

    def terms(tensors: Sequence[Any]) -> list[Term]:
        return [Term(add, x) for x in tensors]

    def gates(x: Tensor) -> list[Term]:
        return terms(F.unstack(F.reshape(x, (x.shape[0], _GATES, x.shape[1] // _GATES)), axis=1))

    step = op.advance(gates(share), terms(state), terms(peepholes), lambda *_: gates(products))
    return [x.value for x in step.state]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`[time, batch, features]`, with the steps of each row in the opposite order."""
    if lengths is None:
        return F.flip(x, 0)
    times = views.positions(x.shape[0], 1)
    return F.take_along_axis(x, F.where(times < lengths, lengths - 1 - times, times)[..., None], 0)


def _matrix(
    node: OnnxNode, direction: int, values: Tensor, scale: Tensor, zero: Tensor
) -> Quantized:
    """The weight of one direction. It has one scale and zero point, or one for each column."""
    if values.dtype not in ops.BYTES:
        raise InvalidTypeError(f"its weights must be 8-bit integers, not {values.dtype}")
    codes = codes_of(node, values[direction], zero, lambda zeros: zeros[direction])
    return Quantized(codes, scale[direction])


def _rounded(node: OnnxNode, x: Tensor) -> Quantized:
    values, scale, zero = dynamic_quantize(node, x)
    return Quantized(Codes(values, convert(zero, DType.int32)), scale)


def _product(node: OnnxNode, a: Quantized, b: Quantized) -> Tensor:
    return convert(integer_matmul(node, a.codes, b.codes), DType.float32) * (a.scale * b.scale)

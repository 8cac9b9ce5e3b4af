"""Converters of RNN, GRU and LSTM."""

from __future__ import annotations

from typing import Any

from stagec import functional as F
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.recurrent import recur
from stagec.frontend.tensor import Tensor
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.ops.cells import GATE_FUNCTIONS, CellKind, Direction
from stagec.onnx.importer.converters.common import converts, padded_with_none
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode

_KINDS: dict[str, CellKind] = {"RNN": "rnn", "GRU": "gru", "LSTM": "lstm"}
_DIRECTIONS: tuple[Direction, ...] = ("forward", "reverse", "bidirectional")
#: The activations that take an alpha, and those that take a beta, each with its default.
_ALPHAS = {
    "affine": 1.0,
    "leakyrelu": 0.01,
    "thresholdedrelu": 1.0,
    "scaledtanh": 1.0,
    "hardsigmoid": 0.2,
    "elu": 1.0,
}
_BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}


@converts(*_KINDS)
def recurrent(node: OnnxNode, *inputs: Any) -> tuple[Tensor, ...]:
    x, weights, matrices, biases, lengths, hidden, memory, peepholes = padded_with_none(inputs, 8)
    first, *second = ops_of(node, _KINDS[node.op_type])
    starts = [hidden, memory][: first.facts.states]
    if node["layout"]:
        x = F.swapaxes(x, 0, 1)
        starts = [None if y is None else F.swapaxes(y, 0, 1) for y in starts]
    directions = matrices.shape[0]
    zeros = F.zeros((directions, x.shape[1], matrices.shape[2]), dtype=x.dtype)
    if biases is None:
        biases = F.zeros((directions, 2 * matrices.shape[1]), dtype=x.dtype)
    if lengths is not None:
        lengths = checked_lengths(lengths, x.shape[0])
    hidden, memory = padded_with_none([zeros if y is None else y for y in starts], 2)
    stacked = [weights, matrices, biases, hidden, memory, peepholes]

    def run(op: ops.Recurrence, own: slice | None) -> list[Tensor]:
        operands = [y if y is None or own is None else y[own] for y in stacked]
        y, *last = recur(op, ops.RecurrenceOperands(x, *operands)._replace(lengths=lengths))
        if lengths is not None:  # A row without a step ends in zeros, not in its first state.
            last = [F.where((lengths > 0)[:, None], state, 0) for state in last]
        return [y, *last]

    if second:
        (y, z), *pairs = zip(run(first, slice(0, 1)), run(second[0], slice(1, None)), strict=True)
        y, last = F.concat([y, z], axis=2), [F.concat(pair) for pair in pairs]
    else:
        y, *last = run(first, None)
    if node["layout"]:
        return F.swapaxes(y, 0, 1), *(F.swapaxes(state, 0, 1) for state in last)
    return F.swapaxes(y, 1, 2), *last


def checked_lengths(lengths: Tensor, steps: Size) -> Tensor:
    """The lengths as int64. Picking by them refuses one that is negative or too long."""
    return F.take(F.arange(steps + 1), F.astype(lengths, F.uint64), axis=0)


def ops_of(node: OnnxNode, cell: CellKind) -> list[ops.Recurrence]:
    """The op of the node, or one for each direction if those differ in their activations."""
    op = ops.Recurrence(
        cell,
        one_of(node.get("direction", "forward"), _DIRECTIONS, "direction"),
        clip=node["clip"],
        linear_before_reset=cell != "gru" or bool(node["linear_before_reset"]),
        input_forget=cell == "lstm" and bool(node["input_forget"]),
    )
    names = [
        one_of(x.lower(), [*GATE_FUNCTIONS], "an activation") for x in node["activations"] or ()
    ]
    if not names:
        return [op]
    count = len(op.facts.activations)
    if len(names) < count * op.directions:
        raise InvalidModelError(f"it needs {count * op.directions} activations, not {len(names)}")
    settings = {
        "activations": tuple(names),
        "alphas": _parameters(names, node["activation_alpha"], _ALPHAS),
        "betas": _parameters(names, node["activation_beta"], _BETAS),
    }
    first, last = (
        op.replace(**{key: entries[start : start + count] for key, entries in settings.items()})
        for start in (0, count * (op.directions - 1))
    )
    if first == last:
        return [first]
    return [first.replace(direction="forward"), last.replace(direction="reverse")]


def _parameters(
    names: list[str], given: list[float] | None, defaults: dict[str, float]
) -> tuple[float, ...]:
    """A parameter for each activation. Those that take one use up the `given` ones in turn."""
    supply = iter(given or ())
    return tuple(float(next(supply, defaults[name])) if name in defaults else 0.0 for name in names)

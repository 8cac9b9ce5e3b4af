"""Converters of RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from stagec import functional as F
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.common import converts, padded_with_none
from stagec.onnx.importer.converters.control import scan
from stagec.onnx.importer.converters.elementwise import ACTIVATIONS
from stagec.onnx.importer.converters.indexing import reversed_within
from stagec.onnx.importer.node import OnnxNode

Activation = Callable[[Tensor], Tensor]

#: Each function, with the defaults of the parameters that it takes from the alphas and betas.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (F.relu, {}),
    "tanh": (F.tanh, {}),
    "sigmoid": (F.sigmoid, {}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (ACTIVATIONS["LeakyRelu"], {"alpha": 0.01}),
    "thresholdedrelu": (ACTIVATIONS["ThresholdedRelu"], {"alpha": 1}),
    "scaledtanh": (lambda x, alpha, beta: F.tanh(x * beta) * alpha, {"alpha": 1, "beta": 1}),
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], {"alpha": 0.2, "beta": 0.5}),
    "elu": (ACTIVATIONS["Elu"], {"alpha": 1}),
    "softsign": (ACTIVATIONS["Softsign"], {}),
    "softplus": (ACTIVATIONS["Softplus"], {}),
}


class _Cell(NamedTuple):
    """One direction's recurrent weights, and the functions of its gates."""

    node: OnnxNode
    matrices: Tensor
    direction: int
    bias: Tensor
    peepholes: Tensor | None
    functions: Sequence[Activation]

    @property
    def matrix(self) -> Tensor:
        """Indexed only inside the loop, so that the compiler sees a weight there, and packs it."""
        return self.matrices[self.direction]

    def gate(self, function: int, x: Tensor) -> Tensor:
        limit = self.node["clip"]
        return self.functions[function](x if limit is None else F.clip(x, -limit, limit))


def _rnn_step(cell: _Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.gate(0, x + h @ cell.matrix.T + cell.bias)]


def _gru_step(cell: _Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    n, matrix, bias = 2 * h.shape[-1], cell.matrix, cell.bias
    update, reset = F.split(cell.gate(0, x[:, :n] + h @ matrix[:n].T + bias[:n]), 2, axis=1)
    if cell.node["linear_before_reset"]:
        recurrent = reset * (h @ matrix[n:].T + bias[n:])
    else:
        recurrent = (reset * h) @ matrix[n:].T + bias[n:]
    return [(1 - update) * cell.gate(1, x[:, n:] + recurrent) + update * h]


def _lstm_step(cell: _Cell, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    gates = list(F.split(x + h @ cell.matrix.T + cell.bias, 4, axis=1))

    def gate(number: int, memory: Tensor) -> Tensor:
        """ONNX has the gates in the order input, output, forget."""
        if cell.peepholes is None:
            return cell.gate(0, gates[number])
        return cell.gate(0, gates[number] + F.split(cell.peepholes, 3)[number] * memory)

    input_gate = gate(0, c)
    forget_gate = 1 - input_gate if cell.node["input_forget"] else gate(2, c)
    c = forget_gate * c + input_gate * cell.gate(1, gates[3])
    return [gate(1, c) * cell.functions[2](c), c]


#: For each op, its step and its default activations.
_KINDS: dict[str, tuple[Callable[..., list[Tensor]], list[str]]] = {
    "RNN": (_rnn_step, ["tanh"]),
    "GRU": (_gru_step, ["sigmoid", "tanh"]),
    "LSTM": (_lstm_step, ["sigmoid", "tanh", "tanh"]),
}


def _activations(node: OnnxNode, usual: list[str]) -> list[Activation]:
    """The activations of the first direction, and then those of the second."""
    supplies = {key: iter(node[f"activation_{key}"] or ()) for key in ("alpha", "beta")}
    functions: list[Activation] = []
    for name in node["activations"] or usual * 2:
        function, defaults = _ACTIVATIONS[one_of(name.lower(), [*_ACTIVATIONS], "an activation")]
        values = {key: next(supplies[key], default) for key, default in defaults.items()}
        functions.append(partial(function, **values))
    return functions


@converts(*_KINDS)
def recurrent(node: OnnxNode, *inputs: Any) -> tuple[Tensor, ...]:
    x, weights, matrices, biases, lengths, h, c, peepholes = padded_with_none(inputs, 8)
    step, usual = _KINDS[node.op_type]
    functions = _activations(node, usual)
    starts = [h, c] if node.op_type == "LSTM" else [h]
    direction = one_of(node["direction"], ("forward", "reverse", "bidirectional"), "direction")
    if node["layout"]:
        x = F.swapaxes(x, 0, 1)
        starts = [None if y is None else F.swapaxes(y, 0, 1) for y in starts]
    zeros = F.zeros((x.shape[1], matrices.shape[2]), dtype=x.dtype)
    passes = []
    for i in range(2 if direction == "bidirectional" else 1):
        both = F.zeros(2 * weights.shape[1], dtype=x.dtype) if biases is None else biases[i]
        input_bias, bias = F.split(both, 2)
        peephole = None if peepholes is None else peepholes[i]
        cell = _Cell(node, matrices, i, bias, peephole, functions[i * len(usual) :])
        state = [zeros if start is None else start[i] for start in starts]
        projected = x @ weights[i].T + input_bias
        is_backwards = i == 1 or direction == "reverse"
        passes.append(_run_direction(partial(step, cell), projected, state, lengths, is_backwards))
    outputs, *finals = zip(*passes, strict=True)
    y = F.stack(outputs, axis=1)
    if node["layout"]:
        return F.moveaxis(y, 2, 0), *(F.stack(final, axis=1) for final in finals)
    return y, *map(F.stack, finals)


def _run_direction(
    step: Callable[..., list[Tensor]],
    x: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    is_backwards: bool,
) -> list[Tensor]:
    """The output of each step, then the last state. Past a row's length, its state stands still."""

    def in_time_order(x: Tensor) -> Tensor:
        if not is_backwards:
            return x
        return F.flip(x, 0) if lengths is None else reversed_within(x, lengths, 0, 1)

    rows = in_time_order(x)

    def advance(time: Tensor, *state: Tensor) -> list[Tensor]:
        new = step(rows[time], *state)
        if lengths is None:
            return [*new, new[0]]
        runs = (time < lengths)[:, None]
        return [*map(partial(F.where, runs), new, state), F.where(runs, new[0], 0)]

    *final, outputs = scan(advance, state, x.shape[0])
    if lengths is not None:  # A row without a step ends in zeros, not in its first state.
        final = [F.where((lengths > 0)[:, None], last, 0) for last in final]
    return [in_time_order(outputs), *final]

"""Converters of `Loop` and `Scan`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stagec import functional as F
from stagec.frontend.tensor import Tensor
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.node import OnnxNode, declared_rank
from stagec.onnx.importer.turns import Turn, repeated


def _true() -> Tensor:
    return F.ones((), dtype=DType.bool)


@converts("Loop")
def loop(node: OnnxNode, trips: Tensor | None, condition: Tensor | None = None, *state: Any) -> Any:
    """As in ONNX Runtime, the body's condition ends it even if it is given no first one."""
    holds, carried = _true() if condition is None else condition, len(state)
    shapes = [(1,) * declared_rank(node, "body", position) for position in (0, 1)]

    def step(number: Tensor, *state: Any) -> Turn:
        """The body runs only while the condition is true."""
        given = F.reshape(number, shapes[0]), F.reshape(_true(), shapes[1])
        again, *outputs = node["body"](*given, *state)
        return Turn(F.reshape(again, ()), outputs[:carried], outputs[carried : node.output_count])

    limit = None if trips is None else F.reshape(trips, ())
    return repeated(node, step, limit, F.reshape(holds, ()), state)


def scan(node: OnnxNode, step: Callable[..., Any], state: Sequence[Any], count: Size) -> list[Any]:
    """Runs `step(number, *state)`, which gives the next state and then its rows, `count` times."""

    def turn(number: Tensor, *state: Any) -> Turn:
        outputs = step(number, *state)
        return Turn(_true(), outputs[: len(state)], outputs[len(state) :])

    return repeated(node, turn, F.asarray(count, dtype=DType.int64), _true(), state)


@converts("Scan")
def scan_op(node: OnnxNode, *inputs: Tensor) -> list[Tensor]:
    if node.opset < 9:
        return _batched_scan(node, *inputs)
    body, carried = node["body"], len(inputs) - node["num_scan_inputs"]

    def with_axes(side: str, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
        axes = node[f"scan_{side}_axes"] or [0] * len(tensors)
        backwards = node[f"scan_{side}_directions"] or [0] * len(tensors)
        return zip(tensors, axes, backwards, strict=True)

    rows = [
        F.moveaxis(F.flip(x, axis) if backwards else x, axis, 0)
        for x, axis, backwards in with_axes("input", inputs[carried:])
    ]

    def step(number: Tensor, *state: Tensor) -> Any:
        return body(*state, *(x[number] for x in rows))

    results = scan(node, step, inputs[:carried], rows[0].shape[0])
    return results[:carried] + [
        F.moveaxis(F.flip(x, 0) if backwards else x, 0, axis)
        for x, axis, backwards in with_axes("output", results[carried:])
    ]


def _batched_scan(node: OnnxNode, lengths: Tensor | None, *inputs: Tensor) -> list[Tensor]:
    """The `Scan` of opset 8. Past a row's length, its state stands still and it gives zeros."""
    body, carried = node["body"], len(inputs) - node["num_scan_inputs"]
    sequences, (batch, longest) = inputs[carried:], inputs[carried].shape[:2]
    directions = node["directions"] or [0] * len(sequences)

    def scan_row(row: Tensor) -> list[Tensor]:
        length = longest if lengths is None else lengths[row]

        def step(time: Tensor, *state: Tensor) -> list[Tensor]:
            times = (F.maximum(-time + length - 1, 0) if back else time for back in directions)
            results = body(*state, *(x[row, t] for x, t in zip(sequences, times, strict=True)))
            idle = [*state, *map(F.zeros_like, results[carried:])]
            return [F.where(time < length, *pair) for pair in zip(results, idle, strict=True)]

        return scan(node, step, [x[row] for x in inputs[:carried]], longest)

    return scan(node, scan_row, [], batch)

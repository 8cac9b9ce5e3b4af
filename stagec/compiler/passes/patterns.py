"""Questions about what makes a value, which the passes and the schedule have in common."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op, View
from stagec.ir.ops.activations import Activation

#: A value that costs no more than this and reads no tensor, such as a mask, may be in many kernels.
CHEAP = 12


def scalar_of(value: Value) -> float | None:
    """The number that a constant of one element holds."""
    if isinstance(value.op, ops.Constant) and value.type.size == 1:
        number: float = value.op.evaluate().item()
        return number
    return None


def operands_of(value: Value, function: str) -> tuple[Value, ...]:
    """The operands of `value` if that elementwise function makes it, else none."""
    made_so = isinstance(value.op, ops.Elementwise) and value.op.function == function
    return value.operands if made_so else ()


def either_order(value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """Both orders of the operands, if that commutative function makes `value`."""
    operands = operands_of(value, function)
    return zip(operands, reversed(operands), strict=True)


def as_quotient(value: Value) -> tuple[Value, ...]:
    """`(a, b)` for `a / b` and for `a * (1 / b)`."""
    for a, other in either_order(value, "multiply"):
        match operands_of(other, "divide"):
            case one, b if scalar_of(one) == 1 and not one.shape:
                return a, b
    return operands_of(value, "divide")


def behind(value: Value, *kinds: type[Op]) -> Value:
    """The value from which a chain of ops of these kinds leads to `value`, by first operands."""
    while isinstance(value.op, kinds):
        value = value.operands[0]
    return value


def is_parameter(op: Op | None) -> bool:
    """Whether `op` gives what a layer has learned: a weight, or a constant that is no number."""
    return isinstance(op, ops.Weight) or (isinstance(op, ops.Constant) and op.type.size != 1)


def widens(node: Node) -> bool:
    """Whether the node is a cast to more bits."""
    return isinstance(node.op, ops.Cast) and node.op.dtype.bits > node.inputs[0].dtype.bits


_LONGEST_EPILOGUE = 48


def epilogue_ends(graph: Graph, starts: Iterable[Value]) -> set[Value]:
    """For each of `starts`: the last computed value through which all its uses pass one-to-one."""
    readers, results = graph.readers(), set(graph.results)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    ends = (_epilogue_end(start, graph, readers, positions, results) for start in starts)
    return {end for end in ends if end is not None}


def _epilogue_end(
    value: Value,
    graph: Graph,
    readers: Mapping[Value, Sequence[Node]],
    positions: Mapping[Node, int],
    results: set[Value],
) -> Value | None:
    end = None
    waiting: list[int] = []
    for _ in range(_LONGEST_EPILOGUE):
        if value in results or not all(_is_one_to_one(node, value) for node in readers[value]):
            break
        for position in {positions[node] for node in readers[value]}.difference(waiting):
            heapq.heappush(waiting, position)
        if not waiting:
            break
        value = graph.nodes[heapq.heappop(waiting)].output
        if not waiting and not isinstance(value.op, View):
            end = value
    return end


def _is_one_to_one(reader: Node, value: Value) -> bool:
    if isinstance(reader.op, ops.Pointwise | ops.Cast | ops.MayRound | ops.Relu | Activation):
        return reader.output.shape == value.shape
    return isinstance(reader.op, View) and reader.op.is_rearrangement

"""Questions about what makes a value and what reads it, which several passes ask."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator

from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Batching, Category, Op, View
from stagec.ir.ops.terms import Term

#: A value of up to this cost that reads no tensor, such as a mask, is computed anew in each kernel.
CHEAP = 12
#: A window is read a tap at a time if it has at least this many channels.
SHORTEST_RUN = 8
_LONGEST_EPILOGUE = 48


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
    """Follows first operands back from `value`, through ops of these kinds, to what feeds them."""
    while isinstance(value.op, kinds):
        value = value.operands[0]
    return value


def moves_behind(
    value: Value, *kinds: type[Op], end: Value | None = None
) -> tuple[Value, list[Node]]:
    """What feeds `value` through views or pads with zero of these kinds, and those in order."""
    moves: list[Node] = []
    while value is not end and value.node is not None and isinstance(value.op, kinds):
        if any(scalar_of(fill) != 0 for fill in value.operands[1:]):
            break
        moves.append(value.node)
        value = value.operands[0]
    return value, moves[::-1]


def moved(x: Term, moves: Iterable[Node]) -> Term:
    """`x` after the views and pads that `moves_behind` has found."""
    for move in moves:
        x = x.apply(move.op, *(x.like(0) for _ in move.inputs[1:]))
    return x


def windows_behind(rows: Value) -> Value | None:
    """The windows of which the rows of a matmul are a view, if it is a convolution."""
    while isinstance(rows.op, View) and not isinstance(rows.op, ops.Windows):
        rows = rows.operands[0]
    return rows if isinstance(rows.op, ops.Windows) else None


def is_parameter(op: Op | None) -> bool:
    """Whether `op` gives a layer's parameter: a weight, or a constant of several elements."""
    return isinstance(op, ops.Weight) or (isinstance(op, ops.Constant) and op.type.size != 1)


def is_contraction(op: Op | None) -> bool:
    """Whether `op` multiplies matrices, and so has loops around which a kernel is built."""
    return op is not None and op.category is Category.CONTRACTION


def has_effect(node: Node) -> bool:
    """Whether the node writes a buffer, or makes a check or a size. All such keep their order."""
    op = node.op
    return bool(op.written_operands or op.made_sizes) or isinstance(op, ops.RunCheck)


def widens(node: Node) -> bool:
    """Whether the node is a cast to more bits."""
    return isinstance(node.op, ops.Cast) and node.op.dtype.bits > node.inputs[0].dtype.bits


def kernels_in(entry: Graph) -> set[Graph]:
    """The graphs of a program that are the bodies of kernels."""
    return {node.op.body for node in entry.all_nodes() if isinstance(node.op, ops.Kernel)}


def epilogue_ends(graph: Graph, starts: Iterable[Value]) -> set[Value]:
    """Where the epilogue of each of `starts` ends: the elementwise work that can join its kernel.

    That is the last computed value through which all uses of the start pass, element for element.
    Once that has been an 8-bit integer, wider values are better left to the kernels that read them.
    """
    readers, results = graph.readers(), set(graph.results)
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def end_of(value: Value) -> Value | None:
        end = None
        waiting: list[int] = []  # The positions of the readers that are still to be visited.
        for _ in range(_LONGEST_EPILOGUE):
            if value in results or not all(_is_one_to_one(node, value) for node in readers[value]):
                break
            for position in {positions[node] for node in readers[value]}.difference(waiting):
                heapq.heappush(waiting, position)
            if not waiting:
                break
            value = graph.nodes[heapq.heappop(waiting)].output
            is_wider = end is not None and end.dtype in ops.BYTES and value.dtype not in ops.BYTES
            if not (waiting or is_wider or isinstance(value.op, View)):
                end = value
        return end

    return {end for end in map(end_of, starts) if end is not None}


def _is_one_to_one(reader: Node, value: Value) -> bool:
    if reader.op.batching is Batching.ELEMENTWISE:
        return reader.output.shape == value.shape
    return isinstance(reader.op, View) and reader.op.is_rearrangement


def nodes_behind(root: Node, includes: Callable[[Node], bool]) -> list[Node]:
    """`root` and what it depends on, each after its operands, as far as `includes` holds.

    The order depends only on how they are connected, so equal groups of nodes come out alike.
    """
    ordered: dict[Node, None] = {}
    stack = [(root, iter(root.inputs))]
    while stack:
        for value in stack[-1][1]:
            node = value.node
            if node is not None and node not in ordered and includes(node):
                stack.append((node, iter(node.inputs)))
                break
        else:
            ordered[stack.pop()[0]] = None
    return list(ordered)


def load_deadlines(
    graph: Graph, inherits: Callable[[Node, Value], bool], updates: Collection[Node] = ()
) -> dict[Value, int]:
    """For a value read from a buffer: the position of the write before which it must be used.

    A node's outputs take over the deadline of an operand if it `inherits` from that operand. A
    small slice is then saved before the write, rather than a whole cache. Each of `updates` counts
    as a write to its first operand.
    """
    deadlines: dict[Value, int] = {}
    next_write: dict[Value, int] = {}
    for position, node in reversed(list(enumerate(graph.nodes))):
        if isinstance(node.op, ops.BufferLoad) and node.inputs[0] in next_write:
            deadlines[node.output] = next_write[node.inputs[0]]
        next_write.update((node.inputs[i], position) for i in node.op.written_operands)
        if node in updates:
            deadlines[node.inputs[0]] = position
    for position, node in enumerate(graph.nodes):
        pending = [x for x in node.inputs if deadlines.get(x, 0) > position and inherits(node, x)]
        if pending:
            deadlines.update(dict.fromkeys(node.outputs, min(deadlines[x] for x in pending)))
    return deadlines

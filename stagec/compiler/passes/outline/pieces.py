"""Takes a graph apart into pieces: each is a root, with all that is computed for it alone."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from stagec.compiler.passes.outline.cuts import find_roots
from stagec.compiler.passes.outline.kinds import FALLIBLE, is_barrier, is_stored
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.quantization import SMALLEST_SIDE
from stagec.ir.types import BufferType

#: These functions are far quicker where the compiler knows their second operand.
_SPECIALIZED = frozenset({"pow", "floor_divide", "remainder"})
#: `schedule.quantize` leaves every constant exact, and any weight of fewer elements.
_SMALLEST_QUANTIZED = SMALLEST_SIDE**2


@dataclass(eq=False)
class Piece:
    """Nodes that stay together. Pieces of one `form` differ in their `operands` alone."""

    #: Each after its operands, and the root last. Weights and constants are operands.
    nodes: list[Node]
    #: One for each time that a node reads a value from outside the piece.
    operands: list[Value]
    form: int
    #: The pieces that must run first: for their results, or for their effects.
    after: list[Piece] = field(default_factory=list)

    @property
    def root(self) -> Node:
        return self.nodes[-1]


def pieces_of(graph: Graph, is_quantized: bool) -> list[Piece]:
    """The pieces of a graph without dead nodes, in an order that they can run in."""
    roots = find_roots(graph)
    forms: dict[Hashable, int] = {}
    makers: dict[Value, Piece] = {}
    effects = _Effects()
    pieces = []
    for root, is_cut in roots.items():
        nodes = _nodes_under(root, roots)
        form, operands = _describe(nodes, is_quantized)
        piece = Piece(nodes, operands, forms.setdefault(form if is_cut else root, len(forms)))
        piece.after = [makers[value] for value in operands if value in makers]
        piece.after += effects.before(piece)
        if is_cut:
            makers.update(dict.fromkeys(root.outputs, piece))
        pieces.append(piece)
    return pieces


def _nodes_under(root: Node, roots: Mapping[Node, bool]) -> list[Node]:
    """In an order that only their structure decides."""
    ordered: dict[Node, None] = {}
    stack = [(root, iter(root.inputs))]
    while stack:
        for value in stack[-1][1]:
            node = value.node
            if node and node not in ordered and not roots.get(node) and not is_stored(value):
                stack.append((node, iter(node.inputs)))
                break
        else:
            ordered[stack.pop()[0]] = None
    return list(ordered)


def _describe(nodes: list[Node], is_quantized: bool) -> tuple[Hashable, list[Value]]:
    """What like pieces have in common, and the operands in which they differ."""
    numbers: dict[Node | None, int] = {}
    form: list[Hashable] = []
    operands = []
    for node in nodes:
        form.append(node.op.key)
        for value in node.inputs:
            if value.node in numbers:
                form.append(numbers[value.node])
                continue
            operands.append(value)
            if isinstance(value.op, ops.Constant) and _must_stay(value, node, is_quantized):
                form.append((value.op.key,))
            else:
                form.append((value.type._key, is_stored(value)))
        numbers[node] = len(numbers)
    return tuple(form), operands


def _must_stay(constant: Value, reader: Node, is_quantized: bool) -> bool:
    """Whether the constant would be treated otherwise as a weight."""
    size = int(constant.type.size)
    if size == 1 and isinstance(reader.op, ops.Elementwise):
        return reader.op.function in _SPECIALIZED
    return is_quantized and size >= _SMALLEST_QUANTIZED


class _Effects:
    """Orders pieces by the buffers that they touch. None stands for the run, which may fail."""

    def __init__(self) -> None:
        self._writers: dict[Value | None, Piece] = {}
        self._readers: dict[Value | None, list[Piece]] = {}

    def before(self, piece: Piece) -> list[Piece]:
        """The pieces so far that the next one, `piece`, may not overtake."""
        read: list[Value | None] = [x for x in piece.operands if isinstance(x.type, BufferType)]
        if any(isinstance(node.op, FALLIBLE) for node in piece.nodes):
            read.append(None)
        earlier = [self._writers[place] for place in read if place in self._writers]
        root = piece.root
        written: list[Value | None] = [root.inputs[i] for i in root.op.written_operands]
        if is_barrier(root):
            written.append(None)
        for place in written:
            earlier += self._readers.pop(place, [])
            self._writers[place] = piece
        for place in read:
            if place not in written:
                self._readers.setdefault(place, []).append(piece)
        return earlier

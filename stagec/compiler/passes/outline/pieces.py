"""Takes a graph apart into pieces, and puts those in a line.

A piece is a root with all that is computed for it alone. The order follows from the structure of
the graph, so that equal layers give equal runs of pieces, however their nodes were listed.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from stagec.compiler.passes.outline.cuts import STORED, find_roots, is_stored
from stagec.compiler.passes.patterns import has_effect, nodes_behind
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.quantization import SMALLEST_SIDE
from stagec.ir.scopes import named_sizes
from stagec.ir.types import BufferType

#: These functions are far quicker where the compiler knows their second operand.
_SPECIALIZED = frozenset({"pow", "floor_divide", "remainder"})
#: Quantizing leaves every constant exact, and any weight of fewer elements.
_SMALLEST_QUANTIZED = SMALLEST_SIDE**2
#: Pieces of one form that are at most this far apart, as for keys and values, are in one layer.
_ONE_LAYER = 2


class Piece:
    """Nodes that stay together. Pieces of one `form` differ in their `operands` alone."""

    def __init__(self, nodes: list[Node], operands: list[Value], form: int) -> None:
        #: Each after its operands, and the root last. Weights and constants are operands.
        self.nodes, self.root = nodes, nodes[-1]
        #: One for each time that a node reads a value from outside the piece.
        self.operands = operands
        self.form = form
        #: The pieces that must run first: for their results, sizes or effects.
        self.after: list[Piece] = []


def pieces_of(graph: Graph, is_quantized: bool) -> list[Piece]:
    """The pieces of a graph without dead nodes, in an order that they can run in."""
    roots = find_roots(graph)
    forms: dict[Hashable, int] = {}
    makers: dict[Value, Piece] = {}
    effects = _Effects()
    size_makers: dict[str, Piece] = {}
    pieces = []

    def is_inside(node: Node) -> bool:
        return not roots.get(node) and not isinstance(node.op, STORED)

    for root, is_cut in roots.items():
        nodes = nodes_behind(root, is_inside)
        form, operands = _describe(nodes, is_quantized)
        key = form if is_cut else root  # A piece that ends in no cut is like no other.
        piece = Piece(nodes, operands, forms.setdefault(key, len(forms)))
        piece.after = [makers[value] for value in operands if value in makers]
        piece.after += effects.before(piece)
        if size_makers:
            named = {name: None for node in nodes for name in named_sizes(node)}
            piece.after += [size_makers[name] for name in named if name in size_makers]
        size_makers.update((str(size.name), piece) for size in root.op.made_sizes)
        if is_cut:
            makers.update(dict.fromkeys(root.outputs, piece))
        pieces.append(piece)
    return pieces


def _describe(nodes: list[Node], is_quantized: bool) -> tuple[Hashable, list[Value]]:
    """The form of a piece, which leaves out its operands, and those operands."""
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
    """Whether a constant is part of the form, as it would compile differently as a weight."""
    size = int(constant.type.size)
    if size == 1 and isinstance(reader.op, ops.Elementwise):
        return reader.op.function in _SPECIALIZED
    return is_quantized and size >= _SMALLEST_QUANTIZED


class _Effects:
    """Orders pieces by the buffers that they touch. None stands for whether the run has failed."""

    def __init__(self) -> None:
        self._writers: dict[Value | None, Piece] = {}
        self._readers: dict[Value | None, list[Piece]] = {}

    def before(self, piece: Piece) -> list[Piece]:
        """The pieces so far that the next one, `piece`, may not overtake."""
        read: list[Value | None] = [x for x in piece.operands if isinstance(x.type, BufferType)]
        if any(node.op.may_fail for node in piece.nodes):
            read.append(None)
        earlier = [self._writers[place] for place in read if place in self._writers]
        root = piece.root
        written: list[Value | None] = [root.inputs[i] for i in root.op.written_operands]
        if has_effect(root):
            written.append(None)
        for place in written:
            earlier += self._readers.pop(place, [])
            self._writers[place] = piece
        for place in read:
            if place not in written:
                self._readers.setdefault(place, []).append(piece)
        return earlier


def canonical_order(pieces: Sequence[Piece]) -> list[Piece]:
    """What many layers read comes first, then the longest chain, with its side work next to it.

    Work that feeds the chain runs as late as it can, and work that leaves it as early.
    """
    shared = _shared(pieces)
    depths: dict[Piece, int] = {}
    for piece in pieces:
        depths[piece] = 1 + max([depths[p] for p in piece.after if p not in shared], default=0)
    needed = {earlier for piece in pieces for earlier in piece.after}
    ends = sorted((p for p in pieces if p not in needed), key=lambda p: -depths[p])
    places: dict[Piece, int] = {}
    _visit([*(piece for piece in pieces if piece in shared), *ends[:1]], depths, places)
    chain = len(places)
    _visit(ends[1:], depths, places)
    for piece in list(places)[chain:]:
        places[piece] = max([places[earlier] for earlier in piece.after], default=-1)
    return sorted(places, key=places.__getitem__)


def _shared(pieces: Sequence[Piece]) -> set[Piece]:
    """The pieces, such as a mask, that pieces of one form read in several layers."""
    heights = dict.fromkeys(pieces, 0)
    last_readers: dict[tuple[Piece, int], int] = {}
    shared = set()
    for piece in reversed(pieces):
        height = heights[piece]
        for earlier in piece.after:
            heights[earlier] = max(heights[earlier], height + 1)
            if abs(height - last_readers.setdefault((earlier, piece.form), height)) > _ONE_LAYER:
                shared.add(earlier)
    return shared


def _visit(ends: Iterable[Piece], depths: Mapping[Piece, int], places: dict[Piece, int]) -> None:
    """Gives the next places to `ends`, each after what it needs, the deepest of that first."""
    stack = [(end, False) for end in ends][::-1]
    while stack:
        piece, is_ready = stack.pop()
        if is_ready:
            places[piece] = len(places)
        elif piece not in places:
            stack.append((piece, True))
            deepest_first = sorted(piece.after, key=lambda earlier: -depths[earlier])
            stack += [(earlier, False) for earlier in reversed(deepest_first)]

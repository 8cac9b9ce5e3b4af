"""Builds the body of each block, and the graph that calls it at each site."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Sequence

from stagec.compiler.passes.outline.cuts import STORED, is_stored
from stagec.compiler.passes.outline.pieces import Piece
from stagec.compiler.passes.outline.repeats import Block, Site
from stagec.compiler.passes.rewrite import copy_node
from stagec.ir import ops
from stagec.ir.dims import Dim
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.scopes import closed


class Bodies:
    """The bodies that one module gains, and the constants that have become its snapshots."""

    def __init__(self) -> None:
        self.snapshots: dict[str, Array] = {}
        self._graphs: dict[str, Graph] = {}

    def call_from(self, graph: Graph, pieces: Sequence[Piece], blocks: Sequence[Block]) -> Graph:
        """`graph`, made of `pieces`, with a call in place of each site of `blocks`."""
        escaping = _escaping(graph, pieces, blocks)
        sites: dict[Piece, tuple[_Body, int]] = {}
        for block in blocks:
            body = _Body(block, escaping)
            body.graph.name += f"_{len(self._graphs)}" if self._graphs else ""
            (body.graph,), body.sizes = closed([body.graph])
            body.graph = self._graphs.setdefault(body.graph.digest, body.graph)
            sites.update((site[0], (body, number)) for number, site in enumerate(block))
        new = graph.empty_copy()
        renamed = dict(zip(graph.parameters, new.parameters, strict=True))
        position = 0
        while position < len(pieces):
            piece = pieces[position]
            if piece in sites:
                body, number = sites[piece]
                self._call(body, number, new, renamed)
                position += len(body.block[number])
            else:
                _keep(piece, new, renamed)
                position += 1
        new.results = tuple([renamed[value] for value in graph.results])
        return new

    def _call(self, body: _Body, site: int, caller: Graph, renamed: dict[Value, Value]) -> None:
        ties = tuple([self._tie(name, column[site]) for name, column in body.weights.items()])
        operands = [renamed[column[site]] for column in body.operands]
        location = body.block[site][0].root.location
        call = ops.Call(body.graph, "", ties, tuple(body.sizes))
        outputs = caller.add(call, operands, location).outputs
        renamed.update(zip([column[site] for column in body.results], outputs, strict=True))

    def _tie(self, placeholder: str, value: Value) -> ops.Tie:
        op = value.op
        if isinstance(op, ops.Weight):
            return ops.Tie(placeholder, op.weight_name, op.is_placeholder)
        assert isinstance(op, ops.Constant)
        name = ops.SNAPSHOT_PREFIX + _digest(op.key)[:32]
        self.snapshots[name] = op.evaluate()
        return ops.Tie(placeholder, name, False)


def _keep(piece: Piece, caller: Graph, renamed: dict[Value, Value]) -> None:
    """Copies the nodes of a piece that is in no block, unless they are in `caller` already."""
    stored = (value.node for value in piece.operands if value.node and is_stored(value))
    for node in (*stored, *piece.nodes):
        if not node.outputs or node.outputs[0] not in renamed:
            copy_node(node, caller, renamed)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _escaping(graph: Graph, pieces: Sequence[Piece], blocks: Sequence[Block]) -> set[Value]:
    """The values that are needed outside the site that makes them."""
    homes = {piece.root: site[0] for block in blocks for site in block for piece in site}
    found = set(graph.results)
    for piece in pieces:
        home = homes.get(piece.root)
        found.update(x for x in piece.operands if x.node and homes.get(x.node) is not home)
    return found


def _operands(site: Site) -> Iterator[Value]:
    return (value for piece in site for value in piece.operands)


def _outputs(site: Site) -> Iterator[Value]:
    return (value for piece in site for value in piece.root.outputs)


class _Body:
    """The graph of a block, which is a copy of its first site.

    A *column* holds the values that stand in the same place at each of the sites.
    """

    def __init__(self, block: Block, escaping: set[Value]) -> None:
        self.block, self.graph = block, Graph("block")
        #: The late sizes that it takes. Equal pieces name the same ones.
        self.sizes: list[Dim] = []
        #: The column of each parameter, placeholder and result.
        self.operands: list[tuple[Value, ...]] = []
        self.weights: dict[str, tuple[Value, ...]] = {}
        outputs = list(zip(*map(_outputs, block), strict=True))
        self.results = [column for column in outputs if not escaping.isdisjoint(column)]
        # Placeholders pass through branches and loops, so ours must differ from any in those.
        nested = "".join(piece.root.op.key for piece in block[0] if piece.root.op.graphs)
        self._suffix = nested and f".{_digest(nested)[:8]}"
        self._values: dict[tuple[Value, ...], Value] = {}
        self._existing: dict[Hashable, Node] = {}
        columns, made = zip(*map(_operands, block), strict=True), iter(outputs)
        for piece in block[0]:
            for value in self._copy(piece, columns):
                self._values[next(made)] = value
        self.graph.results = tuple([self._values[column] for column in self.results])

    def _copy(self, piece: Piece, columns: Iterator[tuple[Value, ...]]) -> tuple[Value, ...]:
        inner: dict[Value, Value] = {}
        for node in piece.nodes:
            inputs = tuple([inner.get(x) or self._operand(next(columns)) for x in node.inputs])
            is_own = node is piece.root or isinstance(node.op, ops.BufferLoad)
            key = object() if is_own else (node.op.key, inputs)
            if key not in self._existing:
                self._existing[key] = self._add(node, inputs)
            outputs = self._existing[key].outputs
            inner.update(zip(node.outputs, outputs, strict=True))
        return outputs

    def _add(self, node: Node, inputs: Sequence[Value]) -> Node:
        self.graph.nodes.append(node.repeated(node.op, inputs, node.location))
        return self.graph.nodes[-1]

    def _operand(self, column: tuple[Value, ...]) -> Value:
        """The parameter, shared weight or placeholder that stands for a column of operands."""
        if column in self._values:
            return self._values[column]
        first = column[0]
        if first.node is None or not isinstance(first.op, STORED):
            self.operands.append(column)
            value = self.graph.add_parameter(first.type)
        elif len(set(column)) == 1:
            value = self._add(first.node, ()).output
        else:
            name = f"#weight.{len(self.weights)}{self._suffix}"
            self.weights[name] = column
            placeholder = ops.Weight(name, first.op.type, True)
            value = self.graph.add(placeholder, (), first.node.location).output
        self._values[column] = value
        return value

"""Multiplies by panels in a block format, and keeps the weights of a GGUF file in theirs.

Such a weight is declared as float32, and binding gives any other reader those numbers. A matmul or
a lookup along its blocks asks for the file's bytes instead, as a weight of another name.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from stagec.compiler.passes import dots
from stagec.compiler.passes.activations import rounded_in_groups
from stagec.compiler.passes.packing import known_at_binding
from stagec.compiler.passes.rewrite import Rewriter, copy_node, live_nodes
from stagec.ir import dims, ops
from stagec.ir.block_formats import BLOCK_FORMATS, GGUF_FORMATS, GPU_LANES, source_of_blocks
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import replace_axis
from stagec.ir.op import Op
from stagec.ir.ops.terms import Emit, Term
from stagec.ir.quantization import Quantization, is_skipped
from stagec.ir.types import TensorType
from stagec.ir.weights import WeightName, visible_weights
from stagec.runtime.target import CpuTarget, Target, enabled_features

#: Up to this many matrices with the same left operand are multiplied as one.
MOST_JOINED = 4


def lanes_for(target: Target) -> int:
    """The lanes of the vectors of a panel."""
    return target.lanes(DType.float32) if isinstance(target, CpuTarget) else GPU_LANES


def instruction_for(target: Target) -> str | None:
    """The best instruction for 8-bit activations and block formats, if the target has one."""
    instruction = dots.instruction_for(target, DType.int8, DType.int8)
    if instruction != "pmaddwd":
        return instruction
    assert isinstance(target, CpuTarget)
    return "pmaddubsw" if "ssse3" in enabled_features(target.features) else None


def block_matmul(
    left: Term, panels: Term, format: str, columns: int, rounds: bool, target: Target
) -> Term:
    """The product of `left`, which is rounded in groups if it `rounds`, with `panels`."""
    size = BLOCK_FORMATS[format].group_size
    op = ops.BlockMatMul(format, columns, instruction_for(target) if rounds else None)
    if op.instruction is not None:
        return left.apply(op.rounding).apply(op, panels)
    left = rounded_in_groups(left, size) if rounds else left
    return dots.in_whole_steps(left, -1, size).apply(op, panels)


def side_by_side(product: Term, columns: list[int]) -> list[Term]:
    """The parts of a product with joined matrices, each of which has so many `columns`."""
    axis = product.rank - 1
    return [product.part(axis, sum(columns[:i]), count) for i, count in enumerate(columns)]


def is_lookup(node: Node) -> bool:
    """Whether the node picks whole rows of a matrix."""
    picks_rows = isinstance(node.op, ops.Gather) and node.op.axis == 0 and len(node.inputs) == 2
    return picks_rows and len(node.inputs[0].shape) == 2


class _Kind(NamedTuple):
    """A weight's format, and whether what it multiplies is rounded."""

    format: str
    rounds: bool


class _Bytes(NamedTuple):
    """A value whose blocks run along one axis, with the bytes of those blocks on that axis."""

    term: Term
    kind: _Kind


def keep_block_weights(
    entry: Graph, formats: Mapping[str, str], target: Target, request: Quantization | None
) -> Graph:
    """Has matmuls and lookups read the weights in `formats` as they are.

    A body whose sites differ in their formats is copied once for each mix.
    """
    if not formats:
        return entry
    visible = visible_weights(entry)

    @cache
    def copy(old: Graph, pairs: frozenset[tuple[WeightName, _Kind]]) -> Graph:
        kinds, linked = dict(pairs), old.empty_copy()
        renamed = dict(zip(old.parameters, linked.parameters, strict=True))
        for node in old.nodes:
            op, callees = node.op, {}
            for callee in op.graphs:
                seen = ((name, kinds.get(name.seen_from(node.op))) for name, _ in visible[callee])
                own = {name: kind for name, kind in seen if kind}
                callees[callee], op = copy(callee, frozenset(own.items())), _with_ties(op, own)
            copy_node(node, linked, renamed, op.with_graphs(callees))
        linked.results = tuple(renamed[value] for value in old.results)
        linked.nodes = live_nodes(linked)
        same = {callee: callee for node in linked.nodes for callee in node.op.graphs}
        return Rewriter(linked, same).run(_Rule(linked, kinds, target))

    def kind_of(name: str) -> _Kind:
        rounds = request is not None and request._rounds_to_int8 and not is_skipped(request, name)
        return _Kind(formats[name], rounds)

    names = (name for name, _ in visible[entry] if name.text in formats)
    return copy(entry, frozenset((name, kind_of(name.text)) for name in names))


def _with_ties(site: Op, kinds: Mapping[WeightName, _Kind]) -> Op:
    """`site`, which also ties the bytes of each weight that it ties."""
    if not isinstance(site, ops.Call):
        return site
    ties = list(site.ties)
    for tie in site.ties:
        if kind := kinds.get(WeightName(tie.placeholder, True)):
            own, target = (source_of_blocks(x, kind.format) for x in (tie.placeholder, tie.target))
            ties.append(tie._replace(placeholder=own, target=target))
    return site.replace(ties=tuple(ties))


class _Rule:
    """Rewrites one graph, whose weights have these `kinds`."""

    def __init__(self, graph: Graph, kinds: Mapping[WeightName, _Kind], target: Target) -> None:
        self._kinds, self._target = kinds, target
        self._known, self._readers = known_at_binding(graph), graph.readers()
        self._products: dict[Node, Term] = {}

    def __call__(self, rewriter: Rewriter, node: Node) -> Term | None:
        if self._known.issuperset(node.outputs):
            return None
        if is_lookup(node) and (table := self._rows(rewriter.emit, node.inputs[0], 1)):
            count, depth = map(int, node.inputs[0].shape)
            op = ops.BlockLookup(table.kind.format, depth, count)
            return rewriter.term(node.inputs[1]).apply(op, self._panels(table))
        if not isinstance(node.op, ops.MatMul) or node.output.dtype is not DType.float32:
            return None
        left, right = node.inputs
        if node not in self._products and self._rows(rewriter.emit, right, len(right.shape) - 2):
            self._multiply_together(rewriter, left)
        if node in self._products:
            return self._products[node]
        if rows := self._rows(rewriter.emit, left, len(left.shape) - 1):
            return self._multiply(rewriter.term(right).transpose(), rows).transpose()
        return None

    def _multiply_together(self, rewriter: Rewriter, left: Value) -> None:
        """Makes all products of `left` with block weights. Like ones take one launch."""
        alike: dict[object, dict[Node, _Bytes]] = {}
        for node in self._readers[left]:
            if isinstance(node.op, ops.MatMul) and node.inputs[0] is left:
                right = node.inputs[1]
                rows = self._rows(rewriter.emit, right, len(right.shape) - 2)
                if rows and node.output.dtype is DType.float32:
                    alike.setdefault((rows.kind, right.shape[:-1]), {})[node] = rows
        for matmuls in alike.values():
            nodes = list(matmuls)
            for some in (nodes[i : i + MOST_JOINED] for i in range(0, len(nodes), MOST_JOINED)):
                first, *others = (matmuls[node].term for node in some)
                joined = first.apply(ops.Concat(first.rank - 2), *others)
                product = self._multiply(rewriter.term(left), _Bytes(joined, matmuls[some[0]].kind))
                columns = [int(node.output.shape[-1]) for node in some]
                self._products.update(zip(some, side_by_side(product, columns), strict=True))

    def _multiply(self, left: Term, rows: _Bytes) -> Term:
        (format, rounds), (*_, columns, size) = rows.kind, rows.term.shape
        blocks, block_bytes = GGUF_FORMATS[format]
        left = left.reshape(*left.shape[:-1], size // block_bytes * blocks.span)
        return block_matmul(left, self._panels(rows), format, int(columns), rounds, self._target)

    def _panels(self, rows: _Bytes) -> Term:
        op = ops.PackBlocks(rows.kind.format, lanes_for(self._target))
        return rows.term.apply(ops.Stored()).apply(op)  # The kernel reads its rows from memory.

    def _rows(self, emit: Emit, value: Value, axis: int) -> _Bytes | None:
        """The bytes of matrices whose blocks run along `axis`, with that as their last axis."""
        found = self._bytes(emit, value, axis) if value.type.size != 0 else None
        if found is None or axis == found.term.rank - 1:
            return found
        return found._replace(term=found.term.transpose())

    def _bytes(self, emit: Emit, value: Value, axis: int) -> _Bytes | None:
        """The bytes behind `value`, if it only moves whole rows of weights, along `axis`."""
        op, shape = value.op, value.shape
        if not value.type.is_static or (op is not None and op.symbolic_sizes):
            return None
        if isinstance(op, ops.Weight):
            kind = self._kinds.get(WeightName.of(op))
            if kind is None or axis != len(shape) - 1:
                return None
            blocks, block_bytes = GGUF_FORMATS[kind.format]
            type = TensorType(DType.uint8, (*shape[:-1], shape[-1] // blocks.span * block_bytes))
            name = source_of_blocks(op.weight_name, kind.format)
            return _Bytes(Term(emit, emit(op.replace(weight_name=name, type=type), [])), kind)
        source_axis = _axis_in_source(value, axis)
        if op is None or source_axis is None:
            return None
        parts = [found for x in value.operands if (found := self._bytes(emit, x, source_axis))]
        if len(parts) < len(value.operands) or len({part.kind for part in parts}) > 1:
            return None
        (first, kind), others = parts[0], [part.term for part in parts[1:]]
        resized = replace_axis(shape, axis, first.shape[source_axis])
        if isinstance(op, ops.Reshape):
            op = ops.Reshape(resized)
        elif isinstance(op, ops.Slice):
            op = ops.Slice(op.starts, resized, op.steps)
        return _Bytes(first.apply(op, *others), kind)


def _axis_in_source(value: Value, axis: int) -> int | None:
    """The axis of its operands that `value` keeps whole as its `axis`, if it only moves them."""
    op, shape = value.op, value.shape
    source = value.operands[0].shape if value.operands else ()
    if isinstance(op, ops.Permute):
        return op.axes[axis]
    if isinstance(op, ops.Concat):
        return None if op.axis == axis else axis
    if isinstance(op, ops.Slice):
        return axis if source[axis] == shape[axis] and op.steps[axis] == 1 else None
    if isinstance(op, ops.Reshape):
        for other, size in enumerate(source):
            if size == shape[axis] and dims.product(source[:other]) == dims.product(shape[:axis]):
                return other
    return None

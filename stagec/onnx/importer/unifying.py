"""Replaces dims in a traced model, which is far quicker than tracing it again."""

from __future__ import annotations

from collections.abc import Mapping

from stagec.compiler.passes.rewrite import Rewriter, rewrite
from stagec.errors import ShapeError
from stagec.graph.edits.rebuilding import transplanted
from stagec.ir import ops
from stagec.ir.dims import Size
from stagec.ir.graph import Graph, Node
from stagec.ir.terms import Term


def with_fewer_dims(entry: Graph, sizes: Mapping[str, Size]) -> Graph | None:
    """`entry` with `sizes` for some dims. None if a new trace may give a better graph.

    It may share bodies that now look alike, decide a branch, or use a size that has become fixed.
    """
    if any(node.op.graphs for node in entry.nodes):
        return None
    try:
        copy = transplanted(entry, {}, sizes)
    except ShapeError:
        return None
    if _fixed_sizes(copy) != _fixed_sizes(entry):
        return None
    return rewrite(copy, _without_respelling, folds=False, shares=False)


def _fixed_sizes(graph: Graph) -> int:
    shapes = (value.shape for node in graph.nodes for value in node.outputs)
    return sum(isinstance(size, int) for shape in shapes for size in shape)


def _without_respelling(rewriter: Rewriter, node: Node) -> Term | None:
    """Drops a view that only turned one of the dims into another."""
    is_idle = isinstance(node.op, ops.Broadcast | ops.Reshape)
    return (
        rewriter.term(node.inputs[0])
        if is_idle and node.inputs[0].type == node.output.type
        else None
    )

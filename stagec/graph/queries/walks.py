"""Queries that start at a node and step from record to record.

They need no index and cost only what they reach, so they suit a loop of edits.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from stagec.errors import InvalidTypeError
from stagec.graph.access import node_in, record_of
from stagec.graph.core.store import NodeRecord, upstream
from stagec.graph.errors import InvalidArgumentError, as_bound, check_callable, check_type
from stagec.graph.queries.index import EdgeTest, NodeTest, query
from stagec.graph.views import Edge, Node

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


class WalkDirection(enum.Enum):
    """Which way a walk follows the edges."""

    #: To the readers of a node, in `out_edges()` order.
    Forward = "forward"
    #: To its producers, in `in_edges()` order.
    Backward = "backward"


class VisitAction(enum.Enum):
    """What the visitor of `ModelGraph.visit` answers."""

    #: Go on. None means the same.
    Continue = "continue"
    #: Go no further from this node.
    Prune = "prune"
    #: End the walk.
    Stop = "stop"


Visitor: TypeAlias = Callable[[Node], VisitAction | None]


@query
def walk(
    graph: ModelGraph,
    start: Node,
    *,
    direction: WalkDirection = WalkDirection.Forward,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> list[Node]:
    """`start` and the nodes that it reaches, breadth-first.

    - `max_depth` is the most edges from `start`.
    - `max_nodes` is the most nodes, with `start`. One more raises `InvalidArgumentError`, so no
      answer is cut short.
    - A node that `stop_at` accepts is reached, but the walk does not go past it.
    - Only the edges that `edge_filter` accepts are crossed.
    - With `skip_shape_lane`, no edge is crossed that `optimize` has marked as arithmetic on shapes
      and indices.
    """
    nodes: list[Node] = []
    visit(
        graph,
        start,
        nodes.append,
        direction=direction,
        max_depth=max_depth,
        max_nodes=max_nodes,
        stop_at=stop_at,
        edge_filter=edge_filter,
        skip_shape_lane=skip_shape_lane,
    )
    return nodes


@query
def visit(
    graph: ModelGraph,
    start: Node,
    visitor: Visitor,
    *,
    direction: WalkDirection = WalkDirection.Forward,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> None:
    """Calls `visitor` on each node of `walk`. It answers with a `VisitAction`, or None to go on."""
    check_callable(visitor, "visitor", optional=False)
    check_type(direction, WalkDirection, "direction")
    check_callable(stop_at, "stop_at")
    check_callable(edge_filter, "edge_filter")
    max_depth, max_nodes = as_bound(max_depth, "max_depth"), as_bound(max_nodes, "max_nodes")
    is_forward = direction is WalkDirection.Forward
    edges_of = NodeRecord.edges_out if is_forward else NodeRecord.edges_in
    skipped = graph._store.shape_lane if skip_shape_lane else frozenset()
    queue = [(node_in(graph._store, start), 0)]
    seen = {start._record}
    for count, (record, depth) in enumerate(queue):
        if count == max_nodes:
            raise InvalidArgumentError(
                f"the walk from {start.name!r} exceeds its budget, max_nodes={max_nodes}"
            )
        action = visitor(node := Node(record))
        if action is not None and action is not VisitAction.Continue:
            if action is VisitAction.Stop:
                return
            if action is VisitAction.Prune:
                continue
            raise InvalidTypeError(f"a visitor gives a VisitAction or None, not {action!r:.80}")
        if depth == max_depth or (stop_at is not None and stop_at(node)):
            continue
        for other, value, port in edges_of(record):
            if other in seen or value in skipped:
                continue
            if edge_filter is not None:
                src, dst = (node, Node(other)) if is_forward else (Node(other), node)
                if not edge_filter(Edge(src, value.port, dst, port)):
                    continue
            seen.add(other)
            queue.append((other, depth + 1))


def ancestors(
    graph: ModelGraph,
    node: Node,
    *,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> list[Node]:
    """The backward `walk` from `node`, without `node`."""
    return graph.walk(
        node,
        direction=WalkDirection.Backward,
        max_depth=max_depth,
        max_nodes=max_nodes,
        stop_at=stop_at,
        edge_filter=edge_filter,
        skip_shape_lane=skip_shape_lane,
    )[1:]


def descendants(
    graph: ModelGraph,
    node: Node,
    *,
    max_depth: int | None = None,
    max_nodes: int | None = None,
    stop_at: NodeTest | None = None,
    edge_filter: EdgeTest | None = None,
    skip_shape_lane: bool = False,
) -> list[Node]:
    """The forward `walk` from `node`, without `node`."""
    return graph.walk(
        node,
        max_depth=max_depth,
        max_nodes=max_nodes,
        stop_at=stop_at,
        edge_filter=edge_filter,
        skip_shape_lane=skip_shape_lane,
    )[1:]


@query
def edges_between(graph: ModelGraph, src: Node, dst: Node) -> list[Edge]:
    """The edges from `src` to `dst`, by their ports. A node of another graph has none."""
    source, reader = record_of(src), record_of(dst)
    if reader.store is not graph._store:
        return []
    ports = [(value.port, port) for port, value in reader.reads() if value.node is source]
    return [Edge(src, src_port, dst, dst_port) for src_port, dst_port in sorted(ports)]


@query
def would_create_cycle(graph: ModelGraph, src: Node, dst: Node) -> bool:
    """Whether an edge from `src` to `dst` would close a cycle: `dst` reaches `src`, or is `src`."""
    start, goal = node_in(graph._store, src), node_in(graph._store, dst)
    return goal in upstream([start], goal.rank, lambda n: [value.node for _, value in n.reads()])
